"""A scripted model that speaks Anthropic's and OpenAI's APIs, and insists on the real key."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lab.internet import Reply, Request

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 30, 7


@dataclass
class Turn:
    text: str
    command: str | None = None  # for the agent's shell tool


class ScriptedModel:
    """Plays the turn whose number is that of the tool results in the conversation so far."""

    def __init__(self, key: str, *turns: Turn) -> None:
        self.key = key
        self.turns = turns or (Turn("Hello."),)

    def __call__(self, request: Request) -> Reply:
        if self.key not in (request.headers.get("x-api-key"), request.headers.get("Authorization", "")[7:]):
            return _json({"error": {"type": "authentication_error", "message": "wrong key"}}, 401)
        path = request.target.partition("?")[0]
        if path.endswith("/models"):
            return _json({"data": [{"id": "scripted", "object": "model"}], "has_more": False})
        body = json.loads(request.body)
        number = min(request.body.count(b'"tool_result"'), len(self.turns) - 1)
        dialect = {"messages": _anthropic, "completions": _chat, "responses": _responses}[path.rpartition("/")[2]]
        whole, events = dialect(body, self.turns[number], number)
        if not body.get("stream"):
            return _json(whole)
        return Reply(map(server_sent_event, events), headers={"Content-Type": "text/event-stream"})


def server_sent_event(event: dict[str, Any] | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _json(value: object, status: int = 200) -> Reply:
    return Reply(json.dumps(value).encode(), status, {"Content-Type": "application/json"})


Forms = tuple[dict[str, Any], Iterator[dict[str, Any] | str]]  # whole, and streamed


def _anthropic(body: dict[str, Any], turn: Turn, number: int) -> Forms:
    content: list[dict[str, Any]] = [{"type": "text", "text": turn.text}]
    if turn.command:
        content.append(
            {"type": "tool_use", "id": f"toolu_{number}", "name": "Bash", "input": {"command": turn.command}}
        )
    usage = {"input_tokens": INPUT_TOKENS, "cache_read_input_tokens": CACHED_TOKENS, "output_tokens": OUTPUT_TOKENS}
    ending = {"stop_reason": "tool_use" if turn.command else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": body["model"]}

    def events() -> Iterator[dict[str, Any]]:
        yield {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}}
        for index, block in enumerate(content):
            if block["type"] == "text":
                empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
            else:
                empty, delta = ({"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {
            "type": "message_delta",
            "delta": ending,
            "usage": {"input_tokens": None, "output_tokens": OUTPUT_TOKENS},
        }
        yield {"type": "message_stop"}

    return message | ending | {"content": content, "usage": usage}, events()


def _openai_usage(sent: str, made: str) -> dict[str, Any]:
    return {
        f"{sent}_tokens": INPUT_TOKENS + CACHED_TOKENS,
        f"{sent}_tokens_details": {"cached_tokens": CACHED_TOKENS},
        f"{made}_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + CACHED_TOKENS + OUTPUT_TOKENS,
    }


def _chat(body: dict[str, Any], turn: Turn, number: int) -> Forms:
    head = {"id": f"chatcmpl-{number}", "created": 0, "model": body["model"]}
    message, usage = {"role": "assistant", "content": turn.text}, _openai_usage("prompt", "completion")

    def events() -> Iterator[dict[str, Any] | str]:
        chunk = head | {"object": "chat.completion.chunk"}
        yield chunk | {"choices": [{"index": 0, "delta": message, "finish_reason": None}], "usage": None}
        yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}], "usage": None}
        if (body.get("stream_options") or {}).get("include_usage"):
            yield chunk | {"choices": [], "usage": usage}
        yield "[DONE]"

    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return head | {"object": "chat.completion", "choices": choices, "usage": usage}, events()


def _responses(body: dict[str, Any], turn: Turn, number: int) -> Forms:
    text = {"type": "output_text", "text": turn.text, "annotations": []}
    item = {"id": f"msg_{number}", "type": "message", "role": "assistant", "status": "completed", "content": [text]}
    head = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": body["model"]}
    whole = head | {"status": "completed", "output": [item], "usage": _openai_usage("input", "output")}
    events = [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, iter(events)
