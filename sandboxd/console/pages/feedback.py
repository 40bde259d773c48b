"""Whether the work was any good, and what workflows are told because of it."""

from collections import defaultdict
from datetime import UTC, datetime, time, timedelta

from sandboxd.console import charts, text
from sandboxd.console.visit import Done, Page, Route, Visit, status_of
from sandboxd.errors import Refusal
from sandboxd.feedback import lessons, rates
from sandboxd.store.feedback_types import MAX_LESSON, Lesson

PERIODS = {30: "30 days", 90: "90 days", 365: "A year"}
MAX_TRENDS, MAX_RATES, MAX_LESSONS = 12, 500, 500
SOURCES = {"written": "Written", "rejection": "A rejection", "reply": "A maintainer's reply", "gate": "A check"}


def _selection(visit: Visit) -> dict[str, str | None]:
    return {name: visit.text(name) or None for name in ("repository", "workflow")}


def outcomes(visit: Visit) -> Page:
    days, selection = int(visit.choice("days", [*map(str, PERIODS)], "90")), _selection(visit)
    report = rates.report(visit.source, days, **selection)
    fallen = {(rate.repository, rate.workflow) for rate in report.rates if rate.drop}
    trends = [trend for trend in report.trends if any(week.decided for week in trend.weeks)]
    trends.sort(key=lambda each: ((each.repository, each.workflow) not in fallen, -sum(w.decided for w in each.weeks)))
    charted = [(each, _chart(each, (each.repository, each.workflow) in fallen)) for each in trends[:MAX_TRENDS]]
    shown = {"charted": charted, "rows": report.rates[:MAX_RATES]}
    return Page("outcomes", days=days, periods=PERIODS, selection=selection, report=report, **shown)


def _chart(trend: rates.Trend, has_fallen: bool) -> charts.Chart:
    """A week with no run keeps its place."""
    points = {
        week.start: (week.rate, week.low, week.high, f"{text.percent(week.rate)}, {week.accepted} of {week.decided}")
        for week in trend.weeks
        if week.rate is not None and week.low is not None and week.high is not None
    }
    mondays = [min(points) + timedelta(days) for days in range(0, (max(points) - min(points)).days + 1, 7)]
    starts = [datetime.combine(monday, time(), UTC) for monday in mondays]
    return charts.rates(starts, [*map(points.get, mondays)], "bad" if has_fallen else "info")


def list_lessons(visit: Visit, problem: Refusal | None = None) -> Page:
    """After a problem it shows what was typed, so that nothing is lost."""
    selection = {} if problem else _selection(visit)
    found = lessons.listing(visit.source, **selection)
    groups: dict[tuple[str, str], list[Lesson]] = defaultdict(list)
    for lesson in found:
        groups[lesson.repository, lesson.workflow].append(lesson)
    return Page(
        "lessons",
        status_of(problem) if problem else 200,
        problem=problem,
        typed=visit,
        selection=selection,
        groups=groups,
        shown={lesson.id for lesson in found[:MAX_LESSONS]} | {visit.id},
        more=max(0, len(found) - MAX_LESSONS),
        in_prompt={lesson.id for group in groups.values() for lesson in lessons.chosen(group)},
        sources=SOURCES,
        max_lesson=MAX_LESSON,
    )


def save_lesson(visit: Visit) -> Page | Done:
    try:
        if visit.id:
            lessons.edit(visit.source, visit.id, visit.text("text"))
        elif "/" in (repository := visit.text("repository").lower()) and visit.text("workflow"):
            lessons.add(visit.source, repository, visit.text("workflow").removesuffix(".md"), visit.text("text"))
        else:
            raise Refusal("name the repository as OWNER/NAME, and one of its workflows")
    except Refusal as problem:
        return list_lessons(visit, problem)
    return Done("/lessons?done=saved")


def delete_lesson(visit: Visit) -> Done:
    lessons.delete(visit.source, visit.id)
    return Done("/lessons?done=deleted")


ROUTES: list[Route] = [
    ("GET", "/outcomes", outcomes),
    ("GET", "/lessons", list_lessons),
    ("POST", "/lessons", save_lesson),
    ("POST", "/lessons/{id}/edit", save_lesson),
    ("POST", "/lessons/{id}/delete", delete_lesson),
]
