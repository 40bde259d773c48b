"""Money and bits count once, whatever happens to the store."""

import asyncio
import fcntl
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from proxy.llm.money import NANO
from sandboxd.policy.operator import StoreSettings
from sandboxd.runs.daily import DailyBudget, DailyBudgets
from sandboxd.runs.storage import Storage
from sandboxd.store import Unreachable
from sandboxd.store.bits import Bits
from sandboxd.store.database import Database
from sandboxd.store.ledger import Ledger
from sandboxd.workers.service import Hold, Settle

ACCOUNT, BUDGET = (0, "key"), DailyBudget(0, "key", 100, None)


@pytest.fixture
def flaky(database, monkeypatch):
    """A daemon's budgets. `faults` says, for each of the next commits, whether its reply is lost."""

    @contextmanager
    def transaction(turn):
        if state.is_down:
            raise Unreachable("it is down")
        with database.transaction(turn) as store:
            yield store
        if state.faults and state.faults.pop(0):
            raise Unreachable("the reply was lost")

    storage = Storage("", StoreSettings())
    storage._database = SimpleNamespace(transaction=transaction, now=database.now)
    storage.renewal = 0.01
    monkeypatch.setattr("sandboxd.runs.storage.RETRY_SECONDS", 0)
    state = SimpleNamespace(budgets=DailyBudgets(storage), faults=[], is_down=False)
    return state


def spent(database):
    return Ledger(database).close_run(ACCOUNT, "none")


def test_an_enclaves_payments_whose_replies_were_lost_count_once(database, flaky):
    async def pay():
        await flaky.budgets.pay_bits(0, "a/b", 6, 12)
        await flaky.budgets.charge_ahead(BUDGET, 50 * NANO)

    flaky.faults = [True, False] * 4
    for _ in range(2):  # the second just fits
        asyncio.run(pay())
    assert (Bits(database).balances(0)[0].spent, spent(database), flaky.faults) == (12, 100 * NANO, [])


def test_what_a_run_spent_is_charged_when_the_store_comes_back_after_its_end(database, flaky):
    async def live():
        granted, failures = asyncio.Queue(), asyncio.Queue()
        proxy, storage = SimpleNamespace(send=granted.put), flaky.budgets.storage
        storage.renewal, storage.patience = 600, -1
        account = await flaky.budgets.open_account(BUDGET, "run", failures.put_nowait)
        account.handle(Hold(1, 40 * NANO, 40 * NANO), proxy)
        await granted.get()
        flaky.faults = [True]
        account.handle(Hold(2, 40 * NANO, 40 * NANO), proxy)  # reserved, but never forwarded
        assert "cannot keep the daily budget" in await failures.get()
        flaky.is_down, storage.renewal = True, 0.01
        account.handle(Settle(1, 3 * NANO), proxy)
        await account.close()
        await asyncio.sleep(0.03)
        flaky.is_down = False
        await asyncio.gather(*flaky.budgets._catching_up)

    asyncio.run(asyncio.wait_for(live(), 60))
    assert spent(database) == 3 * NANO


def test_a_reservation_that_lapsed_unheard_is_not_charged_beside_its_repeat(database):
    now = [time.time()]
    ledger = Ledger(database, lambda: now[0])
    for _ in range(2):
        assert ledger.try_hold(ACCOUNT, 100, "run", 1, 60, 60) == 60
        now[0] += 31
    ledger.settle(ACCOUNT, "run", 1, 10)
    assert ledger.close_run(ACCOUNT, "run") == 10


def test_an_earlier_releases_file_opens_whole_after_a_power_cut_for_several_daemons_at_once(tmp_path, monkeypatch):
    (before := tmp_path / "before").mkdir()
    with monkeypatch.context() as older:
        older.setattr("sandboxd.store.database.REVISION", "0002")
        with closing(Database(f"{before}/store")) as database, database.reading():
            pass
    with closing(sqlite3.connect(before / "store", isolation_level=None)) as store:
        store.executescript(f"""
            PRAGMA journal_mode = PERSIST; PRAGMA cache_size = 1;
            INSERT INTO spend VALUES (0, 'key', {int(time.time() // 60)}, 90);
            INSERT INTO bits VALUES (0, 'a/b', {time.time()}, 6, 80);
            BEGIN; DELETE FROM spend; DELETE FROM bits; CREATE TABLE spilt AS SELECT randomblob(200000);
        """)
        after = shutil.copytree(before, tmp_path / "after")  # half written, beside its journal

    def pay(_):
        with closing(Database(f"{after}/store")) as database:
            Bits(database).pay((0, "a/b"), 1, 80)
            with database.reading() as store:
                assert store.exec_driver_sql("PRAGMA synchronous").scalar() == 2  # FULL
            return spent(database), Bits(database).balances(0)[0].spent

    with ThreadPoolExecutor(4) as pool:
        seen = [*pool.map(pay, range(4))]
    assert (min(seen)[0], max(seen)) == (90, (90, 10))


def test_no_write_to_sqlite_overlaps_another_writers_checkpoint(tmp_path, monkeypatch):
    with closing(Database(f"{tmp_path}/store")) as database:
        assert spent(database) == 0
        monkeypatch.setattr("sandboxd.store.sqlite.BUSY_SECONDS", 0)
        with open(tmp_path / "store-turn") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            assert Bits(database).balances(0) == []
            with pytest.raises(Unreachable, match="locked"):
                spent(database)
