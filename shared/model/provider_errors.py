"""What providers' errors and finish reasons mean. Pure: it reads what litellm raised or returned."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from nightdesk.shared.base.retries import LONGEST_ASKED_WAIT, retry_after

Failure = Literal[
    "unavailable",  # may pass: a rate limit, a server error, a time-out, a reply that broke off
    "refused",  # needs the operator: a bad key, no credit, an unknown model
    "declined",  # the model or its filter won't answer what this request says
    "too_long",
    "rejected",  # this request will never be taken
]
Cause = Literal["key", "credit", "quota", "model", "region", "options"]

# What is wrong with the account, and what its owner can do. These hold none of the provider's words.
REMEDIES: dict[str, tuple[str, str]] = {
    "key": ("refuses the key", "check the API key and what it may use"),
    "credit": ("says that the account has no credit left or is at its spend limit", "add credit or raise the limit"),
    "quota": ("says that the key has no quota left for this model", "turn on billing, or name another model"),
    "model": ("does not know the model", "check the model's name and api_base"),
    "region": ("does not serve this account or region", "turn on billing, or name another provider's model"),
    "options": ("does not take our tools or options", "check the model's options, and that its server takes tools"),
}


# Statuses say too little: a spent account is a 400 at Anthropic and a 429 at OpenAI. The first match counts.
_SIGNS: list[tuple[Failure, Cause | None, str]] = [
    ("refused", "credit", r"insufficient[_ ](quota|balance|credits)|credit[_ ]balance|billing_(not_active|hard|error)"),
    ("refused", "credit", r"(spend|usage)_limit_(exceeded|reached)|specified (workspace )?API usage limits"),
    ("refused", "credit", r"spend(ing)? cap|prepayment credits|(organization|account) has been (disabled|deactivated)"),
    ("refused", "quota", r"limit: 0\b|PerDay"),
    ("refused", "key", r"API_KEY_INVALID|API key (not valid|expired)|api_key client option|Missing credentials"),
    ("refused", "region", r"FAILED_PRECONDITION|unsupported_country|location is not supported"),
    ("refused", "model", r"LLM Provider NOT provided|model_not_found|(invalid|unknown)[_ ]model|Model Not Exist"),
    ("refused", "model", r"not a valid model ID|supported API model names|unexpected model name format"),
    ("refused", "options", r"UnsupportedParamsError|unsupported_(parameter|value)|Invalid service_tier"),
    ("refused", "options", r"does not support tools|enable-auto-tool-choice|requires --jinja|must be verified"),
    ("refused", "options", r"is deprecated for this model|Unsupported parameter|Unrecognized request argument"),
    ("too_long", None, r"ContextWindowExceeded|context_length_exceeded|maximum context length|prompt is too long"),
    ("too_long", None, r"request[_ ]too[_ ]large|exceeds? the available context|input token count .*exceeds"),
    ("declined", None, r"ContentPolicyViolation|content_policy_violation|invalid_prompt|(cyber|bio)_policy"),
    ("declined", None, r"Content Exists Risk|blocked by content filtering|content management policy"),
]
_BY_STATUS: dict[int, tuple[Failure, Cause | None]] = {
    400: ("rejected", None),
    401: ("refused", "key"),
    402: ("refused", "credit"),
    403: ("refused", "key"),
    404: ("refused", "model"),
    405: ("refused", "model"),
    410: ("refused", "model"),
    413: ("too_long", None),
    422: ("rejected", None),
}
_BUSY = (429, 503, 529)
_WAIT_IN_TEXT = re.compile(r"(?:retryDelay\W+|(?:retry|try again) in )(?:(\d+)m(?=\d))?(\d+(?:\.\d+)?)(ms|s)\b", re.I)

# litellm calls most of these `stop`, and keeps the provider's own word beside it.
_BROKE_OFF = re.compile(
    r"insufficient_system_resource|(network_)?error|abort(ed)?|cancell?ed|other|repetition|finish_reason_unspecified"
    r"|malformed_\w+|unexpected_tool_call|too_many_tool_calls|missing_thought_signature",
    re.IGNORECASE,
)
_REFUSED = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII")  # lost beside a streamed tool call


@dataclass(frozen=True)
class Reading:
    failure: Failure
    cause: Cause | None = None
    status: int | None = None
    sign: str = ""  # the words that decided it, if not the status
    retry_after: float = 0

    @property
    def busy(self) -> bool:
        """The provider says that it is overloaded, which is no fault of the request's."""
        return self.status in _BUSY


def read(error: BaseException) -> Reading:
    """Classify an error. litellm drops its code and changes some statuses, so the errors behind it are read too."""
    chain = list(_chain(error))
    text = " ".join(f"{each} {json.dumps(getattr(each, 'body', None), default=str)}" for each in chain)
    statuses = [getattr(getattr(each, "response", None), "status_code", None) for each in reversed(chain[1:])]
    said = None if type(error).__name__ == "Timeout" else getattr(error, "status_code", None)
    status = next((code for code in statuses if code and code >= 400), said)
    wait = retry_after(getattr(error, "litellm_response_headers", None) or {}) or _wait_in(text)
    wait = wait or (1 if status == 429 else 0)  # a rate limit always asks for a wait
    for failure, cause, pattern in _SIGNS:
        if sign := re.search(pattern, text, re.IGNORECASE):
            return Reading(failure, cause, status, sign[0], wait if cause else 0)
    if type(error).__name__ == "AuthenticationError":
        return Reading("refused", "key", status)
    return Reading(*_BY_STATUS.get(status or 0, ("unavailable", None)), status, retry_after=wait)


def unfinished(completion: Mapping[str, Any]) -> tuple[Failure, str] | None:
    """Return why a reply that came with a 200 is no answer, or None if it is one."""
    if not completion.get("choices"):
        return "unavailable", "it answered with no choices"
    choice = completion["choices"][0]
    fields, message = choice.get("provider_specific_fields") or {}, choice["message"]
    reason = str(fields.get("native_finish_reason") or choice.get("finish_reason"))
    if _BROKE_OFF.fullmatch(reason) or fields.get("error"):
        return "unavailable", f"its reply broke off ({reason})"
    if refusal := message.get("refusal") or (message.get("provider_specific_fields") or {}).get("refusal"):
        return "declined", f"it refused to answer: {refusal}"
    if choice.get("finish_reason") == "content_filter" or _REFUSED.fullmatch(reason):
        return "declined", f"it refused to answer ({reason})"
    return None


def _wait_in(text: str) -> float:
    """Return the seconds to wait that an error's text asks for. Gemini gives them only in the body."""
    found = _WAIT_IN_TEXT.findall(text)
    waits = (60 * int(minutes or 0) + float(number) / (1000 if unit == "ms" else 1) for minutes, number, unit in found)
    return min(max(waits, default=0), LONGEST_ASKED_WAIT)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen: list[BaseException] = []
    while error and error not in seen:
        yield error
        seen.append(error)
        error = error.__cause__ or error.__context__
