"""A scripted model that speaks every provider's API, obeys output limits, and insists on the real key."""

import base64
import json
import re
import struct
import threading
import time
import zlib
from dataclasses import dataclass
from typing import Any

from lab.dialects import DIALECTS, Said, Tokens
from lab.internet import Reply, Request

INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 30, 7

_TOOL_RESULT = re.compile(
    rb'"(tool_result|function_call_output|custom_tool_call_output|functionResponse|toolResult)"|"role": ?"tool"'
)
_OUTPUT_LIMIT = re.compile(
    rb'"(?:max_tokens|max_completion_tokens|max_output_tokens|maxOutputTokens|maxTokens)": ?(\d+)'
)


@dataclass
class Turn:
    text: str
    command: str | None = None  # for the agent's shell tool
    tool: tuple[str, dict[str, Any]] | None = None  # or an MCP tool, by the end of its name, and its arguments


class ScriptedModel:
    """Plays the turn whose number is that of the tool results in the conversation so far.

    `key` is the credential to insist on, or None to take any. `wants` is how many tokens it would write if let.
    """

    def __init__(self, key: str | None, *turns: Turn, wants: int = OUTPUT_TOKENS, seconds: float = 0) -> None:
        self.key, self.wants, self.seconds = key, wants, seconds
        self.turns = turns or (Turn("Hello."),)
        self.billed: list[Tokens] = []
        self.most_at_once = self._at_once = 0
        self._counting = threading.Lock()

    def __call__(self, request: Request) -> Reply:
        given = (request.headers.get(name, "") for name in ("x-api-key", "api-key", "x-goog-api-key", "Authorization"))
        if self.key and self.key not in (value.rpartition(" ")[2] for value in given):
            return json_reply({"error": {"type": "authentication_error", "message": "wrong key"}}, 401)
        path = request.target.partition("?")[0]
        if request.method == "GET":
            return json_reply({"data": [{"id": "scripted", "object": "model"}], "has_more": False})
        if re.search("(?i)count.?tokens", path):
            return json_reply({"input_tokens": INPUT_TOKENS, "totalTokens": INPUT_TOKENS})
        self._think()
        body = json.loads(request.body)
        number = min(len(_TOOL_RESULT.findall(request.body)), len(self.turns) - 1)
        output = min([self.wants, *map(int, _OUTPUT_LIMIT.findall(request.body))])
        self.billed.append(tokens := Tokens(INPUT_TOKENS, CACHED_TOKENS, output))
        dialect = next(dialect for pattern, dialect in DIALECTS.items() if re.search(pattern, path))
        turn = self.turns[number]
        whole, events = dialect(body, Said(number, turn.text, turn.command, tokens, turn.tool))
        if not body.get("stream") and "stream" not in path.rpartition("/")[2].lower():
            return json_reply(whole)
        if path.startswith("/model/"):
            return Reply(map(aws_event, events), headers={"Content-Type": "application/vnd.amazon.eventstream"})
        return Reply(map(server_sent_event, events), headers={"Content-Type": "text/event-stream"})

    def _think(self) -> None:
        with self._counting:
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        time.sleep(self.seconds)
        with self._counting:
            self._at_once -= 1


def server_sent_event(event: dict[str, Any] | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def aws_event(event: dict[str, Any]) -> bytes:
    """Converse's events have one key, their type. A model's own are wrapped."""
    if "type" in event:
        event = {"chunk": {"bytes": base64.b64encode(json.dumps(event).encode()).decode()}}
    [(kind, content)] = event.items()
    fields = {":event-type": kind, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode() for k, v in fields.items()
    )
    payload = json.dumps(content).encode()
    message = struct.pack(">II", len(headers) + len(payload) + 16, len(headers))
    message += struct.pack(">I", zlib.crc32(message)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


def json_reply(value: object, status: int = 200) -> Reply:
    return Reply(json.dumps(value).encode(), status, {"Content-Type": "application/json"})
