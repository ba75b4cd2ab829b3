"""Each provider's own wire format, and what it refuses in a request.

A format reads a request into the plain chat form that scripts are written against, and writes a script's reply.
Every reply carries reasoning, as the default models' replies do.
"""

import base64
import hashlib
import itertools
import json
import re
import secrets

from nightdesk.bench.exchange import text_of
from nightdesk.bench.strict import find_fault

THOUGHT = "Let me think."


class InvalidError(Exception):
    """The provider would answer 400."""


def need(condition, message):
    if not condition:
        raise InvalidError(message)


def sse(events, named=False):
    lines = (f"event: {event.get('type')}\n" * named + f"data: {json.dumps(event)}\n\n" for event in events)
    return "text/event-stream", list(lines)


def chat_call(call_id, name, arguments):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": written}}


def assistant(text, calls):
    return {"role": "assistant", "content": text or None} | ({"tool_calls": calls} if calls else {})


class Chat:
    """OpenAI's chat completions, as a local server has them."""

    endings = (("refusal", "content_filter"), ("broke_off", "abort"), ("length", "length"))
    reasoning = (("reasoning_content", THOUGHT),)

    def read(self, body):
        self.check(body)
        need(not (fault := find_fault(body | {"stream": False})), fault)
        return body

    def check(self, body):
        pass

    def limit(self, body):
        return body.get("max_tokens") or body.get("max_completion_tokens")

    def write(self, body, text, calls, ending, usage):
        made = [chat_call(secrets.token_hex(5)[:9], call.name, call.arguments) for call in calls]
        reason = dict(self.endings).get(ending, "tool_calls" if calls else "stop")
        choice = {"index": 0, "message": assistant(text, made) | dict(self.reasoning), "finish_reason": reason}
        counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        head = {"id": "c1", "object": "chat.completion", "created": 1, "model": body["model"]}
        return head | {"choices": [choice], "usage": counts}

    def stream(self, reply):
        (choice,), head = reply["choices"], reply | {"object": "chat.completion.chunk", "usage": None}
        delta = choice["message"]
        for index, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = index
        chunks = [
            head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
            head | {"choices": [], "usage": reply["usage"]},
        ]
        kind, lines = sse(chunks)
        return kind, [*lines, "data: [DONE]\n\n"]


class OpenAIChat(Chat):
    reasoning = ()


class DeepSeek(Chat):
    """https://api-docs.deepseek.com/guides/thinking_mode: thinking is on by default, and must come back."""

    endings = (*Chat.endings, ("broke_off", "insufficient_system_resource"))

    def check(self, body):
        turns = [message for message in body["messages"] if message["role"] == "assistant"]
        passed_back = not body.get("tools") or all(turn.get("reasoning_content") for turn in turns)
        need(passed_back, "The `reasoning_content` in the thinking mode must be passed back to the API.")


class Mistral(Chat):
    """It takes no unknown field, only call ids of nine letters and digits, and no user straight after a tool."""

    endings = (*Chat.endings, ("broke_off", "error"), ("length", "model_length"))
    reasoning = ()

    def check(self, body):
        for before, message in itertools.pairwise(body["messages"]):
            need((before["role"], message["role"]) != ("tool", "user"), "Unexpected role 'user' after role 'tool'")
            need(message.keys() <= {"role", "content", "tool_calls", "tool_call_id", "name"}, "extra_forbidden")
            for call in message.get("tool_calls", []):
                need(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]), "Tool call id must be a-z, A-Z, 0-9, of length 9")


class OpenRouter(Chat):
    """https://openrouter.ai/docs/use-cases/reasoning-tokens: `reasoning_details` go back as they came."""

    endings = (*Chat.endings, ("broke_off", "error"))
    details = ({"type": "reasoning.encrypted", "data": "c2VhbGVk", "format": "google-gemini-v1", "index": 0},)
    reasoning = (("reasoning", THOUGHT), ("reasoning_details", list(details)))

    def check(self, body):
        for message in body["messages"]:
            if message.get("reasoning_content") or "reasoning_details" in message.get("provider_specific_fields", {}):
                need(message.get("reasoning_details") == list(self.details), "Reasoning details must be preserved.")


class Anthropic:
    """https://platform.claude.com/docs/en/build-with-claude/preserved-thinking/fix-bound-to-a-different-conversation

    A thinking block is signed for all that came before it: the system text, the tools and the earlier messages.
    """

    endings = (("refusal", "refusal"), ("length", "max_tokens"))
    account = "first"  # a signature holds for one

    def sign(self, body, count):
        before = json.dumps([self.account, body.get("system"), body.get("tools"), body["messages"][:count]])
        return hashlib.sha256(re.sub(r', "cache_control": \{[^}]*\}', "", before).encode()).hexdigest()

    def limit(self, body):
        return body["max_tokens"]

    def read(self, body):
        messages = [{"role": "system", "content": body.get("system", "")}]
        for index, message in enumerate(body["messages"]):
            blocks = {kind: [] for kind in ("text", "thinking", "tool_use", "tool_result", "image")}
            for block in message["content"]:
                blocks[block["type"]].append(block)
            for block in blocks["thinking"]:
                fault = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
                need(block["signature"] == self.sign(body, index), f"messages.{index}.content.0: {fault}")
            text = "\n".join(block["text"] for block in blocks["text"])
            if message["role"] == "assistant":
                messages.append(
                    assistant(text, [chat_call(b["id"], b["name"], b["input"]) for b in blocks["tool_use"]])
                )
                continue
            for block in blocks["tool_result"]:
                messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text_of(block)})
            messages += [{"role": "user", "content": text}] if text else []
        tools = [{"function": tool} for tool in body.get("tools", [])]
        return Chat().read({"model": body["model"], "messages": messages, "tools": tools})

    def write(self, body, text, calls, ending, usage):
        content = [{"type": "thinking", "thinking": THOUGHT, "signature": self.sign(body, None)}]
        content += [{"type": "text", "text": text}] if text else []
        for call in calls:
            use = {"type": "tool_use", "id": f"toolu_{secrets.token_hex(8)}", "name": call.name}
            content.append(use | {"input": call.arguments})
        reason = dict(self.endings).get(ending, "tool_use" if calls else "end_turn")
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "stop_reason": reason}
        details = {"type": "refusal", "category": "cyber", "explanation": "It could enable cyber harm."}
        head |= {"stop_details": details} if ending == "refusal" else {}
        return head | {"content": content, "usage": {"input_tokens": usage[0], "output_tokens": usage[1]}}

    def stream(self, reply):
        events = [{"type": "message_start", "message": reply | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(reply["content"]):
            if block["type"] == "thinking":
                empty = {"thinking": "", "signature": ""}
                deltas = [{"type": f"{key}_delta", key: block[key]} for key in empty]
            elif block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
            else:
                empty, deltas = (
                    {"input": {}},
                    [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}],
                )
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        events.append(
            {
                "type": "message_delta",
                "delta": {key: reply.get(key) for key in ("stop_reason", "stop_details")},
                "usage": reply["usage"],
            }
        )
        return sse([*events, {"type": "message_stop"}], named=True)


class Responses:
    """OpenAI's Responses API. By its function-calling guide, a tool is strict unless `strict` is false.

    A strict tool's arguments are all required, so the model then has to fill in the optional ones.
    """

    def limit(self, body):
        return body.get("max_output_tokens")

    def read(self, body):
        messages = [{"role": "system", "content": body.get("instructions") or "(none)"}]
        for item, following in itertools.pairwise([*body["input"], {}]):
            kind = item.get("type", "message")
            if kind == "reasoning":
                followed = following.get("type") == "function_call" or following.get("role") == "assistant"
                need(followed, "An item of type 'reasoning' was provided without its required following item.")
            elif kind == "function_call":
                messages += [] if messages[-1]["role"] == "assistant" else [assistant("", [])]
                messages[-1].setdefault("tool_calls", []).append(
                    chat_call(item["call_id"], item["name"], item["arguments"])
                )
            elif kind == "function_call_output":
                result = text_of({"content": item["output"]})
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": result})
            else:
                messages.append({"role": item["role"], "content": text_of(item)})
        tools = [{"function": tool} for tool in body.get("tools") or []]
        return Chat().read({"model": body["model"], "messages": messages, "tools": tools})

    def write(self, body, text, calls, ending, usage):
        output = [{"type": "reasoning", "id": f"rs_{secrets.token_hex(8)}", "summary": [], "encrypted_content": "gAAA"}]
        part = {"type": "output_text", "text": text, "annotations": []}
        if ending == "refusal":
            part, calls = {"type": "refusal", "refusal": "I can't help with that."}, []
        if text or ending == "refusal":
            output.append(
                {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]}
            )
        for call in calls:
            tool = next(tool for tool in body["tools"] if tool["name"] == call.name)
            forced = dict.fromkeys(tool["parameters"]["properties"], "none") if tool["strict"] is not False else {}
            made = {"type": "function_call", "id": "fc_1", "call_id": f"call_{secrets.token_hex(8)}", "name": call.name}
            output.append(made | {"arguments": json.dumps(forced | call.arguments), "status": "completed"})
        reason = {"length": "max_output_tokens", "filtered": "content_filter"}.get(ending)
        state = (
            {"status": "incomplete", "incomplete_details": {"reason": reason}} if reason else {"status": "completed"}
        )
        if ending == "broke_off":
            state = {"status": "failed", "error": {"code": "server_error", "message": "The model failed."}}
        counts = {"input_tokens": usage[0], "output_tokens": usage[1], "total_tokens": sum(usage)}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
        return head | state | {"output": output, "usage": counts}

    def stream(self, reply):
        events = [
            {"type": "response.created", "response": reply | {"output": [], "status": "in_progress", "error": None}}
        ]
        for index, item in enumerate(reply["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            empty = {"function_call": {"arguments": ""}, "message": {"content": []}}.get(item["type"], {})
            events.append({"type": "response.output_item.added", "item": item | empty} | place)
            if item["type"] == "function_call":
                events.append({"type": "response.function_call_arguments.delta", "delta": item["arguments"]} | place)
            for part in item.get("content", []):
                delta = {"delta": part.get("text") or part["refusal"], "content_index": 0}
                events.append({"type": f"response.{part['type']}.delta"} | delta | place)
            events.append({"type": "response.output_item.done", "item": item} | place)
        return sse([*events, {"type": f"response.{reply['status']}", "response": reply}], named=True)


class Gemini:
    """https://ai.google.dev/gemini-api/docs/thought-signatures: a step's first call must come back signed."""

    endings = (("refusal", "PROHIBITED_CONTENT"), ("broke_off", "MALFORMED_FUNCTION_CALL"), ("length", "MAX_TOKENS"))
    signature = base64.b64encode(b"signed").decode()
    unsigned = base64.b64encode(b"skip_thought_signature_validator").decode()

    def limit(self, body):
        return body.get("generationConfig", {}).get("max_output_tokens")

    def read(self, body):
        messages = [
            {"role": "system", "content": text_of({"content": body.get("system_instruction", {}).get("parts")})}
        ]
        numbers, waiting = itertools.count(), []
        for content in body["contents"]:
            text = "\n".join(part["text"] for part in content["parts"] if "text" in part and not part.get("thought"))
            if content["role"] == "model":
                parts = [part for part in content["parts"] if "function_call" in part]
                signed = not parts or parts[0].get("thoughtSignature") in (self.signature, self.unsigned)
                need(signed, "Function call is missing a thought_signature in functionCall parts.")
                made = [part["function_call"] for part in parts]
                calls = [chat_call(f"c{next(numbers)}", call["name"], call["args"]) for call in made]
                waiting = [call["id"] for call in calls]
                messages.append(assistant(text, calls))
                continue
            for result in (
                part["function_response"]["response"] for part in content["parts"] if "function_response" in part
            ):
                need(waiting, "A function response must come straight after its function call.")
                written = result["content"] if result.keys() == {"content"} else json.dumps(result)
                messages.append({"role": "tool", "tool_call_id": waiting.pop(0), "content": written})
            messages += [{"role": "user", "content": text}] if text else []
        tools = [{"function": tool} for group in body.get("tools", []) for tool in group["function_declarations"]]
        return Chat().read({"model": body["model"], "messages": messages, "tools": tools})

    def write(self, body, text, calls, ending, usage):
        parts = [{"functionCall": {"name": call.name, "args": call.arguments}} for call in calls]
        parts = [*([{"text": text}] if text else []), *parts]
        parts[-len(calls)]["thoughtSignature"] = self.signature
        counts = {"promptTokenCount": usage[0], "candidatesTokenCount": usage[1], "totalTokenCount": sum(usage)}
        if ending == "filtered":
            return {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}, "usageMetadata": counts}
        candidate = {
            "content": {"role": "model", "parts": parts},
            "finishReason": dict(self.endings).get(ending, "STOP"),
        }
        return {"candidates": [candidate], "usageMetadata": counts}

    def stream(self, reply):
        return sse([reply])


class Ollama:
    """https://github.com/ollama/ollama/blob/main/docs/context-length.mdx: on most machines the window is 4,096.

    What does not fit is dropped without a word, the oldest messages first.
    """

    def limit(self, body):
        return body["options"].get("num_predict")

    def read(self, body):
        messages = [{key: message[key] for key in message.keys() - {"images"}} for message in body["messages"]]
        for message in messages:
            made = [(call["id"], call["function"]) for call in message.pop("tool_calls", [])]
            message |= {"tool_calls": [chat_call(name, **call) for name, call in made]} if made else {}
        Chat().read(body | {"messages": messages})
        room = 4 * body["options"].get("num_ctx", 4096) - len(json.dumps(body.get("tools")))
        while len(messages) > 2 and len(json.dumps(messages)) > room:
            del messages[1]
        return body | {"messages": messages}

    def write(self, body, text, calls, ending, usage):
        made = [{"function": {"name": call.name, "arguments": call.arguments}} for call in calls]
        message = assistant(text, made) | {"content": text or "", "thinking": THOUGHT}
        counts = {"prompt_eval_count": usage[0], "eval_count": usage[1]}
        return {"model": body["model"], "message": message, "done": True, "done_reason": ending or "stop"} | counts

    def stream(self, reply):
        last = reply | {"message": {"role": "assistant", "content": ""}}
        first = {"model": reply["model"], "message": reply["message"], "done": False}
        return "application/x-ndjson", [json.dumps(line) + "\n" for line in (first, last)]
