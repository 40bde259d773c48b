"""What became of one output. Only what people with write access did counts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from sandboxd.outputs import marks
from sandboxd.outputs.item import Json
from sandboxd.store.feedback_types import DAY, Finding, Output, Verdict

KEPT_DAYS = 7  # a change that nobody undoes in this time is accepted
FOLLOWED_DAYS = 30  # from the writing, or from the merge
OPEN_DAYS = 90  # for an issue or a pull request that is still open
_CLOCKS_APART = 60  # seconds within which an edit is taken for our own

PUSH, HIDING = "push_to_pull_request_branch", "hide_comment"
POSTS = (
    *("add_comment", "create_issue", "create_discussion", "create_pull_request", PUSH),
    *("create_pull_request_review_comment", "reply_to_pull_request_review_comment", "submit_pull_request_review"),
)
CLOSINGS = ("close_issue", "close_pull_request")
# The event that each makes, the one that undoes it, and the name for that.
_UNDOING = {
    "add_labels": ("LabeledEvent", "UnlabeledEvent", "label removed"),
    "remove_labels": ("UnlabeledEvent", "LabeledEvent", "label restored"),
    **dict.fromkeys(("assign_to_user", "assign_to_agent"), ("AssignedEvent", "UnassignedEvent", "unassigned")),
    "add_reviewer": ("ReviewRequestedEvent", "ReviewRequestRemovedEvent", "request removed"),
    **dict.fromkeys(CLOSINGS, ("ClosedEvent", "ReopenedEvent", "reopened")),
}
CHANGES = (*_UNDOING, HIDING, "update_issue", "update_pull_request", PUSH)
_PRAISE, _BLAME = ("THUMBS_UP", "HEART", "HOORAY", "ROCKET"), ("THUMBS_DOWN", "CONFUSED")


def moment(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp()


class Signal(NamedTuple):
    name: str
    verdict: Verdict | None = None
    time: float | None = None  # where GitHub says


@dataclass(frozen=True)
class Case:
    output: Output
    post: Json  # what the output made or changed
    thread: Json  # where that is, or the same
    may_write: Callable[[Json | None], bool]
    reverted_at: str | None
    now: float

    @property
    def is_own(self) -> bool:
        """The post's text is the agent's."""
        return self.output.type not in CHANGES or marks.has(self.post, marks.KEY, self.output.key)

    def events(self, kind: str) -> list[Json]:
        return [each for each in self.thread.get("timelineItems", ()) if each["__typename"] == kind]

    def reactions(self) -> list[Json]:
        """Those that say good or bad."""
        telling = (each for each in self.post["reactions"] if each["content"] in (*_PRAISE, *_BLAME))
        return [each for each in telling if self.may_write(each["user"])]


def judge(case: Case, is_answered: bool) -> Finding:
    """The first signal that gives a verdict decides."""
    output, thread = case.output, case.thread
    if case.is_own:
        signals = [*(_ending(case) if case.post is thread else _standing(case)), *_reactions(case), *_edits(case)]
    else:
        signals = [*(_ending(case) if output.type == PUSH else _undoing(case))]
    signals += [Signal("replied")] * is_answered
    first = next((each for each in signals if each.verdict in ("accepted", "rejected")), None)
    first = first or next((each for each in signals if each.verdict), None)

    is_awaited = case.post is thread and output.type in POSTS and thread["__typename"] != "Discussion"
    if is_awaited and thread.get("mergedAt"):
        end = max(output.time, moment(thread["mergedAt"])) + FOLLOWED_DAYS * DAY
    elif is_awaited and not thread["closed"]:
        end = output.time + OPEN_DAYS * DAY
    else:
        end = output.time + (FOLLOWED_DAYS if output.type in POSTS else KEPT_DAYS) * DAY
    is_final = case.now >= end
    verdict: Verdict = (first and first.verdict) or ("ignored" if is_final else "pending")
    decided = (first.time or output.decided or case.now) if first and verdict != "ignored" else None
    names = [*dict.fromkeys(each.name for each in signals)]
    return Finding(key=output.key, verdict=verdict, signals=names, decided=decided, is_final=is_final)


def _ending(case: Case) -> Iterator[Signal]:
    """Of an issue, a pull request or a discussion."""
    thread = case.thread
    if case.reverted_at:
        yield Signal("reverted", "rejected", moment(case.reverted_at))
    if thread.get("mergedAt"):
        yield Signal("merged", "accepted", moment(thread["mergedAt"]))
    elif thread["closed"]:
        time, closing = moment(thread["closedAt"]), (case.events("ClosedEvent") or [{}])[-1]
        reason = thread.get("stateReason") or thread.get("closedAs") or "unmerged"
        name = f"closed {reason.lower().replace('_', ' ')}"
        is_expired = (marks.of(thread, marks.EXPIRES) or "never") <= thread["closedAt"]
        # With a person's token, what expires or is superseded by a newer issue is closed in that person's name.
        is_tidied = closing.get("actor") == thread["author"] and (is_expired or thread["__typename"] == "Issue")
        if thread["__typename"] == "Discussion":  # GitHub does not say who closed one
            verdicts: dict[str, Verdict] = {"RESOLVED": "accepted", "DUPLICATE": "rejected"}
            yield Signal(name, verdicts.get(reason, "ignored"), time)
        elif reason == "COMPLETED" and (closing.get("closer") or case.may_write(closing.get("actor"))):
            yield Signal(name, "accepted", time)
        elif not is_tidied and case.may_write(closing.get("actor")):
            yield Signal(name, "rejected", time)
        else:
            yield Signal("expired" if is_expired else "closed with no verdict", "ignored")


def _standing(case: Case) -> Iterator[Signal]:
    """Of a comment or a review."""
    if case.post["isMinimized"]:
        reason = (case.post["minimizedReason"] or "").lower().replace("_", "-")
        # `hide-older-comments` hides as outdated, and so do people who found a comment of use in its day.
        yield Signal(f"hidden as {reason[:20]}", None if reason in ("outdated", "resolved") else "rejected")
    for event in case.events("ReviewDismissedEvent"):
        if event["review"] == {"id": case.post["id"]} and event["actor"] != case.post["author"]:
            yield from [Signal("dismissed", "rejected", moment(event["createdAt"]))] * case.may_write(event["actor"])
    if case.post.get("isAnswer"):
        yield Signal("marked as the answer")  # which whoever asked may do


def _reactions(case: Case) -> Iterator[Signal]:
    """Each person has one voice on each side, and a tie goes against the output."""
    reactions = case.reactions()
    good, bad = ([each for each in reactions if each["content"] in side] for side in (_PRAISE, _BLAME))
    is_liked = len({each["user"]["login"] for each in good}) > len({each["user"]["login"] for each in bad})
    if good:
        yield Signal("liked", "accepted" if is_liked else None, min(moment(each["createdAt"]) for each in good))
    if bad:
        yield Signal("disliked", None if is_liked else "rejected", min(moment(each["createdAt"]) for each in bad))


def _edits(case: Case) -> Iterator[Signal]:
    post, is_thread = case.post, case.post is case.thread
    editors = [post["editor"], *(each["actor"] for each in case.events("RenamedTitleEvent") if is_thread)]
    has_other_commits = any("Sandboxd-Key:" not in each["commit"]["message"] for each in post.get("commits", ()))
    if has_other_commits or any(each != post["author"] and case.may_write(each) for each in editors):
        yield Signal("edited")


def _undoing(case: Case) -> Iterator[Signal]:
    """Of a change to someone else's issue, pull request or comment."""
    output, end = case.output, case.output.time + KEPT_DAYS * DAY
    if output.type in _UNDOING:
        doing, undoing, name = _UNDOING[output.type]
        for subject in map(str.lower, output.names or [""]):
            done = [moment(each["createdAt"]) for each in case.events(doing) if _subject(each) == subject]
            # GitHub's clock is not ours, so our own event tells what came after it.
            start = min(done, key=lambda time: abs(time - output.time), default=output.time)
            for event in (each for each in case.events(undoing) if _subject(each) == subject):
                if start <= (time := moment(event["createdAt"])) <= end and case.may_write(event["actor"]):
                    yield Signal(name, "rejected", time)
                    return
    elif output.type == HIDING:
        if not case.post["isMinimized"]:
            yield Signal("shown again", "rejected")
            return
    elif _is_rewritten(case, end):
        yield Signal("edited", "rejected")  # or an update could only ever raise the rate
        return
    if case.now >= end:
        yield Signal("kept", "accepted", end)


def _is_rewritten(case: Case, end: float) -> bool:
    thread, start = case.thread, case.output.time + _CLOCKS_APART
    edits = [(each["actor"], each["createdAt"]) for each in case.events("RenamedTitleEvent")]
    edits.append((thread["editor"], thread["lastEditedAt"]))
    return any(stamp and start < moment(stamp) <= end and case.may_write(who) for who, stamp in edits)


def _subject(event: Json) -> str:
    about = event.get("label") or event.get("assignee") or event.get("requestedReviewer") or {}
    name = str(about.get("name") or about.get("login") or about.get("slug") or "").lower()
    return "copilot" if about.get("__typename") == "Bot" and name.startswith("copilot") else name  # it has several
