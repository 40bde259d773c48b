"""Reviews. One carries the run's comments on lines, so that people are told once."""

import re
from itertools import takewhile

from sandboxd.outputs.applying import pulls, text
from sandboxd.outputs.applying.task import Task, Written
from sandboxd.outputs.item import Json, Rejected

_HUNK = re.compile(r"^@@ -([0-9]+)(?:,([0-9]+))? \+([0-9]+)(?:,([0-9]+))? @@", re.MULTILINE)
_THREAD = """query($id: ID!) { node(id: $id) { ... on PullRequestReviewThread {
  isResolved pullRequest { html_url: url number repository { nameWithOwner } }
} } }"""


def _on_lines(task: Task) -> list[Json]:
    return task.client.listing(f"{task.at}/pulls/{task.number}/comments")


def create_pull_request_review_comment(task: Task) -> Written:
    pull = pulls.read(task)
    if earlier := task.earlier(_on_lines(task)):
        return earlier
    task.insist()
    _check_lines(task)
    (batch := task.batch("review", task.number)).tasks.append(task)
    return lambda: batch.send(lambda: _submit(task, pull, "COMMENT", "", batch.tasks))


def _check_lines(task: Task) -> None:
    """GitHub would refuse the whole review for one comment outside the diff."""
    path, last = task.fields["path"], task.fields["line"]
    for file in task.client.listing(f"{task.at}/pulls/{task.number}/files"):
        if file["filename"] == path:
            if "patch" not in file:  # too large to be shown, so GitHub must judge
                return
            for hunk in _HUNK.findall(file["patch"]):
                start, count = hunk[:2] if task.fields["side"] == "LEFT" else hunk[2:]
                if int(start) <= (task.fields.get("start_line") or last) and last < int(start) + int(count or 1):
                    return
    raise Rejected(f"line {last} of {path!r} is not in the diff of #{task.number}")


def submit_pull_request_review(task: Task) -> Json:
    pull, known = pulls.read(task), task.client.listing(f"{task.at}/pulls/{task.number}/reviews")
    review = task.earlier(known) or _review(task, pull)
    if task.options.supersede_older_reviews:
        # They come in order of time. A later run's review must outlast another attempt at this one.
        for older in task.of_other_runs(takewhile(lambda each: each["id"] != review["id"], known)):
            if older["state"] == "CHANGES_REQUESTED":
                given = {"event": "DISMISS", "message": f"Superseded by {review['html_url']}"}
                task.write("PUT", f"/pulls/{task.number}/reviews/{older['id']}/dismissals", given)
                older["state"] = "DISMISSED"  # the run's other items read the same list
    return review


def _review(task: Task, pull: Json) -> Json:
    event, prose = task.fields["event"], task.fields.get("body", "")
    task.insist()
    if event == "REQUEST_CHANGES" and task.client.wrote(pull):
        event = "COMMENT"
        task.item.notes.append("REQUEST_CHANGES became COMMENT: the token's own account opened the pull request")
    if (batch := task.batch("review", task.number)).tasks and batch.result is None:
        return batch.send(lambda: _submit(task, pull, event, prose, batch.tasks))
    if not prose:
        raise Rejected("the review has no body, and no comment on a line to carry")
    return _submit(task, pull, event, prose, [])


def _submit(task: Task, pull: Json, event: str, prose: str, lines: list[Task]) -> Json:
    given = {"commit_id": pull["head"]["sha"], "event": event, "body": text.body(task, prose)}
    return dict(task.write("POST", f"/pulls/{task.number}/reviews", given | {"comments": [*map(_comment, lines)]}))


def _comment(task: Task) -> Json:
    fields = task.fields
    place = {name: fields[name] for name in ("path", "line", "side")}
    if fields.get("start_line", fields["line"]) < fields["line"]:
        place |= {"start_line": fields["start_line"], "start_side": fields["side"]}
    return place | {"body": text.body(task, fields["body"], has_footer=bool(task.options.footer))}


def reply_to_pull_request_review_comment(task: Task) -> Json:
    pulls.read(task)
    if earlier := task.earlier(known := _on_lines(task)):
        return earlier
    if not (answered := next((each for each in known if each["id"] == task.fields["comment_id"]), None)):
        raise Rejected(f"comment_id: it is not a comment on the diff of #{task.number}")
    first = answered.get("in_reply_to_id") or answered["id"]  # threads are one deep
    given = {"body": text.body(task, task.fields["body"])}
    return dict(task.write("POST", f"/pulls/{task.number}/comments/{first}/replies", given))


def resolve_pull_request_review_thread(task: Task) -> Json:
    """A node id can name a thread anywhere that the token reaches, so ask where it is."""
    thread = task.client.query(_THREAD, id=task.fields["thread_id"])["node"] or {}
    pull = thread.get("pullRequest")
    if not pull or pull["repository"]["nameWithOwner"].lower() != task.repo.lower():
        raise Rejected(f"thread_id: it is not a review's thread in {task.repo}; a comment's id will not do")
    task.filter(task.as_issue(task.check_target(pull["number"]), ("pull_request",)))
    if not thread["isResolved"]:
        task.mutate("resolveReviewThread", {"threadId": task.fields["thread_id"]})
    return dict(pull)
