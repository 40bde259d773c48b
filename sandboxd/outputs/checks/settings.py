"""The key `safe-outputs.checks`."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from sandboxd.outputs.declaration import Names, OutputType
from sandboxd.outputs.item import Item
from sandboxd.outputs.types import SYSTEM
from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.values import Duration, Label, ModelProvider, Strict

MAX_CHECKS, TOP_SCORE = 20, 10
_Text = Annotated[str, Meta(max_length=20_000, pattern=r"^[^\x00]*\Z")]
_Count = Annotated[int, Meta(ge=1, le=1_000_000_000)]
_ONLY_FOR = {"allowed_domains": "run", "min_score": "rubric", "llm": "rubric", "model": "rubric"}
_ONLY_FOR |= {"max_ai_credits": "rubric"}


class Scope(Strict, frozen=True):
    only: Names | None = None
    never: Names = []
    must_change: Names = []
    max_files: _Count | None = None
    max_lines: _Count | None = None


class Check(Strict, frozen=True):
    run: _Text | None = None
    scope: Scope | None = None
    rubric: _Text | None = None
    on_failure: Literal["reject", "flag"] = "reject"
    types: Names = []
    timeout: Duration = field(default_factory=lambda: Duration("10m"))
    allowed_domains: Names | None = None
    min_score: Annotated[float, Meta(ge=0, le=TOP_SCORE)] | None = None
    llm: ModelProvider | None = None
    model: Label | None = None
    max_ai_credits: Annotated[float, Meta(ge=0, le=100_000_000)] | None = None

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.run, self.scope, self.rubric)) != 1:
            raise ValueError("a check has one of `run`, `scope` and `rubric`; make a check for each")
        if self.scope == Scope() or not (self.scope or (self.run or self.rubric or "").strip()):
            raise ValueError("it is empty, so everything would pass; give it a command, a rule or a rubric")
        for name, kind in _ONLY_FOR.items():
            if getattr(self, name) is not None and getattr(self, kind) is None:
                raise ValueError(f"{name.replace('_', '-')}: this is for a check with `{kind}`; remove it")

    def covers(self, kind: OutputType) -> bool:
        if not self.rubric and kind.carries != "commits":
            return False
        return kind.name in {each.replace("-", "_") for each in self.types} if self.types else kind.name not in SYSTEM

    def applies_to(self, item: Item) -> bool:
        return self.covers(item.type) and not (item.changes and not item.changes.commits)


Checks = Annotated[dict[str, Check], Meta(max_length=MAX_CHECKS)]


def respelled(given: object, at: Location) -> object:
    """People write a list of one without its brackets. Raises Invalid, with the check's name."""
    if not isinstance(given, dict):
        raise Invalid(at, "expected each check under a name, as in `tests: {run: make test}`")
    made = {name: _bracketed(check, "types", "allowed-domains") for name, check in given.items()}
    for name, check in made.items():
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,39}", str(name)):
            raise Invalid((*at, str(name)[:80]), "a name is a letter, then up to 39 letters, digits, - or _")
        if isinstance(check, dict) and "scope" in check:
            check["scope"] = _bracketed(check["scope"], "only", "never", "must-change")
        convert_at((*at, name), check, Check)
    return made


def _bracketed(keys: Any, *lists: str) -> Any:
    if not isinstance(keys, dict):
        return keys
    return {key: [value] if key in lists and isinstance(value, str) else value for key, value in keys.items()}


def check_types(checks: dict[str, Check], enabled: list[OutputType], at: Location) -> None:
    """A check that can never apply would look like a guard, and be none. Raises Invalid."""
    for name, check in checks.items():
        covered = {kind.name for kind in enabled if check.covers(kind)}
        what = "type" if check.rubric else "type that carries commits"
        for each in check.types:
            if each.replace("-", "_") not in covered:
                raise Invalid((*at, name, "types"), f"{each[:80]} is not an enabled {what}; enable it, or remove it")
        if not covered:
            raise Invalid((*at, name), f"there is no enabled {what} for it to check; enable one, or remove the check")
