"""Follows outputs on GitHub, with the caller's token, and tells the store what it finds. It writes nothing there."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sandboxd.errors import Refusal, explain
from sandboxd.feedback.asking import Asker, fetch, repository_key
from sandboxd.feedback.github import Reader
from sandboxd.feedback.judging import HIDING, OPEN_DAYS, PUSH, Case, judge
from sandboxd.feedback.replies import lessons_from, replies_to
from sandboxd.outputs import marks
from sandboxd.outputs.context import context_of
from sandboxd.outputs.github import TOKEN_VARIABLES, Failed, pause_from, token_from
from sandboxd.store.feedback_types import DAY, KEPT_DAYS, Finding, Output, Tally

MAX_FAILURES = 3  # in a row, that are not about one output. Then the fault is the token's, or GitHub's
_PLACE = re.compile(r"/([\w.-]+/[\w.-]+)/(issues|pull|discussions)/([0-9]+)(#?)")


class Step(NamedTuple):
    output: Output
    finding: Finding
    problem: str | None


def sync(daemon: Asker, environment: Mapping[str, str], repository: str | None, limit: int) -> Iterator[Step]:
    """At most `limit` outputs of each repository, those that are most due first."""
    context = context_of(environment, None)
    if not any(environment.get(name, "").strip() for name in TOKEN_VARIABLES):
        raise Refusal("there is no token to ask GitHub with; set GITHUB_TOKEN, for example to $(gh auth token)")
    known = {
        each.repository
        for each in fetch(daemon, "/v1/outcomes/tallies", list[Tally], days=KEPT_DAYS, repository=repository)
    }
    with ExitStack() as stack:
        reader = Reader(token_from(environment), context, pause_from(environment), stack)
        for each in sorted(known):
            if each == repository_key(context.server_url, "/".join(each.split("/")[-2:])):  # the token is this server's
                due = fetch(daemon, "/v1/outcomes", list[Output], repository=each, followed=1, limit=limit)
                yield from _follow(daemon, reader, context.server_url, due)


def _follow(daemon: Asker, reader: Reader, server_url: str, due: list[Output]) -> Iterator[Step]:
    failures = 0
    for output in due:
        try:
            finding, problem, failures = _look(reader, server_url, output), None, 0
        except Exception as error:  # also an answer of a form that GitHub does not describe
            # It goes to the back of the line, or it would hold up the others at every sync.
            finding = _as_before(output, is_final=time.time() > output.time + 2 * OPEN_DAYS * DAY)
            problem = str(error) if isinstance(error, Failed) else explain(error)
            failures += getattr(error, "status", None) not in (301, 403, 404)
        daemon.call("POST", "/v1/outcomes/findings", msgspec.to_builtins(finding))
        yield Step(output, finding, problem)
        if failures == MAX_FAILURES:
            return


def _look(reader: Reader, server_url: str, output: Output) -> Finding:
    try:
        post = reader.node(output.node)
    except Failed as failure:
        if failure.status != 404:
            raise
        return _gone(reader, output)
    if (output.type, post["__typename"]) == ("create_pull_request_review_comment", "PullRequestReview"):
        if not (line := next((each for each in post["comments"] if marks.has(each, marks.KEY, output.key)), None)):
            return _gone(reader, output)
        post = reader.node(line["id"])
    thread = reader.thread_of(post)
    is_merged = post is thread and thread.get("mergedAt") and output.type in ("create_pull_request", PUSH)
    reverted_at = reader.reverted_at(thread) if is_merged else None
    case = Case(output, post, thread, partial(reader.may_write, thread), reverted_at, time.time())
    replies = replies_to(case)
    # Another repository's maintainers judge what was written there, but have no say in this one's prompts.
    is_home = repository_key(server_url, thread["repository"]["nameWithOwner"]) == output.repository
    return replace(
        judge(case, bool(replies)), replies=[*lessons_from(case, replies, reader.revisions)] if is_home else None
    )


def _gone(reader: Reader, output: Output) -> Finding:
    """GitHub answers alike for what was deleted and for what the token may not see."""
    if not (place := _PLACE.search(output.url)) or not reader.client.find(f"/repos/{place[1]}"):
        raise Failed("the token cannot see its repository", 404)
    is_own_comment = place[4] and place[2] != "discussions" and output.type != HIDING
    is_comment_deleted = is_own_comment and reader.client.find(f"/repos/{place[1]}/issues/{place[3]}")
    finding = _as_before(output, is_final=True)
    if is_comment_deleted and output.verdict == "pending":
        finding = replace(finding, verdict="rejected", decided=time.time())
    return replace(finding, signals=[*output.signals[:19], "deleted"])


def _as_before(output: Output, is_final: bool) -> Finding:
    verdict = "ignored" if is_final and output.verdict == "pending" else output.verdict
    return Finding(key=output.key, verdict=verdict, signals=output.signals, decided=output.decided, is_final=is_final)
