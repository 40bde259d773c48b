"""The index of runs, as the console reads it: on one machine, and across a fleet."""

import json
import os
import shutil
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sqlalchemy import event

from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from proxy.llm.money import NANO
from sandboxd.cli.client import Daemon
from sandboxd.records import paging
from sandboxd.records.events import RunEnded, RunStarted
from sandboxd.records.record import to_json
from sandboxd.records.retention import sweep
from sandboxd.records.store import Store
from sandboxd.runs import indexer
from sandboxd.runs.indexer import Indexer
from sandboxd.store import history, overviews, rollups, schema
from sandboxd.store.database import Database
from sandboxd.store.ledger import Ledger
from tests.caller import eventually

HOSTILE = "'; DROP TABLE runs; -- \0 %_ <b>"


def ask(caller, path, body=None, status=200):
    """Through curl, as the manual has it."""
    data = [] if body is None else ["--data", json.dumps(body)]
    socket = ["--unix-socket", caller.environment["SANDBOXD_SOCKET"]]
    command = caller.as_self("curl", "-sS", "-w", "%{http_code}", *socket, *data, f"http://sandboxd/v1/{path}")
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert int(said[-3:]) == status, said
    return json.loads(said[:-3] or "null")


def all_events(caller, run):
    lines, page = [], {"end": 0, "size": 1}
    while page["end"] < page["size"]:
        page = ask(caller, f"history/runs/{run}/events?limit=3&after={page['end']}")
        lines += page["lines"]
    return lines


def refused(host):
    return NetworkVerdict("dns", host, None, False, "no rule allows it", fix=f"--allow-domains {host}")


class Machine:
    """A state directory and its indexer, with no daemon."""

    def __init__(self, state, database):
        (state / "runs").mkdir(parents=True)
        self.state, self.records, self.database = state, Store(str(state)), database
        self.restart()

    def restart(self):
        self.indexer = Indexer(self.records, self.database, "here", int)

    def begin(self, *events, uid=7, days_ago=0, command=("make",), workflow=""):
        started = datetime.now(UTC) - timedelta(days=days_ago)
        run = f"{started:%Y%m%d-%H%M%S-%f}00"
        record = self.records.create(uid, run)
        first = RunStarted(run, uid, 70000, [*command], "/work", {}, [], [], workflow=workflow)
        record.extend([(started, each) for each in (first, *events)])
        return record

    def ran(self, *events, status=0, **options):
        return self.end(self.begin(*events, **options), status)

    def end(self, record, status=0, reason="exited"):
        record.end(RunEnded(reason, status))
        record.finish()
        record.close()
        return record.result.id

    def index(self):
        while self.indexer.step({}).has_more:
            pass

    def listed(self, show="all", owner=7, text="", before="", **names):
        self.index()
        with self.database.reading() as store:
            rows = history.listing(store, owner, self.database.now(), show, names, text, before, 1000)
        return [row.id for row in rows]

    def total(self, days=7):
        self.index()
        return overviews.summary(self.database, 7, days, 0).total

    def denials(self, days=7):
        self.index()
        return [(each.what, each.count, each.runs) for each in overviews.denials(self.database, 7, days, 100)]


@pytest.fixture
def machine(tmp_path, database):
    return Machine(tmp_path / "state", database)


def test_runs_are_filtered_and_summed_for_their_owner_alone(machine):
    old = machine.ran(refused("a.test"), days_ago=20)
    failed = machine.ran(refused("a.test"), refused("a.test"), status=1, command=["sh", HOSTILE], workflow=HOSTILE)
    alerted = machine.ran(refused("a.test"), refused(HOSTILE), Alert("canary", HOSTILE), command=["sh", "aXb"])
    theirs = machine.ran(refused("theirs.test"), uid=8)
    assert (machine.listed(), machine.listed(owner=8)) == ([alerted, failed, old], [theirs])
    assert (machine.listed("failed"), machine.listed("alerts"), machine.listed(before=failed)) == (
        [failed],
        [alerted],
        [old],
    )
    assert (
        machine.listed(workflow=HOSTILE) == machine.listed(text="drop table") == machine.listed(text="%_") == [failed]
    )
    assert machine.listed(text="AxB") == machine.listed(text=alerted[4:]) == [alerted]
    week, month = machine.total(), machine.total(30)
    assert (week.runs, week.failed, week.alerts, week.denied, month.runs, machine.total(1).runs) == (2, 1, 1, 4, 3, 2)
    assert machine.denials() == [("a.test", 3, 2), (HOSTILE.replace("\0", "\ufffd"), 1, 1)]
    [most] = overviews.denials(machine.database, 7, 30, 1)
    assert (most.count, most.runs, most.fix, most.last_run) == (4, 3, "--allow-domains a.test", alerted)


def test_each_run_counts_once_however_often_it_is_read(machine, monkeypatch):
    monkeypatch.setattr(indexer, "BATCH", 2)
    runs = [machine.ran(refused("a.test")) for _ in range(5)]
    assert machine.indexer.step({}).unindexed == 3
    machine.restart()  # and it carries on where it was
    assert machine.indexer.step({}).unindexed == 1
    runs.append(machine.ran(refused("a.test")))
    assert (machine.listed(), machine.total().runs) == (runs[::-1], 6)

    machine.end(machine.records.reopen(7, runs[0]))  # as `sandboxd apply` does
    machine.index()
    shutil.rmtree(machine.records.marks.directory)
    assert (machine.total().runs, machine.denials()) == (6, [("a.test", 6, 6)])
    assert machine.records.marks.read() == {}


def test_a_record_that_retention_removes_leaves_the_list_but_not_the_totals(machine):
    run = machine.ran()
    assert machine.listed() == [run]
    sweep(f"{machine.state}/runs", None, 0)
    assert (machine.listed(), machine.total().runs) == ([], 1)


def test_a_run_that_was_skipped_for_its_lease_has_not_failed(machine):
    run = machine.end(machine.begin(), 75, "skipped")
    assert (machine.listed("failed"), machine.total().failed) == ([], 0)
    with machine.database.reading() as store:
        assert history.shown(history.rows_of(store, [(7, run)])[7, run], 0, True).state == "skipped"


def test_damaged_records_do_not_keep_others_out(machine):
    runs = [machine.ran() for _ in range(4)]
    Path(machine.records.directory(7, runs[0]), "result.json").write_text("{")
    os.unlink(f"{machine.records.directory(7, runs[1])}/events.jsonl")
    for name in ("result.json", "events.jsonl"):
        Path(machine.records.directory(7, runs[2]), name).write_bytes(b"\xff\0\n")
    assert (machine.listed(), machine.records.marks.read()) == ([runs[3], runs[0]], {})


def test_what_a_caller_can_store_is_bounded(machine, monkeypatch):
    monkeypatch.setattr(rollups, "MAX_HOSTS_A_DAY", 2)
    monkeypatch.setattr(history, "MAX_RUNS", 2)
    machine.ran(days_ago=401)
    runs = [machine.ran(refused(f"{name}.test"), command=["x" * 2_000_000]) for name in "abcd"]
    assert machine.listed() == runs[:1:-1]
    assert [(what == "other hosts", count) for what, count, _ in machine.denials()] == [
        (True, 2),
        (False, 1),
        (False, 1),
    ]
    with machine.database.reading() as store:
        assert len(history.rows_of(store, [(7, runs[3])])[7, runs[3]].command) == 300
        assert (kept := history.result_of(store, 7, runs[3])) is None or "over 1 MiB" in kept.notes[0]


def test_pages_do_not_read_more_as_runs_accumulate(tmp_path):
    """Counted in steps of SQLite's machine, which no load on this one changes."""
    machine, steps = Machine(tmp_path / "state", Database(str(tmp_path / "store"))), []
    engine = machine.database._backend._engine
    event.listen(engine, "connect", lambda connection, _: connection.set_progress_handler(lambda: steps.append(1), 10))
    sample = machine.records.read(7, machine.ran(refused("a.test")))

    def cost(runs):
        results = [replace(sample, id=f"20200101-000000-{number:08x}") for number in runs]
        history.write(machine.database, "here", [history.Entry(7, each, 0, 0, b"") for each in results], [])
        with machine.database.transaction() as store:
            spent = [{"owner": 7, "budget_key": "k", "minute": number, "amount": 1} for number in runs]
            store.execute(schema.spend.insert(), spent)
        machine.index()
        steps.clear()
        with machine.database.reading() as store:
            for show in ("all", "running", "failed", "alerts", "denied", "waiting"):
                history.listing(store, 7, time.time(), show, {}, "", "", 50)
            history.listing(store, 7, time.time(), "all", {"workflow": "none"}, "", "", 50)
        machine.total(), machine.denials(), overviews.spending(machine.database, 7, 7, None)
        return len(steps)

    assert 0 < cost(range(100)) * 1.2 > cost(range(100, 3000))


def test_spend_is_charted_against_each_budget(database, monkeypatch):
    (ledger := Ledger(database)).open_run((7, "triage"), 50 * NANO)
    assert ledger.try_charge((7, "triage"), 50 * NANO, None, 3 * NANO)
    assert ledger.try_charge((7, "docs"), None, None, 1 * NANO)
    assert ledger.try_charge((8, "theirs"), None, None, 9 * NANO)
    with database.transaction() as store:
        rollups.count_spend(store, 7, "docs", int(time.time() // 60) - 3 * 1440, 5 * NANO)
    week, day = (overviews.spending(database, 7, days, 80) for days in (7, 1))
    charted = [(each.key, each.spent, each.limit, sum(each.series)) for each in week.budgets]
    assert charted == [("docs", 1, None, 6), ("triage", 3, 50, 3)]
    assert (len(week.starts), len(day.starts), sum(day.total.series), day.total.spent, day.total.limit) == (
        7,
        24,
        4,
        4,
        80,
    )

    monkeypatch.setattr(rollups, "MAX_KEYS_A_PERIOD", 1)
    with database.transaction() as store:
        for key in "abca":
            rollups.count_spend(store, 9, key, int(time.time() // 60) - 1440, NANO)
    assert [(each.key, sum(each.series)) for each in overviews.spending(database, 9, 7, None).budgets] == [
        ("a", 2),
        ("other keys", 2),
    ]


@settings(max_examples=60)
@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 4))
def test_pages_in_either_direction_hold_every_byte_once(lengths, limit):
    content = b"".join(bytes([97 + number]) * length + b"\n" for number, length in enumerate(lengths))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paging, "PAGE_BYTES", 16)
        forth, back, start, end = [], [], 0, len(content)
        while start < len(content):
            page = paging.page_after(lambda a, b: content[a:b], len(content), start, limit)
            assert page.end > start and len(page.lines) <= limit
            forth, start = forth + page.lines, page.end
        while end:
            page = paging.page_before(lambda a, b: content[a:b], len(content), end, limit)
            assert page.start < end and len(page.lines) <= limit
            back, end = page.lines + back, page.start
    assert "".join(forth) == "".join(back) == content.decode().replace("\n", "")
    assert max(lengths, default=0) > 13 or forth == back == content.decode().splitlines()


def test_half_a_line_is_left_for_later():
    content = b"one\ntw"
    read = lambda start, end: content[start:end]  # noqa: E731
    assert paging.page_after(read, 6, 0, 9).lines == paging.page_before(read, 6, 6, 9).lines == ["one"]
    assert paging.page_after(read, 6, 4, 9).lines == []


def test_a_caller_follows_and_stops_their_own_runs_and_no_others(operate, alice, bob):
    daemon = operate({}, alice, bob)
    job = {"GITHUB_REPOSITORY": "acme/app", "GITHUB_WORKFLOW": "Triage"}
    alice.run("echo new > file; getent hosts denied.test", "--stage", env=job)
    assert not [*daemon.state.glob("store*")]  # a run does not wait for the index
    [first] = ask(alice, "history/runs?show=waiting&workflow=Triage")["runs"]
    assert (first["repository"], first["state"], first["is_local"]) == ("acme/app", "failed", True)
    assert all_events(alice, first["id"]) == alice.sandboxd("logs", "--json", first["id"]).stdout.splitlines()

    with alice.running("getent hosts denied.test; echo ready; sleep 60") as client:
        [live] = ask(alice, "history/runs?show=running")["runs"]
        eventually(lambda: ask(alice, f"history/runs/{live['id']}")["result"]["network"]["refused"])
        [denial] = ask(alice, "history/denials")
        assert (denial["what"], denial["fix"], denial["runs"]) == ("denied.test", "--allow-domains denied.test", 2)
        summary = ask(alice, "history/summary")
        assert (summary["running"], summary["changes_waiting"], summary["total"]["runs"]) == (1, 1, 1)
        assert (ask(bob, "history/runs")["runs"], ask(bob, "history/denials")) == ([], [])
        for path, body in (("", None), ("/events", None), ("/stop", {})):
            ask(bob, f"history/runs/{live['id']}{path}", body, status=404)
        assert client.poll() is None
        ask(alice, f"history/runs/{live['id']}/stop", {}, status=204)

    ask(alice, f"runs/{first['id']}/discard", {})
    page = ask(alice, "history/runs?limit=1")
    assert (page["runs"][0]["reason"], ask(alice, "history/runs?show=waiting")["runs"]) == ("stopped", [])
    assert [run["id"] for run in ask(alice, f"history/runs?before={page['older']}")["runs"]] == [first["id"]]
    for path in ("runs?limit=0", "runs?show=some", "summary?days=91", f"runs/{first['id']}/events?after=-1"):
        ask(alice, f"history/{path}", status=400)
    ask(alice, "history/runs/..%2F%00/events", status=404)


def test_a_private_daemons_run_is_seen_live_and_can_be_stopped(operate, root, monkeypatch):
    daemon = operate({}, root)
    monkeypatch.setenv("SANDBOXD_SOCKET", str(daemon.socket))
    console = Daemon()
    assert console.call("GET", "/v1/history/runs")["runs"] == []
    alone = {"SANDBOXD_SOCKET": "", "SANDBOXD_STATE_DIR": str(daemon.state)}
    with root.running("getent hosts denied.test; echo ready; sleep 60", env=alone) as client:
        [live] = eventually(lambda: console.call("GET", "/v1/history/runs?show=denied")["runs"])
        assert live["state"] == "running"
        console.call("POST", f"/v1/history/runs/{live['id']}/stop")
        client.wait(30)
    assert console.call("GET", f"/v1/history/runs/{live['id']}")["result"]["reason"] == "stopped"


@pytest.mark.heavy
def test_a_fleet_shows_and_stops_runs_on_other_machines(operate, postgres, new_caller, alice, bob):
    store, elsewhere = {"store": postgres.new_database()}, new_caller(alice.uid)
    far, _ = operate(store, elsewhere), operate(store, alice, bob)
    with elsewhere.running("getent hosts denied.test; echo ready; sleep 60") as client:
        [live] = eventually(lambda: ask(alice, "history/runs?show=denied")["runs"], 60)
        assert (live["state"], live["is_local"]) == ("running", False)
        for path, body in (("", None), ("/events", None), ("/stop", {})):
            ask(bob, f"history/runs/{live['id']}{path}", body, status=404)
        ask(alice, f"history/runs/{live['id']}/stop", {}, status=204)
        client.wait(60)
    postgres.stop()
    assert elsewhere.output("echo unhindered") == "unhindered\n"
    assert "cannot use the store" in ask(alice, "history/runs", status=422)["error"]
    postgres.start()
    eventually(lambda: ask(alice, "history/summary")["total"]["runs"] == 2, 60)

    lines = elsewhere.sandboxd("logs", "--json", live["id"]).stdout.splitlines()
    assert far.stop() == ""
    shutil.rmtree(far.state)  # the machine is gone
    assert all_events(alice, live["id"]) == lines
    assert ask(alice, f"history/runs/{live['id']}")["result"]["reason"] == "stopped"


@pytest.mark.heavy
def test_a_private_daemon_reports_to_the_fleet_before_it_goes(operate, postgres, root, new_caller, tmp_path):
    daemon, alone = operate({"store": postgres.new_database()}, root), new_caller(0)
    assert ask(root, "history/runs")["runs"] == []
    own = {"SANDBOXD_SOCKET": "", "SANDBOXD_STATE_DIR": str(tmp_path / "state")}
    own["SANDBOXD_CONFIG"] = str(daemon.state.parent / "config.yaml")
    with alone.running("echo ready; read line", env=own) as client:
        eventually(lambda: ask(root, "history/runs")["runs"], 60)
        client.communicate("\n", 60)
    assert [run["state"] for run in ask(root, "history/runs")["runs"]] == ["succeeded"]


@pytest.mark.heavy
def test_copies_of_events_are_whole_up_to_their_bounds(postgres, tmp_path, monkeypatch):
    for module, name, value in (
        (history, "CHUNK_BYTES", 700),
        (indexer, "RUN_BYTES", 2000),
        (history, "MAX_COPY_BYTES", 9000),
        (history, "MAX_COPIES_BYTES", 9500),
    ):
        monkeypatch.setattr(module, name, value)
    machine = Machine(tmp_path / "state", Database(postgres.new_database()))
    older, run = (machine.ran(*[refused("a.test")] * 50) for _ in range(2))
    machine.index()
    content = Path(machine.records.directory(7, run), "events.jsonl").read_bytes()
    with machine.database.reading() as store:
        assert history.copied_events(store, 7, run, 0, 99999) == content[:9000] != content
        assert history.copied_events(store, 7, run, 1401, 5000) == content[1401:5000]
        assert history.copied_events(store, 7, older, 0, 99999) == b""
    machine.database.close()


def test_a_run_whose_daemon_is_silent_is_lost(machine):
    record = machine.begin()
    machine.indexer.step({(7, run := record.result.id): to_json(record.result)})
    with machine.database.reading() as store:
        now, row = machine.database.now(), history.rows_of(store, [(7, run)])[7, run]
        assert [history.shown(row, now + later, True).state for later in (0, 61)] == ["running", "lost"]
        assert [history.count(store, 7, now + later, "running") for later in (0, 61)] == [1, 0]
    stale = to_json(record.result)
    machine.end(record)
    machine.index()
    machine.records.marks.add(7, run)
    machine.indexer.step({(7, run): stale})  # an older report comes late
    with machine.database.reading() as store:
        assert not history.rows_of(store, [(7, run)])[7, run].is_running
