"""Unlocks the issue and says how the run ended, however it did."""

import msgspec
from msgspec import Struct

from sandboxd.errors import Refusal
from sandboxd.outputs import sanitise
from sandboxd.workflows import signals
from sandboxd.workflows.job import POLICY, Job
from sandboxd.workflows.occasion import Occasion

_FAILURES = {
    "detection": "was stopped at threat detection, and wrote nothing",
    "safe_outputs": "could not make all of its writes",
}


class _Need(Struct):
    result: str


def run(job: Job) -> int:
    # The runner drops an output that holds any line of a secret, even a brace.
    made = signals.decode(job.environment.get("SANDBOXD_SIGNALS") or (job.activation / signals.SIGNALS).read_bytes())
    with Occasion(job.environment) as occasion:
        try:
            signals.unlock(occasion, made)  # first, since it needs no artifact
        finally:
            _report(job, occasion, made)
    return 0


def _report(job: Job, occasion: Occasion, made: signals.Signals) -> None:
    try:
        needs = msgspec.json.decode(job.environment.get("SANDBOXD_NEEDS", ""), type=dict[str, _Need])
    except msgspec.DecodeError:
        raise Refusal("SANDBOXD_NEEDS does not hold the other jobs' results; run `sandboxd compile`") from None
    results = {name: need.result for name, need in needs.items()}
    failure = _failure(results)
    rows = "".join(f"| {sanitise.literal(name)} | {sanitise.literal(each)} |\n" for name, each in results.items())
    job.summarise(f"The run {failure or 'succeeded'}.\n\n| Job | Result |\n|---|---|\n{rows}")
    if made.comment:
        policy = msgspec.json.decode((job.activation / POLICY).read_bytes())
        signals.report(msgspec.structs.replace(job.workflow, policy=policy), occasion, made, failure)


def _failure(results: dict[str, str]) -> str | None:
    if "cancelled" in results.values():
        return "was cancelled"
    if failed := [name for name, result in results.items() if result == "failure"]:
        return _FAILURES.get(failed[0], "failed")
    if (results.get("agent"), results.get("detection")) == ("success", "skipped"):
        return "was skipped, since another run holds its lease"
    return None if results.get("agent") == "success" else "did not start its agent"
