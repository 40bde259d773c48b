"""What shows on an issue, a pull request or a discussion that a run has taken it up, and how the run ended."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.outputs.item import Rejected
from sandboxd.workflows.admission import Decision
from sandboxd.workflows.contexts import field
from sandboxd.workflows.job import Job
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.occasion import Occasion

SIGNALS = "signals.json"  # in the artifact `activation`
_REACTIONS = {"+1": "THUMBS_UP", "-1": "THUMBS_DOWN"}
_MESSAGES = {
    "run-started": "[{workflow_name}]({run_url}) has started on this {event_type}.",
    "run-success": "[{workflow_name}]({run_url}) has finished.",
    "run-failure": "[{workflow_name}]({run_url}) {status}.",
}
_NOUNS = {"issues": "issue", "pull-requests": "pull request", "discussions": "discussion"}


class Signals(Struct, frozen=True):
    """What is left for the last stage to undo or to bring up to date."""

    comment: str | None = None  # its node's id
    is_locked: bool = False


def decode(text: str | bytes | None) -> Signals:
    try:
        return msgspec.json.decode(text or "{}", type=Signals)
    except msgspec.DecodeError:
        raise Refusal("SANDBOXD_SIGNALS is not the output of the job `activation`; run `sandboxd compile`") from None


@contextmanager
def _attempt(what: str) -> Iterator[None]:
    """A run is of use without its signals, and a fork's token can make none."""
    try:
        yield
    except (Rejected, Refusal) as error:
        say(f"warning: cannot {what}: {error}")


def _node(thing: object) -> str:
    if not (found := field(thing, "node_id")):
        raise Refusal("the event gives no node_id")
    return str(found)


def start(workflow: Workflow, occasion: Occasion, decision: Decision) -> Signals:
    on, comment = workflow.on, None
    if occasion.is_preview or not occasion.thread:
        return Signals()
    if on.reaction:
        with _attempt("add the reaction"):
            content = _REACTIONS.get(on.reaction, on.reaction.upper())
            occasion.client.mutate("addReaction", {"subjectId": _node(occasion.post), "content": content})
    if decision.label and on.removes_label:
        with _attempt("remove the label"):
            given = {"labelableId": _node(occasion.thread), "labelIds": [_node(occasion.get("label"))]}
            occasion.client.mutate("removeLabelsFromLabelable", given)
    if occasion.place in on.status_comment:
        with _attempt("post the status comment"):
            comment = _post(occasion, _message(workflow, occasion, "run-started"))
    if occasion.name not in on.locks_on or occasion.place != "issues":
        return Signals(comment)
    try:  # last, since the job's token cannot comment on what is locked
        was_locked = occasion.client.get(_issue(occasion)).get("locked")  # then it is not ours to unlock
        if not was_locked:
            occasion.client.write("PUT", f"{_issue(occasion)}/lock")
    except Rejected as error:
        report(workflow, occasion, Signals(comment), "could not lock this issue")
        raise Refusal(f"lock-for-agent: {error}") from None
    return Signals(comment, not was_locked)


def _issue(occasion: Occasion) -> str:
    return f"{occasion.at}/issues/{field(occasion.thread, 'number')}"


def _post(occasion: Occasion, body: str) -> str:
    if occasion.place != "discussions":
        return _node(occasion.client.write("POST", f"{_issue(occasion)}/comments", {"body": body}))
    given = {"discussionId": _node(occasion.thread), "body": body}
    return _node(occasion.client.mutate("addDiscussionComment", given, "comment { node_id: id }")["comment"])


def _message(workflow: Workflow, occasion: Occasion, key: str, status: str = "") -> str:
    """None of it is the event's or the agent's text. The mark keeps it from starting a run."""
    from sandboxd.outputs import marks  # slow to import

    values = {
        "workflow_name": workflow.name,
        "workflow_id": workflow.id,
        "run_url": occasion.context.run_url,
        "repository": occasion.context.repository,
        "event_type": _NOUNS.get(occasion.place or "", "event") + " comment" * bool(occasion.remark),
        "triggering_number": field(occasion.thread, "number"),
        "status": status,
    }
    template = field(workflow.policy, "safe-outputs", "messages", key) or _MESSAGES[key]
    text = re.sub(r"\{([a-z_]+)\}", lambda found: str(values.get(found[1]) or ""), template)
    return marks.join(text.strip(), [(marks.ROLE, "status")])


def report(workflow: Workflow, occasion: Occasion, signals: Signals, failure: str | None) -> None:
    if not signals.comment or occasion.is_preview:
        return
    body = _message(workflow, occasion, "run-failure" if failure else "run-success", failure or "succeeded")
    with _attempt("update the status comment"):
        if occasion.place == "discussions":
            occasion.client.mutate("updateDiscussionComment", {"commentId": signals.comment, "body": body})
        else:
            occasion.client.mutate("updateIssueComment", {"id": signals.comment, "body": body})


def unlock(occasion: Occasion, signals: Signals) -> None:
    if signals.is_locked and not occasion.is_preview:
        try:
            if occasion.client.get(_issue(occasion)).get("locked"):
                occasion.client.write("DELETE", f"{_issue(occasion)}/lock")
        except Rejected as error:
            raise Refusal(f"cannot unlock the issue: {error}") from None


def unlock_for_writes(job: Job) -> None:
    """For the stage that applies, whose comments a locked issue would refuse. If it cannot, the last stage does."""
    if job.workflow.on.locks_on and job.workflow.writing.get("issues") == "write":
        with Occasion(job.environment) as occasion, _attempt("write to a locked issue"):
            unlock(occasion, decode((job.activation / SIGNALS).read_bytes()))
