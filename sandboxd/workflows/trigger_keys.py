"""What may be written under `on`: the events, and each key as a type."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from sandboxd.policy.model import Invalid
from sandboxd.policy.values import Strict
from sandboxd.workflows.basics import Json
from sandboxd.workflows.keys import names_of

_THREAD = "edited labeled unlabeled locked unlocked closed reopened"
_ISSUE = f"opened {_THREAD} assigned unassigned milestoned demilestoned"
_PULL = f"""{_ISSUE} synchronize converted_to_draft ready_for_review review_requested review_request_removed
    enqueued dequeued auto_merge_enabled auto_merge_disabled"""
_POST = "created edited deleted"
# Each event of Actions, with its activity types.
EVENTS = {
    name: types.split()
    for name, types in {
        **dict.fromkeys("create delete deployment deployment_status fork gollum page_build public push".split(), ""),
        **dict.fromkeys(
            "repository_dispatch schedule status workflow_call workflow_dispatch image_version".split(), ""
        ),
        **dict.fromkeys("branch_protection_rule discussion_comment issue_comment label".split(), _POST),
        "check_run": "created rerequested completed requested_action",
        "check_suite": "completed",
        "discussion": f"created deleted {_THREAD} transferred pinned unpinned category_changed answered unanswered",
        "issues": f"{_ISSUE} deleted transferred pinned unpinned typed untyped",
        "merge_group": "checks_requested",
        "milestone": f"{_POST} closed opened",
        "pull_request": _PULL,
        "pull_request_review": "submitted edited dismissed",
        "pull_request_review_comment": _POST,
        "pull_request_target": _PULL,
        "registry_package": "published updated",
        "release": f"{_POST} published unpublished prereleased released",
        "watch": "started",
        "workflow_run": "completed requested in_progress",
    }.items()
}
PULL_EVENTS = tuple(name for name in EVENTS if name.startswith("pull_request"))
_REFS = "branches branches-ignore"
# Beside `types`, the keys of an event that Actions reads, and those that we do.
PASSED = {
    "push": f"{_REFS} tags tags-ignore paths paths-ignore",
    **dict.fromkeys(("pull_request", "pull_request_target"), f"{_REFS} paths paths-ignore"),
    "merge_group": _REFS,
    "workflow_run": f"{_REFS} workflows",
    "workflow_dispatch": "inputs",
    "workflow_call": "inputs outputs secrets",
    "image_version": "names versions",
}
OURS = {
    **dict.fromkeys(PULL_EVENTS, "forks draft"),
    **dict.fromkeys(("pull_request", "pull_request_target"), "forks draft names"),
    "issues": "names lock-for-agent",
    "issue_comment": "lock-for-agent",
    "discussion": "names",
    "workflow_run": "conclusion",
    "deployment_status": "state",
}

_FEW = Meta(min_length=1, max_length=100)
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Names = Name | Annotated[list[Name], _FEW]
_Count = Annotated[int, Meta(ge=1, le=1_000_000)]
_Query = Annotated[str, Meta(min_length=1, max_length=1000)]
_Role = Literal["admin", "maintainer", "maintain", "write", "triage", "read", "all"]
_Place = Literal[
    "*", "issues", "issue_comment", "pull_request", "pull_request_comment", "pull_request_review_comment",
    "discussion", "discussion_comment",
]  # fmt: skip
_Labelled = Literal["*", "issues", "pull_request", "discussion"]
_Conclusion = Literal[
    "success", "failure", "cancelled", "skipped", "timed_out", "action_required", "neutral", "stale", "startup_failure"
]
_State = Literal["error", "failure", "pending", "success", "inactive", "in_progress", "queued", "waiting"]
_Reaction = Literal["+1", "-1", "laugh", "confused", "heart", "hooray", "rocket", "eyes", "none"]


class Event(Strict, frozen=True):
    types: Names | None = None
    branches: Names | None = None
    branches_ignore: Names | None = None
    tags: Names | None = None
    tags_ignore: Names | None = None
    paths: Names | None = None
    paths_ignore: Names | None = None
    workflows: Names | None = None
    versions: Names | None = None
    inputs: dict[str, Json | None] | None = None
    outputs: dict[str, Json] | None = None
    secrets: dict[str, Json | None] | None = None
    forks: Name | Annotated[list[Name], Meta(max_length=100)] | None = None
    draft: bool | None = None
    names: Names | None = None
    lock_for_agent: bool = False
    conclusion: _Conclusion | Annotated[list[_Conclusion], _FEW] | None = None
    state: _State | Annotated[list[_State], _FEW] | None = None


class Cron(Strict, frozen=True):
    cron: Name
    timezone: Name | None = None


class SlashCommand(Strict, frozen=True):
    name: Names | None = None
    events: _Place | Annotated[list[_Place], _FEW] = "*"
    strategy: Literal["inline", "centralized", "decentralized"] | None = None
    placeholder: str | None = None  # for gh-aw's own footer


class LabelCommand(Strict, frozen=True):
    name: Names | None = None
    names: Names | None = None
    events: _Labelled | Annotated[list[_Labelled], _FEW] = "*"
    remove_label: bool = field(default=True, name="remove_label")
    strategy: Literal["inline", "centralized", "decentralized"] | None = None


class IfMatch(Strict, frozen=True):
    query: _Query
    max: _Count = 1
    scope: Literal["none"] | None = None


class IfNoMatch(Strict, frozen=True):
    query: _Query
    min: _Count = 1
    scope: Literal["none"] | None = None


class StatusComment(Strict, frozen=True):
    issues: bool = True
    pull_requests: bool = True
    discussions: bool = True


class Options(Strict, frozen=True):
    """The keys that Actions does not have, and `schedule`, which we widen."""

    schedule: Name | Annotated[list[Cron | Name], _FEW] | None = None
    slash_command: Names | SlashCommand | None = field(default=None, name="slash_command")
    label_command: Names | LabelCommand | None = field(default=None, name="label_command")
    reaction: _Reaction | None = None
    status_comment: bool | StatusComment | None = None
    labels: Names | None = None
    needs: Names | None = None
    roles: _Role | Annotated[list[_Role], _FEW] | None = None
    skip_roles: _Role | Annotated[list[_Role], Meta(max_length=100)] | None = None
    bots: Name | Annotated[list[Name], Meta(max_length=100)] | None = None
    skip_bots: Name | Annotated[list[Name], Meta(max_length=100)] | None = None
    skip_author_associations: dict[str, Names] | None = None
    skip_if_match: _Query | IfMatch | None = None
    skip_if_no_match: _Query | IfNoMatch | None = None
    stop_after: Name | None = None
    manual_approval: Name | None = None
    github_token: _Query | None = None
    steps: Annotated[list[Json], Meta(max_length=100)] | None = None
    permissions: dict[str, Literal["read", "write", "none"]] | None = None


IGNORED = {
    "stale-check": "a stale lock is always refused",
    "report-blocked-version": "nothing checks for updates",
}
OPTIONS = names_of(Options)


def quoted(text: str) -> str:
    """As a literal of an expression."""
    if re.search(r"\{\{|\}\}|[\0-\x1f]", text):
        raise Invalid(("on",), f"{text[:60]!r} holds an expression or a control character; write a plain name")
    return "'{}'".format(text.replace("'", "''"))


def any_of(conditions: list[str]) -> str:
    return f"({' || '.join(conditions)})" if len(conditions) > 1 else conditions[0]


def keys_of(event: str) -> list[str]:
    has_types = bool(EVENTS[event]) or event == "repository_dispatch"
    return ["types"] * has_types + f"{PASSED.get(event, '')} {OURS.get(event, '')}".split()
