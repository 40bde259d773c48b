"""What GitHub shows of a post and its thread. Each thing is read once in a sync."""

import re
from contextlib import ExitStack
from functools import cache

from sandboxd.feedback.judging import FOLLOWED_DAYS
from sandboxd.outputs import marks
from sandboxd.outputs.context import Context
from sandboxd.outputs.github import Client
from sandboxd.outputs.item import Json

RESERVE = 0.3  # of the token's hourly limits. A repository's jobs share them, and writing matters more
# These can lead to a project, a team or another repository, and GitHub then answers a job's token with an error.
_OPTIONAL = ("closer", "source", "requestedReviewer")
_REVERTS = re.compile(r"This reverts commit ([0-9a-f]{40,64})")

_WHO = "{ __typename login }"
_TEXT = f"__typename id body createdAt lastEditedAt author {_WHO} editor {_WHO}"
_REMARK = f"{_TEXT} url isMinimized minimizedReason"
_DONE = f"createdAt actor {_WHO}"
_MERGE = "body lastEditedAt mergedAt baseRefName"
_EVENTS = {
    "ClosedEvent": "closer { __typename }",
    "ReopenedEvent": "",
    "RenamedTitleEvent": "previousTitle",
    "LabeledEvent": "label { name }",
    "UnlabeledEvent": "label { name }",
    **dict.fromkeys(("AssignedEvent", "UnassignedEvent"), f"assignee {{ ... on Actor {_WHO} }}"),
}
_PULL_EVENTS = {
    "ReviewDismissedEvent": "review { id }",
    "CrossReferencedEvent": f"isCrossRepository source {{ ... on PullRequest {{ {_MERGE} }} }}",
    **dict.fromkeys(
        ("ReviewRequestedEvent", "ReviewRequestRemovedEvent"),
        f"requestedReviewer {{ ... on Actor {_WHO} ... on Team {{ slug }} }}",
    ),
}


def _page(field: str, nodes: str, arguments: str = "") -> str:
    # GitHub charges a point for each 100 lists that a query could return, and a job's token has 1,000 an hour.
    size = 50 if "pageInfo" in nodes else 100
    return f"{field}(first: {size}{arguments}) {{ pageInfo {{ hasNextPage }} nodes {{ {nodes} }} }}"


def _timeline(events: dict[str, str]) -> str:
    kinds = ", ".join(re.sub("(?<=.)(?=[A-Z])", "_", kind).upper() for kind in events)
    each = " ".join(f"... on {kind} {{ {_DONE} {fields} }}" for kind, fields in events.items())
    return _page("timelineItems", f"__typename {each}", f", itemTypes: [{kinds}]")


_REACTIONS = {"reactions": _page("reactions", f"content createdAt user {_WHO}")}
_LINES = _page("comments", f"{_REMARK} replyTo {{ id }}")
_REPLIES = _page("replies", _REMARK)
_COMMENTS = {"comments": _page("comments", _REMARK)}
_THREAD = f"{_TEXT} url number title closed closedAt repository {{ nameWithOwner }}"
# Each kind's own fields, and its lists, which may need more pages.
_KINDS: dict[str, tuple[str, dict[str, str]]] = {
    "Issue": (f"{_THREAD} stateReason", _REACTIONS | _COMMENTS | {"timelineItems": _timeline(_EVENTS)}),
    "PullRequest": (
        f"{_THREAD} mergedAt baseRefName mergeCommit {{ oid }}",
        _REACTIONS
        | _COMMENTS
        | {"timelineItems": _timeline(_EVENTS | _PULL_EVENTS)}
        | {"reviews": _page("reviews", f"{_REMARK} state {_LINES}")}
        | {"commits": _page("commits", "commit { oid message }")},
    ),
    "Discussion": (
        f"{_THREAD} closedAs: stateReason",
        _REACTIONS | {"comments": _page("comments", f"{_REMARK} {_REPLIES}")},
    ),
    "IssueComment": (f"{_REMARK} issue {{ id }} pull: pullRequest {{ id }}", _REACTIONS),
    "DiscussionComment": (f"{_REMARK} isAnswer discussion {{ id }}", _REACTIONS),
    "PullRequestReview": (f"{_REMARK} pullRequest {{ id }}", _REACTIONS | {"comments": _LINES}),
    "PullRequestReviewComment": (f"{_REMARK} pullRequest {{ id }} replyTo {{ id }}", _REACTIONS),
}
_NESTED = {("DiscussionComment", "replies"): _REPLIES}
_FRAGMENTS = (f"... on {kind} {{ {fields} {' '.join(lists.values())} }}" for kind, (fields, lists) in _KINDS.items())
_NODE = f"query($id: ID!) {{ node(id: $id) {{ {' '.join(_FRAGMENTS)} }} }}"
_REVISIONS = """query($id: ID!, $after: String) { node(id: $id) { ... on Comment {
  userContentEdits(first: 100, after: $after) { pageInfo { hasNextPage endCursor } nodes { editedAt diff } }
} } }"""


class Reader:
    """Its methods raise Failed."""

    def __init__(self, token: str, context: Context, pause: float, stack: ExitStack) -> None:
        self.client = Client(token, context, pause, stack, _OPTIONAL, RESERVE)
        self.node, self.revisions = cache(self._node), cache(self._revisions)
        self._permission, self._reverts = cache(self._ask_permission), cache(self._list_reverts)

    def thread_of(self, post: Json) -> Json:
        around = post.get("pull") or post.get("pullRequest") or post.get("issue") or post.get("discussion")
        return self.node(around["id"]) if around else post

    def may_write(self, thread: Json, who: Json | None) -> bool:
        """Not by `authorAssociation`: a member or a collaborator may have no more than read access. No bot counts."""
        if not who or who["__typename"] != "User" or who["login"].endswith("[bot]"):  # a reaction's is always a User
            return False
        return self._permission(thread["repository"]["nameWithOwner"], who["login"]) in ("admin", "write")

    def reverted_at(self, pull: Json) -> str | None:
        """By a merged pull request as GitHub's button makes it, or by a commit as `git revert` makes it."""
        repository, base = pull["repository"]["nameWithOwner"], pull["baseRefName"]
        reverts = re.compile(rf"(?im)^Reverts (?:{re.escape(repository)})?#{pull['number']}\b")
        for event in pull["timelineItems"]:
            other = {} if event.get("isCrossRepository") else event.get("source") or {}
            merged = other.get("mergedAt")
            # Whoever opened it can still rewrite its text after the merge.
            is_vouched_for = merged and merged >= max(pull["mergedAt"], other["lastEditedAt"] or "")
            if is_vouched_for and other["baseRefName"] == base and reverts.search(other["body"]):
                return str(merged)
        commits = [each["commit"] for each in pull["commits"]]
        ours = {each["oid"] for each in (pull["mergeCommit"], *commits) if each}
        ours -= {sha for each in commits for sha in _REVERTS.findall(each["message"])}  # before it was merged
        day = min(pull["mergedAt"], marks.time_in(-24 * (FOLLOWED_DAYS + 1)))[:10]  # one list serves most
        return min((time for sha, time in self._reverts(repository, base, day).items() if sha in ours), default=None)

    def _list_reverts(self, repository: str, branch: str, day: str) -> dict[str, str]:
        """When each commit was reverted."""
        path = f"/repos/{repository}/commits"
        if self.client.find(path, sha=branch, per_page=1) is None:  # the branch was deleted
            return {}
        commits = (each["commit"] for each in self.client.listing(path, sha=branch, since=f"{day}T00:00:00Z"))
        return {sha: each["committer"]["date"] for each in commits for sha in _REVERTS.findall(each["message"])}

    def _revisions(self, node_id: str) -> list[Json]:
        """Of an edited text, the first among them. Each `diff` is the whole text, or None if it was deleted."""
        return [*self.client.nodes(_REVISIONS, "node", "userContentEdits", id=node_id)]

    def _ask_permission(self, repository: str, login: str) -> str:
        return str((self.client.find(f"/repos/{repository}/collaborators/{login}/permission") or {}).get("permission"))

    def _node(self, node_id: str) -> Json:
        return self._whole(self.client.query(_NODE, id=node_id)["node"])

    def _whole(self, node: Json) -> Json:
        """With each list as a plain one, to its end: a stranger could fill its first page."""
        for field, value in node.items():
            if isinstance(value, dict) and "pageInfo" in value:
                found = value["nodes"]
                if value["pageInfo"]["hasNextPage"]:
                    kind = node["__typename"]
                    page = _NESTED.get((kind, field)) or _KINDS[kind][1][field]
                    page = page.replace("(", "(after: $after, ", 1).replace("hasNextPage", "hasNextPage endCursor", 1)
                    document = f"query($id: ID!, $after: String) {{ node(id: $id) {{ ... on {kind} {{ {page} }} }} }}"
                    found = self.client.nodes(document, "node", field, id=node["id"])
                node[field] = [self._whole(each) for each in found if each]
        return node
