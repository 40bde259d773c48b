"""`python -m sandboxd.outputs.manual > docs/output-types.md`"""

import json
from collections.abc import Iterator, Mapping

from sandboxd.outputs.declaration import COMMON_OPTIONS, REPOSITORY_OPTIONS, TARGET_OPTIONS, Option, OutputType
from sandboxd.outputs.types import TYPES

_SHARED = {
    "Every type": COMMON_OPTIONS,
    "Every type that writes": REPOSITORY_OPTIONS,
    "Every type with a target": TARGET_OPTIONS,
}


def _options(options: Mapping[str, Option]) -> Iterator[str]:
    yield from ("| Key | Default | Meaning |", "|---|---|---|")
    for key, each in options.items():
        default = "" if each.default in (None, []) else f"`{json.dumps(each.default).strip(chr(34))}`"
        yield f"| `{key}` | {default} | {each.meaning} |"
    yield ""


def _section(kind: OutputType) -> Iterator[str]:
    arguments = ", ".join(f"**`{name}`**" if each.required else f"`{name}`" for name, each in kind.arguments.items())
    facts = [f"`max`: {kind.max} {' and '.join(kind.counted)}".rstrip() + "."]
    facts += [f"Target: `{kind.target}`."] * bool(kind.target)
    facts += [f"Writes: {', '.join(kind.permissions.split())}."] * bool(kind.permissions)
    yield from (f"## {kind.key}", "", kind.description, "", f"Arguments: {arguments}. {' '.join(facts)}", "")
    yield from _options(kind.own_options) if kind.own_options else ()


def page() -> str:
    lines = [
        "# Types of output",
        "",
        "Made by `python -m sandboxd.outputs.manual`. Each heading is a key under [`safe-outputs`](outputs.md),",
        "and with `_` for `-` the name of a tool. Required arguments are bold.",
        '"Writes" are the permissions that `apply` needs.',
        "",
    ]
    for title, options in _SHARED.items():
        lines += (f"## {title}", "", *_options(options))
    return "\n".join([*lines, *(line for kind in TYPES.values() for line in _section(kind))])


if __name__ == "__main__":
    print(page(), end="")
