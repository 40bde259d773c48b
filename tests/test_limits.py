"""Each limit holds, and is named when it ends a run."""

import os
import subprocess

import pytest

from lab.daemon import Daemon


def ending(caller):
    run = caller.last_run()
    return run["reason"], run["exit_status"]


def test_a_timeout_ends_even_a_command_that_ignores_it(root):
    done = root.run("trap '' TERM; echo kept > file; sleep 60", "--timeout", "0.3s")
    assert (done.returncode, "--timeout" in done.stderr, ending(root)) == (124, True, ("timeout", 124))
    assert (root.workspace / "file").exists()


def test_memory(anyone):
    script = "exec python3 -c 'b\"x\" * (150 << 20)'"
    assert anyone.run(script, "--memory", "300M").returncode == 0
    done = anyone.run(script, "--memory", "64M")
    assert ("memory limit of 64M" in done.stderr, ending(anyone)) == (True, ("memory", 137))


def test_a_limit_that_only_a_child_met_is_still_named(root):
    done = root.run("python3 -c 'b\"x\" * (150 << 20)'; true", "--memory", "64M")
    assert ("met the run's memory limit" in done.stderr, ending(root)) == (True, ("exited", 0))


def test_processes(root):
    script = "for i in $(seq 20); do sleep 0.3 & done; wait"
    assert root.run(script, "--pids", "30").returncode == 0
    assert "pids limit of 10" in root.run(script, "--pids", "10").stderr
    assert root.last_run()["reason"] == "pids"


def test_cpu_time(root):
    spin = "from time import *\nused, end = process_time(), time() + 1\nwhile time() < end: pass\nprint(process_time() - used)"
    assert float(root.python(spin, "--cpus", "0.1")) < 0.25


def test_limits_can_be_read_inside(root):
    script = "cd /sys/fs/cgroup; cat memory.max memory/memory.limit_in_bytes 2>/dev/null; true"
    assert root.output(script, "--memory", "128M") == f"{128 << 20}\n"


@pytest.mark.parametrize(
    "script",
    [
        "head -c 30M /dev/zero > /tmp/one",
        "for i in $(seq 30); do head -c 1M /dev/zero > ~/$i; done",
        "for i in $(seq 30); do head -c 1M /dev/zero > $i; done; sleep $NAP",
        "exec 3>/tmp/a 4>b; rm /tmp/a b; head -c 15M /dev/zero >&3; head -c 15M /dev/zero >&4; sleep $NAP",
    ],
    ids=["one file", "between polls", "workspace", "deleted but open"],
)
def test_disk(root, script):
    assert root.run(script, "--disk", "100M", "--env", "NAP=0.2").returncode == 0
    done = root.run(script, "--disk", "20M", "--env", "NAP=30")
    assert (done.returncode != 0, "--disk" in done.stderr, root.last_run()["reason"]) == (True, True, "disk")


def test_a_full_disk_ends_the_largest_writer_alone(root, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200M,mode=755", "small", tmp_path], check=True)
    daemon = Daemon(tmp_path)
    try:
        root.environment["SANDBOXD_SOCKET"] = os.fspath(daemon.socket)
        with root.running("head -c 5M /dev/zero > /tmp/a; echo ready; read x") as modest:
            greedy = root.run("for i in $(seq 190); do head -c 1M /dev/zero > /tmp/$i; done; sleep 30")
            assert "the disk is almost full" in greedy.stderr
            modest.communicate("\n")
            assert modest.returncode == 0
    finally:
        daemon.stop()
        subprocess.run(["umount", "-l", tmp_path], check=True)
