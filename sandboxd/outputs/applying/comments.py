"""Adding and hiding comments, wherever they are."""

from sandboxd.outputs.applying import discussions, threads
from sandboxd.outputs.applying.task import Task
from sandboxd.outputs.github import PAGE
from sandboxd.outputs.item import Json, Rejected

_PLACE = "html_url: url number repository { nameWithOwner }"
_COMMENT = f"""query($id: ID!) {{ node(id: $id) {{
  ... on Minimizable {{ isMinimized }}
  ... on IssueComment {{ html_url: url issue {{ {_PLACE} }} }}
  ... on PullRequestReviewComment {{ html_url: url pullRequest {{ {_PLACE} }} }}
  ... on DiscussionComment {{ html_url: url discussion {{ {_PLACE} }} }}
}} }}"""
_HIDDEN = "query($ids: [ID!]!) { nodes(ids: $ids) { id ... on Minimizable { isMinimized } } }"


def add_comment(task: Task) -> Json:
    if _is_a_discussion(task):
        if task.options.discussions is False:
            raise Rejected(f"#{task.number} is a discussion, and the policy has `discussions: false`")
        thread = task.filter(discussions.read(task, task.number))
        known = discussions.comments(task, thread)
        new = discussions.comment(task, thread, known)
        task.name(thread, "discussion", False, new["html_url"])
    elif "reply_to_id" in task.fields:
        raise Rejected(f"reply_to_id: #{task.number} is not a discussion")
    else:
        known = threads.comments(task, thread := task.target())
        new = threads.comment(task, thread, task.fields["body"])
        task.name(thread, "pull_request" if "pull_request" in thread else "issue", False, new["html_url"])
    if task.options.hide_older_comments:
        ids = [each["node_id"] for each in task.older(known, new)]
        for start in range(0, len(ids), PAGE):
            for each in filter(None, task.client.query(_HIDDEN, ids=ids[start : start + PAGE])["nodes"]):
                _hide(task, each["id"], each, (task.options.allowed_reasons or ["outdated"])[0].upper())
    return new


def _is_a_discussion(task: Task) -> bool:
    named = task.run.named.get(task.fields.get("item_number", ""))
    if named and named.is_new:
        return named.subject == "discussion"
    if task.number == task.trigger.number:
        return task.trigger.subject == "discussion"
    return bool(task.options.discussions and not task.client.find(f"{task.at}/issues/{task.number}"))


def hide_comment(task: Task) -> Json:
    """A node id can name a comment anywhere that the token reaches, so ask where it is."""
    found = task.client.query(_COMMENT, id=task.fields["comment_id"])["node"] or {}
    place = found.get("issue") or found.get("pullRequest") or found.get("discussion")
    if not place or place["repository"]["nameWithOwner"].lower() != task.repo.lower():
        raise Rejected(f"comment_id: it is not a comment in {task.repo}")
    number = task.check_target(place["number"])
    if "discussion" not in found:
        task.filter(task.as_issue(number, ("issue", "pull_request")))
    elif task.options.discussions:
        task.filter(discussions.read(task, number))
    else:
        raise Rejected("comment_id: it is in a discussion; the policy would need `discussions: true`")
    _hide(task, task.fields["comment_id"], found, task.fields["reason"])
    return found


def _hide(task: Task, node_id: str, comment: Json, reason: str) -> None:
    if not comment["isMinimized"]:
        task.mutate("minimizeComment", {"subjectId": node_id, "classifier": reason})
