"""What a caller's runs add up to, from the roll-ups. Everything here blocks."""

from sqlalchemy import func, literal_column, select

from proxy.llm.money import NANO
from sandboxd.records.history import Budget, Denial, Period, Spending, Summary
from sandboxd.store import history, rollups
from sandboxd.store.approvals import Queue
from sandboxd.store.database import Database
from sandboxd.store.ledger import WINDOW_MINUTES
from sandboxd.store.schema import budgets, spend

MAX_BUDGETS = 100
MAX_LIVE_RUNS = 50  # whose denials are shown before they end


def summary(database: Database, owner: int, days: int, unindexed: int) -> Summary:
    with database.reading() as store:
        now = database.now()
        periods = rollups.periods(store, owner, rollups.starts(days, now))
        counts = history.count(store, owner, now, "running"), history.count(store, owner, now, "waiting")
        approvals = Queue(database, owner).count(store)
    sums = {name: round(sum(getattr(each, name) for each in periods), 9) for name in Period.__struct_fields__[1:]}
    return Summary(*counts, approvals, Period(periods[0].start, **sums), periods, database.is_shared, unindexed)


def denials(database: Database, owner: int, days: int, limit: int) -> list[Denial]:
    """Those of live runs too, which are not rolled up yet."""
    with database.reading() as store:
        now = database.now()
        found = {each.what: each for each in rollups.most_denied(store, owner, rollups.starts(days, now).start, limit)}
        live = history.listing(store, owner, now, "running", {}, "", "", MAX_LIVE_RUNS)
        for result in filter(None, (history.result_of(store, owner, row.id) for row in live if row.denied)):
            for denial in rollups.denials_in(result):
                rollups.merge(found, denial)
    return sorted(found.values(), key=lambda each: (-each.runs, -each.count, each.what))[:limit]


def spending(database: Database, owner: int, days: int, owners_limit: float | None) -> Spending:
    with database.reading() as store:
        starts = rollups.starts(days, now := database.now())
        series = rollups.spend_series(store, owner, starts)
        used = select(*budgets.c["budget_key", "daily_limit"]).filter_by(owner=owner)
        limits = {key: limit / NANO for key, limit in store.execute(used) if limit is not None}
        # An expression, or SQLite would read all of the owner's rows in the order of their keys.
        name = (spend.c.budget_key + literal_column("''")).label("name")
        recent = select(name, func.sum(spend.c.amount)).where(spend.c.owner == owner).group_by(name)
        recent = recent.where(spend.c.minute >= int(now // 60) - WINDOW_MINUTES)
        spent = {key: max(0, int(amount)) for key, amount in store.execute(recent)}

    def budget(key: str, limit: float | None, amount: int, amounts: list[float]) -> Budget:
        return Budget(key, limit, amount / NANO, [round(each / NANO, 9) for each in amounts])

    keys = sorted(series, key=lambda key: (-sum(series[key]), key))[:MAX_BUDGETS]
    totals = [sum(each[at] for each in series.values()) for at in range(len(starts))]
    return Spending(
        [*map(rollups.moment, starts)],
        [budget(key, limits.get(key), spent.get(key, 0), series[key]) for key in keys],
        budget("", owners_limit, sum(spent.values()), totals),
    )
