"""Warnings about a prompt, for `compile`: what would otherwise show only in a run, or never."""

import re
from collections.abc import Iterator
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.workflows import runtime_imports, template
from sandboxd.workflows.basics import Passage
from sandboxd.workflows.prompt import MAX_IMPORTS

_INLINE = re.compile(r"(?m)^## (agent|skill): `([\w-]{1,100})`$")


def about_prompt(passages: list[Passage], root: Path) -> Iterator[str]:
    """Each names its file from `root`. An import is only warned of, since a run may never reach it."""
    texts = [passages]
    seen: set[str] = set()
    for text in texts:  # imports are added as they are found
        for passage in text:
            yield from _inline_definitions(passage)
        try:
            marks = template.split(text)
        except Refusal as error:
            yield _stopping(error)
            continue
        for mark in marks:
            for path in template.used(mark):
                if path.startswith("steps.") and not path.startswith("steps.sanitized."):
                    fix = "have the step write a file in /tmp/gh-aw/agent, and name that"
                    yield f"{mark.place}: warning: {path} is empty, since the prompt is made before any step; {fix}"
            is_local = mark.kind.startswith("import") and not mark.text.startswith("https://")
            if is_local and mark.text not in seen and len(seen) < MAX_IMPORTS:
                seen.add(mark.text)
                try:
                    texts += [[found]] if (found := runtime_imports.load(mark, root)) else []
                except Refusal as error:
                    yield _stopping(error)


def _inline_definitions(passage: Passage) -> Iterator[str]:
    line, counted = passage.line, 0
    for found in _INLINE.finditer(passage.text):
        line, counted = line + passage.text.count("\n", counted, found.start()), found.start()
        yield f"{passage.file}:{line}: warning: no separate {found[1]} is made of {found[2]}; it stays in the prompt"


def _stopping(error: Refusal) -> str:
    return re.sub(r"(?<=[0-9]): ", ": warning: a run stops here: ", str(error), count=1)
