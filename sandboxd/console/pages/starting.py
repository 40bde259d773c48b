"""Starting a workflow, and following it."""

from sandboxd.console import menu
from sandboxd.console.source import Declined
from sandboxd.console.visit import Done, Page, Route, Visit


def form(visit: Visit, problem: Declined | None = None) -> Page:
    return Page(
        "start",
        problem.status if problem else 200,
        problem=problem,
        order=_order(visit),
        catalogue=visit.source.ask(menu.Catalogue, menu.ListWorkflows()),
        launches=visit.source.ask(list[menu.Launch], menu.ListLaunches()),
        max_task=menu.MAX_TASK_LENGTH,
    )


def _order(visit: Visit) -> menu.Start:
    return menu.Start(visit.text("workflow"), visit.text("task"), visit.text("engine"), visit.text("apply") == "on")


def start(visit: Visit) -> Page | Done:
    try:
        return Done(f"/start/{visit.source.ask(int, _order(visit))}")
    except Declined as problem:
        return form(visit, problem)


def one(visit: Visit) -> Page:
    number = int(visit.id) if visit.id.isdecimal() else 0
    for launch in visit.source.ask(list[menu.Launch], menu.ListLaunches(number)):
        if launch.number == number:
            return Page("launch", launch=launch)
    raise Declined("this console has not started that, or no longer keeps it; its runs are under Runs", 404)


def cancel(visit: Visit) -> Done:
    visit.source.fetch(menu.Cancel(one(visit).values["launch"].number))
    return Done(f"/start/{visit.id}")


ROUTES: list[Route] = [
    ("GET", "/start", form),
    ("POST", "/start", start),
    ("GET", "/start/{id}", one),
    ("POST", "/start/{id}/cancel", cancel),
]
