"""The ways in which an event can start a workflow, each with its conditions as expressions of Actions."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from sandboxd.policy.model import Invalid
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.trigger_keys import (
    EVENTS,
    PULL_EVENTS,
    Event,
    LabelCommand,
    Options,
    SlashCommand,
    any_of,
    quoted,
)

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


class Way(Struct, frozen=True):
    """In which an event can start the workflow. One event may have several."""

    event: str
    types: list[str]  # none for Actions' default
    conditions: list[str]
    kind: Literal["event", "slash", "label"] = "event"
    names: list[str] = []  # of commands, or of labels
    writes: list[str] = []  # the permissions that reach its issue, pull request or discussion


def _is_among(path: str, values: Iterable[str]) -> str:
    return any_of([f"github.{path} == {quoted(each)}" for each in values])


def way_of(name: str, event: Event, narrowed: str | None = None) -> Way:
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


def slash_ways(options: Options, workflow_id: str, warn: Warn) -> Iterator[Way]:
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
        conditions = way_of(event, Event()).conditions
        on_pulls = event == "issue_comment" and "pull_request_comment" in places
        if "*" not in places and event not in places and not on_pulls:
            continue
        if "*" not in places and event == "issue_comment" and on_pulls != (event in places):
            conditions.append(f"{'' if on_pulls else '!'}github.event.issue.pull_request")
            writes = ["pull-requests" if on_pulls else "issues"]
        conditions.append(any_of([f"startsWith(github.event.{part}.body, {quoted(f'/{n}')})" for n in names]))
        types = ["opened", "edited", "reopened"] if event in ("issues", "pull_request") else ["created", "edited"]
        yield Way(event, types, conditions, "slash", names, writes)


def label_ways(options: Options, workflow_id: str, warn: Warn) -> Iterator[Way]:
    if (command := options.label_command) is None:
        return
    command = command if isinstance(command, LabelCommand) else LabelCommand(command)
    _check_strategy("label_command", command.strategy, warn)
    names = [*listed(command.name), *listed(command.names)] or [workflow_id]
    for event in ("issues", "pull_request", "discussion"):
        if {"*", event} & {*listed(command.events)}:
            yield replace(way_of(event, Event(types="labeled", names=names)), kind="label")


def _usual_types(event: str) -> list[str]:
    return ["opened", "synchronize", "reopened"] if event == "pull_request" else EVENTS[event]


def listen(events: Json, way: Way) -> None:
    """For a command, beside whatever else the event is used for."""
    given = events.get(way.event, {"types": []}) or {}
    if narrowing := given.keys() - {"types"}:
        problem = "this would also limit the command; leave the event out of the command's `events`"
        raise Invalid(("on", way.event, min(narrowing)), problem)
    events[way.event] = {"types": [*dict.fromkeys([*given.get("types", _usual_types(way.event)), *way.types])]}


def told_apart(ways: list[Way], options: Options) -> list[Way]:
    """Where ways share an event, Actions delivers the types of them all."""
    skipped = options.skip_author_associations or {}

    def narrowed(way: Way) -> Way:
        more = []
        if sum(each.event == way.event for each in ways) > 1:
            more.append(_is_among("event.action", way.types or _usual_types(way.event)))
        for each in listed(skipped.get(way.event)):
            more.append(f"github.event.{TEXTS[way.event][0]}.author_association != {quoted(each.upper())}")
        return replace(way, conditions=[*more, *way.conditions])

    return [*map(narrowed, ways)]


def filter_of(ways: list[Way]) -> str | None:
    by_event: dict[str, list[str]] = {}
    for way in ways:
        by_event.setdefault(way.event, []).append(" && ".join(way.conditions))
    parts = [any_of([f"github.event_name != '{event}'", *each]) for event, each in by_event.items() if all(each)]
    return " && ".join(parts) or None
