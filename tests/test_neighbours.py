"""A run that uses up all that it can hurts only itself. Every loop here is bounded, and every limit small."""

import asyncio
import subprocess
import sys
import threading
from contextlib import ExitStack
from unittest.mock import AsyncMock

import pytest

from lab.daemon import Daemon
from lab.models import ScriptedModel
from sandboxd.policy.operator import StoreSettings
from sandboxd.runs.daily import DailyBudget, DailyBudgets
from sandboxd.runs.storage import Storage
from sandboxd.store.ledger import Ledger
from sandboxd.workers.service import Held, Hold, Settle
from tests.caller import KEY
from tests.records import verdict

SMALL = ("--memory=64M", "--pids=16", "--cpus=0.5", "--disk=20M", "--allow-domains=site.test,site.test:7000")
# Each prints "full" if it has met its limit, and holds what it has until its input ends.
HOARDERS = {
    "processes": """
for _ in range(100):
    try: os.fork() or (sys.stdin.read(), os._exit(0))
    except BlockingIOError: print("full"); break
""",
    "memory": """
if not os.fork(): b"x" * (200 << 20); os._exit(0)
print("full" if os.wait()[1] == 9 else "room")
""",
    "slow and half-open connections": """
site = socket.gethostbyname("site.test")
held = [socket.create_connection((site, 7000)) for _ in range(8)]
for each in held: each.shutdown(socket.SHUT_WR)
refused = select.poll()
for _ in range(2050):
    held.append(socket.create_connection((site, 80)))
    held[-1].send(b"G")
    refused.register(held[-1], select.POLLIN)
print("full" if refused.poll(50_000) else "room")
""",
    "output that nobody reads": """
print("full")
os.set_blocking(1, False)
for _ in range(300):
    if not select.select([], [1], [], 0.2)[1]: break
    os.write(1, bytes(65536))
""",
}


def test_a_neighbour_finishes_while_others_hold_all_that_they_can(alice, bob, internet):
    over = threading.Event()
    internet.site("site.test").listen(7000, lambda sock: over.wait(60))
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    call = """curl -fsS $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "claude-haiku-4-5", "max_tokens": 9}' > reply"""
    with ExitStack() as undo:
        undo.callback(over.set)
        hoarders = {}
        for name, code in HOARDERS.items():
            program = f"import os, select, socket, sys\n{code}\nsys.stdin.read()"
            client = alice.popen("run", *SMALL, "--", "python3", "-uc", program, stdin=subprocess.PIPE)
            undo.callback(undo.enter_context(client).kill)
            hoarders[name] = client
        assert {name: each.stdout.readline() for name, each in hoarders.items()} == dict.fromkeys(HOARDERS, "full\n")

        script = f"curl -fsS https://site.test; {call}"
        said = bob.output(script, "--allow-domains=site.test", "--llm=anthropic", env={"ANTHROPIC_API_KEY": KEY})
        assert (said, "Hello." in (bob.workspace / "reply").read_text()) == ("hello from site.test\n", True)
        assert [each.poll() for each in hoarders.values()] == [None] * len(HOARDERS)


@pytest.fixture
def on_a_small_disk(root, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24M,nr_inodes=4000,mode=755", "small", tmp_path], check=True)
    daemon = Daemon(tmp_path)
    root.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    yield root
    said = daemon.stop()
    subprocess.run(["umount", "-l", tmp_path], check=True)
    assert said == ""


def test_floods_of_events_and_of_empty_files_are_not_blamed_on_the_run_with_most_bytes(on_a_small_disk):
    root = on_a_small_disk
    with root.running("head -c 2M /dev/zero > /tmp/a; echo ready; read x") as modest:
        loud = root.run('long=$(seq 20000); for i in $(seq 200); do /bin/true "$long"; done')
        run = root.last_run()
        assert (run["reason"], verdict(root, run["id"])[0]) == ("record-full", 0), loud.stderr
        many = root.run("cd /tmp; seq 3000 | xargs touch; sleep 20")
        assert "has made the most files" in many.stderr
        said = modest.communicate("\n")[1]
        assert modest.returncode == 0, said


def test_calls_that_are_abandoned_do_not_queue_up_before_the_ledger(tmp_path, monkeypatch):
    """One thread keeps every run's daily budget, so a queue there is one that all runs wait in."""
    settled, settle, is_free = [], Ledger.settle, threading.Event()
    monkeypatch.setattr(Ledger, "settle", lambda *call: (settled.append(call[3]), settle(*call)))

    async def flood():
        budgets, proxy, answered = DailyBudgets(Storage(str(tmp_path), StoreSettings())), AsyncMock(), asyncio.Event()
        proxy.send.side_effect = lambda message: answered.set()
        account = await budgets.open_account(DailyBudget(0, "key", 100, None), "run", pytest.fail)
        busy = budgets.ask(lambda ledger: is_free.wait(60))
        for call in range(100):
            account.handle(Hold(call, 5, 5), proxy)
            await asyncio.sleep(0)
            account.handle(Settle(call, 0), proxy)
            await asyncio.sleep(0)
        account.handle(Hold(100, 5, 5), proxy)
        is_free.set()
        await asyncio.wait_for(asyncio.gather(busy, answered.wait()), 60)
        proxy.send.assert_awaited_once_with(Held(100, 5))
        account.handle(Settle(100, 3), proxy)
        return await account.close()

    assert (asyncio.run(flood()).credits, settled) == (3e-9, [0, 100])


def test_a_helper_that_is_killed_while_it_makes_a_user_namespace_leaves_no_child():
    """A child would hold the helper's descriptors, so their other ends would never learn of its death."""
    program = """
import os
from sandboxd import linux
linux.write_setting = lambda *_: os.kill(os.getpid(), 9)
linux.user_namespace([], [])
"""
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=20, check=False).returncode == -9
    )


def test_a_spare_helper_that_has_got_ready_still_dies_with_its_parent():
    """It acts as another user meanwhile, which makes the kernel forget that."""
    program = """
import ctypes
from sandboxd.workers import errands
errands.harden()
errands._get_ready_to_plan()
errands.linux.libc.prctl(2, ctypes.byref(number := ctypes.c_int()))  # PR_GET_PDEATHSIG
raise SystemExit(number.value)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
