"""Of the runs that name one lease, one goes at a time."""

import json
import sqlite3
import uuid
from contextlib import closing

import pytest

from lab.daemon import Daemon
from sandboxd.store import leases
from sandboxd.store.leases import Ticket
from tests.caller import eventually

HOLD = "echo ready; cat"


@pytest.fixture
def lease():
    return f"--lease=acme/app#{uuid.uuid4().hex[:8]} ü&%"


def line(caller, lease):
    listed = json.loads(caller.sandboxd("leases", "--json").stdout)
    return [each for each in listed if each["lease"] == lease.partition("=")[2]]


def test_the_line_is_served_in_order_and_the_dead_drop_out(database, monkeypatch):
    def ahead(run, owner=0, name="a"):
        now[0] += 1
        return [each.run for each in Ticket(database, owner, name, run, 30).try_take("here")]

    now = [1e9]
    monkeypatch.setattr(database, "now", lambda: now[0])
    z, y = (Ticket(database, 0, "a", run, 30) for run in "zy")
    assert [ahead(run) for run in "zyxz"] == [[], ["z"], ["z", "y"], []]
    assert ahead("w", owner=1) == ahead("v", name="A") == [] and not y.renew()
    for _ in range(3):
        now[0] += 20
        assert z.renew() and [ahead("y"), ahead("x")] == [["z"], ["z", "y"]]
    z.release()
    assert [ahead("x"), ahead("y")] == [["y"], []]
    assert [(each.run, each.state) for each in leases.listing(database, 0)] == [("y", "held"), ("x", "waiting")]
    now[0] += 20
    assert ahead("x") == ["y"]
    now[0] += 20
    assert (ahead("x"), y.renew(), leases.listing(database, 1)) == ([], False, [])


def test_another_run_waits_and_then_sees_the_holders_changes(alice, lease):
    with alice.running(f"{HOLD}; echo first > order", lease) as holder:
        waiter = alice.popen("run", lease, "--", "sh", "-c", "echo second >> order")
        held, waiting = eventually(lambda: len(found := line(alice, lease)) == 2 and found, 60)
        assert (held["state"], waiting["state"]) == ("held", "waiting")
        assert f"held     {held['run']}" in alice.sandboxd("leases").stdout
        holder.communicate(timeout=60)
    said = waiter.communicate(timeout=60)[1]
    assert (waiter.returncode, (alice.workspace / "order").read_text()) == (0, "first\nsecond\n"), said
    assert "waiting for the lease" in said and held["run"] in said
    assert line(alice, lease) == []


def test_another_run_skips_or_gives_up_and_another_caller_is_not_held_up(alice, bob, lease):
    with alice.running(HOLD, lease) as holder:
        [held] = line(alice, lease)
        skipped = alice.run("echo ran", lease, "--if-held=skip")
        assert (skipped.returncode, skipped.stdout, alice.last_run()["reason"]) == (75, "", "skipped")
        late = alice.run("echo ran", lease, "--max-wait=100ms")
        assert (late.returncode, late.stdout, "raise --max-wait" in late.stderr) == (125, "", True)
        assert held["run"] in skipped.stderr and held["run"] in late.stderr
        assert (line(bob, lease), bob.output("echo ran", lease, "--if-held=skip")) == ([], "ran\n")

        with alice.popen("run", lease, "--", "true") as impatient:
            eventually(lambda: len(line(alice, lease)) == 2, 60)
            impatient.kill()
        eventually(lambda: line(alice, lease) == [held])
        holder.communicate(timeout=60)
    assert alice.output("echo ran", lease, "--if-held=skip") == "ran\n"


def test_a_run_that_loses_its_lease_ends(alice, operate, lease):
    daemon = operate({"store": {"expiry": "6s"}}, alice)
    with (
        alice.running(HOLD, lease) as holder,
        closing(sqlite3.connect(daemon.state / "store.sqlite", timeout=60)) as store,
    ):
        with store:
            assert store.execute("DELETE FROM leases").rowcount == 1
        assert holder.wait(60) == 125 and "the run lost the lease" in holder.stderr.read()
    assert alice.last_run()["reason"] == "lease-lost"


def test_a_lease_expires_when_its_daemon_is_killed(alice, lease, tmp_path):
    daemon = Daemon(tmp_path)
    alice.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    with alice.running(HOLD, lease):
        daemon.process.kill()
        daemon.process.communicate(timeout=60)
    with closing(sqlite3.connect(daemon.state / "store.sqlite")) as store, store:
        assert store.execute("UPDATE leases SET expires = expires - 30 WHERE is_held").rowcount == 1  # time passes
    daemon = Daemon(tmp_path)
    try:
        assert alice.output("echo ran", lease, "--if-held=skip") == "ran\n"
    finally:
        assert daemon.stop() == ""


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--if-held=skip"], "give --lease NAME"),
        (["--lease=a\nb"], "printable"),
        (["--lease=a", "--if-held=x"], "wait"),
    ],
)
def test_a_mistaken_lease_is_refused(alice, flags, said):
    done = alice.run("echo ran", *flags)
    assert (done.returncode, done.stdout, said in done.stderr) == (125, "", True), done.stderr
