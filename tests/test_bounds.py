"""What a run holds outside its jail's cgroup and scratch space is still its own. Every loop here is bounded."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

from lab.daemon import Daemon
from lab.models import ScriptedModel
from sandboxd.runs import buffers
from sandboxd.runs.disk import RELIEF_SECONDS
from tests.caller import KEY

# Each would go on to hold some 200 MB.
UNREAD_TUNNELS = """
held = []
for _ in range(100):
    held.append(socket.create_connection(("site.test", 7000)))
    held[-1].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    held[-1].settimeout(5)
    with contextlib.suppress(TimeoutError): held[-1].sendall(bytes(2 << 20))
"""
UNACCEPTED = """
server = socket.create_server(("127.0.0.1", 0), backlog=4000)
for _ in range(3000):
    with socket.create_connection(server.getsockname()) as client:
        client.send(bytes(65000))
"""
RESET = UNACCEPTED + "        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(8, 'little'))\n"


def hoard(caller, code, *flags):
    program = f"import contextlib, socket, time\n{code}\ntime.sleep(20)"
    done = caller.sandboxd("run", *flags, "--", "python3", "-c", program)
    return caller.last_run()["reason"], done.stderr


def test_buffers_in_the_firewall_end_their_own_run(alice, bob, internet):
    over = threading.Event()
    internet.site("site.test").listen(7000, lambda sock: over.wait(60))
    flags = "--memory=64M", "--allow-domains=site.test:7000"
    few = f"python3 -c 'import contextlib, socket\n{UNREAD_TUNNELS.replace('100', '2')}\nprint(flush=True); input()'"
    try:
        with bob.running(few, *flags) as modest:
            reason, said = hoard(alice, UNREAD_TUNNELS, *flags)
            modest.communicate("\n")
    finally:
        over.set()
    assert (reason, modest.returncode) == ("memory", 0)
    assert "TCP buffers reached their limit of 128M" in said


def test_connections_that_were_reset_before_anyone_accepted_them_count_too(root):
    """They keep what they were sent, but the kernel no longer lists them."""
    reason, said = hoard(root, RESET, "--memory=64M")
    assert reason == "memory" and "TCP buffers reached their limit of 128M" in said


def test_empty_connections_that_were_reset_are_not_charged_with_a_containers_buffers(root):
    """Sockets in another network namespace are not listed either."""
    holding = f"import socket\n{UNACCEPTED.replace('3000', '2400')}\nprint(flush=True); input()"
    container = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec python3 -c "$0"', holding]
    empty = f"import socket, time\n{RESET.replace('65000', '0')}\ntime.sleep({buffers.RECOUNT_SECONDS + 0.5})"
    with subprocess.Popen(container, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        done = root.run("python3 -", "--memory=64M", input=empty)
        other.communicate(b"\n")
    assert done.returncode == 0, done.stderr


def test_the_run_with_most_buffers_is_ended_before_the_machine_runs_out(root, bob, operate):
    """This daemon is shown a `tcp_mem` of 64 MiB."""
    pages = (64 << 20) // os.sysconf("SC_PAGE_SIZE")
    script = f'cd /proc/sys/net; mount -t tmpfs none ipv4 && echo 1 2 {pages} > ipv4/tcp_mem && cd / && exec "$@"'
    operate({}, root, bob, wrapper=["unshare", "--mount", "sh", "-c", script, "sh"])
    with bob.running("echo ready; read x") as modest:
        reason, said = hoard(root, UNACCEPTED)
        modest.communicate("\n")
    assert (reason, modest.returncode) == ("memory", 0)
    assert "this run holds the most" in said


@pytest.mark.parametrize(
    ("held", "level", "is_ended"), [(450, 460, False), (150, 640, False), (600, 640, True)], ids=str
)
def test_only_a_run_that_exhausts_the_pool_is_ended_for_it(monkeypatch, held, level, is_ended):
    """In MiB, on a machine of 7 GiB: some large downloads that are read slowly, a busy host, and a hoarder."""
    ended = []

    async def count(holders):
        holders[0].held = held << 20

    async def watch():
        with socket.socket() as sock, buffers.BufferWatch().watching(sock.fileno(), [], 5 << 30, ended.append):
            await asyncio.sleep(0)
            await asyncio.sleep(2 * buffers.POLL_SECONDS)

    monkeypatch.setattr(buffers, "_count", count)
    monkeypatch.setattr(buffers, "_level", lambda: level << 20)
    monkeypatch.setattr(buffers, "tcp_pool_bytes", lambda: 672 << 20)
    asyncio.run(watch())
    assert bool(ended) == is_ended


def test_the_kernel_keeps_a_jails_own_buffers_near_its_memory(root):
    """With no limit these 20 connections hold 50 MB. Under cgroup v2 the program may be killed instead."""
    done = root.run("python3 -", "--memory=32M", input="""
import socket
server, held, sent = socket.create_server(("127.0.0.1", 0)), [], 0
for _ in range(20):
    held += socket.create_connection(server.getsockname()), server.accept()
    held[-2].setblocking(False)
    try:
        for _ in range(64): sent += held[-2].send(bytes(65536))
    except BlockingIOError: pass
print(sent >> 20)
""")  # fmt: skip
    assert done.returncode == 137 or 2 < int(done.stdout) < 40


@pytest.fixture(scope="module")
def _small_disk(_internet, tmp_path_factory):
    top = tmp_path_factory.mktemp("disk")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200M,mode=755", "small", top], check=True)
    daemon = Daemon(top, _internet.trust_variables())
    yield daemon
    said = daemon.stop()
    subprocess.run(["umount", "-l", top], check=True)
    assert said == ""


@pytest.fixture
def data(_small_disk, root):
    """A directory on the same disk as the state of root's daemon. The floor there is 10 MiB."""
    root.environment["SANDBOXD_SOCKET"] = str(_small_disk.socket)
    with tempfile.TemporaryDirectory(dir=_small_disk.state.parent) as path:
        yield Path(path)


def test_direct_writes_count_towards_the_disk_limit(root, data):
    (data / "old").write_bytes(bytes(30 << 20))
    root.output(
        f"cd {data}; mv old older; fallocate -xl 15M new; fallocate -xl 4M ~/a", f"--mount={data}:rw", "--disk=20M"
    )
    idle = root.running("echo ready; read x", f"--mount={data}:rw", "--disk=20M")
    with idle as bystander, tempfile.TemporaryFile(dir=data.parent) as elsewhere:
        os.posix_fallocate(elsewhere.fileno(), 0, 30 << 20)
        assert (bystander.communicate("\n")[1], bystander.returncode) == ("", 0)
    fill = f"cd {data}; for i in 1 2 3; do fallocate -xl 8M $RUN$i; touch -d 2001-01-01 $RUN$i; done"
    assert "raise it with --disk" in root.run(f"RUN=a; {fill}; sleep 20", f"--mount={data}:rw", "--disk=20M").stderr
    assert "raise it with --disk" in root.run(f"RUN=b; {fill}", "--live", "--disk=20M", cwd=data).stderr


def test_no_call_takes_the_disk_without_writing_to_it(root, data):
    reserve = "import fcntl, struct; fcntl.ioctl(open('c', 'w'), 0x4030582A, struct.pack('8xqq24x', 0, 150 << 20))"
    script = (
        f'fallocate -l 150M a; fallocate -nl 150M a; python3 -c "{reserve}"; fallocate -xl 2M d; fallocate -pl 1M d'
    )
    done = root.run(script, "--live", cwd=data)
    assert done.returncode == 0
    assert done.stderr.count("supported") == 3
    assert {path.name: path.stat().st_blocks * 512 for path in data.iterdir()} == dict.fromkeys("ac", 0) | {
        "d": 1 << 20
    }


def leave_free(directory, megabytes):
    with open(directory / "ballast", "wb") as file:
        disk = os.statvfs(directory)
        os.posix_fallocate(file.fileno(), 0, disk.f_bavail * disk.f_frsize - (megabytes << 20))


def test_what_a_run_leaves_on_the_disk_ends_no_other(root, internet, data):
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    ask = {"model": "claude-haiku-4-5", "max_tokens": 9, "system": "x" * (2 << 20)}
    (root.workspace / "ask").write_text(json.dumps(ask))
    (workspace := data / "work").mkdir()
    left = []
    with root.running("fallocate -xl 4M /tmp/a; echo ready; read x") as modest:
        for cwd, script, *flags in (
            (root.workspace, "curl -fsS $ANTHROPIC_BASE_URL/v1/messages -d @ask", "--llm=anthropic", "--transcripts"),
            (workspace, "fallocate -xl 2M staged$i"),
            (workspace, "fallocate -xl 2M direct$i", "--live"),
            (workspace, "fallocate -xl 13M through-the-floor", "--live"),
        ):
            leave_free(data, 19)
            again = f"for i in $(seq 200); do {script}; sleep 0.1; done"
            done = root.run(again, *flags, cwd=cwd, env={"ANTHROPIC_API_KEY": KEY})
            assert "this run has written the most" in done.stderr, script
            left.append(shutil.disk_usage(data).free >> 20)
        assert max(left[:-1]) >= 10 > left[-1]  # on a busy machine, any one may get as far as the floor
        time.sleep(RELIEF_SECONDS + 0.3)  # after which the next largest would be ended
        said = modest.communicate("\n")[1]
        assert modest.returncode == 0, said


def test_a_run_that_has_stopped_writing_is_not_ended_because_others_fill_the_disk(root, data):
    """They leave less room above the floor than it will leave behind."""
    (workspace := data / "work").mkdir()
    for flags in (), ("--live",):
        write = "fallocate -xl 9M $(mktemp -p .); echo ready; read x; touch $(mktemp -p .); sleep 0.3"
        with root.running(write, f"--workspace={workspace}", *flags) as client:
            leave_free(data, 14)
            said = client.communicate("\n")[1]
        assert client.returncode == 0, said
        (data / "ballast").unlink()
