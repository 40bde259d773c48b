"""A report as lines of text, Markdown, JSON or HTML. In each, what an agent chose stays text."""

import base64
import hashlib
import json
from collections.abc import Callable
from datetime import datetime
from importlib.resources import files

import msgspec
from msgspec.structs import replace

from sandboxd.cli import views
from sandboxd.cli.reports.gather import Ranking, Report
from sandboxd.cli.reports.timeline import LEVELS, Row, in_order

MAX_MARKDOWN_BYTES = 1_000_000  # an Actions job summary takes 1 MiB
_EXAMPLES_IN_TEXT = 3
_MARKS = {"milestone": " ", "alert": "!", "warning": "-", "info": " "}  # the colours of a `diff` block
_FILTERS = {"process": "Processes", "network": "Network", "llm": "Models", "file": "Files", "other": "Other"}
_FAMILIES = {"syscall": "process", "files": "file", "workspace": "file", "budget": "llm"}


def as_text(report: Report) -> list[str]:
    return [
        f"Run {report.run}",
        "",
        "Alerts",
        *(f"  {line}" for line in _alert_lines(report) or ["none"]),
        "",
        "Summary",
        *(f"  {line}" for line in views.table([[*fact] for fact in _facts(report)])),
        "",
        "Timeline (UTC)",
        *(line for row in report.timeline for line in _row_lines(row)),
        "",
        *_footnotes(report),
    ]


def as_markdown(report: Report) -> list[str]:
    """Rows give way to the size limit, those that matter least first."""
    room = MAX_MARKDOWN_BYTES - _size(_markdown(replace(report, timeline=[]))) - 1000  # for one more footnote
    kept, left_out = [], report.left_out
    for row in sorted(report.timeline, key=lambda row: LEVELS.index(row.level)):
        if (room := room - _size(_row_lines(row))) >= 0:
            kept.append(row)
        else:
            left_out += row.count
    return _markdown(replace(report, timeline=in_order(kept), left_out=left_out))


def _markdown(report: Report) -> list[str]:
    """Only a line of backticks closes a fence, and each line within one starts with words of ours."""
    return [
        f"## sandboxd run {_code(report.run)}",
        "",
        "### Alerts",
        "",
        *(["```diff", *(f"- {line}" for line in _alert_lines(report)), "```"] if report.alerts else ["None."]),
        "",
        "### Summary",
        "",
        *(f"- **{name}:** {_code(text)}" for name, text in _facts(report)),
        "",
        "### Timeline (UTC)",
        "",
        "```diff",
        *(line for row in report.timeline for line in _row_lines(row)),
        "```",
        "",
        *_footnotes(report),
    ]


def as_json(report: Report) -> list[str]:
    return json.dumps(msgspec.to_builtins(report), indent=1).splitlines()


def as_html(report: Report) -> list[str]:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"clock": _clock, "number": "{:,}".format, "family": _family}
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.html", "report.css"))
    present = set(map(_family, report.timeline))
    page = environment.from_string(template).render(
        report=report,
        style=style,
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        filters={name: label for name, label in _FILTERS.items() if name in present},
        footnotes=[note.replace("`", "") for note in _footnotes(report)],
    )
    return page.split("\n")


def _facts(report: Report) -> list[tuple[str, str]]:
    return [*report.summary.items(), *((name, _ranked(ranking)) for name, ranking in report.rankings.items())]


def _ranked(ranking: Ranking) -> str:
    others = [f"others ({ranking.others:,})"] if ranking.others else []
    return ", ".join([*(f"{name} ({count:,})" for name, count in ranking.top), *others])


def _alert_lines(report: Report) -> list[str]:
    more = [f"and {report.alerts_left_out:,} more"] if report.alerts_left_out else []
    return [*(f"{_clock(alert.time)}  {alert.text}" for alert in report.alerts), *more]


def _row_lines(row: Row) -> list[str]:
    mark = _MARKS[row.level]
    times = f"{row.count:,} times until {_clock(row.until)}: " if row.count > 1 else ""
    lines = [f"{mark} {_clock(row.time)}  {row.type:17}  {times}{row.text}"]
    if row.examples:
        examples = [*row.examples[: _EXAMPLES_IN_TEXT - 1], row.examples[-1]]
        lines += [f"{mark:35}| {text}" for text in (*examples, f"and {row.count - len(examples):,} more")]
    return lines


def _footnotes(report: Report) -> list[str]:
    notes = [f"{report.events:,} events in {len(report.timeline):,} rows. `sandboxd logs` lists them all."]
    if report.left_out:
        notes.append(f"{report.left_out:,} events are left out of the timeline for its size; the summary counts them.")
    if report.unknown_events:
        notes.append(f"Events of an unknown type or shape, shown but not summed up: {report.unknown_events:,}.")
    if report.unreadable_lines:
        notes.append(f"Lines that are not events, and were skipped: {report.unreadable_lines:,}.")
    return [*notes, "A report does not check the record: `sandboxd verify` does."]


def _family(row: Row) -> str:
    family = _FAMILIES.get(prefix := row.type.partition(".")[0], prefix)
    return family if family in (*_FILTERS, "run", "alert") else "other"


def _clock(time: datetime) -> str:
    return f"{time:%H:%M:%S.%f}"[:-3]


def _code(text: str) -> str:
    """Longer delimiters would not do: GitHub's parser gives up on long runs of backticks."""
    return "` {} `".format(text.replace("`", r"\x60"))


def _size(lines: list[str]) -> int:
    """At most, since a space may yet be put into each workflow command."""
    return sum(len(line.encode()) + 1 + line.count("::") + line.count("##[") for line in lines)


FORMATS: dict[str, Callable[[Report], list[str]]] = {
    "text": as_text,
    "markdown": as_markdown,
    "json": as_json,
    "html": as_html,
}
SUFFIXES = {".md": "markdown", ".json": "json", ".html": "html", ".htm": "html"}
