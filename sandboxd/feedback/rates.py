"""Acceptance rates, their trend, and drops that chance does not explain."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from datetime import date, timedelta
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from sandboxd.feedback.asking import Asker, fetch
from sandboxd.feedback.statistics import chance_of_so_few, interval
from sandboxd.store.feedback_types import DAY, Tally, Variant

K = TypeVar("K", bound=Hashable)

RECENT_DAYS = 7
# Not the usual 5%: there are many rows, and the last days are tested anew each hour, for as long as a row lives.
MAX_CHANCE_OF_CHANGE, MAX_CHANCE_OF_RECENT = 0.01, 0.001
MIN_FALL = 0.1


class Figures(Struct, frozen=True, kw_only=True):
    runs: int
    accepted: int
    rejected: int
    pending: int
    ignored: int
    blocked: int
    decided: int  # accepted and rejected: the sample's size
    rate: float | None  # from 0 to 1. It and its interval are None with no sample
    low: float | None
    high: float | None
    credits: float
    credits_per_accepted: float | None
    seconds_to_decision: float | None  # the mean


class Drop(Struct, frozen=True):
    before: float
    after: float
    chance: float  # of so large a fall, had nothing changed
    text: str  # all of that, as a sentence


class Rate(Figures, frozen=True, kw_only=True):
    repository: str
    workflow: str
    engine: str
    model: str
    prompt: str
    drop: Drop | None
    is_in_use: bool  # it ran on the workflow's latest day, and that is a recent one


class Week(Figures, frozen=True, kw_only=True):
    start: date  # a Monday


class Trend(Struct, frozen=True):
    repository: str
    workflow: str
    weeks: list[Week]  # by when the outputs were made, the oldest first. One with no run is left out


class Report(Struct, frozen=True):
    total: Figures
    rates: list[Rate]  # by workflow, and then the oldest variant first
    trends: list[Trend]


def report(daemon: Asker, days: int = 90, repository: str | None = None, workflow: str | None = None) -> Report:
    tallies = fetch(daemon, "/v1/outcomes/tallies", list[Tally], days=days, repository=repository, workflow=workflow)
    return report_of(tallies, int(time.time() // DAY))


def report_of(tallies: list[Tally], today: int) -> Report:
    rates, trends = [], []
    in_order = sorted(tallies, key=lambda each: (each.repository, each.workflow, each.first))
    for (repository, workflow), ours in _grouped(in_order, lambda each: (each.repository, each.workflow)).items():
        earlier = _figures([])
        for own in _grouped(ours, lambda each: (each.engine, each.model, each.prompt)).values():
            figures = _figures(own)
            recent = _grouped(own, lambda each: each.day > today - RECENT_DAYS)
            old, new = _figures(recent[False]), _figures(recent[True])
            drop = _drop(old, new, MAX_CHANCE_OF_RECENT, f"in the last {RECENT_DAYS} days")
            drop = drop or _drop(earlier, figures, MAX_CHANCE_OF_CHANGE, "since the engine, model or prompt changed")
            is_in_use = own[-1].day == ours[-1].day > today - RECENT_DAYS
            names = {name: getattr(own[0], name) for name in Variant.__struct_fields__}
            rates.append(Rate(**asdict(figures) | names, drop=drop, is_in_use=is_in_use))
            earlier = _figures([earlier, figures])
        weeks = [Week(**asdict(_figures(own)), start=start) for start, own in _grouped(ours, _monday).items()]
        trends.append(Trend(repository, workflow, weeks))
    return Report(_figures(tallies), rates, trends)


def _grouped(tallies: list[Tally], key: Callable[[Tally], K]) -> dict[K, list[Tally]]:
    groups = defaultdict(list)
    for each in tallies:
        groups[key(each)].append(each)
    return groups


def _monday(tally: Tally) -> date:
    day = date(1970, 1, 1) + timedelta(tally.day)
    return day - timedelta(day.weekday())


def _figures(parts: Iterable[Tally | Figures]) -> Figures:
    counts = dict.fromkeys(("runs", "accepted", "rejected", "pending", "ignored", "blocked"), 0)
    credits = seconds = 0.0
    for part in parts:
        for name in counts:
            counts[name] += getattr(part, name)
        credits += part.credits
        seconds += part.seconds if isinstance(part, Tally) else (part.seconds_to_decision or 0) * part.decided
    accepted, decided = counts["accepted"], counts["accepted"] + counts["rejected"]
    low, high = interval(accepted, decided) if decided else (None, None)
    return Figures(
        **counts,
        decided=decided,
        rate=accepted / decided if decided else None,
        low=low,
        high=high,
        credits=credits,
        credits_per_accepted=credits / accepted if accepted else None,
        seconds_to_decision=seconds / decided if decided else None,
    )


def _drop(before: Figures, after: Figures, max_chance: float, when: str) -> Drop | None:
    if before.rate is None or after.rate is None:
        return None
    # A rejection often comes sooner than a merge, so the verdicts that are still to be expected count as good ones.
    share = before.decided / (before.decided + before.pending + before.ignored)
    awaited = max(0, min(after.pending, round(share * (after.decided + after.pending + after.ignored)) - after.decided))
    accepted, decided = after.accepted + awaited, after.decided + awaited
    if round(before.rate - accepted / decided, 9) < MIN_FALL:
        return None
    if (chance := chance_of_so_few(accepted, decided, before.accepted, before.decided)) >= max_chance:
        return None
    old, new = (f"{each.rate:.0%} ({each.accepted} of {each.decided})" for each in (before, after))
    return Drop(before.rate, after.rate, chance, f"acceptance fell from {old} to {new} {when} (p = {chance:.1g})")
