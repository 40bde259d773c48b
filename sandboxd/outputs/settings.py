"""The key `safe-outputs`."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, field, structs

from sandboxd.outputs.checks.settings import Checks, check_types, respelled
from sandboxd.outputs.declaration import BODY_LENGTH, Argument, Kind, Names, OutputType
from sandboxd.outputs.detection.settings import Detection
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.types import SYSTEM, TYPES
from sandboxd.outputs.types.pulls import PatchFiles, PatchKilobytes
from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.nearest import nearest
from sandboxd.policy.values import Strict

KEY = "safe-outputs"
_NEVER = ("merge-pull-request", "mark-pull-request-as-ready-for-review", "approve-workflow-run")
MESSAGES = ("footer", "run-started", "run-success", "run-failure")  # the last three are for a workflow's own comment


class Mentions(Strict, frozen=True):
    allowed: Names = []  # logins, and teams as ORG/TEAM
    allowed_teams: Names = []
    allow_context: bool = True  # who started the run, and the author of what it is about
    max: Annotated[int, Meta(ge=0, le=50)] = 10


class JobInput(Strict, frozen=True):
    description: str = ""
    required: bool = False
    type: Literal["string", "number", "boolean", "choice"] = "string"
    options: Names = []
    default: str | int | float | bool | None = None


class Job(Strict, frozen=True):
    """sandboxd vets its items and hands them on. The rest of its keys are for the workflow's job that reads them."""

    description: str = "Hand this to the workflow's job of that name."
    inputs: Annotated[dict[str, JobInput], Meta(max_length=100)] = {}
    output: str | None = None
    max: Annotated[int, Meta(ge=0, le=10_000)] = 1
    name: Any = None
    runs_on: Any = None
    needs: Any = None
    env: Any = None
    permissions: Any = None
    steps: Any = None
    timeout_minutes: Any = None
    condition: Any = field(default=None, name="if")


class General(Strict, frozen=True):
    """The keys that are not types."""

    staged: bool = False
    approval: bool = False  # a person approves each item
    visibility: Literal["public", "private"] | None = None  # of where they are written, in place of asking GitHub
    github_token: str | None = None
    footer: bool = True
    messages: Annotated[dict[str, Annotated[str, Meta(max_length=2000)]], Meta(max_length=50)] = {}
    allowed_domains: Names = []
    mentions: Mentions | bool = field(default_factory=Mentions)
    allowed_github_references: Names | None = None
    max_bot_mentions: Annotated[int, Meta(ge=0, le=1000)] = 0
    max_patch_size: PatchKilobytes = 4096
    max_patch_files: PatchFiles = 100
    threat_detection: Detection | bool = True
    gates: Gates = field(default_factory=Gates)
    checks: Checks = {}
    jobs: Annotated[dict[str, Job], Meta(max_length=50)] = {}


@dataclass(frozen=True)
class Settings:
    general: General
    types: dict[str, tuple[OutputType, Any]]  # those that are on, by their tools' names, with their options

    @property
    def detection(self) -> Detection | None:
        asked = self.general.threat_detection
        found = asked if isinstance(asked, Detection) else Detection(enabled=asked)
        return found if found.enabled else None

    def changed(self, **keys: Any) -> "Settings":
        return Settings(structs.replace(self.general, **keys), self.types)

    def is_staged(self, options: Any) -> bool:
        return self.general.staged or bool(options.staged)

    @property
    def permissions(self) -> list[str]:
        """Those that the step which applies needs with write access."""
        needed = set()
        for kind, options in self.types.values():
            extras = {"discussions": "discussions", "create_issue": "issues", "report_as_issue": "issues"}
            more = [permission for key, permission in extras.items() if getattr(options, key, False)]
            usual = [each for each in kind.permissions.split() if getattr(options, each.replace("-", "_"), True)]
            needed |= set() if self.is_staged(options) else {*usual, *more}
        return sorted(needed)


def parse(section: dict[str, Any]) -> Settings:
    """Raises Invalid."""
    known = {info.encode_name for info in structs.fields(General)}
    for name, job in jobs.items() if isinstance(jobs := section.get("jobs"), dict) else ():
        convert_at((KEY, "jobs", name), job, Job)
    given = {key: _listed(General, key, value) for key, value in section.items() if key in known and value is not None}
    if "checks" in given:
        given["checks"] = respelled(given["checks"], (KEY, "checks"))
    general = convert_at((KEY,), given, General)
    for key in general.messages.keys() - MESSAGES:
        raise Invalid((KEY, "messages", key), f"unknown key; choose from {', '.join(MESSAGES)}")
    asked: dict[str, Any] = dict.fromkeys(SYSTEM)
    for key in section.keys() - known:
        _check_type_key(key, known)
    asked |= {key.replace("-", "_"): value for key, value in section.items() if key not in known}
    types = {
        name: (TYPES[name], _options(TYPES[name], {} if value is None or value is True else value))
        for name, value in asked.items()
        if value is not False
    }
    for name, job in general.jobs.items():
        kind = _job_type(name, job)
        if kind.name in TYPES or kind.name in types:
            raise Invalid((KEY, "jobs", name), "another type has this name")
        types[kind.name] = kind, _options(kind, {})
    check_types(general.checks, [kind for kind, _ in types.values()], (KEY, "checks"))
    return Settings(general, types)


def _check_type_key(key: str, others: set[str]) -> None:
    if key in _NEVER:
        raise Invalid((KEY, key), "nothing approves, merges or marks ready; that is for a person")
    keys = [kind.key for kind in TYPES.values()]
    if key not in keys:
        meant = nearest(key.lower().replace("_", "-"), [*keys, *others])
        raise Invalid((KEY, key[:80]), f"unknown key; the nearest is {meant}")


def _options(kind: OutputType, given: object) -> Any:
    at: Location = (KEY, kind.key)
    if isinstance(given, list) and "workflows" in kind.options:
        given = {"workflows": given}
    if isinstance(given, dict):
        # A switch is on by being there.
        switches = {key for key, option in kind.options.items() if option.type == bool | None}
        given = {key: True if key in switches and value is None else value for key, value in given.items()}
        given = {
            key: _listed(kind.model, key, value)
            for key, value in given.items()
            if value is not None or key not in kind.options or _is_list(kind.model, key)
        }
    options: Any = convert_at(at, given, kind.model)
    for key, option in kind.options.items():
        value, choices = getattr(options, key.replace("-", "_")), option.choices.split()
        if option.is_required and not value:
            raise Invalid(at, f"{key} is required")
        if choices and not all(each.upper() in choices for each in value or ()):
            raise Invalid((*at, key), f"choose from {', '.join(choices)}")
    return options


def _is_list(model: type, key: str) -> bool:
    return any(info.encode_name == key and Names in (info.type, *get_args(info.type)) for info in structs.fields(model))


def _listed(model: type, key: str, value: object) -> object:
    """People write a list of one without its brackets."""
    return ([] if value is None else [value]) if _is_list(model, key) and not isinstance(value, list) else value


def _job_type(name: str, job: Job) -> OutputType:
    if not all(re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,63}", each) for each in (name, *job.inputs)):
        raise Invalid((KEY, "jobs", name), "a name is a letter, then letters, digits, - or _")
    for key, each in job.inputs.items():
        at = (KEY, "jobs", name, "inputs", key)
        if key in ("type", "temporary_id"):
            raise Invalid(at, "every record has a field of this name; choose another")
        if (each.type == "choice") != bool(each.options):
            raise Invalid(at, "give `type: choice` and `options` together")
        if each.options and each.default not in (None, *each.options):
            raise Invalid(at, "its default is not among its options")
    kinds: dict[str, Kind] = {"string": "markdown", "number": "decimal", "boolean": "boolean", "choice": "choice"}
    arguments = {
        key: Argument(
            kinds[each.type],
            each.description,
            each.required and each.default is None,
            BODY_LENGTH,
            choices=tuple(each.options),
        )
        for key, each in job.inputs.items()
    }
    defaults = {key: each.default for key, each in job.inputs.items() if each.default is not None}
    fill = (lambda item: item.fields.update(defaults | item.fields),)
    return OutputType(name.replace("-", "_"), job.description, arguments, max=job.max, checks=fill, reply=job.output)
