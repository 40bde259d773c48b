"""A commit status that repositories can require: whoever asked an agent for a change is no second pair of eyes.

A requester can edit the body and rewrite the commits, but not GitHub's record of what each force push replaced.
So the commits of every head that a pull request has had are read, and what they say can only ask for more.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from githubkit import GitHub
from githubkit.exception import GitHubException, RequestFailed

from sandboxd.errors import Refusal
from sandboxd.outputs.context import Context, context_of, read_trigger
from sandboxd.outputs.item import Json

STATUS = "sandboxd/approvals"
_PAGE = 100
_NO_VERDICT = ("COMMENTED", "PENDING")
_FORCE_PUSHES = """
query($owner: String!, $name: String!, $number: Int!, $after: String) {
  repository(owner: $owner, name: $name) {
    pullRequest(number: $number) {
      timelineItems(itemTypes: [HEAD_REF_FORCE_PUSHED_EVENT], first: 100, after: $after) {
        nodes { ... on HeadRefForcePushedEvent { beforeCommit { oid } } }
        pageInfo { hasNextPage endCursor }
      }
    }
  }
}
"""


def check(environment: Mapping[str, str], pull_number: int | None, required: int) -> tuple[bool, str]:
    """Posts the status, and returns whether it passed and why. With no number, the event's. Raises Refusal."""
    context = context_of(environment, None if pull_number else read_trigger(environment))
    if context.trigger and context.trigger.subject == "pull_request":
        pull_number = context.trigger.number
    if not pull_number:
        raise Refusal("this job is not about a pull request; give its number")
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", context.repository or ""):
        raise Refusal("set GITHUB_REPOSITORY to OWNER/NAME")
    token = (environment.get("GITHUB_TOKEN") or environment.get("GH_TOKEN") or "").strip()
    if not re.fullmatch("[!-~]+", token):
        raise Refusal("set GITHUB_TOKEN to a token that can read contents and pull requests, and write statuses")
    try:
        with GitHub(token, base_url=context.api_url, http_cache=False, timeout=30) as github:
            return _post_status(_Repository(github, context), pull_number, required)
    except RequestFailed as error:
        raise Refusal(
            f"GitHub answered {error.response.status_code} to {error.request.method} {error.request.url.path}; check "
            "the number, and that the token has `contents: read`, `pull-requests: read` and `statuses: write`"
        ) from None
    except (GitHubException, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"no usable answer from {context.api_url} ({type(error).__name__}); try again") from None


class _Repository:
    def __init__(self, github: GitHub[Any], context: Context) -> None:
        self._github, self._context = github, context
        self.name = context.repository or ""

    def get(self, path: str, **query: int) -> Any:
        return self._github.request("GET", f"/repos/{self.name}/{path}", params=query).json()

    def each(self, path: str, key: str | None = None) -> Iterator[Json]:
        for page in itertools.count(1):
            answer = self.get(path, per_page=_PAGE, page=page)
            yield from (entries := answer[key] if key else answer)
            if len(entries) < _PAGE:
                return

    def post(self, commit: str, state: str, description: str) -> None:
        status = {"context": STATUS, "state": state, "description": description[:140]}  # GitHub's limit
        link = {"target_url": self._context.run_url} if self._context.run_url else {}
        self._github.request("POST", f"/repos/{self.name}/statuses/{commit}", json=status | link)

    def former_heads(self, number: int) -> Iterator[str | None]:
        """None for one that GitHub no longer has."""
        owner, name = self.name.split("/")
        variables: Json = {"owner": owner, "name": name, "number": number}
        while True:
            query = {"query": _FORCE_PUSHES, "variables": variables}
            answer = self._github.request("POST", self._context.graphql_url, json=query).json()
            if answer.get("errors"):
                raise Refusal(f"GitHub does not list the force pushes to #{number}: {answer['errors'][0]['message']}")
            events = answer["data"]["repository"]["pullRequest"]["timelineItems"]
            yield from (each["beforeCommit"] and each["beforeCommit"]["oid"] for each in events["nodes"])
            if not events["pageInfo"]["hasNextPage"]:
                return
            variables["after"] = events["pageInfo"]["endCursor"]

    def messages(self, base: str, head: str) -> list[str]:
        """The pull request's own list ends at 250 commits."""
        return [each["commit"]["message"] for each in self.each(f"compare/{base}...{head}", "commits")]

    def may_write(self, login: str) -> bool:
        found = _unless_absent(self.get, f"collaborators/{login}/permission")
        return bool(found and found["permission"] in ("admin", "write"))


def _unless_absent(read: Callable[..., Any], *arguments: str) -> Any:
    try:
        return read(*arguments)
    except RequestFailed as error:
        if error.response.status_code != 404:
            raise
        return None


@dataclass
class _Origin:
    is_agents: bool
    is_unattributed: bool = False
    logins: set[str] = field(default_factory=set)
    ids: set[int] = field(default_factory=set)  # which outlast a change of login

    def note(self, message: str) -> None:
        if not re.search("(?im)^Sandboxd-(Requester|Run):", message):
            return
        logins = {each.lower() for each in re.findall(r"(?im)^Sandboxd-Requester: *(\S+)", message)}
        self.is_agents = True
        self.is_unattributed |= not logins or any(each == "none" or each.endswith("[bot]") for each in logins)
        self.logins |= logins - {"none"}
        authors = re.findall(r"(?im)^Co-authored-by: (\S+) <([0-9]{1,20})\+", message)
        self.ids |= {int(number) for login, number in authors if login.lower() in logins}


def _post_status(repository: _Repository, number: int, required: int) -> tuple[bool, str]:
    pull = repository.get(f"pulls/{number}")
    head = pull["head"]["sha"]
    repository.post(head, "pending", "Counting approvals")  # so that no failure below leaves an old success
    passed, reason = _judge(repository, pull, required)
    # A status belongs to a commit, so a second pull request with this head must not earn it for the first.
    for other in repository.each(f"commits/{head}/pulls"):
        is_ours = other["base"]["repo"]["id"] == pull["base"]["repo"]["id"]
        if (
            passed
            and is_ours
            and other["number"] != number
            and (other["state"], other["head"]["sha"]) == ("open", head)
        ):
            passed, why = _judge(repository, other, required)
            reason = reason if passed else f"#{other['number']} has the same head: {why}"
    repository.post(head, "success" if passed else "failure", reason)
    return passed, reason


def _judge(repository: _Repository, pull: Json, required: int) -> tuple[bool, str]:
    origin = _origin(repository, pull)
    if not origin.is_agents:
        return True, "No commit is an agent's"
    approvers = [
        user
        for user in _approvers(repository, pull)
        if user["login"].lower() not in origin.logins and user["id"] not in origin.ids
        if user["type"] == "User" and repository.may_write(user["login"])
    ]
    needed = required + origin.is_unattributed
    notes = [f"{len(approvers)} of {needed} approvals of this commit"]
    notes += ["one is extra, since it is attributed to nobody"] * origin.is_unattributed
    notes += [f"requesters do not count: {', '.join(sorted(origin.logins))}"] * bool(origin.logins)
    return len(approvers) >= needed, "; ".join(notes)


def _origin(repository: _Repository, pull: Json) -> _Origin:
    origin = _Origin(pull["head"]["ref"].startswith("sandboxd/") or "<!-- gh-aw-workflow-id:" in (pull["body"] or ""))
    base, messages = pull["base"]["sha"], repository.messages(pull["base"]["sha"], pull["head"]["sha"])
    for head in {*repository.former_heads(pull["number"])}:
        # GitHub cannot compare a head that it has dropped, or that shares no history with the base.
        former = head and _unless_absent(repository.messages, base, head)
        origin.is_unattributed |= former is None
        messages += former or ()
    for message in messages:
        origin.note(message)
    origin.is_unattributed |= not origin.logins
    return origin


def _approvers(repository: _Repository, pull: Json) -> list[Json]:
    """As on GitHub, a mere comment leaves its author's last verdict standing."""
    reviews = repository.each(f"pulls/{pull['number']}/reviews")  # oldest first
    latest = {each["user"]["id"]: each for each in reviews if each["user"] and each["state"] not in _NO_VERDICT}
    wanted = ("APPROVED", pull["head"]["sha"])
    return [each["user"] for each in latest.values() if (each["state"], each["commit_id"]) == wanted]
