"""An item as a person reads it before approving it, on a terminal or in the console. Nothing is cut short."""

import json
from collections.abc import Iterator

from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.diffs import diff_of
from sandboxd.outputs.item import Item
from sandboxd.outputs.spelling import spelled_out


def fields_in(item: Item) -> str:
    """Failed checks come first. The agent's lines are indented, so that none can pass for one of ours."""
    parts = [(f"FAILED CHECK {each.check}", f"{each.summary}\n{each.detail}".strip()) for each in item.failures]
    parts += [("protected files", "\n".join(item.protected))] if item.protected else []
    files = [*_assets(item), *(item.changes.files if item.changes else ())]
    binary = dict.fromkeys(repr(file.path) for file in files if not _is_text(file.new or b""))
    parts += [("NOT TEXT, so the diff may lack parts of", "\n".join(binary))] if binary else []
    parts += [("note", note) for note in item.notes]
    lines = []
    for name, value in (*parts, *sorted(item.fields.items(), key=lambda field: field[0] == "body")):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"{name}:", *(f"    {line}" for line in text.split("\n"))] if "\n" in text else [f"{name}: {text}"]
    return spelled_out("\n".join(lines))


def changes_in(item: Item) -> str:
    return spelled_out("\n".join(_changes(item)))


def _changes(item: Item) -> Iterator[str]:
    """No message can pass for a part of it."""

    def diffs(files: list[FileChange]) -> Iterator[str]:
        for file in files:
            yield f"diff {file.path!r}"
            yield from diff_of(file)

    yield from diffs(_assets(item))
    for number, commit in enumerate(item.changes.commits if item.changes else (), 1):
        yield f"commit {number}"
        yield from (f"    {line}" for line in commit.message.rstrip("\n").split("\n"))
        yield from diffs(commit.files)


def _assets(item: Item) -> list[FileChange]:
    return [] if item.content is None else [FileChange("the file to upload", None, item.content)]


def _is_text(content: bytes) -> bool:
    return content.decode(errors="ignore").encode() == content
