"""The operations on proposals that wait for a person. The job that filed them does the writing, with its own token."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from msgspec import Meta

from sandboxd.api.history import ask_as_caller
from sandboxd.api.routing import Call, Operation
from sandboxd.errors import NotFound
from sandboxd.policy.values import Strict
from sandboxd.records.approvals import Approval, ApprovalDetail, Decision, Proposal
from sandboxd.runs.manager import WrongState

if TYPE_CHECKING:
    from sandboxd.store.approvals import Queue
    from sandboxd.store.database import Database

T = TypeVar("T")


class ApprovalFilter(Strict, frozen=True):
    state: Literal["waiting", "settled"] = "waiting"
    before: Annotated[str, Meta(max_length=40, description="The last id of the previous page.")] = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class Attending(Strict, frozen=True):
    leave: Annotated[bool, Meta(description="Wait no longer, so that what is undecided expires.")] = False


async def _ask(call: Call, work: Callable[[Queue], T]) -> T:
    def with_queue(database: Database, owner: int) -> T:
        from sandboxd.store.approvals import Queue

        return work(Queue(database, owner))

    return await ask_as_caller(call, with_queue)


def _named(call: Call, part: str) -> str:
    if not re.fullmatch(r"[0-9a-f-]{1,40}", name := call.request.match_info[part]):
        raise NotFound(f"you have no {part} {name[:40]!r}")
    return name


async def file_proposal(call: Call) -> Approval:
    """Ask for a person's decision on one item."""
    return await _ask(call, lambda queue: queue.file(call.body))


async def attend_batch(call: Call) -> list[Approval]:
    """The decisions on a batch so far. Items expire unless their job asks this every minute."""
    return await _ask(call, lambda queue: queue.attend(_named(call, "batch"), call.body.leave))


async def list_approvals(call: Call) -> list[Approval]:
    """The proposals that your jobs have filed on any machine, newest first."""
    query = call.query
    return await _ask(call, lambda queue: queue.listing(query.state == "waiting", query.before, query.limit))


async def inspect_approval(call: Call) -> ApprovalDetail:
    """A proposal with its preview and diff, which are an agent's words."""
    return await _ask(call, lambda queue: queue.detail(_named(call, "proposal")))


async def decide_approval(call: Call) -> Approval:
    """Approve or reject a proposal that waits. The first decision is final."""
    approval, is_first = await _ask(call, lambda queue: queue.decide(_named(call, "proposal"), call.body))
    if not is_first:
        fate = "has expired, since its job no longer waits" if approval.state == "expired" else ""
        raise WrongState(f"this proposal {fate or f'was already {approval.state}'}")
    return approval


OPERATIONS = [
    Operation("POST", "/v1/approvals", file_proposal, body=Proposal, reply=Approval, status=201),
    Operation("GET", "/v1/approvals", list_approvals, query=ApprovalFilter, reply=list[Approval]),
    Operation("GET", "/v1/approvals/{proposal}", inspect_approval, reply=ApprovalDetail),
    Operation("POST", "/v1/approvals/{proposal}/decision", decide_approval, body=Decision, reply=Approval),
    Operation("POST", "/v1/approval-batches/{batch}", attend_batch, body=Attending, reply=list[Approval]),
]
