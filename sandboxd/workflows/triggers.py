"""The key `on`: the events that Actions is given, and the checks that the first stage makes."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxd.policy.model import Invalid, Location, convert_at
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
    SlashCommand,
    StatusComment,
    any_of,
    json_schema,
    keys_of,
    quoted,
    spelled_out,
)

SCHEMA: Json = json_schema()

# The part of each event that has its text, and the permissions that write to where that is.
TEXTS = {
    "issues": ("issue", ["issues"]),
    "issue_comment": ("comment", ["issues", "pull-requests"]),
    "pull_request": ("pull_request", ["pull-requests"]),
    "pull_request_target": ("pull_request", ["pull-requests"]),
    "pull_request_review": ("review", ["pull-requests"]),
    "pull_request_review_comment": ("comment", ["pull-requests"]),
    "discussion": ("discussion", ["discussions"]),
    "discussion_comment": ("comment", ["discussions"]),
}
_COMMAND_EVENTS = "issues issue_comment pull_request pull_request_review_comment discussion discussion_comment".split()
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


class Way(Struct, frozen=True):
    """In which an event can start the workflow. One event may have several."""

    event: str
    types: list[str]  # none for Actions' default
    conditions: list[str]
    kind: Literal["event", "slash", "label"] = "event"
    names: list[str] = []  # of commands, or of labels
    writes: list[str] = []  # the permissions that reach its issue, pull request or discussion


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
    ways = [_way(name, event, narrowed.get(name)) for name, event in given.items()]
    commands = [*_slash_ways(options, workflow_id, warn), *_label_ways(options, workflow_id, warn)]
    for way in commands:
        _listen(events, way)
    if "workflow_call" in given:  # such a run has its caller's event
        ways += [_way(name, Event()) for name in (*PULL_EVENTS, "workflow_run") if name not in events]
    ways = _told_apart([*ways, *commands], options)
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
        filter=_filter(ways),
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


def _check_among(location: Location, known: Iterable[str]) -> None:
    if advice := _UNSUPPORTED.get(str(location[-1])):
        raise Invalid(location, f"this is not supported; {advice}")
    if location[-1] not in (known := [*known]):
        nearest = difflib.get_close_matches(str(location[-1])[:80], known, 1, 0)
        raise Invalid(location, f"unknown key; {f'the nearest is {nearest[0]}' if nearest else 'remove it'}")


def _event(name: str, value: object, warn: Warn) -> Event:
    for key in value if isinstance(value, dict) else ():
        _check_among(("on", name, str(key)), keys_of(name))
    event = convert_at(("on", name), {} if value is None else value, Event)
    for each in listed(event.types):
        if EVENTS[name] and each not in EVENTS[name]:  # GitHub adds types, so it is passed on
            nearest = difflib.get_close_matches(each, EVENTS[name], 1, 0)[0]
            warn(("on", name, "types"), f"{each!r} is not a known type of this event; the nearest is {nearest}")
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


def _is_among(path: str, values: Iterable[str]) -> str:
    return any_of([f"github.{path} == {quoted(each)}" for each in values])


def _way(name: str, event: Event, narrowed: str | None = None) -> Way:
    conditions, types = [narrowed] if narrowed else [], listed(event.types)
    if name in PULL_EVENTS and "*" not in (forks := listed(event.forks)):
        head = "github.event.pull_request.head.repo.full_name"
        conditions.append(any_of([f"{head} == github.repository", *(_fork(name, head, each) for each in forks)]))
    if name == "workflow_run":  # `branches` would also match a fork's branch of that name
        conditions.append("github.event.workflow_run.head_repository.full_name == github.repository")
    if event.draft is not None:
        conditions.append(f"{'' if event.draft else '!'}github.event.pull_request.draft")
    if event.conclusion:
        conditions.append(_is_among("event.workflow_run.conclusion", listed(event.conclusion)))
    if event.state:
        conditions.append(_is_among("event.deployment_status.state", listed(event.state)))
    if labels := listed(event.names) if name in TEXTS else []:
        is_named = _is_among("event.label.name", labels)
        only_labels = types and {*types} <= {"labeled", "unlabeled"}
        conditions.append(is_named if only_labels else f"(!endsWith(github.event.action, 'labeled') || {is_named})")
    return Way(name, types, conditions, names=labels, writes=TEXTS[name][1] if name in TEXTS else [])


def _fork(event: str, head: str, pattern: str) -> str:
    if not re.fullmatch(r"[\w.-]+/([\w.-]+|[\w.-]*\*)|\*/[\w.-]+", pattern, re.ASCII):
        raise Invalid(("on", event, "forks"), f"{pattern[:60]!r} is not OWNER/NAME, OWNER/*, */NAME or *")
    if "*" not in pattern:
        return f"{head} == {quoted(pattern)}"
    return f"{'startsWith' if pattern.endswith('*') else 'endsWith'}({head}, {quoted(pattern.strip('*'))})"


def _check_strategy(key: str, strategy: str | None, warn: Warn) -> None:
    if strategy == "centralized":
        warn(("on", key, "strategy"), "ignored: the workflow listens for its command itself")


def _slash_ways(options: Options, workflow_id: str, warn: Warn) -> Iterator[Way]:
    if (command := options.slash_command) is None:
        return
    command = command if isinstance(command, SlashCommand) else SlashCommand(command)
    _check_strategy("slash_command", command.strategy, warn)
    names = [each.removeprefix("/") for each in listed(command.name or workflow_id)]
    for name in names:
        if not re.fullmatch(r"\w[\w.:-]*", name):
            raise Invalid(("on", "slash_command"), f"{name[:60]!r} is not one word; use letters, digits and hyphens")
    places = listed(command.events)
    for event in _COMMAND_EVENTS:
        part, writes = TEXTS[event]
        conditions = _way(event, Event()).conditions
        on_pulls = event == "issue_comment" and "pull_request_comment" in places
        if "*" not in places and event not in places and not on_pulls:
            continue
        if "*" not in places and event == "issue_comment" and on_pulls != (event in places):
            conditions.append(f"{'' if on_pulls else '!'}github.event.issue.pull_request")
            writes = ["pull-requests" if on_pulls else "issues"]
        conditions.append(any_of([f"startsWith(github.event.{part}.body, {quoted(f'/{n}')})" for n in names]))
        types = ["opened", "edited", "reopened"] if event in ("issues", "pull_request") else ["created", "edited"]
        yield Way(event, types, conditions, "slash", names, writes)


def _label_ways(options: Options, workflow_id: str, warn: Warn) -> Iterator[Way]:
    if (command := options.label_command) is None:
        return
    command = command if isinstance(command, LabelCommand) else LabelCommand(command)
    _check_strategy("label_command", command.strategy, warn)
    names = [*listed(command.name), *listed(command.names)] or [workflow_id]
    for event in ("issues", "pull_request", "discussion"):
        if {"*", event} & {*listed(command.events)}:
            yield replace(_way(event, Event(types="labeled", names=names)), kind="label")


def _usual_types(event: str) -> list[str]:
    return ["opened", "synchronize", "reopened"] if event == "pull_request" else EVENTS[event]


def _listen(events: Json, way: Way) -> None:
    """For a command, beside whatever else the event is used for."""
    given = events.get(way.event, {"types": []}) or {}
    if narrowing := given.keys() - {"types"}:
        problem = "this would also limit the command; leave the event out of the command's `events`"
        raise Invalid(("on", way.event, min(narrowing)), problem)
    events[way.event] = {"types": [*dict.fromkeys([*given.get("types", _usual_types(way.event)), *way.types])]}


def _told_apart(ways: list[Way], options: Options) -> list[Way]:
    """Where ways share an event, Actions delivers the types of them all."""
    skipped = options.skip_author_associations or {}
    for event in skipped:
        _check_among(("on", "skip-author-associations", event), TEXTS)

    def narrowed(way: Way) -> Way:
        more = []
        if sum(each.event == way.event for each in ways) > 1:
            more.append(_is_among("event.action", way.types or _usual_types(way.event)))
        for each in listed(skipped.get(way.event)):
            more.append(f"github.event.{TEXTS[way.event][0]}.author_association != {quoted(each.upper())}")
        return replace(way, conditions=[*more, *way.conditions])

    return [*map(narrowed, ways)]


def _filter(ways: list[Way]) -> str | None:
    by_event: dict[str, list[str]] = {}
    for way in ways:
        by_event.setdefault(way.event, []).append(" && ".join(way.conditions))
    parts = [any_of([f"github.event_name != '{event}'", *each]) for event, each in by_event.items() if all(each)]
    return " && ".join(parts) or None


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
