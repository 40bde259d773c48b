"""The daemon as a service: reload, stop, log and upgrade. lab/vm_install.py does the same under real systemd."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from firewall.alerts import Alert
from lab.daemon import Daemon, is_named
from lab.places import SANDBOXD
from sandboxd import __version__
from sandboxd.api import frames, journal
from sandboxd.cli.client import Daemon as Client

WAITS = "echo ready; read line; echo $line"


class Service:
    """Starts a daemon as systemd would, and hears what it tells systemd."""

    def __init__(self, top, *flags):
        self.socket, self.config, self.command, self.log = (top / name for name in ("api", "config", "link", "log"))
        self.config.touch(0o600)
        self.install()
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind(str(top / "notify"))
        self._notices.settimeout(30)
        with socket.create_server(str(self.socket), family=socket.AF_UNIX) as listener, self.log.open("a") as log:
            self.socket.chmod(0o666)
            variables = {"NOTIFY_SOCKET": str(top / "notify"), "LISTEN_FDS": "1", "LISTEN_FDNAMES": "api"}
            variables["JOURNAL_STREAM"] = f"{self.log.stat().st_dev}:{self.log.stat().st_ino}"
            activate = ["sh", "-c", 'LISTEN_PID=$$ exec "$@" 3<&0 </dev/null', "sh"]
            serve = [self.command, "serve", "--state-dir", top / "state", "--config", self.config, *flags]
            self.first = subprocess.Popen([*activate, *serve], stdin=listener, stderr=log, env=os.environ | variables)
        self.main = psutil.Process(self.first.pid)
        self.heard("READY")

    def install(self):
        shutil.copy(SANDBOXD, copy := self.command.with_name(os.urandom(4).hex()))
        self.command.unlink(missing_ok=True)
        self.command.symlink_to(copy)

    def heard(self, name):
        while name not in (notice := dict(line.split("=") for line in self._notices.recv(999).decode().split("\n"))):
            pass
        return notice[name]

    def upgrade(self, root):
        self.install()
        assert "has taken over" in root.sandboxd("reload").stderr
        old, self.main = self.main, psutil.Process(int(self.heard("MAINPID")))
        return old


@pytest.fixture
def service(root, alice):
    service = Service(root.top, "--drain", "1m")
    root.environment["SANDBOXD_SOCKET"] = alice.environment["SANDBOXD_SOCKET"] = str(service.socket)
    yield service
    with suppress(psutil.NoSuchProcess):
        service.main.terminate()
    service.main.wait(30)
    service.first.wait(1)
    assert "Traceback" not in service.log.read_text()


def curl(caller, path, options=""):
    socket = caller.environment["SANDBOXD_SOCKET"]
    return json.loads(caller.on_host(f"curl -s --unix-socket {socket} {options} 'http://sandboxd/v1/{path}'"))


def test_a_client_that_does_not_fit_is_told_so(alice):
    alice.output("true")
    patched = f"{__version__.rpartition('.')[0]}.999"
    [run] = curl(alice, "runs?all=true&limit=1")
    assert curl(alice, "runs?all=true&limit=1", f"-H 'Sandboxd-Version: {patched}'") == [run]
    other = "-H 'Sandboxd-Version: 99.0.0'"
    assert f"99.0.0, which does not fit the daemon, {__version__}" in curl(alice, "runs", other)["error"]
    assert curl(alice, f"runs/{run['id']}", other) == run


def test_a_reload_is_roots_and_a_bad_file_changes_nothing(service, root, alice):
    service.config.write_text("ecosystems: {company: [git.corp.test]}")
    assert "only root" in alice.sandboxd("reload").stderr
    assert "company" not in curl(alice, "ecosystems")
    assert root.sandboxd("reload").returncode == 0
    service.config.write_text("\necosystms: {}")
    done = root.sandboxd("reload")
    assert (done.returncode, f"{service.config}:2" in done.stderr) == (125, True)
    assert curl(alice, "ecosystems")["company"] == ["git.corp.test"]


def test_a_reload_starts_no_daemon(root):
    del root.environment["SANDBOXD_SOCKET"]
    done = root.sandboxd("reload", env={"SANDBOXD_STATE_DIR": str(root.top / "state")})
    assert (done.returncode, "no daemon answers" in done.stderr) == (125, True)


def test_the_journal_has_a_safe_line_for_a_start_an_end_and_an_alert(service, alice):
    alice.sandboxd("run", "--", "no\n<0>such\x1b[2J", "an argument")
    run = alice.last_run()["id"]
    started, ended = service.log.read_text().splitlines()[1:]
    assert started == rf'<6>run {run} started: caller={alice.uid} program="no\n<0>such\u001b[2J"'
    assert ended.startswith(f"<6>run {run} ended: reason=exited status=127") and ended.isprintable()
    assert journal.entry(Alert("canary", "a\nb")) == (4, r'alert: kind=canary message="a\nb"')


def test_a_real_alert_is_a_warning_in_the_journal(service, alice):
    alice.run("cat ~/.git-credentials; curl -s 'http://no[1-40].test'")
    warnings = [line.split(" ", 2)[2] for line in service.log.read_text().splitlines() if line.startswith("<4>")]
    assert sorted(warnings) == [
        """alert: kind=canary message="the decoy ~/.git-credentials was seen in the command's output\"""",
        'alert: kind=refusals message="30 refusals within 10 seconds"',
    ]


def test_a_stop_waits_for_runs_until_a_second_signal(service, alice):
    with alice.running(WAITS) as brief, alice.running(WAITS) as endless:
        service.main.terminate()
        assert int(service.heard("EXTEND_TIMEOUT_USEC")) > 60e6
        assert "the daemon is stopping" in alice.run("true").stderr
        assert (brief.communicate("typed\n")[0], brief.returncode, endless.poll()) == ("typed\n", 0, None)
        service.main.terminate()
        assert (endless.wait(10), "the daemon was stopped" in endless.stderr.read()) == (125, True)


def test_a_stop_waits_no_longer_than_it_was_told_to(alice, root):
    daemon = Daemon(root.top, flags=["--drain", "1s"])
    alice.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    with alice.running(WAITS) as client:
        began = time.monotonic()
        assert (daemon.stop(), client.wait(5)) == ("", 125)
        assert time.monotonic() - began > 1
    assert "such as 90s" in root.sandboxd("serve", "--drain", "soon").stderr


def test_runs_outlive_two_upgrades_and_stay_within_reach(service, root, alice):
    with alice.running(f"trap 'echo signalled' USR1; {WAITS}; read line; echo $line") as client:
        first = service.upgrade(root)
        with alice.running(WAITS) as stopped:
            stopped_id = alice.last_run()["id"]
            second = service.upgrade(root)
            with alice.running(WAITS):
                assert any(is_named(each, "sh") for each in service.main.children(recursive=True))
            with alice.popen("logs", "--follow", stopped_id) as follower:
                assert (alice.sandboxd("stop", stopped_id).returncode, stopped.wait(10)) == (0, 143)
                assert "run.ended" in follower.communicate(timeout=10)[0]
        client.send_signal(signal.SIGUSR1)
        assert client.stdout.readline() == "signalled\n"
        assert (client.communicate("typed\n")[0].strip(), client.returncode) == ("typed", 0)
    assert psutil.wait_procs([first, second], timeout=30)[1] == []
    assert alice.output("echo ran") == "ran\n"


def test_a_replaced_daemon_sends_new_runs_on(service, root, alice, monkeypatch):
    """Or a client that had connected just before would get the old version and the old operator's file."""
    monkeypatch.setenv("SANDBOXD_SOCKET", str(service.socket))
    early = Client()
    alice.output("true")  # by now the connection has been accepted
    service.config.write_text("ecosystems: {company: [git.corp.test]}")
    service.upgrade(root)
    assert "company" in early.call("GET", "/v1/ecosystems")


def test_a_new_client_waits_for_the_new_daemon(service, root):
    service.install()
    with socket.socket(socket.AF_UNIX) as early:
        early.connect(str(service.socket))
        early.sendall(b"GET /v1/runs HTTP/1.0\r\nSandboxd-Version: 99.0.0\r\n\r\n")
        service.upgrade(root)
        assert json.loads(early.makefile().readlines()[-1])["socket"] == str(service.socket)


def test_an_attached_client_keeps_to_its_runs_daemon(service, root, monkeypatch):
    """stdin takes a second connection, which cannot be sent on, and an upgrade may come between the two."""
    monkeypatch.setenv("SANDBOXD_SOCKET", str(service.socket))
    daemon = Client()
    request = {"command": ["cat"], "cwd": str(root.workspace), "environment": {"PATH": "/usr/bin"}, "stdin": True}
    with daemon.open("POST", "/v1/runs", request, frames.MEDIA_TYPE) as stream:
        run = root.last_run()["id"]
        old = service.upgrade(root)
        with daemon.connect() as second:
            own = second.getpeername()
            second.sendall(f"PUT /v1/runs/{run}/stdin HTTP/1.0\r\nContent-Length: 5\r\n\r\ntyped".encode())
            assert b" 204 " in second.recv(99)
        assert b"typed" in stream.read()
    old.wait(30)
    assert (os.path.exists(own), daemon.call("GET", f"/v1/runs/{run}")["exit_status"]) == (False, 0)


def test_a_stop_reaches_the_runs_of_a_replaced_daemon(service, root, alice):
    with alice.running(WAITS) as client:
        service.upgrade(root)
        service.main.terminate()
        service.heard("STOPPING")
        assert psutil.wait_procs([service.main], timeout=2)[0] == []
        service.main.terminate()
        assert (client.wait(10), "the daemon was stopped" in client.stderr.read()) == (125, True)


def test_a_version_that_cannot_start_replaces_nothing(service, root, alice):
    service.install()
    service.config.write_text("ecosystms: {}")
    done = root.sandboxd("reload")
    assert (done.returncode, f"did not start: {service.config}:1" in done.stderr) == (125, True)
    service.command.write_text("#!/bin/sh\nexit 1\n")
    assert "did not start: it died" in root.sandboxd("reload").stderr
    assert alice.output("echo ran") == "ran\n"
