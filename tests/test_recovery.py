"""After `kill -9`, a power cut or a full disk, the record tells what happened."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

from firewall.events import NameLookedUp
from lab.daemon import Daemon
from lab.models import ScriptedModel
from sandboxd.records.events import RunEnded, RunStarted
from sandboxd.records.store import Store, new_run_id
from sandboxd.runs import recovery
from tests.caller import KEY, eventually
from tests.records import START, fails, read_events, rechain, verdict

LLM = ("--llm", "anthropic", "--max-daily-ai-credits", "1000")
CALL = """curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "claude-haiku-4-5", "max_tokens": 100}' >/dev/null"""
WORK = "echo work > file; getent hosts seen.test; echo ready; exec sleep 60"


@pytest.fixture
def alone(root, tmp_path):
    """Root, whose every command is a daemon's next start."""
    del root.environment["SANDBOXD_SOCKET"]
    root.environment |= {"SANDBOXD_STATE_DIR": str(tmp_path / "state"), "ANTHROPIC_API_KEY": KEY}
    return root


@contextmanager
def mounted(at, *arguments):
    at.mkdir(exist_ok=True)
    subprocess.run(["mount", *arguments, at], check=True)
    try:
        yield at
    finally:
        subprocess.run(["umount", "-l", at], check=True)


@contextmanager
def frozen_then_killed(client):
    everything = psutil.Process(client.pid).children(recursive=True)
    for process in everything:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    try:
        yield
    finally:
        for process in everything:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(everything, timeout=10)


def record_holding(state, text, synced=False):
    def find():
        for path in state.glob("runs/0/*/events.jsonl"):
            mark, data = path.with_name("unfinished"), path.read_text()
            if text in data and (not synced or int(mark.read_text() or 0) == data.count("\n")):
                return path
        return None

    return eventually(find)


def crash(caller, state, synced=False):
    with caller.running(WORK) as client:
        path = record_holding(state, '"host":"seen.test"', synced)
        with frozen_then_killed(client):
            return path


def append(path, data):
    path.write_bytes(path.read_bytes() + data)


@pytest.mark.heavy
def test_a_real_power_cut_keeps_the_records_and_the_charges(alone, internet, tmp_path):
    """A copy of the image holds what had reached the device, and nothing that was only in memory."""
    image, after = tmp_path / "disk.img", tmp_path / "after.img"
    subprocess.run(["mkfs.ext4", "-q", image, "64M"], check=True, capture_output=True)
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    with mounted(tmp_path / "disk", "-o", "loop,commit=600", image) as disk:
        alone.environment["SANDBOXD_STATE_DIR"] = str(state := disk / "state")
        with alone.running(f"{CALL}; {WORK}", *LLM) as client:
            cut = record_holding(state, '"host":"seen.test"', synced=True).parent.name
            alone.output("true")
            with frozen_then_killed(client):
                (disk / "control").write_text("never synced")
                shutil.copy(image, after)
        finished = alone.last_run()  # this start also frees the cgroups, as a reboot would
    with mounted(tmp_path / "disk", "-o", "loop", after):
        assert not (disk / "control").exists()
        runs = {run["id"]: run for run in json.loads(alone.sandboxd("ps", "--all", "--json").stdout)}
        assert runs[finished["id"]] == finished
        assert (runs[cut]["reason"], runs[cut]["llm"]["calls"]) == ("interrupted", 1)
        assert "seen.test" in alone.sandboxd("logs", cut, "--verdict=denied").stdout
        assert [verdict(alone, run)[0] for run in runs] == [0, 0]
        alone.output("true", *LLM)
        assert alone.last_run()["llm"]["daily"]["credits"] == runs[cut]["llm"]["credits"] > 0
        assert list(state.glob("daemons/*")) == []


def test_a_call_in_flight_is_charged_and_the_record_signed(alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        upstream = f"anthropic=http://127.0.0.1:{silent.getsockname()[1]}"
        with alone.running(f"echo ready; {CALL}", "--llm", upstream, "--max-ai-credits=100") as client:
            record_holding(tmp_path / "state", '"llm.request"')
            with frozen_then_killed(client):
                pass
    run = alone.last_run()
    assert (run["reason"], run["llm"]["estimated_calls"], run["llm"]["credits"] > 0) == ("interrupted", 1, True)
    status, said = verdict(alone, run["id"])
    assert (status, "was interrupted" in said) == (0, True)


@pytest.mark.parametrize(
    "tail", [b'{"v":1,"seq":9,"ti', b"\0" * 5000, b'{"v\0\0\0\0"}\n{"v":1}\n'], ids=["torn", "zeros", "a hole"]
)
def test_what_a_cut_leaves_at_a_records_end_is_cut_off_and_counted(alone, tmp_path, tail):
    path = crash(alone, tmp_path / "state")
    before = path.read_bytes()
    append(path, tail)
    path.with_name("result.json").write_bytes(b"")
    run = alone.last_run()
    assert (run["reason"], f"{len(tail):,} half-written bytes" in run["message"]) == ("interrupted", True)
    assert path.read_bytes().startswith(before) and verdict(alone, run["id"])[0] == 0
    assert run["changes"][0]["state"] == "staged"


def test_a_run_is_found_without_its_claim_and_a_live_one_is_left_alone(alone, tmp_path):
    with alone.running("echo ready; read x") as live:
        claims = set(tmp_path.glob("state/daemons/*/*/claim.json"))
        run = crash(alone, tmp_path / "state").parent.name
        [claim] = set(tmp_path.glob("state/daemons/*/*/claim.json")) - claims
        claim.write_bytes(b"")
        assert (alone.last_run()["reason"], verdict(alone, run)[0]) == ("interrupted", 0)
        live.communicate("\n")
    assert [verdict(alone, path.name)[0] for path in tmp_path.glob("state/runs/0/*")] == [0, 0]
    assert list(tmp_path.glob("state/daemons/*")) == []


def test_a_cut_before_the_first_sync_leaves_a_marked_run_and_a_working_machine(alone, tmp_path):
    path = crash(alone, state := tmp_path / "state")
    for file in (*path.parent.iterdir(), state / "signing.key", *state.glob("daemons/*/*/claim.json")):
        file.write_bytes(b"")
    run = alone.last_run()
    assert (run["id"], run["reason"], "start was lost" in run["notes"][0]) == (path.parent.name, "interrupted", True)
    alone.output("true")
    assert verdict(alone, alone.last_run()["id"])[0] == 0


def test_an_ended_runs_empty_result_is_made_again(alone, tmp_path):
    alone.output("true")
    ended = alone.last_run()
    crash(alone, tmp_path / "state")
    (result := tmp_path / "state/runs/0" / ended["id"] / "result.json").write_bytes(b"")
    assert verdict(alone, ended["id"])[0] == 0
    assert json.loads(result.read_text()) == ended


@pytest.mark.parametrize("moved", [[], ["layer"], ["layer", "claim"]], ids=["nothing", "the layer", "the claim too"])
def test_changes_are_listed_and_kept_however_far_the_dead_daemon_had_moved_them(alone, tmp_path, moved):
    kept = crash(alone, tmp_path / "state").with_name("staged")
    [claim] = tmp_path.glob("state/daemons/*/*/claim.json")
    if "layer" in moved:
        layer = json.loads(claim.read_text())["trees"][0]["layer"]
        kept.mkdir()
        claim.with_name(layer).rename(kept / layer)
    if "claim" in moved:
        os.link(claim, kept / claim.name)
    run = alone.last_run()
    assert ([tree["state"] for tree in run["changes"]], os.listdir(alone.workspace)) == (["staged"], [])
    assert [event["written"] for event in alone.events("files.changed")] == [["file"]]
    assert alone.sandboxd("apply", run["id"]).returncode == 0
    assert ((alone.workspace / "file").read_text(), verdict(alone, run["id"])[0]) == ("work\n", 0)


@pytest.mark.parametrize("flags", [[], ["--stage"]], ids=["applied", "staged"])
def test_changes_that_are_on_record_are_not_settled_again(alone, tmp_path, flags):
    """A call in flight holds the run's end back."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        upstream = f"anthropic=http://127.0.0.1:{silent.getsockname()[1]}"
        with alone.running(f"echo work > file; {CALL} & echo ready; read x", "--llm", upstream, *flags) as client:
            record_holding(tmp_path / "state", '"llm.request"')
            client.stdin.close()
            record_holding(tmp_path / "state", '"workspace.settled"')
            with frozen_then_killed(client):
                pass
    assert alone.last_run()["reason"] == "interrupted"
    assert [event["state"] for event in alone.events("workspace.settled")] == ["staged" if flags else "applied"]
    assert (alone.sandboxd("apply", alone.last_run()["id"]).returncode == 0) == bool(flags)
    assert (alone.workspace / "file").read_text() == "work\n"


def test_changes_that_cannot_be_listed_in_time_are_kept_all_the_same(alone, tmp_path, monkeypatch):
    run = crash(alone, tmp_path / "state").parent.name
    monkeypatch.setattr(recovery, "LISTING_SECONDS", 0)
    asyncio.run(recovery.reclaim_abandoned(str(tmp_path / "state")))
    assert (alone.events("files.changed"), alone.sandboxd("apply", run).returncode) == ([], 0)
    assert (alone.workspace / "file").read_text() == "work\n"


FORGERIES = {
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b'"host":"seen.test"', b'"host":"fine.test"')),
    "rechained": lambda path: rechain(path, [event | {"host": "fine.test"} for event in read_events(path)]),
    "stripped": lambda path: rechain(path, read_events(path), ["mac"]),
    "extended": lambda path: rechain(path, [*read_events(path), read_events(path)[-1]]),
    "cut": lambda path: path.write_bytes(path.read_bytes().splitlines(True)[0]),
    "zeroed": lambda path: path.write_bytes(path.read_bytes().replace(b'"host"', b"\0" * 6)),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_recovery_does_not_sign_a_record_that_was_tampered_with(alone, tmp_path, forgery):
    FORGERIES[forgery](path := crash(alone, tmp_path / "state", synced=forgery in ("cut", "zeroed")))
    run = alone.last_run()
    assert (run["reason"], run["signature"], b'"signature"' in path.read_bytes()) == ("interrupted", None, False)
    assert fails(alone, "NOT VERIFIED", run["id"])


def test_a_finished_record_that_was_cut_is_not_signed_anew_as_interrupted(alone, tmp_path):
    alone.output("true")
    path = tmp_path / "state/runs/0" / alone.last_run()["id"] / "events.jsonl"
    crash(alone, tmp_path / "state")
    FORGERIES["cut"](path)
    path.with_name("result.json").unlink()
    assert fails(alone, "unsigned", path.parent.name)


@contextmanager
def kept_full(directory):
    """By something that takes every block as soon as it is free."""

    def fill():
        for size in (1 << 20, 4096):
            with suppress(OSError):
                while True:
                    os.posix_fallocate(fd, os.fstat(fd).st_size, size)

    def keep_filling():
        while not done.wait(0.001):
            fill()

    fd, done = os.open(directory / "filler", os.O_WRONLY | os.O_CREAT), threading.Event()
    fill()
    (thread := threading.Thread(target=keep_filling)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(fd)


@pytest.fixture(params=["tmpfs", pytest.param("ext4", marks=pytest.mark.heavy)])
def small_disk(request, tmp_path):
    arguments = ["-t", "tmpfs", "-o", "size=32M,mode=755", "small"]
    if request.param == "ext4":
        arguments = ["-o", "loop", image := tmp_path / "disk.img"]
        subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image, "32M"], check=True, capture_output=True)
    with mounted(tmp_path / "disk", *arguments) as disk:
        yield disk


def test_a_disk_that_something_else_filled_ends_every_run_with_that_reason(root, small_disk):
    daemon = Daemon(small_disk)
    root.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    noisy = "echo ready; while :; do getent hosts a.test; done"
    try:
        with (
            root.running("echo work > file; echo ready; exec sleep 60", "--audit-dir=../audit", "--stage") as idle,
            root.running(noisy, "--audit-dir", small_disk / "audit") as busy,
            kept_full(small_disk),
        ):
            for client in (idle, busy):
                assert client.wait(10) != 0
                assert " full" in client.stderr.read()
            for run in json.loads(root.sandboxd("ps", "--all", "--json").stdout):
                assert (run["reason"], verdict(root, run["id"])[0]) == ("disk", 0)
            assert read_events(root.top / "audit/events.jsonl")[-1]["reason"] == "disk"
            assert "almost full" in root.run("true").stderr
        (small_disk / "filler").unlink()
        assert root.sandboxd("apply", run["id"]).returncode == 0
        assert (root.workspace / "file").read_text() == "work\n"
        assert eventually(lambda: root.run("true").returncode == 0)
    finally:
        assert daemon.stop() == ""


def test_a_command_that_fills_the_disk_and_exits_at_once_gets_that_reason(alone, small_disk):
    alone.environment["SANDBOXD_STATE_DIR"] = str(small_disk / "state")
    done = alone.run("cat /dev/zero > /tmp/all; true")
    run = alone.last_run()
    assert (done.returncode != 0, " full" in done.stderr, run["reason"]) == (True, True, "disk")
    assert verdict(alone, run["id"])[0] == 0


def test_a_record_keeps_room_for_its_end_and_counts_what_it_lost(small_disk):
    (state := small_disk / "state").mkdir()
    record = (store := Store(str(state))).create(0, run := new_run_id())
    record.add(RunStarted(run, 0, 70000, ["make"], "/work", {}, [], []))
    with kept_full(small_disk):
        with pytest.raises(OSError, match="No space"):
            for _ in range(10_000):
                record.extend([(START, NameLookedUp("a.test"))])
        record.end(RunEnded("disk", 125, "full"))
    record.close()
    last = read_events(state / "runs/0" / run / "events.jsonl")[-1]
    assert last["message"] == store.read(0, run).message == "full; events that could not be recorded: 1"
    assert store.read(0, run).signature
