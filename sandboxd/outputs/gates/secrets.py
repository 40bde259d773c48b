"""Rejects what holds a secret. It starts no process, opens no file or socket, and takes linear time."""

import codecs
from collections.abc import Iterator, Mapping

from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.gates.known import Known
from sandboxd.outputs.gates.lines import added_lines, shown
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.gates.shapes import find_shape
from sandboxd.outputs.item import Item, Json, Rejected
from sandboxd.policy.templates import literal_secrets

_LONGEST_WORD = 11


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """Not a plain word, as in POSTGRES_PASSWORD=postgres: no text about it would pass."""
    found = (each for name, value in environment.items() for each in literal_secrets(name, value))
    return [each for each in found if not (len(each) <= _LONGEST_WORD and each.isalpha() and each[1:].islower())]


class SecretGate:
    def __init__(self, gates: Gates, known: list[str]) -> None:
        self._is_on, self._known = gates.secrets, Known(known)
        self._clean: set[str] = set()  # of the latest record, most of which cleaning leaves as it is

    def check_record(self, record: Json) -> None:
        """Raises Rejected."""
        self._clean.clear()
        if self._is_on:
            self._check_fields(record)

    def check(self, item: Item) -> None:
        """Raises Rejected."""
        if not self._is_on:
            return
        self._check_fields(item.fields)
        if item.content is not None:
            self._check("the file", item.content)
        for number, commit in enumerate(item.changes.commits if item.changes else (), 1):
            self._check_text(f"the message of commit {number}", commit.message)
            self.check_files(commit.files, f"commit {number}")

    def check_files(self, files: list[FileChange], place: str) -> None:
        """Raises Rejected."""
        if not self._is_on:
            return
        self._check_text(f"a path in {place}", "\n".join(file.path for file in files))
        published = {file.old for file in files}  # so a file may be renamed
        for file in files:
            if file.new and file.new not in published:
                self._check(f"{shown(file.path)} in {place}", file.new, file.old)

    def _check_fields(self, fields: Json) -> None:
        self._check_text("a field's name", "\n".join(fields))  # first, since a reason quotes one
        for name, value in fields.items():
            self._check_text(shown(name), "\n".join(_leaves(value)))

    def _check_text(self, place: str, text: str) -> None:
        if text not in self._clean:
            self._check(place, text.encode(errors="replace"))
            self._clean.add(text)

    def _check(self, place: str, data: bytes, old: bytes | None = None) -> None:
        if found := self._known.find(data, old) or _added_shape(_narrow(data), old and _narrow(old)):
            raise Rejected(f"{place}, line {found[1]}: it holds {found[0]}; leave that out")


def _narrow(data: bytes) -> bytes:
    return data.replace(b"\0", b"") if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else data


def _added_shape(data: bytes, old: bytes | None) -> tuple[str, int] | None:
    if not old:
        return find_shape(data)
    lines = added_lines(old, data)
    found = find_shape(b"\n".join(lines.values()))
    return found and (found[0], list(lines)[found[1] - 1])


def _leaves(value: object) -> Iterator[str]:
    """Keys too. With no recursion, since the agent chooses the depth."""
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, dict):
            waiting += reversed(each.items())
        elif isinstance(each, list | tuple):
            waiting += reversed(each)
        else:
            yield str(each)
