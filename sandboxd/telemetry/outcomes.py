"""How runs and model calls went, in the few words that metrics and traces share."""

from typing import get_args

from proxy.llm.events import ModelCallEnded
from sandboxd.records.events import Reason, RunEnded

RESULTS = ("success", "nonzero", *(reason for reason in get_args(Reason) if reason != "exited"))


def result_of(ended: RunEnded) -> str:
    if ended.reason == "exited":
        return "nonzero" if ended.exit_status else "success"
    return ended.reason


def has_failed(call: ModelCallEnded) -> bool:
    return bool(call.error) or (call.status or 0) >= 400
