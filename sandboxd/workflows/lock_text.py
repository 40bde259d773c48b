"""A lock as YAML. Written here, since a library's writer takes as long as all the rest of compiling."""

import json
import re
from collections.abc import Iterator

from sandboxd.workflows.authored import fetches_head
from sandboxd.workflows.basics import Json
from sandboxd.workflows.pins import tag_of

# A string that YAML 1.1 and 1.2 both read as itself, with no quotes.
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)\Z)(?!.*(: | #|[: ]\Z))[A-Za-z_$/(][ -~]*\Z")
_WORD = re.compile(r"[\w/-]+\Z")
# zizmor flags these by their names alone, whatever the jobs do. The lock says why it accepts them.
_GUARDED_EVENTS = {"issue_comment", "pull_request_target", "workflow_run"}
_GUARDED = (
    "# zizmor: ignore[dangerous-triggers] a pull request's code runs only in the jail, and event text is never a script"
)


def render(lock: Json, header: list[str]) -> str:
    lines = [f"# {line if line.isprintable() else json.dumps(line)}" for line in header]
    for key, value in lock.items():
        if key == "jobs":
            lines += ["", "jobs:"]
            for name, job in value.items():
                lines += [*_entry(_scalar(name), job, "  "), ""]
        elif key == "on":
            first, *rest = _entry(key, value, "")
            lines += [f"{first} {_GUARDED}" if _is_guarded(lock) else first, *rest]
        else:
            lines += _entry(_scalar(key), value, "")
    return "\n".join(lines).rstrip("\n") + "\n"


def _is_guarded(lock: Json) -> bool:
    """The finding stands where a step of the author's makes the reason untrue."""
    steps = (step for job in lock["jobs"].values() for step in job.get("steps", ()))
    return not _GUARDED_EVENTS.isdisjoint(lock["on"]) and not any(map(fetches_head, steps))


def _entry(key: str, value: object, indent: str) -> Iterator[str]:
    if isinstance(value, list) and all(isinstance(item, str) and _WORD.match(item) for item in value):
        yield f"{indent}{key}: [{', '.join(map(_scalar, value))}]"
    elif isinstance(value, dict | list) and value:
        yield f"{indent}{key}:"
        yield from _block(value, indent + "  ")
    elif isinstance(value, str) and _suits_a_block(value):
        yield f"{indent}{key}: |{'' if value.endswith(chr(10)) else '-'}"
        yield from (line and f"{indent}  {line}" for line in value.removesuffix("\n").split("\n"))
    elif value is None:
        yield f"{indent}{key}:"
    else:
        tag = key == "uses" and tag_of(str(value))
        yield f"{indent}{key}: {_scalar(value)}{f' # {tag}' if tag else ''}"


def _block(node: Json | list[object], indent: str) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _entry(_scalar(key), value, indent)
        return
    for item in node:
        if isinstance(item, dict | list) and item:
            first, *rest = _block(item, indent + "  ")
            yield from (f"{indent}- {first[len(indent) + 2 :]}", *rest)
        else:
            yield f"{indent}- {_scalar(item)}"


def _suits_a_block(text: str) -> bool:
    is_visible = text.replace("\n", "").replace("\t", "").isprintable()
    return "\n" in text and is_visible and not text[0].isspace() and not text.endswith("\n\n")


def _scalar(value: object) -> str:
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.match(value):
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in quoted)
