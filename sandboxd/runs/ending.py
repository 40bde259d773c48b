"""Why a run ended, and its exit status. No I/O."""

import signal
from typing import NamedTuple

from sandboxd.errors import EXIT_FAILED
from sandboxd.jail.protocol import Exited
from sandboxd.policy.lease_model import EXIT_SKIPPED
from sandboxd.records.events import Consumption, Reason, RunEnded
from sandboxd.records.result import Result
from sandboxd.runs.order import Order

EXIT_TIMEOUT = 124
_KILLED = 128 + signal.SIGKILL


class Cause(NamedTuple):
    """Why the daemon ended a run."""

    reason: Reason
    message: str


def conclude(
    order: Order, cause: Cause | None, exited: Exited | None, limits_hit: list[str], result: Result, used: Consumption
) -> RunEnded:
    status = exited.status if exited else _KILLED
    # The kernel enforces these two, on some process. They ended the run if the command then failed.
    if not cause and status and "memory" in limits_hit:
        limit = f"{order.memory_bytes >> 20}M"
        cause = Cause("memory", f"the run reached its memory limit of {limit}; raise it with --memory")
    if not cause and status and "pids" in limits_hit:
        limit = f"{order.pids} processes and threads"
        cause = Cause("pids", f"the run reached its pids limit of {limit}; raise it with --pids")
    if not cause and exited and (budget := result.llm.exhausted):  # some agents exit 0 even so
        cause = Cause(budget, f"the run reached its budget; raise it with --{budget}{order.ceiling_on(budget)}")
    if not cause and not exited:
        cause = Cause("failed", "the jail's init died")

    reason, message = cause or ("exited", exited.problem if exited else None)
    if reason == "timeout":
        status = EXIT_TIMEOUT
    elif reason == "skipped":
        status = EXIT_SKIPPED
    elif reason in ("failed", "interrupted", "lease-lost") or (reason in ("disk", "record-full") and not status):
        status = EXIT_FAILED
    if any(tree.state in ("conflict", "failed") for tree in result.changes):
        status = status or EXIT_FAILED
    return RunEnded(reason, status, message, limits_hit, used)
