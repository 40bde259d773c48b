"""The approved proposals as text: their fields as they will be written, and each commit's diff."""

import json
from collections.abc import Iterator

from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.diffs import diff_of, lines_of
from sandboxd.outputs.item import Item


def describe(item: Item) -> Iterator[str]:
    yield f"=== Item {item.number}: {item.type.name}"
    for name, value in item.fields.items():
        yield f"{name}: {value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
    if item.content is not None:
        yield from ("Its file:", *lines_of(item.content))
    for commit in item.changes.commits if item.changes else ():
        yield f"== A commit of item {item.number}: {commit.message}"
        for file in commit.files:
            yield from diff_of(file)


def describe_memory(name: str, files: list[FileChange]) -> Iterator[str]:
    if files:
        yield f"=== Changes to {name}: the agent's notes, which its later runs will read and trust"
    for file in files:
        yield from diff_of(file)
