"""Bits: in a run, across runs, in parallel, and across a restart."""

import asyncio
import json
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.daemon import Daemon
from sandboxd.enclaves.purse import Purse
from sandboxd.enclaves.server import Broker
from sandboxd.errors import Refusal
from sandboxd.policy.enclave_model import Repository
from sandboxd.store import database
from sandboxd.store.bits import WINDOW_SECONDS, Bits
from sandboxd.store.ledger import Ledger
from tests.enclaves import ERROR, Private, causes, ok
from tests.tools import program

FLOOD = """
        from concurrent.futures import ThreadPoolExecutor
        show(*ThreadPoolExecutor(%d).map(lambda _: ask(answer(True)), range(%d)))
"""


def ledger(caller):
    balances = json.loads(caller.sandboxd("enclave", "ledger", "--json").stdout)
    return {each["repository"]: (each["spent"], each["left"]) for each in balances}


@given(st.lists(st.tuples(st.sampled_from(["a/b", "A/B", "a/c", "a/d", "a/e"]), st.integers(5, 70))))
def test_no_sequence_of_calls_exceeds_a_runs_budget(calls):
    purse = Purse([Repository("a/b", "confidential"), Repository("a/c", "internal"), Repository("a/d", "sealed")])
    left = {"a/b": 8, "a/c": 64, "a/d": 0, "a/e": 0}
    for name, bits in calls:
        if bits <= left[name.lower()]:
            purse.pay(purse.quote(name, bits), bits)
            left[name.lower()] -= bits
        else:
            with pytest.raises(Refusal):
                purse.pay(purse.quote(name, bits), bits)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 3600, WINDOW_SECONDS - 1]), st.lists(st.integers(5, 30), max_size=4)), max_size=6
    )
)
def test_no_sequence_of_calls_in_parallel_or_across_restarts_exceeds_the_days_budget(rounds):
    def pay(amount):
        """Each with a connection of its own, as another daemon has."""
        with suppress(Refusal):
            Bits(database.Database(f"{top}/store"), lambda: now).pay((0, "a/b"), amount, 40)
            paid.append((now, amount))
            return 0
        return amount

    now, paid = 0, []
    with tempfile.TemporaryDirectory(dir="/dev/shm") as top, ThreadPoolExecutor(4) as pool:
        for wait, amounts in rounds:
            now += wait
            refused = [*filter(None, pool.map(pay, amounts))]
            spent = sum(amount for at, amount in paid if at > now - WINDOW_SECONDS)
            assert spent <= 40 and all(spent + amount > 40 for amount in refused)


def test_each_caller_and_repository_has_a_day_of_its_own(tmp_path):
    store = Bits(database.Database(str(tmp_path / "store")))
    for account in ((0, "a/b"), (1, "a/b"), (0, "a/c")):
        store.pay(account, 6, 6)
    with pytest.raises(Refusal):
        store.pay((0, "a/b"), 6, 6)


def test_a_cancelled_call_keeps_its_turn():
    async def ask(_kind, _arguments):
        order.append("asked")
        await asyncio.sleep(0.02)
        order.append("answered")
        return ERROR

    async def main():
        broker, call = Broker(["script"], ask), {"name": "enclave_run_script", "arguments": {}}
        first = asyncio.create_task(broker.request("tools/call", call))
        while not order:
            await asyncio.sleep(0)
        first.cancel()
        await broker.request("tools/call", call)

    order = []
    asyncio.run(main())
    assert order == ["asked", "answered"] * 2


def test_a_store_of_the_first_format_keeps_its_spend(tmp_path, monkeypatch):
    path = str(tmp_path / "store")
    with monkeypatch.context() as older:
        older.setattr(database, "REVISION", "0001")
        with database.Database(path).transaction() as store:
            store.exec_driver_sql("INSERT INTO spend VALUES (0, 'key', ?, 90)", (int(time.time() // 60),))
    with closing(sqlite3.connect(path)) as store:
        assert ("bits",) not in store.execute("SELECT name FROM sqlite_master").fetchall()
    Bits((newer := Ledger(database.Database(path))).database).pay((0, "a/b"), 6, 80)
    assert newer.close_run((0, "key"), "next") == 90


def test_a_failed_call_is_paid_for_and_a_refused_one_is_not(alice, bob, daemon):
    private = Private(alice, "confidential")
    code = """
        show(ask(answer(0), {'type': 'integer', 'minimum': 0, 'maximum': 8}), ask('1 / 0'), ask(answer(True)))
    """
    assert private.drive(code) == [ERROR] * 3
    assert [(each.get("bits"), each["cause"][:16]) for each in causes(daemon, alice)] == [
        *((None, "it costs 9 bits,"), (6, "it exited with s"), (None, "it costs 6 bits,"))
    ]
    assert [(each["bits"], each["left"]) for each in alice.events("enclave.paid")] == [(6, 2)]
    assert ledger(alice)[private.name] == (6, 74) and private.name not in ledger(bob)
    assert f"{private.name}  6 " in alice.sandboxd("enclave", "ledger").stdout


def test_parallel_calls_share_the_budget(alice):
    assert sorted(Private(alice, "internal").drive(FLOOD % (12, 12))) == [ERROR] * 2 + [ok(True)] * 10


def test_a_sealed_repository_is_hidden_and_never_asked(alice, daemon):
    private = Private(alice, "sealed", alice.workspace / "vault")
    assert private.drive("        show(ask(answer(0), {'type': 'const', 'value': 0}), sh('ls vault'))") == [ERROR, ""]
    assert "0 left" in causes(daemon, alice)[0]["cause"]


def test_the_days_budget_holds_across_parallel_runs_workflows_and_a_restart(root, tmp_path):
    def run(workflow):
        policy = private.policy()
        policy["enclaves"][0]["repos"] = [private.entry | {"repo": private.name.upper() if workflow else private.name}]
        (path := root.top / f"{workflow}.yaml").write_text(json.dumps(policy))
        options = {"input": program(private.code(FLOOD % (1, 3))), "env": {"GITHUB_WORKFLOW": str(workflow)}}
        return root.output("python3 -", "--policy", path, **options).count("result")

    private, answered = Private(root, "internal", **{"max-daily-bits": 32}), []
    for workflows in ([0], [1, 2]):
        daemon = Daemon(tmp_path / "daemon")
        root.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
        try:
            with ThreadPoolExecutor() as pool:
                answered.append(sum(pool.map(run, workflows)))
            balance = ledger(root)[private.name]
        finally:
            assert daemon.stop() == ""
    assert (answered, balance) == ([3, 2], (30, 2))
