"""The list of runs, and one run."""

from collections.abc import Iterator
from dataclasses import dataclass

from sandboxd.cli import views
from sandboxd.cli.reports import timeline
from sandboxd.cli.sources import parse_event
from sandboxd.console.visit import Done, Page, Route, Visit
from sandboxd.records.history import EventPage, RunDetail, RunPage

EVENTS_A_PAGE = 200
SHOWS = {
    "all": "All",
    "running": "Live",
    "failed": "Failed",
    "alerts": "Alerts",
    "denied": "Denied",
    "waiting": "Staged",
}
_TONES = {"alert": "bad", "warning": "warn", "milestone": "info", "info": ""}


@dataclass
class Line:
    time: str
    type: str
    tone: str
    text: str
    count: int = 1


def listing(visit: Visit) -> Page:
    filters = {"show": visit.choice("show", [*SHOWS])}
    filters |= {name: visit.text(name) for name in ("text", "workflow", "repository")}
    page = visit.source.get(RunPage, "history/runs", before=visit.text("before"), **filters)
    return Page("runs", page=page, filters=filters, shows=SHOWS, is_first=not visit.text("before"))


def one(visit: Visit) -> Page:
    detail = visit.source.get(RunDetail, f"history/runs/{visit.id}")
    cursor = {name: visit.text(name) for name in ("after", "before", "last") if visit.text(name)}
    if not cursor and detail.run.state == "running":
        cursor = {"last": "true"}
    events = visit.source.get(EventPage, f"history/runs/{visit.id}/events", limit=EVENTS_A_PAGE, **cursor)
    return Page("run", run=detail.run, result=detail.result, events=events, lines=[*_lines(events)])


def _lines(page: EventPage) -> Iterator[Line]:
    """Neighbours that read the same are one line."""
    last = None
    for event in filter(None, (parse_event(line.encode(errors="replace")) for line in page.lines)):
        kind, text = timeline.shown(event["type"], 40), timeline.shown(views.details(event))
        if last and (last.type, last.text) == (kind, text):
            last.count += 1
        else:
            yield (last := Line(event["time"][11:23].rstrip("Z"), kind, _TONES[timeline.level_of(event)], text))


def stop(visit: Visit) -> Done:
    visit.source.post(f"history/runs/{visit.id}/stop")
    return Done(f"/runs/{visit.id}")


ROUTES: list[Route] = [("GET", "/runs", listing), ("GET", "/runs/{id}", one), ("POST", "/runs/{id}/stop", stop)]
