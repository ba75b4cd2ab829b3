"""Converts a Slack message to plain text. Blocks are first written as mrkdwn, and then all is read alike."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightdesk.router.channels.slack.mrkdwn import escape

_MARKUP = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>|&(amp|lt|gt);")
_USER = re.compile(r"<@(\w+)(?:\|[^<>]*)?>")
_ENTITIES = {"amp": "&", "lt": "<", "gt": ">"}


def mentioned(mrkdwn: str) -> list[str]:
    return list(dict.fromkeys(_USER.findall(mrkdwn)))


def without_leading(mrkdwn: str, user: str) -> str:
    """Remove a leading mention of `user`, unless the mention is the whole message."""
    mention = _USER.match(mrkdwn := mrkdwn.strip())
    return (mention and mention[1] == user and mrkdwn[mention.end() :].lstrip(",:").strip()) or mrkdwn


def readable(mrkdwn: str, names: Mapping[str, str]) -> str:
    """Return mrkdwn as plain text. `names` maps user ids to names."""

    def read(found: re.Match[str]) -> str:
        if found[3]:
            return _ENTITIES[found[3]]
        target, label = readable(found[1], {}), readable(found[2] or "", {})
        match target[0], target[1:]:
            case "@", user:
                return f"@{names.get(user) or label or user}"
            case "#", room:
                return f"#{label or room}"
            case "!", ("channel" | "here" | "everyone") as crowd:
                return f"@{crowd}"
            case "!", special:
                return label or f"@{special.removeprefix('subteam^')}"
        if label and target not in (label, f"http://{label}", f"mailto:{label}", f"tel:{label}"):
            return f"{label} ({target})"
        return label or target  # as it was typed, before Slack made it a link

    return _MARKUP.sub(read, mrkdwn)


def whole(text: str, blocks: Sequence[Any], attachments: Sequence[Mapping[str, Any]]) -> str:
    """Join a message's text, blocks and attachments. A person's `text` repeats their rich text, so that is skipped."""
    shown = [_element(block) for block in blocks if not (text and _type(block) == "rich_text")]
    lines = [text, *(each for each in shown if each not in text)]
    for attachment in attachments:
        lines += _attachment(attachment)
    return "\n".join(filter(None, lines))


def _attachment(attachment: Mapping[str, Any]) -> Iterator[str]:
    if "original_url" in attachment and not attachment.get("is_msg_unfurl"):
        return  # a link's preview is the page's words, not the sender's
    title, link = attachment.get("title"), attachment.get("title_link")
    lines = [attachment.get("pretext"), f"{title} ({link})" if title and link else title, attachment.get("text")]
    lines += [_field(field) for field in _list(attachment.get("fields"))]
    lines += map(_element, _list(attachment.get("blocks")))
    text = "\n".join(str(line) for line in lines if line) or str(attachment.get("fallback") or "")
    if attachment.get("is_msg_unfurl"):
        yield f"[Forwarded from {escape(str(attachment.get('author_name') or 'another message'))}]"
        text = _quoted(text)
    yield text


def _field(field: Any) -> str:
    return ": ".join(str(field[key]) for key in ("title", "value") if field.get(key)) if isinstance(field, dict) else ""


def _element(node: Any) -> str:
    """Return a block or element as mrkdwn. For an unknown kind, take whatever text is in the usual fields."""
    if not isinstance(node, dict):
        return escape(node) if isinstance(node, str) else ""
    inner = [_element(each) for each in _list(node.get("elements"))]
    match node.get("type"):
        case "mrkdwn" | "plain_text":
            return str(node.get("text", ""))
        case "user" | "channel" as kind:
            return f"<{'@' if kind == 'user' else '#'}{node.get(f'{kind}_id')}>"
        case "usergroup" | "broadcast":
            return f"<!{node.get('range') or node.get('usergroup_id')}>"
        case "link" | "button" if "url" in node:
            return f"<{_element(node['url'])}|{_element(node.get('text'))}>"
        case "button" | "input":
            return ""
        case "emoji":
            return f":{node.get('name')}:"
        case "raw_number":
            return str(node.get("value", ""))
        case "rich_text_section":
            return "".join(inner)
        case "rich_text_preformatted":
            return f"```{''.join(inner)}```"
        case "rich_text_quote":
            return _quoted("".join(inner))
        case "rich_text_list":
            return "\n".join(f"• {item}" for item in inner)
        case "table":
            return "\n".join(" | ".join(map(_element, _list(row))) for row in _list(node.get("rows")))
    own = [node.get("text"), *_list(node.get("fields")), node.get("alt_text"), node.get("fallback")]
    return "\n".join(filter(None, [*map(_element, own), *inner]))


def _quoted(text: str) -> str:
    return "\n".join(f"&gt; {line}" for line in text.split("\n"))


def _type(node: Any) -> Any:
    return node.get("type") if isinstance(node, dict) else None


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
