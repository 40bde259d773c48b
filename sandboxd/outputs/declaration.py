"""What a type of output says about itself. Its tool, its keys, its checks and its page all come from this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from sandboxd.outputs.context import Subject
from sandboxd.outputs.item import Item, Json
from sandboxd.policy.values import FEW, Strict

BODY_LENGTH, TITLE_LENGTH = 65_000, 128
REPOSITORY = r"[A-Za-z0-9_-]{1,100}/(?!\.\.?$)[A-Za-z0-9_.-]{1,100}"
TEMPORARY_ID = r"#?[Aa][Ww]_[A-Za-z0-9_]{3,12}"

# "markdown" and "line" are sanitised. "exact" is not shown to people as Markdown, and must match its pattern as it is.
Kind = Literal["markdown", "line", "exact", "list", "number", "integer", "decimal", "boolean", "choice", "object"]
Check = Callable[[Item], None]  # it may change the item, or raise Rejected

Names = Annotated[list[str], FEW]
Expiry = Annotated[str, Meta(pattern=r"^[0-9]{1,4}[hdwmyHDWMY]?$")] | Annotated[int, Meta(ge=1, le=9999)] | bool


@dataclass(frozen=True)
class Argument:
    kind: Kind
    description: str
    required: bool = False
    length: int = 256  # of a text, or of each in a list
    pattern: str = r"[^\n]+"
    choices: tuple[str, ...] = ()
    most: int = 10  # entries of a list

    @property
    def schema(self) -> Json:
        shapes: dict[str, Json] = {
            "list": {"type": "array", "items": {"type": "string"}, "maxItems": self.most},
            "number": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
            "choice": {"type": "string", "enum": [*self.choices]},
            "decimal": {"type": "number"},
            **{kind: {"type": kind} for kind in ("integer", "boolean", "object")},
        }
        return shapes.get(self.kind, {"type": "string"}) | {"description": self.description}


@dataclass(frozen=True)
class Option:
    type: Any
    default: Any
    meaning: str
    is_required: bool = False
    choices: str = ""  # all that a list may hold, in any letter case


def body(description: str, required: bool = True, length: int = BODY_LENGTH) -> Argument:
    return Argument("markdown", f"{description} In Markdown.", required, length)


def line(description: str, required: bool = False, length: int = TITLE_LENGTH) -> Argument:
    return Argument("line", description, required, length)


def choice(description: str, choices: str, required: bool = False) -> Argument:
    return Argument("choice", description, required, choices=tuple(choices.split()))


def number(description: str, required: bool = False) -> Argument:
    return Argument("number", description, required)


def flag(default: bool, meaning: str) -> Option:
    return Option(bool, default, meaning)


def text(meaning: str, default: str | None = None) -> Option:
    return Option(Annotated[str, Meta(max_length=256)] | None, default, meaning)


def names(meaning: str, default: list[str] | None = None, choices: str = "") -> Option:
    return Option(Names | None if default is None else Names, default, meaning, choices=choices)


COMMON_OPTIONS = {
    "staged": flag(False, "Preview it, and write nothing"),
    "github-token": text("A token for this type alone, as `${NAME}`"),
    "footer": Option(bool | None, None, "Whether to add the footer, in place of the top-level key"),
}
REPOSITORY_OPTIONS = {
    "target-repo": Option(Annotated[str, Meta(pattern=f"^{REPOSITORY}$")] | None, None, "In place of the job's own"),
    "allowed-repos": names("Others that the agent may choose, with `*` for any part of a name", []),
}
TARGET_OPTIONS = {
    "target": Option(
        Annotated[int, Meta(ge=1)] | Annotated[str, Meta(pattern=r"^(triggering|\*|[1-9][0-9]{0,9})$")],
        "triggering",
        "`triggering`, a number, or `*` for any",
    ),
    "required-labels": names("The target must have all of these", []),
    "required-title-prefix": text("The target's title must begin so"),
}


@dataclass(frozen=True)
class OutputType:
    name: str
    description: str
    own_arguments: dict[str, Argument]
    own_options: dict[str, Option] = field(default_factory=dict)
    permissions: str = ""  # those of the job's token that it needs with write access
    max: int = 1
    counted: tuple[str, ...] = ()  # arguments whose entries count towards `max`, in place of the items
    target: str | None = None  # the argument that has the number of what it changes
    subjects: tuple[Subject, ...] = ()  # what that can be
    creates: bool = False  # something that later items can name by a temporary id
    carries: Literal["commits", "file"] | None = None
    checks: tuple[Check, ...] = ()
    reply: str | None = None  # to the agent

    @property
    def key(self) -> str:
        return self.name.replace("_", "-")

    @cached_property
    def arguments(self) -> dict[str, Argument]:
        arguments = dict(self.own_arguments)
        if self.target:
            what = " or ".join(subject.replace("_", " ") for subject in self.subjects)
            arguments[self.target] = number(f"The {what}'s number or temporary id. Default: the one of this run.")
        if self.creates:
            meaning = "A name such as aw_bug1, by which other outputs can give its number, or write #aw_bug1 in text."
            arguments["temporary_id"] = Argument("exact", meaning, pattern=TEMPORARY_ID)
        if self.permissions:
            arguments["repo"] = Argument("exact", "OWNER/NAME, if not the usual one.", pattern=REPOSITORY)
        return arguments

    @cached_property
    def options(self) -> dict[str, Option]:
        most = Option(Annotated[int, Meta(ge=0, le=10_000)], self.max, "How many a run may have")
        places = (REPOSITORY_OPTIONS if self.permissions else {}) | (TARGET_OPTIONS if self.target else {})
        return {"max": most} | COMMON_OPTIONS | places | self.own_options

    @cached_property
    def model(self) -> type:
        """Of its options."""
        fields = [
            (key.replace("-", "_"), each.type, msgspec.field(default_factory=lambda each=each: each.default))  # type: ignore[misc]
            for key, each in self.options.items()
        ]
        return msgspec.defstruct(self.name, fields, bases=(Strict,), frozen=True)

    @property
    def schema(self) -> Json:
        return {
            "type": "object",
            "properties": {name: each.schema for name, each in self.arguments.items()},
            "required": [name for name, each in self.arguments.items() if each.required],
            "additionalProperties": False,
        }
