"""What waits for a person: proposals, and the changes of runs with --stage."""

from sandboxd.console import menu
from sandboxd.console.source import Declined
from sandboxd.console.visit import Done, Page, Route, Visit
from sandboxd.records.approvals import MAX_REASON, Approval, ApprovalDetail
from sandboxd.records.history import RunDetail, RunPage

A_PAGE = 50
MAX_DIFF_BYTES = 4 << 20


def listing(visit: Visit) -> Page:
    state, before = visit.choice("state", ["waiting", "settled"]), visit.text("before")
    found = visit.source.get(list[Approval], "approvals", state=state, before=before, limit=A_PAGE + 1)
    older = found[A_PAGE - 1].id if len(found) > A_PAGE else None
    staged = visit.source.get(RunPage, "history/runs", show="waiting") if state == "waiting" else None
    return Page("approvals", state=state, approvals=found[:A_PAGE], older=older, staged=staged, is_first=not before)


def one(visit: Visit) -> Page:
    detail = visit.source.get(ApprovalDetail, f"approvals/{visit.id}")
    return Page("approval", approval=detail.approval, preview=detail.preview, diff=detail.diff, max_reason=MAX_REASON)


def approve(visit: Visit) -> Done:
    visit.source.post(f"approvals/{visit.id}/decision", approve=True)
    return Done("/approvals?done=approved")


def reject(visit: Visit) -> Done:
    visit.source.post(f"approvals/{visit.id}/decision", approve=False, reason=visit.text("reason"))
    return Done("/approvals?done=rejected")


def changes(visit: Visit) -> Page:
    detail = visit.source.get(RunDetail, f"history/runs/{visit.id}")
    if not detail.run.has_changes_waiting:
        raise Declined("this run has no changes that wait", 409)
    diff = visit.source.fetch(menu.Ask("GET", f"/v1/runs/{visit.id}/diff")) if detail.run.is_local else b""
    shown = diff[:MAX_DIFF_BYTES].decode(errors="backslashreplace")
    return Page("changes", run=detail.run, result=detail.result, diff=shown, is_cut=len(diff) > MAX_DIFF_BYTES)


def apply(visit: Visit) -> Done:
    """The run's page says what became of the changes, a conflict included."""
    visit.source.post(f"runs/{visit.id}/apply")
    return Done(f"/runs/{visit.id}")


def discard(visit: Visit) -> Done:
    visit.source.post(f"runs/{visit.id}/discard")
    return Done(f"/runs/{visit.id}")


ROUTES: list[Route] = [
    ("GET", "/approvals", listing),
    ("GET", "/approvals/{id}", one),
    ("POST", "/approvals/{id}/approve", approve),
    ("POST", "/approvals/{id}/reject", reject),
    ("GET", "/runs/{id}/changes", changes),
    ("POST", "/runs/{id}/apply", apply),
    ("POST", "/runs/{id}/discard", discard),
]
