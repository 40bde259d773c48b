"""What must hold after a soak. Each function yields what does not."""

import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from lab.soak_kills import GUARDS, OUTLIVING_SECONDS, Kill
from lab.soak_runs import CREDITS_A_CALL, STAGED_FILES, FarSide, Trial, sandboxd
from proxy.llm.money import to_credits
from sandboxd.cli.verify import verify_run
from sandboxd.errors import Refusal
from sandboxd.records.result import Result
from sandboxd.records.verification import Unverified

_AFTERMATH_SECONDS = 2  # in which a kill, or a daemon's start, may still fail a new run
_ROUNDING = 1e-6


def guards(kills: list[Kill]) -> Iterator[str]:
    for kill in kills:
        if kill.outlived_by > OUTLIVING_SECONDS:
            yield f"a jail outlived {kill.victim} by {kill.outlived_by:.1f} s or more"


def undisturbed(trials: list[Trial], kills: list[Kill]) -> list[Trial]:
    return [each for each in trials if not any(each.began - _AFTERMATH_SECONDS < k.time < each.ended for k in kills)]


def clients(trials: list[Trial], kills: list[Kill]) -> Iterator[str]:
    calm = {each.number for each in undisturbed(trials, kills)}
    for trial in trials:
        if trial.status is None:
            yield f"{trial.name} hung: {trial.said}"
        elif "Traceback" in trial.said or "internal error" in trial.said:
            yield f"{trial.name} crashed: {trial.said}"
        elif trial.status and trial.number in calm:
            yield f"{trial.name} failed with {trial.status}, though nothing was killed: {trial.said}"


def records(results: list[Result]) -> Iterator[str]:
    """One that recovery ended must verify too."""
    for result in results:
        try:
            verify_run(result.id, None)
        except (Unverified, Refusal) as error:
            yield f"the record of {result.id} ({result.workspace}) does not verify: {error}"


def accounts(trials: list[Trial], results: list[Result], far_side: FarSide) -> Iterator[str]:
    """Each record against what its caller and the far side saw."""
    by_workspace = {result.workspace: result for result in results}
    pages, calls = far_side.pages(), far_side.calls()
    for trial in trials:
        if not (result := by_workspace.get(str(trial.workspace))):
            if trial.has_started:
                yield f"{trial.name} has no record"
            continue
        if trial.status == 0 and (result.reason, result.exit_status) != ("exited", 0):
            yield f"{trial.name} succeeded, but its record says {result.reason}: {result.message}"
        if result.reason != "interrupted":  # a killed daemon loses the last events
            if result.network.allowed < pages[trial.name]:
                yield f"{trial.name} fetched {pages[trial.name]} pages, and has {result.network.allowed} on record"
            if result.llm.credits + _ROUNDING < calls[trial.name] * CREDITS_A_CALL:
                yield f"{trial.name} made {calls[trial.name]} calls, and has {result.llm.credits} credits on record"
        if trial.has_started and not (work := trial.workspace / "work").exists():
            said = sandboxd("apply", result.id).stderr
            if not work.exists():
                yield f"{trial.name} ({result.id}) lost its changes: {said}"


def changes(trials: list[Trial]) -> Iterator[str]:
    """Once `accounts` has applied what was waiting."""
    for trial in (each for each in trials if each.kind == "staged" and each.status == 0):
        if (found := len([*trial.workspace.glob("many/*")])) != STAGED_FILES:
            yield f"{trial.name} made {STAGED_FILES} files, and {found} arrived"


def reach(trials: list[Trial], kills: list[Kill], far_side: FarSide) -> Iterator[str]:
    """The other checks all pass if nothing happened. Only a soak of some minutes is sure to do each thing."""
    for guard in sorted(GUARDS - {kill.victim for kill in kills if kill.jails}):
        yield f"{guard} was never killed while it guarded a jail"
    for kind in sorted({trial.kind for trial in trials} - {each.kind for each in undisturbed(trials, kills)}):
        yield f"no run of the kind {kind} was left in peace"
    if not far_side.pages() or not far_side.calls():
        yield "the far side counted no page, or no call"


def leases(trials: list[Trial], results: list[Result]) -> Iterator[str]:
    workspaces = {str(trial.workspace) for trial in trials if trial.kind == "lease"}
    holders = [each for each in results if each.workspace in workspaces and each.reason in ("exited", "failed")]
    for first, second in itertools.pairwise(sorted(holders, key=lambda each: each.started)):
        if second.started < first.ended:
            yield f"{first.id} and {second.id} held one lease at once"


def charged(state: Path) -> Counter[str]:
    """Credits by budget key. What a dead daemon still holds becomes a charge at the next call."""
    query = "SELECT budget_key, amount FROM spend UNION ALL SELECT budget_key, if_lost FROM holds WHERE state = 'held'"
    totals = Counter[str]()
    with closing(sqlite3.connect(state / "store.sqlite", timeout=60)) as store:
        for key, amount in store.execute(query):
            totals[key] += to_credits(amount)
    return totals


def ledger(trials: list[Trial], far_side: FarSide, charges: Counter[str]) -> Iterator[str]:
    served, calls = Counter[str](), far_side.calls()
    for trial in trials:
        served[trial.budget_key] += calls[trial.name] * CREDITS_A_CALL
    for key, credits in served.items():
        if charges[key] + _ROUNDING < credits:
            yield f"the provider served {credits:.4f} credits under {key}, and the ledger has {charges[key]:.4f}"
