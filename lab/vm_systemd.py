"""Jails among systemd's cgroups. These tests change the machine, so tests/test_vm.py runs them in the VM."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from lab.places import SANDBOXD
from lab.vm import GUEST_NAME
from tests.caller import Caller, eventually

assert socket.gethostname() == GUEST_NAME, "these tests are only for the throw-away VM"

CGROUPS = Path("/sys/fs/cgroup")
SLICE = CGROUPS / "system.slice"
LIMITS = ("--memory", "64M", "--pids", "10", "--cpus", "0.5")


def on_host(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def named(name: str) -> list[psutil.Process]:
    return [process for process in psutil.process_iter(["name"]) if process.info["name"] == name]


def jail_cgroups() -> list[str]:
    return [path for path, _, _ in os.walk(CGROUPS) if os.path.basename(path).startswith("sandboxd-")]


def cgroup_of(pid: int) -> Path:
    return CGROUPS / Path(f"/proc/{pid}/cgroup").read_text().strip().removeprefix("0::/")


def cpus_used(process: psutil.Process) -> float:
    used, began = sum(process.cpu_times()), time.monotonic()
    time.sleep(2)
    return (sum(process.cpu_times()) - used) / (time.monotonic() - began)


@pytest.fixture
def root() -> Iterator[Caller]:
    """Afterwards, no jail's cgroup may remain."""
    top = Path(tempfile.mkdtemp())
    yield Caller(0, top, {"SANDBOXD_STATE_DIR": f"{top}/state"})
    eventually(lambda: not jail_cgroups(), seconds=30)


def serve_as_unit(caller: Caller, unit: str, *properties: str) -> None:
    api = caller.top / "api.sock"
    serve = [SANDBOXD, "serve", "--socket", api, "--state-dir", caller.top / "state"]
    on_host("systemd-run", f"--unit={unit}", *(f"--property={each}" for each in properties), *serve)
    eventually(api.exists, seconds=60)
    caller.environment["SANDBOXD_SOCKET"] = str(api)


@contextmanager
def limited_jail(caller: Caller) -> Iterator[Path]:
    """Yields its cgroup. The limits must outlast a reload, when systemd takes back controllers it has no use for."""
    script = (
        "yes >/dev/null & echo ready; read x; kill $!;"
        "cd /sys/fs/cgroup; cat memory.max pids.max cpu.max; exec tail /dev/zero"
    )
    with caller.running(script, *LIMITS) as client:
        [spinner] = eventually(lambda: named("yes"))
        yield cgroup_of(spinner.pid)
        on_host("systemctl", "daemon-reload")
        assert 0.1 < cpus_used(spinner) < 0.65
        output, said = client.communicate("\n", timeout=60)
    assert output.splitlines() == [str(64 << 20), "11", "50000 100000"], said
    assert (client.returncode, "memory limit of 64M" in said) == (137, True)


def kill_the_daemon_during_a_run(caller: Caller) -> None:
    with caller.running("echo ready; exec sleep 600") as client:
        assert jail_cgroups()
        [daemon] = [process for process in named("sandboxd") if process.pid != client.pid]
        daemon.kill()
        assert client.wait(60) == 125


# First, while no delegated unit has made systemd keep every controller on.
def test_a_private_daemon_needs_no_delegation(root: Caller) -> None:
    unit = cgroup_of(os.getpid())
    assert on_host("systemctl", "show", "--value", "--property=Delegate", unit.name) == "no"
    with limited_jail(root) as cgroup:
        assert cgroup.is_relative_to(unit.parent)
    assert not jail_cgroups()
    kill_the_daemon_during_a_run(root)


def test_limits_hold_in_a_unit_that_lacks_delegation(root: Caller) -> None:
    serve_as_unit(root, "plain.service", "Delegate=no", "OOMPolicy=continue")
    with limited_jail(root) as cgroup:
        assert cgroup.is_relative_to(SLICE / "plain.service")
    on_host("systemctl", "stop", "plain.service")


def test_a_delegated_unit_holds_its_jails(root: Caller) -> None:
    serve_as_unit(root, "delegated.service", "Delegate=yes")
    with limited_jail(root) as cgroup:
        assert cgroup.is_relative_to(SLICE / "delegated.service")
    assert "pids limit of 10" in root.run("for i in $(seq 20); do sleep 5 & done; wait", *LIMITS).stderr
    kill_the_daemon_during_a_run(root)
