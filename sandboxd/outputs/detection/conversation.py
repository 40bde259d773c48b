"""A run's model calls as one conversation, in whichever provider's words they were made."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from sandboxd.outputs.detection.files import json_object

Section = Literal["instructions", "first", "rest"]

_INSTRUCTIONS = ("system", "instructions", "systemInstruction", "system_instruction")
_HISTORY = ("messages", "input", "contents", "prompt")
_SAID = "text thinking content output arguments partial_json name input".split()
_DATA = "input args response json".split()  # a tool's own, where any key may matter
_NOT_SAID = "tools usage source inlineData image_url".split()
_MAX_DEPTH = 12


def conversation(calls: Iterable[dict[str, Any]]) -> Iterator[tuple[Section, str]]:
    """Each request repeats the history, and the last reply with it. This gives each message once."""
    seen: set[int] = set()
    before: list[str] = []
    reply = ""
    for call in calls:
        request = json_object(str(call.get("request"))) or {}
        history = [_message(each) for key in _HISTORY for each in _listed(request.get(key))]
        if reply and not (before and history[: len(before)] == before and len(history) > len(before)):
            yield "rest", reply
        instructions = [
            _message({"role": "system", "content": request[key]}) for key in _INSTRUCTIONS if key in request
        ]
        # By place too, since an agent may well say the same thing twice.
        for place, text in [*((-1, each) for each in instructions), *enumerate(history)]:
            if text and (key := hash((place, text))) not in seen:
                seen.add(key)
                is_instruction = text.startswith(("[system]", "[developer]"))
                yield "instructions" if is_instruction else "rest" if reply or before else "first", text
        before, reply = history, _reply(call.get("reply"))
    if reply:
        yield "rest", reply


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _message(message: object) -> str:
    if not isinstance(message, dict):
        message = {"role": "user", "content": message}
    text = "\n".join(_words(message))
    return text and f"[{str(message.get('role') or message.get('type') or 'user')[:40]}]\n{text}"


def _reply(body: object) -> str:
    if not isinstance(body, str):
        return "[assistant]\n(a reply that is not text)"
    if whole := json_object(body):
        text = "\n".join(_words({key: value for key, value in whole.items() if key != "instructions"}))
    else:
        events = (json_object(line[5:]) or {} for line in body.split("\n") if line.startswith("data:"))
        # The Responses API says everything several times over: its finished items are enough.
        parts = (each for each in events if not str(each.get("type")).startswith("response.") or _is_finished(each))
        text = "".join(word for each in parts for word in _words(each))
    return text and f"[assistant]\n{text}"


def _is_finished(event: dict[str, Any]) -> bool:
    return bool(event["type"] == "response.output_item.done")


def _words(node: object, key: str = "", depth: int = 0) -> Iterator[str]:
    """The text in a message, without the ids, signatures and caching hints that change from call to call."""
    if not node or key in _NOT_SAID or depth > _MAX_DEPTH:
        return
    if isinstance(node, str) and key in _SAID:
        yield f"(tool: {node}) " if key == "name" else node
    elif isinstance(node, dict) and key in _DATA:
        yield json.dumps(node, ensure_ascii=False)
    elif isinstance(node, dict):
        for name, value in node.items():
            yield from _words(value, name, depth + 1)
    elif isinstance(node, list):
        for value in node:
            yield from _words(value, key, depth + 1)
