"""A workflow is refused with its file and line, or compiles and can be explained. Nothing is fetched."""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random

from fuzz.inputs import changed, instance
from lab.places import CHECKOUT
from sandboxd.errors import Refusal
from sandboxd.workflows import explain, lock, reading
from sandboxd.workflows.inert import Fault
from sandboxd.workflows.lock_text import render
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.schema import json_schema
from sandboxd.workflows.source import load

WORDS = [
    "\n  ",
    "\n- ",
    ": ",
    "&a ",
    "*a",
    "<<: ",
    "!!",
    "? ",
    "|\n",
    "%YAML 1.1\n",
    "---\n",
    "${{ ",
    " }}",
    "\\u",
    "{{#if ",
]

_SCHEMA = json_schema()
_ROOT = Path(tempfile.mkdtemp()).resolve()
_FILE = _ROOT / ".github/workflows/a.md"
_FILE.parent.mkdir(parents=True)
_FILE.with_name("shared.md").write_text("---\ntools: {bash: [ls]}\nenv: {A: b}\n---\n# Part\nMore.\n")


def seeds() -> Iterator[bytes]:
    yield _workflow({"on": "push", "imports": ["shared.md"]})
    for example in sorted((CHECKOUT / "examples/workflows").glob("*.md")):
        yield example.read_bytes()
        yield _workflow(load(example, CHECKOUT).keys)


def mutate(data: bytes, chance: Random) -> bytes:
    keys = json.loads(data.removeprefix(b"---\n").partition(b"\n")[0])
    if chance.random() < 0.3:
        return _workflow(changed(keys, chance))
    key = chance.choice([*_SCHEMA["properties"], *["on", "tools", "safe-outputs", "engine"] * 8])
    return _workflow({"on": "push", key: instance(_SCHEMA["properties"][key], _SCHEMA, chance)})


def check(data: bytes) -> None:
    _FILE.write_bytes(data)
    try:
        if not isinstance(workflow := reading.read(str(_FILE), may_fetch=False), Workflow):
            return
        made = lock.build(workflow, None)
    except Refusal as error:
        assert isinstance(error, Fault) or re.match(r"\S+\.md:\d+: ", str(error)), error
        return
    except Fault:
        return
    render(made, []).encode()
    assert [*explain.explain(workflow, made)]


def _workflow(keys: object) -> bytes:
    return f"---\n{json.dumps(keys, ensure_ascii=False)}\n---\nDo it.\n".encode()
