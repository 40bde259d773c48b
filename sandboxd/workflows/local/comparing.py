"""What two versions' replays come to."""

from collections import defaultdict
from collections.abc import Iterable
from math import comb
from statistics import fmean
from typing import Literal

from msgspec import Struct

from sandboxd.cli.views import table
from sandboxd.outputs.checks.finding import NOT_RUN, Finding
from sandboxd.outputs.checks.settings import TOP_SCORE, Check

SIDES = ("baseline", "candidate")
CHANCE = 0.05
_LEFT_OUT = ("not started", "not scored")


class Replay(Struct):
    state: Literal["ran", "failed", "not started", "not scored"]
    score: float | None = None
    credits: float = 0  # the agent's
    check_credits: float = 0
    proposals: int = 0
    findings: list[Finding] = []


class Pair(Struct):
    event: str
    baseline: list[Replay]
    candidate: list[Replay]


class Side(Struct):
    version: str
    runs: int
    failed: int
    proposals: int
    score: float | None
    credits_per_run: float | None
    checks: dict[str, tuple[int, int]]  # the items that passed each, and all that it judged


class Report(Struct):
    baseline: Side
    candidate: Side
    compared: int  # the events that count
    better: int
    worse: int
    p: float  # of so uneven a count, were the versions as good as each other
    check_credits: float
    events: list[Pair]


def is_void(finding: Finding, check: Check) -> bool:
    """A check that cannot start, or a grader out of budget, time or order, says nothing of either version."""
    return finding.score is None if check.rubric else finding.summary == NOT_RUN


def score(findings: list[Finding], rejected: int) -> float:
    """From 0 to TOP_SCORE. An item that a gate rejected earns nothing, and nor does proposing nothing."""
    marks = defaultdict[int, list[float]](list)
    for each in findings:
        marks[each.item].append(TOP_SCORE * each.passed if each.score is None else each.score)
    return _mean([*map(fmean, marks.values()), *[0] * rejected]) or 0


def compare(pairs: list[Pair], versions: list[str]) -> Report:
    fair = [pair for pair in pairs if all(each.state not in _LEFT_OUT for each in (*pair.baseline, *pair.candidate))]
    changes = [round((_score(pair.candidate) or 0) - (_score(pair.baseline) or 0), 9) for pair in fair]
    better, worse = sum(each > 0 for each in changes), sum(each < 0 for each in changes)
    # The exact sign test, on both tails. It counts events, since an event's repeats are not independent.
    tail = sum(comb(better + worse, count) for count in range(min(better, worse) + 1)) / 2 ** (better + worse)
    baseline, candidate = (
        _side(version, [each for pair in fair for each in getattr(pair, side)])
        for side, version in zip(SIDES, versions, strict=True)
    )
    spent = sum(each.check_credits for pair in pairs for each in (*pair.baseline, *pair.candidate))
    return Report(baseline, candidate, len(fair), better, worse, min(1, 2 * tail), spent, pairs)


def _side(version: str, replays: list[Replay]) -> Side:
    passes = defaultdict[str, list[bool]](list)
    for finding in (finding for each in replays for finding in each.findings):
        passes[finding.check].append(finding.passed)
    return Side(
        version,
        runs=len(replays),
        failed=sum(each.state == "failed" for each in replays),
        proposals=sum(each.proposals for each in replays),
        score=_score(replays),
        credits_per_run=_mean(each.credits for each in replays),
        checks={name: (sum(each), len(each)) for name, each in passes.items()},
    )


def _score(replays: list[Replay]) -> float | None:
    return _mean(each.score for each in replays if each.score is not None)


def _mean(values: Iterable[float]) -> float | None:
    return fmean(listed) if (listed := [*values]) else None


def lines(report: Report) -> list[str]:
    sides = report.baseline, report.candidate
    events = [[pair.event, _cell(pair.baseline), _cell(pair.candidate)] for pair in report.events]
    totals = [
        ["Version", *(each.version for each in sides)],
        [f"Score, of {TOP_SCORE}", *(_number(each.score, 1) for each in sides)],
        ["Credits a run", *(_number(each.credits_per_run, 3) for each in sides)],
        ["Runs that failed", *(f"{each.failed} of {each.runs}" for each in sides)],
        ["Proposals", *(str(each.proposals) for each in sides)],
        *(
            [f"Passed {name}", *("{} of {}".format(*each.checks.get(name, (0, 0))) for each in sides)]
            for name in report.baseline.checks | report.candidate.checks
        ),
    ]
    shown = table([["EVENT", "BASELINE", "CANDIDATE"], *events, ["", "", ""], *totals])
    return [*shown, "", _conclusion(report), f"The checks took {report.check_credits:,.3f} credits more."]


def _cell(replays: list[Replay]) -> str:
    states = dict.fromkeys(each.state for each in replays if each.state != "ran")
    cost = f"{_number(_score(replays), 1)} for {_number(_mean(each.credits for each in replays), 3)} credits"
    return ", ".join(states if states.keys() & _LEFT_OUT else [cost, *states])


def _number(value: float | None, places: int) -> str:
    return "-" if value is None else f"{value:,.{places}f}"


def _conclusion(report: Report) -> str:
    if report.candidate.score is None:
        return "Nothing was scored." if report.compared else "No event was run and scored for both versions."
    same = report.compared - report.better - report.worse
    counts = f"By event, the candidate is better on {report.better}, worse on {report.worse} and the same on {same}"
    if report.p < CHANCE:
        return f"{counts}: it is {'better' if report.better > report.worse else 'worse'} (p = {report.p:.2g})."
    return f"{counts}: that could be chance (p = {report.p:.2g})."
