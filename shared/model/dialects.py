"""What particular providers need in a request, and litellm does not add."""

from typing import Any

from nightdesk.shared.model.context import ChatMessage

_WANT_REASONING = ("deepseek", "kimi", "moonshot")  # on every assistant turn, whoever serves them


def options(name: str, window: int | None) -> dict[str, Any]:
    if name.startswith("ollama"):  # unless it is told the window, it silently cuts the prompt to a small one
        return {"num_ctx": window}
    if "claude" in name and not name.startswith("openai/"):
        points = [{"location": "message", "role": "system"}, {"location": "message", "index": -1}]
        return {"cache_control_injection_points": points}
    return {}


def tools(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """OpenAI's Responses API makes a tool strict unless told not to, and a strict tool has no optional arguments."""
    return [tool | {"function": tool["function"] | {"strict": False}} for tool in definitions]


def messages(model: str, history: list[ChatMessage]) -> list[ChatMessage]:
    """Adapt the history to the provider's rules. `model` holds the model's name and address."""
    adapted: list[ChatMessage] = []
    for message in history:
        # Mistral refuses a user message straight after a tool result.
        if model.startswith("mistral/") and message["role"] == "user" and adapted and adapted[-1]["role"] == "tool":
            adapted.append({"role": "assistant", "content": "(waiting)"})
        adapted.append(_assistant(model.lower(), message) if message["role"] == "assistant" else message)
    return adapted


def _assistant(model: str, message: ChatMessage) -> ChatMessage:
    # litellm files OpenRouter's blocks under its own key, where OpenRouter does not look for them.
    if details := message.get("provider_specific_fields", {}).get("reasoning_details"):
        message = {key: value for key, value in message.items() if key != "provider_specific_fields"}
        message["reasoning_details"] = details
    if any(word in model for word in _WANT_REASONING) and not message.get("reasoning_content"):
        message = message | {"reasoning_content": " "}  # the real one was dropped at a rebuild, or was another model's
    return message
