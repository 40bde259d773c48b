"""The job that outputs belong to, as GitHub Actions describes it."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from sandboxd.errors import Refusal, explain
from sandboxd.policy.github import addresses

MAX_EVENT_BYTES = 26 << 20  # GitHub's own limit is 25 MB

Subject = Literal["issue", "pull_request", "discussion"]


class Trigger(Struct, frozen=True):
    """With no subject, an event that is about none, such as a schedule."""

    subject: Subject | None = None
    number: int | None = None
    author: str | None = None
    tag: str | None = None  # of a release


class Context(Struct, frozen=True, kw_only=True):
    server_url: str
    api_url: str
    graphql_url: str
    repository: str | None = None
    workflow_id: str = "sandboxd"  # the same for each of its runs
    workflow_name: str = "sandboxd"
    workflow_path: str | None = None
    tracker_id: str | None = None  # the author's own name for what the workflow writes
    run_id: str | None = None
    event: str | None = None
    actor: str | None = None
    ref: str | None = None
    sha: str | None = None
    trigger: Trigger | None = None  # None if there is no event to say

    @property
    def run_url(self) -> str | None:
        return self.repository and self.run_id and f"{self.server_url}/{self.repository}/actions/runs/{self.run_id}"


def context_of(environment: Mapping[str, str], trigger: Trigger | None) -> Context:
    def given(name: str) -> str | None:
        return environment.get(f"GITHUB_{name}") or None

    server, api, graphql = addresses(environment)
    path = (given("WORKFLOW_REF") or "").partition("@")[0].split("/", 2)[-1] or None
    name = given("WORKFLOW") or "sandboxd"
    return Context(
        server_url=server,
        api_url=api,
        graphql_url=graphql,
        repository=given("REPOSITORY"),
        workflow_id=os.path.splitext(os.path.basename(path))[0].removesuffix(".lock") if path else name,
        workflow_name=name,
        workflow_path=path,
        run_id=given("RUN_ID"),
        event=given("EVENT_NAME"),
        actor=given("ACTOR"),
        ref=given("REF"),
        sha=given("SHA"),
        trigger=trigger,
    )


class _User(Struct):
    login: str


class _Thread(Struct):
    number: int
    user: _User | None = None
    pull_request: Any = None


class _Release(Struct):
    tag_name: str


class _Event(Struct):
    issue: _Thread | None = None
    pull_request: _Thread | None = None
    discussion: _Thread | None = None
    release: _Release | None = None


def read_trigger(environment: Mapping[str, str]) -> Trigger | None:
    if not (path := environment.get("GITHUB_EVENT_PATH")):
        return None
    try:
        with open(path, encoding="utf-8-sig") as file:
            event = msgspec.json.decode(file.read(MAX_EVENT_BYTES), type=_Event)
    except OSError as error:
        raise Refusal(f"cannot read GITHUB_EVENT_PATH: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"GITHUB_EVENT_PATH: {path} is not an event's JSON in UTF-8: {error}") from None
    if not (thread := event.pull_request or event.issue or event.discussion):
        return Trigger(tag=event.release.tag_name if event.release else None)
    is_pull = event.pull_request or thread.pull_request is not None  # a comment's event calls it an issue
    subject: Subject = "pull_request" if is_pull else "issue" if event.issue else "discussion"
    return Trigger(subject, thread.number, thread.user.login if thread.user else None)
