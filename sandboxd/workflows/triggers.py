"""The key `on`: the events that Actions is given, and the checks that the first stage makes."""

import re
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from sandboxd.policy.model import Invalid, Location, convert_at
from sandboxd.policy.nearest import nearest
from sandboxd.workflows import schedules
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.rate_limit import RateLimit
from sandboxd.workflows.trigger_keys import (
    EVENTS,
    IGNORED,
    OPTIONS,
    OURS,
    PULL_EVENTS,
    Cron,
    Event,
    IfMatch,
    IfNoMatch,
    LabelCommand,
    Options,
    StatusComment,
    keys_of,
)
from sandboxd.workflows.trigger_phrases import spelled_out
from sandboxd.workflows.trigger_ways import TEXTS, Way, filter_of, label_ways, listen, slash_ways, told_apart, way_of

_UNSUPPORTED = {
    "github-app": "give an app's token as github-token",
    "cooldown": "use a slower schedule, or skip-if-match",
    "skip-if-check-failing": "read the checks in `on.steps`, and name that step's result in `if`",
    "max-stack": "remove it, and each pull request of a stack starts a run",
    "restore-memory": "read the memory in `steps`",
}
# All that a query may name. No stranger can word them.
_IN_QUERY = (
    r"\$\{\{\s*github\.(repository|repository_owner|workflow|event\.(issue|pull_request|discussion)\.number)\s*}}"
)


class Search(Struct, frozen=True):
    query: str
    count: int
    skips_if_found: bool
    is_scoped: bool  # to the repository


class Triggers(Struct, frozen=True, kw_only=True):
    events: Json  # the lock's `on`
    filter: str | None = None  # an expression that spares a runner most events that would not be admitted
    permissions: dict[str, str] = {}  # that admitting needs, to read
    signalling: dict[str, str] = {}  # that reactions, locks and the status comment need
    steps: list[Json] = []  # the author's, for the job `pre_activation`
    step_permissions: dict[str, str] = {}
    environment: str | None = None  # manual-approval
    stop_after: str | None = None  # as written
    secrets: dict[str, str] = {}  # each variable of the first and last stages, with its expression
    ways: list[Way] = []
    roles: list[str] = []
    skip_roles: list[str] = []
    bots: list[str] = []  # as `account` gives them
    skip_bots: list[str] = []
    searches: list[Search] = []
    rate_limit: RateLimit | None = None  # from the top-level key
    reaction: str | None = None
    status_comment: list[str] = []  # where, as the permissions that it takes
    removes_label: bool = False
    locks_on: list[str] = []  # events


def account(login: str) -> str:
    return login.lower().removesuffix("[bot]")


def read(on: object, workflow_id: str, warn: Warn) -> Triggers:
    """Raises Invalid, with a location from the top of the frontmatter."""
    keys, narrowed = spelled_out(on) if isinstance(on, str) else (_mapping(on), {})
    keys = _respelled(keys, warn)
    options = convert_at(("on",), {key: value for key, value in keys.items() if key in OPTIONS}, Options)
    given = {name: _event(name, value, warn) for name, value in keys.items() if name not in OPTIONS}
    given = {name: _labelled(name, event, options) for name, event in given.items()}
    events: Json = {name: _passed(name, keys[name]) for name in given}
    ways = [way_of(name, event, narrowed.get(name)) for name, event in given.items()]
    commands = [*slash_ways(options, workflow_id, warn), *label_ways(options, workflow_id, warn)]
    for way in commands:
        listen(events, way)
    if "workflow_call" in given:  # such a run has its caller's event
        ways += [way_of(name, Event()) for name in (*PULL_EVENTS, "workflow_run") if name not in events]
    for event in options.skip_author_associations or {}:
        _check_among(("on", "skip-author-associations", event), TEXTS)
    ways = told_apart([*ways, *commands], options)
    if options.label_command:
        by_hand = events["workflow_dispatch"] = events.get("workflow_dispatch") or {}
        number = {"description": "The number of an issue, pull request or discussion", "type": "string"}
        by_hand["inputs"] = {"item_number": number} | (by_hand.get("inputs") or {})
    if options.schedule:
        crons = [Cron(each) if isinstance(each, str) else each for each in listed(options.schedule)]
        events["schedule"] = [_cron(each, number, workflow_id) for number, each in enumerate(crons)]
        if any(schedules.is_fuzzy(each.cron) for each in crons):
            events.setdefault("workflow_dispatch", None)
    if not events:
        raise Invalid(("on",), "nothing starts this workflow; add an event, such as `workflow_dispatch:`")

    reaction = options.reaction or ("eyes" if commands else "none")
    status = _status_places(bool(commands) if options.status_comment is None else options.status_comment)
    removes = not isinstance(options.label_command, LabelCommand) or options.label_command.remove_label
    locks_on = [name for name, event in given.items() if event.lock_for_agent]
    signalling = {
        place
        for way in ways
        for place in way.writes
        if way.event in events and (reaction != "none" or place in status or (way.kind == "label" and removes))
    }
    searches = [*_searches(options)]
    return Triggers(
        events=events,
        filter=filter_of(ways),
        permissions={"contents": "read"} | dict.fromkeys(("issues", "pull-requests") if searches else (), "read"),
        signalling=dict.fromkeys(sorted(signalling | ({"issues"} if locks_on else set())), "write"),
        steps=options.steps or [],
        step_permissions={**(options.permissions or {})},
        environment=options.manual_approval,
        stop_after=_stop_after(options.stop_after),
        secrets=_secrets(options.github_token),
        ways=ways,
        roles=_roles(options.roles or ["admin", "maintain", "write"]),
        skip_roles=_roles(options.skip_roles),
        bots=[*map(account, listed(options.bots))],
        skip_bots=[*map(account, listed(options.skip_bots))],
        searches=searches,
        reaction=None if reaction == "none" else reaction,
        status_comment=status,
        removes_label=removes,
        locks_on=locks_on,
    )


def _mapping(on: object) -> Json:
    if isinstance(on, list) and all(isinstance(each, str) for each in on):
        return dict.fromkeys(on)
    if not isinstance(on, dict):
        raise Invalid(("on",), "expected an event's name, a list of them, or a mapping such as `issues:`")
    return on


def _respelled(written: Json, warn: Warn) -> Json:
    keys = dict(written)
    if "command" in keys:
        if "slash_command" in keys:
            raise Invalid(("on", "command"), "this is the old name of slash_command; give only that")
        warn(("on", "command"), "this key is now called slash_command")
        keys["slash_command"] = keys.pop("command")
    for key, why in IGNORED.items():
        if keys.pop(key, True) is not True:
            warn(("on", key), f"ignored, since {why}")
    for key in keys:
        _check_among(("on", str(key)), [*EVENTS, *OPTIONS])
    for key in ("slash_command", "label_command"):
        if key in keys and keys[key] is None:  # it is named after the file
            keys[key] = {}
    for key in ("schedule", "roles", "stop-after", "manual-approval", "skip-if-match", "skip-if-no-match"):
        if key in keys and keys[key] is None:
            raise Invalid(("on", key), "this has no value; give it one, or remove it")
    if type(keys.get("reaction")) is int:  # YAML reads +1 as a number
        keys["reaction"] = f"{keys['reaction']:+}"
    return keys


def _check_among(location: Location, known: Collection[str]) -> None:
    if advice := _UNSUPPORTED.get(str(location[-1])):
        raise Invalid(location, f"this is not supported; {advice}")
    if location[-1] not in known:
        meant = nearest(str(location[-1]), known)
        raise Invalid(location, f"unknown key; {f'the nearest is {meant}' if meant else 'remove it'}")


def _event(name: str, value: object, warn: Warn) -> Event:
    for key in value if isinstance(value, dict) else ():
        _check_among(("on", name, str(key)), keys_of(name))
    event = convert_at(("on", name), {} if value is None else value, Event)
    for each in listed(event.types):
        if EVENTS[name] and each not in EVENTS[name]:  # GitHub adds types, so it is passed on
            meant = nearest(each, EVENTS[name])
            warn(("on", name, "types"), f"{each!r} is not a known type of this event; the nearest is {meant}")
    if name == "workflow_run" and not event.workflows:
        raise Invalid(("on", name), "without `workflows` this never fires; list the workflows to follow, by name")
    return event


def _labelled(name: str, event: Event, options: Options) -> Event:
    """`on.labels` is the `names` of every event that can have them."""
    if not options.labels or name not in TEXTS or "names" not in keys_of(name):
        return event
    if event.names:
        raise Invalid(("on", "labels"), f"{name} has `names`, which means the same; keep one")
    return replace(event, names=options.labels)


def _passed(name: str, value: Json | None) -> Json | None:
    ours = OURS.get(name, "").split()
    kept = {key: each for key, each in (value or {}).items() if key not in ours and each is not None}
    return {key: [each] if isinstance(each, str) else each for key, each in kept.items()} or None


def _cron(entry: Cron, number: int, workflow_id: str) -> Json:
    try:
        return {"cron": schedules.cron(entry.cron, workflow_id)} | (
            {"timezone": entry.timezone} if entry.timezone else {}
        )
    except ValueError as error:
        raise Invalid(("on", "schedule", number), str(error)) from None


def _status_places(setting: bool | StatusComment) -> list[str]:
    asked = StatusComment(setting, setting, setting) if isinstance(setting, bool) else setting
    places = {"issues": asked.issues, "pull-requests": asked.pull_requests, "discussions": asked.discussions}
    return [place for place, is_on in places.items() if is_on]


def _searches(options: Options) -> Iterator[Search]:
    for key, rule in (("skip-if-match", options.skip_if_match), ("skip-if-no-match", options.skip_if_no_match)):
        if rule is None:
            continue
        if isinstance(rule, str):
            rule = IfMatch(rule) if key == "skip-if-match" else IfNoMatch(rule)
        if "${{" in re.sub(_IN_QUERY, "", rule.query):
            allowed = "github.repository, github.repository_owner, github.workflow or the event's number"
            raise Invalid(("on", key), f"a query's expression may only be {allowed}")
        count = rule.max if isinstance(rule, IfMatch) else rule.min
        yield Search(rule.query.strip(), count, isinstance(rule, IfMatch), rule.scope is None)


def _stop_after(text: str | None) -> str | None:
    try:
        if text:
            schedules.deadline(text, "2000-01-01")
    except ValueError as error:
        raise Invalid(("on", "stop-after"), str(error)) from None
    return text


def _secrets(token: str | None) -> dict[str, str]:
    if token and not re.fullmatch(r"\$\{\{.+}}", token):
        raise Invalid(("on", "github-token"), "a token does not belong in the file; write ${{ secrets.NAME }}")
    return {"GH_AW_GITHUB_TOKEN": token} if token else {}


def _roles(roles: object) -> list[str]:
    return ["maintain" if each == "maintainer" else each for each in listed(roles)]
