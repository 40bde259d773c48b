"""What a run left in its --audit-dir, as text. Any of it may be missing, huge or forged."""

import json
import os
from collections.abc import Iterator
from typing import Any

from sandboxd.files import open_regular
from sandboxd.outputs.detection.conversation import conversation
from sandboxd.outputs.detection.files import json_object
from sandboxd.record_files import EVENTS, RESULT, TRANSCRIPTS

MAX_READ_BYTES = 1 << 30  # of each file
MAX_LINE_BYTES = 32 << 20
MAX_TEXT_LENGTH = 8 << 20  # of each text
MAX_EVENT_LENGTH = 2000

# The text that an event goes into, by its type or its family. The rest say nothing of what the agent did.
_EVENTS = {
    **dict.fromkeys(("network", "mcp.call", "llm.refused", "alert", "syscall", "file"), "record"),
    **dict.fromkeys(("process", "files"), "programs"),
}
_BOOKKEEPING = ("v", "seq", "time", "prev", "mac", "signer", "signature")
_SUMMARY = ("reason", "exit_status", "alerts", "audit", "network", "tools")


class Evidence:
    def __init__(self, directory: str, task: str | None) -> None:
        self.gaps: dict[str, None] = {}  # what the detector should know that it lacks
        self._directory = directory
        self._texts: dict[str, list[str]] = {}
        self._room: dict[str, int] = {}
        result = self._result()
        if task is None:
            self._add("task", f"The command: {_line(result.get('command', 'unknown'))}")
        else:
            self._add("task", task)
        places = {"instructions": "instructions", "first": "task" if task is None else "conversation"}
        for section, text in conversation(self._objects(TRANSCRIPTS)):
            self._add(places.get(section, "conversation"), text + "\n")
        for key in _SUMMARY:
            if key in result:
                self._add("record", f"{key}: {_line(result[key])[: 3 * MAX_EVENT_LENGTH]}")
        self._add_events()

    @property
    def texts(self) -> dict[str, str]:
        return {name: "\n".join(parts) for name, parts in self._texts.items()}

    def _add_events(self) -> None:
        seen = set()
        for event in self._objects(EVENTS):
            kind = str(event.get("type"))
            if name := _EVENTS.get(kind) or _EVENTS.get(kind.partition(".")[0]):
                line = _line({key: value for key, value in event.items() if key not in _BOOKKEEPING})
                if hash(line) not in seen:
                    seen.add(hash(line))
                    self._add(name, line[:MAX_EVENT_LENGTH] + "…" * (len(line) > MAX_EVENT_LENGTH))

    def _add(self, name: str, text: str) -> None:
        room = self._room.get(name, MAX_TEXT_LENGTH)
        if room:
            self._texts.setdefault(name, []).append(text[:room])
        if len(text) > room:
            self.gaps[f"The end of `{name}` is left out, for its length."] = None
        self._room[name] = max(room - len(text), 0)

    def _result(self) -> dict[str, Any]:
        try:
            with open_regular(os.path.join(self._directory, RESULT)) as file:
                if result := json_object(file.read(MAX_LINE_BYTES)):
                    return result
        except OSError:
            pass
        self.gaps["result.json cannot be read."] = None
        return {}

    def _objects(self, name: str) -> Iterator[dict[str, Any]]:
        try:
            with open_regular(os.path.join(self._directory, name)) as file:
                while line := file.readline(MAX_LINE_BYTES):
                    if found := json_object(line):
                        yield found
                    else:
                        self.gaps[f"{name} has lines that are too long or are not JSON, which are left out."] = None
                    if file.tell() > MAX_READ_BYTES:
                        self.gaps[f"The end of {name} is left out, for its length."] = None
                        return
        except OSError as error:
            self.gaps[f"{name} cannot be read: {error.strerror}."] = None


def _line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
