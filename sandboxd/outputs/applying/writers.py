"""The function that writes each type. Each looks first for what an earlier attempt did, and raises Rejected."""

from collections.abc import Callable

from sandboxd.outputs.applying import comments, discussions, issues, others, pulls, reviews, threads
from sandboxd.outputs.applying.duplicates import unless_duplicate
from sandboxd.outputs.applying.task import Task, Written
from sandboxd.outputs.types import SYSTEM

_WRITERS: list[Callable[[Task], Written]] = [
    comments.add_comment,
    comments.hide_comment,
    discussions.close_discussion,
    unless_duplicate(discussions.create_discussion, "discussion"),
    issues.close_issue,
    unless_duplicate(issues.create_issue, "issue"),
    issues.link_sub_issue,
    issues.set_issue_type,
    issues.update_issue,
    others.create_code_scanning_alert,
    others.dispatch_workflow,
    others.update_release,
    others.upload_asset,
    pulls.add_reviewer,
    pulls.close_pull_request,
    unless_duplicate(pulls.create_pull_request, "pull_request"),
    pulls.push_to_pull_request_branch,
    pulls.update_pull_request,
    reviews.create_pull_request_review_comment,
    reviews.reply_to_pull_request_review_comment,
    reviews.resolve_pull_request_review_thread,
    reviews.submit_pull_request_review,
    threads.add_labels,
    threads.assign_to_agent,
    threads.assign_to_user,
    threads.remove_labels,
]
WRITERS = {writer.__name__: writer for writer in _WRITERS} | dict.fromkeys(SYSTEM, issues.report)
