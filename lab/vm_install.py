"""One installation under real systemd, in order. It changes the machine, so tests/test_vm.py runs it in the VM."""

import json
import os
import pwd
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from lab.bundle import relabel, unpack
from lab.places import SANDBOXD
from lab.vm import GUEST_NAME
from sandboxd import __version__
from tests.caller import Caller, eventually

assert socket.gethostname() == GUEST_NAME, "these tests are only for the throw-away VM"

pytestmark = pytest.mark.timeout(300)

COMMAND, TOP = "/usr/local/bin/sandboxd", Path("/usr/local/lib/sandboxd")
UNITS = Path("/usr/local/lib/systemd/system")
CONFIG, STATE = Path("/etc/sandboxd/config.yaml"), Path("/var/lib/sandboxd")
DROP_INS = Path("/etc/systemd/system/sandboxd.service.d")
BUNDLE = Path("/root/bundle")
SOCKETS = ("sandboxd.socket", "sandboxd-metrics.socket")
CURL = "curl -sS --unix-socket /run/sandboxd/sandboxd.sock http://sandboxd/v1"
OWN_LIST = "ecosystems: {company: [git.corp.test]}\n"


class Account(Caller):
    """A real one, with no capability, who types the installed command."""

    def __init__(self, name: str, *options: str) -> None:
        on_host("useradd", *options, name)
        super().__init__(pwd.getpwnam(name).pw_uid, Path("/home", name), {"PATH": "/usr/local/bin:/usr/bin"})
        self.name = name

    def as_self(self, *command: str | Path) -> list[str]:
        words = [COMMAND if word == SANDBOXD else os.fspath(word) for word in command]
        return ["setpriv", f"--reuid={self.name}", f"--regid={self.name}", "--init-groups", *words]


def attempt(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, umask=0o077)


def on_host(*command: str | Path) -> str:
    done = attempt(*command)
    assert done.returncode == 0, done.stdout + journal()
    return done.stdout.strip()


def service(name: str) -> str:
    return on_host("systemctl", "show", "--value", f"--property={name}", "sandboxd.service")


def journal(*options: str) -> str:
    attempt("journalctl", "--sync")
    return attempt("journalctl", "--unit=sandboxd.service", "--output=cat", *options).stdout


def versions() -> list[str]:
    return sorted(tree.name.partition("-")[0] for tree in (TOP / "versions").iterdir())


def live_run(user: Caller) -> str:
    return json.loads(user.on_host(f"{CURL}/runs"))[0]["id"]


@pytest.fixture(scope="module")
def member() -> Account:
    # Half of its files, which nothing here reads, and which an emulator takes a minute to copy.
    unpack(Path("/root/bundle.tar.gz"), BUNDLE, "--exclude=githubkit_schemas", "--exclude=botocore/data")
    DROP_INS.mkdir()
    # Unless the daemon extends systemd's timeout, it is killed before its runs' time is up.
    (DROP_INS / "stop.conf").write_text("[Service]\nEnvironment=SANDBOXD_DRAIN=10s\nTimeoutStopSec=5\n")
    on_host(BUNDLE / "install")
    return Account("runner", "--groups=sandboxd")


def test_the_units_are_sound_and_start_at_boot(member: Account) -> None:
    assert on_host("systemd-analyze", "verify", "--man=no", *UNITS.iterdir()) == ""
    assert (service("ActiveState"), service("UnitFileState")) == ("active", "enabled")
    assert service("StatusText").startswith("Serving")
    assert "127.0.0.1:9464" in [
        f"{each.laddr.ip}:{each.laddr.port}" for each in psutil.Process(int(service("MainPID"))).net_connections()
    ]
    assert CONFIG.stat().st_mode & 0o777 == 0o600


def test_a_member_of_the_group_runs_and_nobody_else(member: Account) -> None:
    assert member.output("id -un | tee file") == "runner\n"
    assert (member.workspace / "file").stat().st_uid == member.uid
    done = Account("stranger").run("true")
    assert (done.returncode, "usermod -aG sandboxd" in done.stderr) == (125, True)
    assert f'started: caller={member.uid} program="sh"' in journal()
    assert "ended: reason=exited status=0" in journal()


def test_our_awf_comes_back_after_a_job_installs_its_own(member: Account) -> None:
    for step in ("echo 'echo theirs' | tee awf", "echo 'echo theirs' > /tmp/awf; mv /tmp/awf awf"):
        on_host("sh", "-ec", f"cd /usr/local/bin; {step}; chmod +x awf")
        eventually(lambda: "(sandboxd)" in attempt("sh", "/usr/local/bin/awf", "--version").stdout, seconds=60)
        eventually(lambda: attempt("systemctl", "is-active", "sandboxd-awf.service").stdout == "inactive\n", seconds=60)
    assert member.on_host("/usr/local/bin/awf -- id -un") == "runner\n"


def test_a_runner_that_is_installed_later_finds_our_awf_first(member: Account) -> None:
    """Its step has another awf at the head of PATH, as after a rootless install."""
    (theirs := Path("/root/rootless/awf")).parent.mkdir()
    theirs.touch(0o755)
    (unit := Path("/etc/systemd/system/actions.runner.acme.one.service")).write_text(
        f"[Service]\nType=oneshot\nEnvironment=PATH={theirs.parent}:/usr/bin\n"
        "ExecStart=/bin/bash -c 'type -P awf > /root/found-awf'\n"
    )
    on_host("systemctl", "daemon-reload")
    on_host("systemctl", "start", unit.name)
    unit.unlink()
    assert Path("/root/found-awf").read_text() == f"{TOP}/current/awf/awf\n"


def test_limits_end_the_run_and_not_the_daemon(member: Account) -> None:
    daemon = service("MainPID")
    done = member.run("exec tail /dev/zero", "--memory", "64M")
    assert (done.returncode, "memory limit of 64M" in done.stderr) == (137, True)
    assert "pids limit of 10" in member.run("for i in $(seq 20); do sleep 5 & done; wait", "--pids", "10").stderr
    assert service("MainPID") == daemon


def test_the_doctor_finds_nothing_wrong(member: Account) -> None:
    said = on_host(COMMAND, "doctor")
    assert "ok    a whole run" in said and "warn  mitmproxy" in said


def test_a_reload_takes_a_good_file_and_fails_on_a_bad_one(member: Account) -> None:
    CONFIG.write_text(OWN_LIST)
    on_host("systemctl", "reload", "sandboxd")
    CONFIG.write_text("ecosystms: {}\n")
    assert attempt("systemctl", "reload", "sandboxd").returncode != 0
    assert f"{CONFIG}:1" in journal("--priority=err")
    assert "git.corp.test" in member.on_host(f"{CURL}/ecosystems")


def test_an_upgrade_whose_daemon_cannot_start_changes_nothing(member: Account) -> None:
    """The operator's file is still bad."""
    before = service("MainPID"), Path(COMMAND).resolve()
    done = attempt(BUNDLE / "install")
    assert (done.returncode, f"{CONFIG}:1" in done.stdout) == (1, True)
    assert (service("MainPID"), Path(COMMAND).resolve(), versions()) == (*before, [__version__])
    CONFIG.write_text(OWN_LIST)


def test_an_upgrade_lets_live_runs_finish(member: Account) -> None:
    old, old_command = psutil.Process(int(service("MainPID"))), Path(COMMAND).resolve()
    relabel(BUNDLE, "99.0.0")
    script = "trap 'echo signalled; read line; echo $line > kept; exit 3' USR1; echo ready; sleep 600 & wait"
    with member.running("echo ready; exec sleep 600") as stopped:
        stopped_id = live_run(member)
        with member.running(script) as client, member.popen("logs", "-f", live_run(member)) as follower:
            on_host(BUNDLE / "install")
            assert int(service("MainPID")) != old.pid and service("StatusText").endswith("99.0.0")
            assert member.output("cat /sys/fs/cgroup/memory.max", "--memory", "64M") == f"{64 << 20}\n"
            assert "does not fit the daemon, 99.0.0" in attempt(old_command, "run", "true").stdout
            assert versions() == [__version__, "99.0.0"] and old.is_running()

            assert member.sandboxd("stop", stopped_id).returncode == 0
            assert stopped.wait(30) == 143
            client.send_signal(signal.SIGUSR1)
            assert (client.communicate("typed\n", timeout=60)[0], client.returncode) == ("signalled\n", 3)
            assert "run.ended" in follower.communicate(timeout=60)[0]
    assert (member.workspace / "kept").read_text() == "typed\n"
    old.wait(60)
    on_host("systemctl", "start", "sandboxd-prune.service")
    assert (versions(), CONFIG.read_text(), service("NRestarts")) == (["99.0.0"], OWN_LIST, "0")
    assert stopped_id in member.on_host(f"{CURL}/runs?all=true")


def test_a_stop_lets_runs_finish_for_the_stated_time(member: Account) -> None:
    with member.running("echo ready; read line") as brief, member.running("echo ready; exec sleep 600") as endless:
        on_host("systemctl", "stop", "--no-block", "sandboxd.socket")
        eventually(lambda: service("StatusText").startswith("Stopping"))
        brief.communicate("\n", timeout=30)
        assert (brief.returncode, endless.poll()) == (0, None)
        assert (endless.wait(60), "the daemon was stopped" in endless.stderr.read()) == (125, True)
    eventually(lambda: service("ActiveState") != "deactivating", seconds=60)
    assert (service("ActiveState"), service("Result")) == ("inactive", "success")
    eventually(lambda: "active" not in attempt("systemctl", "is-active", *SOCKETS).stdout.split())


def test_the_watchdog_replaces_a_daemon_that_hangs(member: Account) -> None:
    (DROP_INS / "watchdog.conf").write_text("[Service]\nWatchdogSec=10\n")
    on_host("systemctl", "daemon-reload")
    on_host("systemctl", "start", *SOCKETS)
    with member.running("echo ready; exec sleep 600") as client:  # the socket starts it
        first_ping = service("WatchdogTimestampMonotonic")
        eventually(lambda: service("WatchdogTimestampMonotonic") != first_ping)
        assert client.poll() is None
        os.kill(int(service("MainPID")), signal.SIGSTOP)
        assert client.wait(60) == 125
    assert "Watchdog timeout" in journal()
    assert json.loads(member.on_host(f"{CURL}/runs?all=true"))[0]["reason"] == "interrupted"


def test_uninstalling_keeps_the_records(member: Account) -> None:
    on_host(TOP / "current/bin/sandboxd-setup", "uninstall")
    left = [TOP, COMMAND, "/run/sandboxd/sandboxd.sock", *UNITS.iterdir(), *Path("/etc/systemd").glob("*/*/sandboxd*")]
    assert list(filter(os.path.lexists, left)) == []
    assert on_host("systemctl", "list-units", "--all", "--no-legend", "sandboxd*") == ""
    assert CONFIG.exists() and any(STATE.glob(f"runs/{member.uid}/*/events.jsonl"))
