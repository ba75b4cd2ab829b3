"""A stand-in for Telegram's Bot API on loopback, with its limits on size, markup and rate."""

import email.policy
import itertools
import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl
from xml.etree import ElementTree

import httpx

TOKEN = "4242:token-for-tests"
BOT = {"id": 4242, "is_bot": True, "first_name": "Nightdesk", "username": "desk_bot"}
_IN_JSON = ("chat_id", "message_id", "message_thread_id", "offset", "timeout", "reply_parameters", "reply_markup")


class RefusalError(Exception):
    def __init__(self, status, description, **parameters):
        self.body = {"ok": False, "error_code": status, "description": description, "parameters": parameters}


def units(text):
    return len(text.encode("utf-16-le")) // 2


def shown(markup):
    """The text of a message in Telegram's HTML, or the refusal that it earns."""

    def check(element, within):
        styled = element.tag in ("b", "i", "s", "a", "blockquote", "pre", "code")
        in_code = "code" in within or ("pre" in within and element.tag != "code")
        styled_code = element.tag in ("code", "pre") and within & {"b", "i", "s", "a"}
        if not styled or in_code or styled_code or element.tag in within:
            raise RefusalError(400, f"Bad Request: can't parse entities: {element.tag} in {sorted(within)}")
        for child in element:
            check(child, within | {element.tag})

    try:
        root = ElementTree.fromstring(f"<message>{markup}</message>")
    except ElementTree.ParseError as error:
        raise RefusalError(400, f"Bad Request: can't parse entities: {error}") from None
    for child in root:
        check(child, set())
    text = "".join(root.itertext())
    if not text.strip():
        raise RefusalError(400, "Bad Request: message text is empty")
    if units(text) > 4096 or len(markup.encode()) > 32_768:
        raise RefusalError(400, "Bad Request: message is too long")
    return text


def notified(markup):
    """The ids and usernames that a message mentions. Telegram finds a username anywhere but in code or a link."""
    prose = re.sub(r"(?s)<(code|pre|a)\b.*?</\1>|https?://\S+", " ", markup)
    return re.findall(r'href="tg://user\?id=(\d+)"', markup) + re.findall(r"(?<!\w)@\w{2,32}", prose)


def user(number, **fields):
    return {"id": number, "is_bot": False, "first_name": f"Account {number}"} | fields


def message(number, chat, author, text="", reply_to=None, **fields):
    """With the marks that Telegram puts on mentions and commands."""
    marks = [
        {
            "type": "mention" if m[0][0] == "@" else "bot_command",
            "offset": units(text[: m.start()]),
            "length": len(m[0]),
        }
        for m in re.finditer(r"(?<!\S)(@\w+|/\w+(@\w+)?)", text)
    ]
    words = ("caption", "caption_entities") if fields.keys() & {"document", "photo"} else ("text", "entities")
    made = {"message_id": number, "date": int(time.time()), "chat": chat, "from": author}
    made |= dict(zip(words, (text, marks), strict=True)) if text else {}
    if reply_to:
        made["reply_to_message"] = {key: value for key, value in reply_to.items() if key != "reply_to_message"}
    return made | fields


class TelegramServer:
    def __init__(self):
        self.chats, self.files, self.moved = {}, {}, {}
        self.queue, self.next_update = [], 500_000
        self.calls, self.sent = [], []
        self.webhook, self.hook_error = {}, {}
        self.refusals = defaultdict(list)  # by method and chat: for the next calls, a RefusalError or None
        self.members = defaultdict(set)  # of each group
        self.not_started = set()  # the people whom the bot can see, and who have never written to it
        self.stalled = False
        self._numbers, self._sends = itertools.count(1), defaultdict(list)
        self._changed = threading.Condition()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.telegram = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stall(False)
        self._server.shutdown()
        self._server.server_close()

    def chat(self, number, **fields):
        return self.chats.setdefault(number, {"id": number, "type": "private" if number > 0 else "supergroup"} | fields)

    def file(self, name, content, **fields):
        self.files[file_id := f"file{next(self._numbers)}"] = content
        return {"file_id": file_id, "file_unique_id": file_id, "file_name": name, "file_size": len(content)} | fields

    def say(self, chat, author, text="", **fields):
        said = message(next(self._numbers), chat, author, text, **fields)
        self.push(message=said)
        return said

    def press(self, sent, author, label):
        (data,) = (key["callback_data"] for key in sent["reply_markup"]["inline_keyboard"][0] if key["text"] == label)
        self.push(callback_query={"id": str(next(self._numbers)), "from": author, "message": sent, "data": data})

    def push(self, **update):
        with self._changed:
            self.queue.append({"update_id": self.next_update} | update)
            self.next_update += 1
            self._changed.notify_all()

    def post_hooks(self):
        """Deliver what is queued, in order, as far as the webhook takes it."""
        headers = {"X-Telegram-Bot-Api-Secret-Token": self.webhook["secret_token"]}
        while self.queue:
            httpx.post(
                self.webhook["url"], json=self.queue[0], headers=headers, timeout=60, trust_env=False
            ).raise_for_status()
            self.queue.pop(0)

    def stall(self, stalled):
        """Polls are taken and never answered."""
        with self._changed:
            self.stalled = stalled
            self._changed.notify_all()

    def sent_to(self, chat):
        return [each for each in self.sent if each["chat"]["id"] == chat["id"]]

    def called(self, method, **wanted):
        return [given for name, given in self.calls if name == method and wanted.items() <= given.items()]

    def answer(self, method, given):
        with self._changed:
            self.calls.append((method, given))
            if (planned := self.refusals[method, given.get("chat_id")]) and (refusal := planned.pop(0)):
                raise refusal
            if "chat_id" in given and given["chat_id"] not in self.chats:
                raise RefusalError(400, "Bad Request: chat not found")
            if new := self.moved.get(given.get("chat_id")):
                raise RefusalError(400, "Bad Request: group chat was upgraded", migrate_to_chat_id=new)
            if method.startswith("send") and given["chat_id"] in self.not_started:
                raise RefusalError(403, "Forbidden: bot can't initiate conversation with a user")
            if method in ("setmessagereaction", "sendchataction", "answercallbackquery"):
                return True
            return getattr(self, f"_{method}")(given)

    def _getme(self, given):
        return BOT | {"can_read_all_group_messages": True}

    def _getchat(self, given):
        kinds = ("unlimited_gifts", "limited_gifts", "unique_gifts", "premium_subscription", "gifts_from_channels")
        full = {"accent_color_id": 0, "max_reaction_count": 11, "accepted_gift_types": dict.fromkeys(kinds, False)}
        return self.chats[given["chat_id"]] | full

    def _getchatmember(self, given):
        number = int(given["user_id"])
        return {"user": user(number), "status": "member" if number in self.members[given["chat_id"]] else "left"}

    def _getupdates(self, given):
        if self.webhook:
            raise RefusalError(409, "Conflict: can't use getUpdates method while webhook is active")
        self.queue[:] = [update for update in self.queue if update["update_id"] >= given.get("offset", 0)]
        self._changed.wait_for(lambda: self.queue, given.get("timeout", 0))
        self._changed.wait_for(lambda: not self.stalled)
        return self.queue[:100]

    def _setwebhook(self, given):
        self.webhook = given
        return True

    def _deletewebhook(self, given):
        return self._setwebhook({})

    def _getwebhookinfo(self, given):
        state = {"pending_update_count": len(self.queue)} | self.hook_error
        return {"url": self.webhook.get("url", ""), "has_custom_certificate": False} | state

    def _getfile(self, given):
        if given["file_id"] not in self.files:
            raise RefusalError(400, "Bad Request: wrong file_id or the file is temporarily unavailable")
        return {"file_id": given["file_id"], "file_unique_id": "u", "file_path": f"documents/{given['file_id']}"}

    def _sendmessage(self, given):
        assert given["parse_mode"] == "HTML"
        return self._post(given, text=shown(given["text"]))

    def _senddocument(self, given):
        name, content = given["document"]
        if not content:
            raise RefusalError(400, "Bad Request: file must be non-empty")
        return self._post(given, document=self.file(name, content))

    def _post(self, given, **content):
        """One a second in a chat, with short bursts, and twenty a minute in a group."""
        chat, now = given["chat_id"], time.monotonic()
        for most, seconds in [(3, 3), (20, 60)] if chat < 0 else [(3, 3)]:
            if len(recent := [at for at in self._sends[chat] if at > now - seconds]) >= most:
                wait = int(recent[0] + seconds - now) + 1
                raise RefusalError(429, f"Too Many Requests: retry after {wait}", retry_after=wait)
        self._sends[chat].append(now)
        sent = message(next(self._numbers), self.chats[chat], BOT) | content
        if topic := given.get("message_thread_id"):
            sent |= {"message_thread_id": topic, "is_topic_message": True}
        if "reply_markup" in given:
            sent["reply_markup"] = given["reply_markup"]
        self.sent.append(sent | {"given": given, "answers": given.get("reply_parameters", {}).get("message_id")})
        return sent


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.telegram.files.get(self.path.removeprefix(f"/file/bot{TOKEN}/documents/"))
        self._respond(404 if content is None else 200, content or b"")

    def do_POST(self):
        token, method = self.path.removeprefix("/bot").split("/")
        given = self._form(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        try:
            if token != TOKEN:
                raise RefusalError(401, "Unauthorized")
            body = {"ok": True, "result": self.server.telegram.answer(method.lower(), given)}
        except RefusalError as refusal:
            body = refusal.body
        self._respond(body.get("error_code", 200), json.dumps(body).encode())

    def _form(self, body):
        kind = self.headers.get("Content-Type", "")
        if kind.startswith("multipart/"):
            form, given = (
                email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body, policy=email.policy.HTTP),
                {},
            )
            for part in form.iter_parts():
                name, value = part.get_filename(), part.get_payload(decode=True)
                given[part.get_param("name", header="content-disposition")] = (name, value) if name else value.decode()
        else:
            given = dict(parse_qsl(body.decode()))
        return {name: json.loads(value) if name in _IN_JSON else value for name, value in given.items()}

    def _respond(self, status, body):
        with suppress(ConnectionError):  # a client that gave up
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
