"""One answer in each provider's words: whole, and as the events of a stream."""

import json
import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Forms = tuple[Json, list[Any]]


@dataclass(frozen=True)
class Tokens:
    input: int  # less the cached
    cached: int
    output: int  # with the reasoning
    reasoning: int = 0


@dataclass(frozen=True)
class Said:
    number: int
    text: str
    command: str | None
    tokens: Tokens
    tool: tuple[str, Json] | None = None

    @property
    def calls(self) -> bool:
        return bool(self.command or self.tool)

    def call(self, body: Json, shell: str, **more: str) -> tuple[str, Json]:
        """The name and the arguments. An MCP tool goes by the name under which the agent offered it."""
        if not self.tool:
            return shell, {"command": self.command, **more}
        offered = re.search(rf'"name": "([\w-]*{self.tool[0]})"', json.dumps(body.get("tools")))
        return offered[1] if offered else "not-offered", self.tool[1]


def anthropic(body: Json, said: Said) -> Forms:
    content: list[Json] = [{"type": "text", "text": said.text}]
    if said.calls:
        shell = "bash" if '"name": "bash"' in json.dumps(body.get("tools")) else "Bash"
        name, arguments = said.call(body, shell, description="Run it")
        content.append({"type": "tool_use", "id": f"toolu_{said.number}", "name": name, "input": arguments})
    tokens = said.tokens
    made = {"output_tokens": tokens.output, "output_tokens_details": {"thinking_tokens": tokens.reasoning}}
    usage = {"input_tokens": tokens.input, "cache_read_input_tokens": tokens.cached}
    ending = {"stop_reason": "tool_use" if said.calls else "end_turn", "stop_sequence": None}
    message = {"id": f"msg_{said.number}", "type": "message", "role": "assistant", "model": body.get("model", "m")}
    events: list[Json] = [
        {"type": "message_start", "message": message | {"content": [], "usage": usage | {"output_tokens": 1}}}
    ]
    for index, block in enumerate(content):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    events += [
        {"type": "message_delta", "delta": ending, "usage": {"input_tokens": None} | made},
        {"type": "message_stop"},
    ]
    return message | ending | {"content": content, "usage": usage | made}, events


def _openai_usage(tokens: Tokens, sent: str, made: str) -> Json:
    return {
        f"{sent}_tokens": tokens.input + tokens.cached,
        f"{sent}_tokens_details": {"cached_tokens": tokens.cached},
        f"{made}_tokens": tokens.output,
        f"{made}_tokens_details": {"reasoning_tokens": tokens.reasoning},
        "total_tokens": tokens.input + tokens.cached + tokens.output,
    }


def chat(body: Json, said: Said) -> Forms:
    head = {"id": f"chatcmpl-{said.number}", "created": 0, "model": body.get("model", "m")}
    message: Json = {"role": "assistant", "content": said.text}
    if said.calls:
        name, arguments = said.call(body, "bash", description="Run it")
        function = {"name": name, "arguments": json.dumps(arguments)}
        message["tool_calls"] = [{"index": 0, "id": f"call_{said.number}", "type": "function", "function": function}]
    ending, usage = "tool_calls" if said.calls else "stop", _openai_usage(said.tokens, "prompt", "completion")
    chunk = head | {"object": "chat.completion.chunk", "usage": None}
    events: list[Any] = [
        chunk | {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": ending}]},
    ]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(chunk | {"choices": [], "usage": usage})
    choices = [{"index": 0, "message": message, "finish_reason": ending}]
    return head | {"object": "chat.completion", "choices": choices, "usage": usage}, [*events, "[DONE]"]


def responses(body: Json, said: Said) -> Forms:
    text = {"type": "output_text", "text": said.text, "annotations": []}
    item: Json = {
        "id": f"msg_{said.number}",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [text],
    }
    if said.calls:
        item = {"id": f"fc_{said.number}", "call_id": f"call_{said.number}", "status": "completed"}
        offered = json.dumps(body)
        if '"name": "exec"' in offered:  # Codex's own models write JavaScript
            script = f"text(await tools.exec_command({json.dumps({'cmd': said.command})}))"
            if said.tool:
                found = f"ALL_TOOLS.find(each => each.name.endsWith({json.dumps(said.tool[0])})).name"
                script = f"text(await tools[{found}]({json.dumps(said.tool[1])}))"
            item |= {"type": "custom_tool_call", "name": "exec", "input": script}
        elif '"name": "exec_command"' in offered:
            item |= {"type": "function_call", "name": "exec_command", "arguments": json.dumps({"cmd": said.command})}
        else:
            name, arguments = said.call(body, "bash", description="Run it")
            item |= {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
    head = {"id": f"resp_{said.number}", "object": "response", "created_at": 0, "model": body.get("model", "m")}
    whole = head | {"status": "completed", "output": [item], "usage": _openai_usage(said.tokens, "input", "output")}
    return whole, [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": [], "usage": None}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]


def gemini(body: Json, said: Said) -> Forms:
    tokens, parts = said.tokens, [{"text": said.text}]
    if schema := (body.get("generationConfig") or {}).get("responseJsonSchema"):  # Gemini's CLI picks a model so
        fields = {name: "x" if kind["type"].lower() == "string" else 1 for name, kind in schema["properties"].items()}
        parts = [{"text": json.dumps(fields)}]
    elif said.calls and body.get("tools"):
        name, arguments = said.call(body, "run_shell_command")
        parts.append({"functionCall": {"name": name, "args": arguments}})
    so_far = {"promptTokenCount": tokens.input + tokens.cached}
    usage = so_far | {"cachedContentTokenCount": tokens.cached, "thoughtsTokenCount": tokens.reasoning}
    usage["candidatesTokenCount"] = tokens.output - tokens.reasoning
    whole = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": usage,
    }
    return whole, [
        {"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}], "usageMetadata": so_far},
        whole,
    ]


def converse(body: Json, said: Said) -> Forms:
    tokens = said.tokens
    usage = {"inputTokens": tokens.input, "cacheReadInputTokens": tokens.cached, "outputTokens": tokens.output}
    closing = {
        "usage": usage | {"totalTokens": tokens.input + tokens.cached + tokens.output},
        "metrics": {"latencyMs": 1},
    }
    message = {"role": "assistant", "content": [{"text": said.text}]}
    return {"output": {"message": message}, "stopReason": "end_turn"} | closing, [
        {"messageStart": {"role": "assistant"}},
        {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": said.text}}},
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": closing},
    ]


DIALECTS = {
    "/messages$|/invoke|[rR]awPredict$": anthropic,
    "/completions$": chat,
    "/responses": responses,
    "enerateContent$": gemini,
    "/converse": converse,
}
