"""Discussions, which only GraphQL has. They are read under the names that REST gives to an issue's fields."""

import itertools
from collections.abc import Iterator

from sandboxd.outputs import marks
from sandboxd.outputs.applying import issues, text
from sandboxd.outputs.applying.task import Task, absent
from sandboxd.outputs.github import Client
from sandboxd.outputs.item import Json, Rejected

_POST = "node_id: id html_url: url body created_at: createdAt viewerDidAuthor"
_DISCUSSION = f"{_POST} number title closed_at: closedAt"
_MORE = "pageInfo { hasNextPage endCursor }"
_CATEGORY = "id name slug"


def _in_repository(selection: str, variables: str = "") -> str:
    repository = f"repository(owner: $owner, name: $name) {{ {selection} }}"
    return f"query($owner: String!, $name: String!{variables}) {{ {repository} }}"


def _names(repo: str) -> Json:
    return dict(zip(("owner", "name"), repo.split("/", 1), strict=True))


def newest(client: Client, repo: str, states: list[str] | None = None) -> Iterator[Json]:
    page = "first: 100, after: $after, states: $states, orderBy: {field: CREATED_AT, direction: DESC}"
    selection = f"discussions({page}) {{ {_MORE} nodes {{ {_DISCUSSION} }} }}"
    document = _in_repository(selection, ", $after: String, $states: [DiscussionState!]")
    return client.nodes(document, "repository", "discussions", **_names(repo), states=states or ["OPEN", "CLOSED"])


def read(task: Task, number: int) -> Json:
    details = f"{_DISCUSSION} category {{ {_CATEGORY} }} labels(first: 100) {{ nodes {{ name }} }}"
    document = _in_repository(f"discussion(number: $number) {{ {details} }}", ", $number: Int!")
    if not (found := task.client.query(document, **_names(task.repo), number=number)["repository"]["discussion"]):
        raise Rejected(f"{task.repo} has no discussion #{number}")
    return dict(found, labels=found["labels"]["nodes"])


def _under(task: Task, node_id: str, kind: str, field: str) -> list[Json]:
    connection = f"{field}(first: 100, after: $after) {{ {_MORE} nodes {{ {_POST} }} }}"
    document = f"query($id: ID!, $after: String) {{ node(id: $id) {{ ... on {kind} {{ {connection} }} }} }}"
    return [*task.client.nodes(document, "node", field, id=node_id)]


def comments(task: Task, discussion: Json) -> list[Json]:
    """Those beside which the item's own would stand."""
    if not (answered := task.fields.get("reply_to_id")):
        return _under(task, discussion["node_id"], "Discussion", "comments")
    document = "query($id: ID!) { node(id: $id) { ... on DiscussionComment { discussion { id } replyTo { id } } } }"
    found = task.client.query(document, id=answered)["node"] or {}
    if found.get("discussion") != {"id": discussion["node_id"]}:
        raise Rejected(f"reply_to_id: it is not a comment in #{discussion['number']}")
    task.fields["reply_to_id"] = found["replyTo"]["id"] if found["replyTo"] else answered  # threads are one deep
    return _under(task, task.fields["reply_to_id"], "DiscussionComment", "replies")


def comment(task: Task, discussion: Json, known: list[Json]) -> Json:
    given = {"discussionId": discussion["node_id"], "body": text.body(task, task.fields["body"])}
    given |= {"replyToId": task.fields["reply_to_id"]} if "reply_to_id" in task.fields else {}
    return task.earlier(known) or dict(task.mutate("addDiscussionComment", given, f"comment {{ {_POST} }}")["comment"])


def _is(category: Json, name: str) -> bool:
    return name == category["id"] or name.lower() in (category["name"].lower(), category["slug"])


def create_discussion(task: Task) -> Json:
    if not task.repository.get("has_discussions"):
        return _as_an_issue(task)
    since = marks.time_in(-24 * issues.RERUN_DAYS)
    recent = [*itertools.takewhile(lambda each: each["created_at"] >= since, newest(task.client, task.repo))]
    new = task.earlier(recent) or _start(task)
    task.name(new, "discussion")
    _label(task, new)
    if task.options.close_older_discussions:
        known = {each["number"]: each for each in (*recent, *newest(task.client, task.repo, ["OPEN"]))}
        for older in issues.to_close(task, known.values(), new):
            task.mutate("closeDiscussion", {"discussionId": older["node_id"], "reason": "OUTDATED"})
    return new


def _as_an_issue(task: Task) -> Json:
    if not task.options.fallback_to_issue:
        raise Rejected(f"{task.repo} has no discussions; turn them on, or set `fallback-to-issue`")
    task.item.notes.append("the repository has no discussions, so it is an issue")
    issue = issues.open_issue(task, text.title(task), task.fields["body"], "discussion")
    if task.options.close_older_discussions:
        issues.close_older(task, issue, "discussion")
    return issue


def _start(task: Task) -> Json:
    document = _in_repository(f"discussionCategories(first: 100) {{ nodes {{ {_CATEGORY} }} }}")
    categories = task.client.query(document, **_names(task.repo))["repository"]["discussionCategories"]["nodes"]
    wanted = task.fields.get("category")
    if not (fitting := [each for each in categories if not wanted or _is(each, wanted)]):
        raise Rejected(f"category: choose from {', '.join(each['name'] for each in categories) or 'nothing'}")
    given = {
        "repositoryId": task.repository["node_id"],
        "categoryId": fitting[0]["id"],
        "title": text.title(task),
        "body": text.body(task, task.fields["body"], marks.expiry(task.options.expires)),
    }
    return dict(task.mutate("createDiscussion", given, f"discussion {{ {_DISCUSSION} }}")["discussion"])


def _label(task: Task, discussion: Json) -> None:
    """GraphQL takes only labels that exist."""
    wanted = task.fields.get("labels")
    if wanted and (missing := absent(wanted, read(task, discussion["number"])["labels"], "name")):
        known = {each["name"].lower(): each["node_id"] for each in task.client.listing(f"{task.at}/labels")}
        task.item.notes += [f"the repository has no label {name!r}" for name in missing if name.lower() not in known]
        if ids := [known[name.lower()] for name in missing if name.lower() in known]:
            task.mutate("addLabelsToLabelable", {"labelableId": discussion["node_id"], "labelIds": ids})


def close_discussion(task: Task) -> Json:
    discussion, required = task.filter(read(task, task.number)), task.options.required_category
    if required and not _is(discussion["category"], required):
        raise Rejected(f"#{task.number} is not in the category {required!r}, as the policy requires")
    if discussion["closed_at"]:
        task.item.notes.append("it was closed already")
        return discussion
    if "body" in task.fields:
        comment(task, discussion, comments(task, discussion))
    reason = task.fields.get("reason", "RESOLVED").replace("ANSWERED", "RESOLVED")  # GitHub has no such reason
    task.mutate("closeDiscussion", {"discussionId": discussion["node_id"], "reason": reason})
    return discussion
