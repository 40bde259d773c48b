"""Promise 7: if a part cannot start the command does not run, if one dies the run ends, and nothing is left."""

import glob
import json
import os
import subprocess
import sys
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from lab.daemon import Daemon
from sandboxd.jail.cgroups import find_parents
from sandboxd.processes.privileges import User
from sandboxd.runs.staging import Claim, changed_trees
from sandboxd.workspace.types import StagedTree
from tests.caller import KEY, eventually

LLM = {"env": {"ANTHROPIC_API_KEY": KEY}}
PARTS = ["sandboxd-jail", "sandboxd-fw", "sandboxd-llm", "sandboxd-audit"]
PARENTS = ["warm-jail", "warm-fw", "warm-llm", "warm-task", "warm-audit"]


def _is_empty(cgroup):
    with suppress(OSError):
        return Path(find_parents()["pids"], Path(cgroup).name, "pids.current").read_text() == "0\n"
    return True


def leftovers():
    """What this lab holds that a run could leave behind."""
    cgroups = {path for parent in find_parents().values() for path in glob.glob(f"{parent}/sandboxd-*")}
    cgroups = set(filter(_is_empty, cgroups))  # a full one is another lab's, or shows among the processes
    return {*psutil.pids(), *cgroups, *Path("/proc/self/mountinfo").read_text().splitlines()}


@pytest.fixture
def alone(root, daemon, tmp_path):
    """Root, with no daemon to talk to. Afterwards, nothing may remain."""
    daemon.settled_processes()
    before = leftovers()
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    yield root
    left = leftovers() - before  # which only shrinks, so another lab's cgroups pass by
    with suppress(AssertionError):
        eventually(lambda: left.intersection_update(leftovers()) or not left)
    assert left == set()
    assert list(tmp_path.glob("state/daemons/*")) == []


def named(client, name):
    family = psutil.Process(client.pid).children
    return eventually(lambda: next((each for each in family(recursive=True) if _name(each) == name), None))


def _name(process):
    with suppress(psutil.NoSuchProcess):
        return process.name()


def test_a_private_daemon_serves_one_command_and_leaves_nothing(alone):
    assert alone.output("touch file; echo ran", "--llm", "anthropic", **LLM) == "ran\n"
    assert alone.last_run()["changes"][0]["state"] == "applied"


ON_A_SLOW_DISK = """
import runpy, sys, time
from sandboxd.records.record import Record
begin = Record.begin
Record.begin = lambda record: time.sleep(0.5) or begin(record)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_no_command_starts_before_its_record(operate, alice):
    operate({}, alice, wrapper=(sys.executable, "-c", ON_A_SLOW_DISK))
    began = float(alice.output("date +%s.%N"))
    assert datetime.fromisoformat(alice.events("run.started")[0]["time"]).timestamp() < began


AFTER_MOUNTING = """
import asyncio, runpy, sys
from sandboxd.runs.direct_writes import DirectWrites
of = DirectWrites.of
async def slowly(steps):
    await asyncio.sleep(3)
    return await of(steps)
DirectWrites.of = slowly
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_run_that_is_stopped_once_it_has_mounted_starts_nothing_and_changes_nothing(operate, alice):
    daemon = operate({}, alice, wrapper=(sys.executable, "-c", AFTER_MOUNTING))
    alice.make_repository()
    with alice.popen("run", "--", "touch", "ran") as client:
        eventually(lambda: [*daemon.state.glob("daemons/*/*/*/upper")])
        [run] = json.loads(alice.sandboxd("ps", "--json").stdout)
        alice.sandboxd("stop", run["id"])
        client.communicate()
    assert (alice.last_run()["reason"], alice.last_run()["changes"]) == ("stopped", [])
    assert alice.on_host("git status --porcelain") == ""


def test_a_private_daemons_run_can_be_listed_and_stopped_from_elsewhere(alone):
    with alone.running("echo ready; exec sleep 60") as client:
        [run] = json.loads(alone.sandboxd("ps", "--json").stdout)
        assert alone.sandboxd("stop", run["id"]).returncode == 0
        assert client.wait(5) == 143


@pytest.mark.parametrize("victim", [*PARTS, *PARENTS, "sandboxd", "the client"])
def test_killing_any_one_process_ends_the_run_and_keeps_its_work(alone, victim):
    with alone.running("echo work > file; echo ready; exec sleep 60", "--llm", "anthropic", **LLM) as client:
        command = named(client, "sleep")
        (client if victim == "the client" else named(client, victim)).kill()
        eventually(lambda: not command.is_running(), seconds=2)
        said = client.communicate(timeout=10)[1]
    if victim != "the client":
        assert (client.returncode, " died" in said) == (125, True)
    run = eventually(lambda: (run := alone.last_run())["state"] == "ended" and run)
    assert run["reason"] == {"sandboxd": "interrupted", "the client": "client-gone"}.get(victim, "failed")
    assert (alone.workspace / "file").read_text() == "work\n"


def test_after_everything_died_the_next_daemon_tidies_up_and_keeps_the_work(alone):
    with alone.running("echo work > file; echo ready; exec sleep 60") as client:
        everything = psutil.Process(client.pid).children(recursive=True)
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in everything:
                with suppress(psutil.NoSuchProcess):
                    act(process)
        client.wait(10)
    psutil.wait_procs(everything, timeout=10)
    run = alone.last_run()
    assert (run["reason"], os.listdir(alone.workspace)) == ("interrupted", [])
    assert alone.sandboxd("apply", run["id"]).returncode == 0
    assert (alone.workspace / "file").read_text() == "work\n"


def test_a_daemon_recovers_from_the_loss_of_its_spares_and_parents(alone, tmp_path):
    daemon = Daemon(tmp_path)
    alone.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    for names in (PARTS, PARENTS):
        for process in [process for process in daemon.settled_processes() if process.name() in names]:
            process.kill()
        daemon.settled_processes()
        assert alone.output("echo ran", "--llm", "anthropic", **LLM) == "ran\n"
    assert daemon.stop() == ""


def test_stopping_the_daemon_ends_its_runs_properly(alone, tmp_path):
    daemon = Daemon(tmp_path)
    alone.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    with alone.running("touch file; echo ready; exec sleep 60") as client:
        assert daemon.stop() == ""
        assert (client.wait(5), "the daemon was stopped" in client.stderr.read()) == (125, True)
    assert (alone.workspace / "file").exists() and not daemon.socket.exists()


def test_the_command_does_not_run_if_its_proxy_cannot_start(alone):
    broken = {"ANTHROPIC_API_KEY": KEY, "SSL_CERT_FILE": "/no/such/file"}
    done = alone.run("echo ran", "--llm", "anthropic", env=broken)
    assert (done.returncode, done.stdout, "SSL_CERT_FILE" in done.stderr) == (125, "", True)


def test_the_command_does_not_run_if_a_mount_fails(alone):
    alone.on_host("mkdir ../a ../b")
    done = alone.run("echo ran", "--mount", "../a:/a:rw", "--mount", "../b:/a/missing")
    assert (done.returncode, done.stdout, "cannot mount /a/missing" in done.stderr) == (125, "", True)


def test_a_daemon_gives_back_what_each_run_took(root, daemon):
    def holdings():
        processes = daemon.settled_processes()
        return len(processes), psutil.Process(daemon.process.pid).num_fds(), len([*daemon.state.glob("daemons/*/*")])

    def variety():
        root.output("cat; touch file", "--llm", "anthropic", "--audit-dir", "../audit", input="x", **LLM)
        root.run("true", "--workspace", "/")
        root.sandboxd("run", "no-such-program")

    variety()
    before = holdings()
    for _ in range(5):
        variety()
    assert holdings() == before


ENDS_WHILE_MOUNTING = """
import os, sys
from sandboxd.jail import mounts, steps
from sandboxd.processes.privileges import User
mounts._imitate = lambda *_: os._exit(0)
mounts.Assembly(sys.argv[1], 1, User(0, 0)).enter([steps.Overlay("/", "the workspace", sys.argv[2], "layer")])
sys.exit(1)
"""


def test_a_jail_that_ends_while_it_mounts_has_not_changed_the_workspaces_mode(root, tmp_path):
    (tmp_path / "bench").mkdir()
    root.workspace.chmod(0o755)
    subprocess.run([sys.executable, "-c", ENDS_WHILE_MOUNTING, tmp_path, root.workspace], check=True)
    status, user = root.workspace.stat(), User(0, 0)
    tree = StagedTree(str(root.workspace), status.st_ino, status.st_mode, "layer", user)
    assert changed_trees(Claim("run", user, 1, 0, [tree], False, ""), str(tmp_path)) == []
