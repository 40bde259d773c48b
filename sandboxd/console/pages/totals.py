"""The pages that sum runs up: the overview, denied hosts, spend and enclave bits."""

from sandboxd.console import charts
from sandboxd.console.visit import Page, Route, Visit
from sandboxd.records.history import Budget, Denial, RunPage, Spending, Summary
from sandboxd.records.result import BitBalance

MAX_DENIALS = 100
MAX_CHARTED_BUDGETS = 12


def overview(visit: Visit) -> Page:
    summary = visit.source.get(Summary, "history/summary", days=(days := visit.days()))
    starts, periods = [each.start for each in summary.periods], summary.periods
    ended = {
        "succeeded": ("info", [each.runs - each.failed for each in periods]),
        "failed": ("bad", [each.failed for each in periods]),
    }
    return Page(
        "overview",
        days=days,
        summary=summary,
        running=visit.source.get(RunPage, "history/runs", show="running", limit=10),
        alerted=visit.source.get(RunPage, "history/runs", show="alerts", limit=3),
        labels=charts.labels_of(starts),
        runs_chart=charts.bars(starts, {**ended}),
        spend_chart=charts.bars(starts, {"credits": ("info", [each.credits for each in periods])}),
    )


def denied(visit: Visit) -> Page:
    denials = visit.source.get(list[Denial], "history/denials", days=(days := visit.days()), limit=MAX_DENIALS)
    return Page("denied", days=days, denials=denials, is_cut=len(denials) == MAX_DENIALS)


def spend(visit: Visit) -> Page:
    spending = visit.source.get(Spending, "history/spend", days=(days := visit.days(30)))

    def chart(budget: Budget) -> charts.Chart:
        # A limit is for a day, so it says nothing of one hour's bar.
        return charts.bars(spending.starts, {"credits": ("info", budget.series)}, budget.limit if days > 1 else None)

    charted = [(budget, chart(budget)) for budget in (spending.total, *spending.budgets[:MAX_CHARTED_BUDGETS])]
    return Page("spend", days=days, spending=spending, charted=charted, labels=charts.labels_of(spending.starts))


def enclaves(visit: Visit) -> Page:
    return Page("enclaves", balances=visit.source.get(list[BitBalance], "enclaves/ledger"))


ROUTES: list[Route] = [
    ("GET", "/", overview),
    ("GET", "/denied", denied),
    ("GET", "/spend", spend),
    ("GET", "/enclaves", enclaves),
]
