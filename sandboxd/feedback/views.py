"""Rates, outputs and lessons as lines for people."""

from datetime import UTC, datetime
from itertools import groupby

from sandboxd.cli.views import table
from sandboxd.feedback.lessons import chosen
from sandboxd.feedback.rates import Rate, Report
from sandboxd.store.feedback_types import Lesson, Output

_HEADINGS = "ENGINE,MODEL,PROMPT,RUNS,ACCEPTED,RATE,95% INTERVAL,PENDING,IGNORED,BLOCKED,CREDITS/ACCEPTED,DECIDED IN"


def rate_lines(report: Report) -> list[str]:
    lines = []
    for (repository, workflow), group in groupby(report.rates, lambda each: (each.repository, each.workflow)):
        rates = [*group]
        heading, *rows = table([_HEADINGS.split(","), *map(_rate_row, rates)])
        lines += ["", f"{repository}: {workflow}", f"  {heading}"]
        for rate, row in zip(rates, rows, strict=True):
            lines += [f"  {row}", *([f"    DROP: {rate.drop.text}"] if rate.drop else [])]
    return lines[1:]


def _rate_row(rate: Rate) -> list[str]:
    return [
        *(each or "-" for each in (rate.engine, rate.model, rate.prompt)),
        f"{rate.runs:,}",
        f"{rate.accepted:,} of {rate.decided:,}",
        *(["-", "-"] if rate.rate is None else [f"{rate.rate:.0%}", f"{rate.low:.0%} to {rate.high:.0%}"]),
        *(f"{each:,}" for each in (rate.pending, rate.ignored, rate.blocked)),
        "-" if rate.credits_per_accepted is None else f"{rate.credits_per_accepted:,.2f}",
        _duration(rate.seconds_to_decision),
    ]


def output_lines(outputs: list[Output]) -> list[str]:
    rows = [["MADE (UTC)", "WORKFLOW", "TYPE", "VERDICT", "DECIDED IN", "SIGNALS", "URL"]]
    for each in outputs:
        took = _duration(None if each.decided is None else max(0, each.decided - each.time))
        made = f"{datetime.fromtimestamp(each.time, UTC):%Y-%m-%d %H:%M}"
        rows.append([made, each.workflow, each.type, each.verdict, took, ", ".join(each.signals) or "-", each.url])
    return table(rows)


def lesson_lines(lessons: list[Lesson]) -> list[str]:
    lines = []
    in_order = sorted(lessons, key=lambda each: (each.repository, each.workflow))
    for (repository, workflow), group in groupby(in_order, lambda each: (each.repository, each.workflow)):
        used = chosen(own := [*group])
        lines += ["", f"{repository}: {workflow}"]
        for each in own:
            facts = [f"{datetime.fromtimestamp(each.time, UTC):%Y-%m-%d}", each.source, each.author, each.url]
            facts += ["(edited)"] * each.is_edited + ["(not in the prompt)"] * (each not in used)
            lines += [f"  {each.id}  {'  '.join(filter(None, facts))}", f"    {each.text}"]
    return lines[1:]


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    size, unit = (86400, "d") if seconds >= 86400 else (3600, "h") if seconds >= 3600 else (60, "min")
    return f"{seconds / size:.1f} {unit}"
