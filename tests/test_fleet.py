"""Several daemons on one PostgreSQL."""

import ctypes
import json
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest

from lab.internet import Reply
from lab.models import ScriptedModel
from lab.postgres import PASSWORD
from sandboxd.cli import doctor
from sandboxd.cli.client import Daemon as Client
from sandboxd.errors import Refusal
from sandboxd.policy.operator import StoreSettings, StoreUrl
from sandboxd.policy.operator_file import read_operator
from sandboxd.runs import storage
from sandboxd.store import Unreachable
from sandboxd.store.bits import Bits
from sandboxd.store.database import Database
from sandboxd.store.leases import Ticket
from sandboxd.store.ledger import Ledger
from tests.caller import ALICE, KEY, eventually
from tests.enclaves import ERROR, Private, ok
from tests.test_budgets import KEYS, ONE_INPUT, billed, calls
from tests.tools import policy_file, program

heavy = pytest.mark.heavy
SO_ATTACH_FILTER = 26


def ask(daemon, *request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOXD_SOCKET", str(daemon.socket))
        with closing(Client()) as client:
            return client.call(*request)


@heavy
def test_three_daemons_keep_one_budget_and_one_lease_through_a_crash_of_the_database(
    postgres, operate, new_caller, internet
):
    model, marks = ScriptedModel(KEY, wants=100_000, seconds=0.05), []
    site = internet.site("api.anthropic.com", model)
    internet.site("turns.test", lambda request: marks.append(request.target) or Reply())
    url, callers = postgres.new_database(), [new_caller(ALICE) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        daemons = [*pool.map(lambda caller: operate({"store": {"url": url, "expiry": "3m"}}, caller), callers)]
    budget = "--llm=anthropic", "--max-daily-ai-credits=9.5"
    lease = "--lease=acme/app#1", "--allow-domains=turns.test"

    def start(caller, script, flags):
        return caller.popen("run", *flags, "--", "sh", "-c", script, stdin=-1, **KEYS)

    # Each spends, stops until the database is down, and goes on. Together they want 18 credits.
    spend = f"{calls(1)}; read go; echo again; {calls(5, at_once=True)}"
    spenders = [start(caller, spend, budget) for caller in callers]
    turn = "curl -s turns.test/in/{0}; read go; curl -s turns.test/out/{0}"
    takers = [start(caller, turn.format(number), lease) for number, caller in enumerate(callers)]
    assert [client.stdout.readline() for client in spenders] == ["200\n"] * 3
    eventually(lambda: marks and len(json.loads(callers[0].sandboxd("leases", "--json").stdout)) == 3, 60)

    postgres.stop(crash=True)
    for client in (*spenders, *takers):
        print("go", file=client.stdin, flush=True)
    assert [client.stdout.readline() for client in spenders] == ["again\n"] * 3
    eventually(lambda: len(marks) > 1, 60)
    for flags in (budget, lease):
        refused = callers[1].run("echo ran", *flags, **KEYS)
        assert (refused.returncode, refused.stdout) == (125, "")
        assert f"cannot use the store at postgresql://127.0.0.1:{postgres.port}/" in refused.stderr
        assert "made-up" not in refused.stderr
    seen = callers[2].output(f"env; cat {daemons[2].state.with_name('config.yaml')} 2>&1; echo ran")
    assert seen.endswith("ran\n") and PASSWORD not in seen  # it needs nothing that is shared
    assert (len(site.requests), len(marks)) == (3, 2)

    # Again, while calls are being reserved and settled.
    postgres.start()
    eventually(lambda: len(site.requests) > 3, 60)
    postgres.stop(crash=True)
    postgres.start()
    said = [client.communicate(timeout=90) for client in (*spenders, *takers)]
    assert [client.returncode for client in (*spenders, *takers)] == [0] * 6, said
    assert 9 < billed(model) <= 9.5 + ONE_INPUT
    assert [mark.split("/")[1] for mark in marks] == ["in", "out"] * 3
    assert all(one[-1] == other[-1] for one, other in [*pairwise(marks)][::2])
    last = callers[0].run(calls(1), *budget, **KEYS)
    assert (last.stdout, "across the fleet" in last.stderr) == ("402\n", True)
    assert callers[0].last_run()["llm"]["daily"]["credits"] == pytest.approx(billed(model))

    # What one daemon is told of outcomes, the others know.
    output = {"repository": "acme/app", "workflow": "w", "key": "k", "type": "add_comment", "verdict": "pending"}
    ask(daemons[0], "POST", "/v1/outcomes", {"outputs": [output | {"time": time.time()}]})
    ask(daemons[1], "POST", "/v1/outcomes/findings", {"key": "k", "verdict": "accepted"})
    assert [(each["accepted"], each["pending"]) for each in ask(daemons[2], "GET", "/v1/outcomes/tallies")] == [(1, 0)]

    # Two daemons' runs ask four questions of 6 bits, and the day has 18.
    private = Private(callers[0], "internal", **{"max-daily-bits": 18})
    code = program(private.code("        show(ask(answer(True)), ask(answer(True)))"))
    policy = policy_file(callers[0], private.policy())
    with ThreadPoolExecutor() as pool:
        said = "".join(pool.map(lambda caller: caller.output("python3 -", "--policy", policy, input=code), callers[:2]))
    assert sorted(map(json.loads, said.splitlines())) == [ERROR] + [ok(True)] * 3
    assert [each["spent"] for each in json.loads(callers[2].sandboxd("enclave", "ledger", "--json").stdout)] == [18]


@heavy
def test_runs_end_when_the_store_stays_away(postgres, operate, alice, internet):
    site = internet.site("api.anthropic.com", ScriptedModel(KEY))
    operate({"store": {"url": postgres.new_database(), "expiry": "3s"}}, alice)
    with (
        alice.running(f"echo ready; read go; {calls(1)}", "--llm=anthropic", "--budget-key=k", **KEYS) as spender,
        alice.running("echo ready; cat", "--lease=a") as holder,
    ):
        postgres.stop()
        print("go", file=spender.stdin, flush=True)
        assert (holder.wait(60), spender.wait(60), site.requests) == (125, 125, [])
        assert "lost the lease a" in holder.stderr.read() and "cannot keep the daily budget" in spender.stderr.read()


@heavy
def test_doctor_tries_the_store(postgres, tmp_path, monkeypatch):
    def verdict(url):
        config.write_text(f"store: {url}")
        return next(each for each in doctor.examine(str(tmp_path), str(config)) if each.name == "shared store")

    monkeypatch.setattr(doctor.trials, "apart", lambda trial: None)  # those of the kernel
    (config := tmp_path / "config.yaml").touch(0o600)
    good, bad = verdict(url := postgres.new_database()), verdict(url.replace("made-up", "mistaken"))
    assert (good.verdict, bad.verdict, "password authentication failed" in bad.detail) == ("ok", "FAIL", True)


@heavy
def test_racing_writers_take_turns_whatever_the_servers_isolation(postgres):
    def race(number):
        with closing(Database(url)) as database:
            held = Ledger(database).try_hold((0, "key"), 100, str(number), 1, 30, 30)
            is_first = not Ticket(database, 0, "a", str(number), 600).try_take("here")
            paid = 0
            with pytest.raises(Refusal, match="60 of the 60"):
                for _ in range(100):
                    Bits(database).pay((0, "a/b"), 1, 60)
                    paid += 1
        return held or 0, is_first, paid

    url = postgres.new_database() + "?options=-c%20default_transaction_isolation%3Dserializable"
    with ThreadPoolExecutor(6) as pool:
        assert [*map(sum, zip(*pool.map(race, range(6)), strict=True))] == [90, 1, 60]


@heavy
def test_a_restart_goes_unnoticed_a_silent_server_is_given_up_and_its_clock_counts(postgres, monkeypatch):
    with closing(Database(postgres.new_database())) as database:
        ticket, real = Ticket(database, 0, "a", "run", 600), time.time
        ticket.try_take("here")
        postgres.stop()
        postgres.start()
        assert ticket.renew()
        with monkeypatch.context() as patch, closing(Database(postgres.url(database.name.rpartition("/")[2]))) as fast:
            patch.setattr(time, "time", lambda: real() + 86400)
            assert Ticket(fast, 0, "a", "other", 600).try_take("there")

        monkeypatch.setattr("sandboxd.store.postgres.TRANSACTION_SECONDS", 0.2)
        with pytest.raises(Unreachable), database.reading() as store:
            backend = store.exec_driver_sql("SELECT pg_backend_pid()").scalar()
            [process] = [each for each in postgres.processes() if each.pid == backend]
            process.suspend()
            try:
                store.exec_driver_sql("SELECT 1")
            finally:
                process.resume()


@heavy
def test_a_half_open_connection_is_replaced_long_before_a_transactions_deadline(postgres, monkeypatch):
    monkeypatch.setattr("sandboxd.store.postgres.TRANSACTION_SECONDS", 120)
    with closing(Database(url := postgres.new_database())) as database, database.reading():
        pass  # the tables are made at leisure
    monkeypatch.setattr("sandboxd.store.postgres.UNHEARD_SECONDS", 1)
    with closing(Database(url)) as database:
        with database.reading() as store:
            line = socket.socket(fileno=os.dup(store.connection.driver_connection.fileno()))
        drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))  # BPF: return 0
        with line:
            line.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(drop_all)))
        began = time.monotonic()
        assert not Ticket(database, 0, "a", "run", 600).try_take("here") and time.monotonic() < began + 60


def test_a_reservation_or_a_settlement_whose_answer_was_lost_counts_once(database):
    ledger, account = Ledger(database), (0, "key")
    for call in (1, 2):
        assert [ledger.try_hold(account, 100, "run", call, 60, 60) for _ in range(2)] == [60, 60]
        for _ in range(2):
            ledger.settle(account, "run", call, 10)
    assert [ledger.close_run(account, "run") for _ in range(2)] == [20, 20]


def test_a_reader_holds_up_no_writer(database):
    ledger, count = Ledger(database), "SELECT count(*) FROM spend"
    with database.reading() as store:
        assert store.exec_driver_sql(count).scalar() == 0
        ledger.settle((0, "key"), "run", 1, 10)
        assert store.exec_driver_sql(count).scalar() == 0
    assert ledger.close_run((0, "key"), "run") == 10


def test_in_a_fleet_a_caller_is_known_by_name(monkeypatch):
    def owners(users, url="postgresql://db/fleet"):
        monkeypatch.setattr(storage.pwd, "getpwuid", lambda uid: SimpleNamespace(pw_name=users[uid]))
        machine = storage.Storage("", StoreSettings(url and StoreUrl(url)))
        return [machine.owner(uid) for uid in (1000, 1001, 1002)]

    runner, other, nameless = owners({1000: "runner", 1001: "other"})
    assert owners({1000: "other", 1001: "runner"}) == [other, runner, 1002] and len({runner, other, nameless}) == 3
    assert owners({1000: "runner"}, url=None) == [1000, 1001, 1002]


@pytest.mark.parametrize(
    ("store", "mode", "said"),
    [
        ("postgresql://u:hunter2@db/x", 0o600, None),
        ("{url: 'postgres://u@db1,db2/x?sslmode=verify-full', expiry: 2m}", 0o644, None),
        ("postgresql://u:hunter2@db/x", 0o644, "must be private"),
        ("postgresql://db/x?password=hunter2", 0o644, "must be private"),
        ("postgresql://u:a@hunter2@db/x", 0o600, ":1: store: expected postgresql://"),
        ("postgresql://u:hunter2/a@db/x", 0o600, "expected postgresql://"),
        ("postgresql://u:hunter2%2F@db/x", 0o644, "must be private"),
        ("postgresql://u:hunter2/x", 0o600, "expected postgresql://"),
        ("postgresql://db/x&password=hunter2", 0o600, "expected postgresql://"),
        ("postgresql://db?password=a@hunter2", 0o600, "expected postgresql://"),
        ("'postgresql://u:hunter2@db/x", 0o600, "config.yaml"),
        ("{uri: 'postgresql://u:hunter2@db/x'}", 0o600, "url"),
        ("['postgresql://u:hunter2@db/x']", 0o600, "store"),
        ("postgresql://u:hunter2@[::1]:5432,db-2.test:6432/x", 0o600, None),
        ("postgresql:///x?host=/run/postgresql", 0o644, None),
        ("mysql://u:hunter2@db/x", 0o600, "expected postgresql://"),
        ("{expiry: 2h}", 0o600, "from 1s to 1h"),
    ],
)
def test_the_operators_store_is_checked_and_its_password_never_shown(tmp_path, store, mode, said):
    (config := tmp_path / "config.yaml").write_text(f"store: {store}")
    config.chmod(mode)
    if not said:
        assert read_operator(str(config)).settings.store.url in store
        return
    with pytest.raises(Refusal, match=said) as refusal:
        read_operator(str(config))
    assert "hunter2" not in str(refusal.value)


def test_a_reload_does_not_move_the_store(root, operate):
    config = operate({}, root).state.with_name("config.yaml")
    config.write_text("store: postgresql://127.0.0.1/elsewhere")
    assert "needs a restart" in root.sandboxd("reload").stderr
    config.write_text("defaults: {timeout: 1h}")
    assert root.sandboxd("reload").returncode == 0
