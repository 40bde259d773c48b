"""Servers in containers, under a real Docker engine."""

import glob
import json
import os
import socket
import subprocess
import threading
from contextlib import suppress

import psutil
import pytest

from lab.daemon import Daemon
from lab.docker import engine, make_image
from lab.internet import Reply, _Handler
from lab.places import CHECKOUT, scratch
from tests.caller import eventually
from tests.enclaves import Private, ok
from tests.tools import TOKEN, attempt, drive, policy_file, program, refusal

pytestmark = pytest.mark.heavy

DOCKER_GROUP, SOCKET = 41900, "/run/docker.sock"


@pytest.fixture(scope="module", autouse=True)
def _docker():
    python = os.path.realpath("/usr/bin/python3")
    library = f"/usr/lib/{os.path.basename(python)}"
    programs = [python, "/bin/sh", *(f"/usr/bin/{name}" for name in "cat curl env grep id ls rev touch".split())]
    libraries = glob.glob("/usr/lib/*/libffi.so.?")  # for ctypes
    with engine(scratch() / "docker"):
        os.chown(SOCKET, 0, DOCKER_GROUP)
        files = {library: library, "/server.py": CHECKOUT / "lab/mcp_server.py"}
        make_image(
            "lab/server", programs + libraries, files, f'ENTRYPOINT ["{python}"]', 'CMD ["/server.py"]', "VOLUME /data"
        )
        yield


@pytest.fixture
def member(alice):
    alice.groups = [DOCKER_GROUP]
    return alice


def containers():
    return subprocess.run(["docker", "ps", "-aq"], capture_output=True, text=True, check=True).stdout.split()


def boxed(**keys):
    return {"mcp-servers": {"box": {"container": "lab/server", **keys}}}


def inside(*scripts):
    return f"box = Client('box'); show(*(box.text('sh', script=each) for each in {scripts!r}))"


def test_a_container_serves_with_its_secret_and_no_power(member):
    code = inside(
        "echo $API_TOKEN; echo $API_TOKEN | rev",
        "id -u; grep -E 'CapEff|NoNewPrivs' /proc/self/status",
        "ls /run /var/run; touch /x",
        "touch /tmp/x /data/x",
    )
    secret, powers, outside, scratch = drive(member, boxed(env={"API_TOKEN": None}), code, env={"API_TOKEN": TOKEN})
    assert secret == f"[masked]\n{TOKEN[::-1]}\n" and scratch == ""
    assert 70_000 <= int(powers.split()[0]) < 100_000 and powers.split()[2::2] == ["0" * 16, "1"]
    assert "docker.sock" not in outside and "Read-only" in outside
    assert containers() == []


def test_its_network_is_filtered_from_its_first_instruction(member, internet):
    allowed, other = internet.site("allowed.test"), internet.site("other.test")
    first = "curl -sf http://allowed.test > /tmp/first; exec /usr/bin/python3* /server.py"
    policy = boxed(network={"allowed": ["allowed.test"]}, entrypoint="sh", entrypointArgs=["-c", first])
    done = attempt(
        member, policy, inside("cat /tmp/first", "curl -sf http://other.test", f"curl -sf http://{other.address}")
    )
    assert [*map(json.loads, done.stdout.splitlines())] == ["hello from allowed.test\n", "error: ", "error: "], (
        done.stderr
    )
    assert (len(allowed.requests), other.connections) == (1, 0)
    assert "add other.test to mcp-servers.box.network.allowed" in done.stderr


def test_its_mounts_are_the_callers_and_show_no_socket_or_checkout_token(member):
    member.make_repository()
    member.on_host(
        f"git config http.extraheader 'AUTHORIZATION: {TOKEN}'; mkdir ~/out; echo note > ~/note; chmod 600 ~/note"
    )
    with socket.create_server(str(member.workspace / "host.sock"), family=socket.AF_UNIX):
        os.chown(member.workspace / "host.sock", member.uid, member.uid)
        policy = boxed(mounts=[".:/work:ro", "~/out:/out:rw", "~/note:/etc/note"])
        connect = "/usr/bin/python3* -c \"import socket; socket.socket(socket.AF_UNIX).connect('/work/host.sock')\""
        code = inside("cat /work/tracked /etc/note; touch /out/made", "rev /work/.git/config", "touch /work/x", connect)
        shown, config, written, connected = drive(member, policy, code)
    assert shown == "one\nnote\n" and (member.home / "out/made").stat().st_uid == member.uid
    assert "eroc" in config and TOKEN[::-1] not in config
    assert "Read-only" in written and "ConnectionRefused" in connected


def test_it_leaves_no_setuid_file_or_hook_and_has_a_jails_filter(member):
    member.on_host("git init -q ~/out")
    calls = """
import ctypes, os, resource, socket
call = ctypes.CDLL(None).syscall
os.chdir("/out")
os.close(os.open("plain", os.O_CREAT, 0o600))
for attempt in (
    "os.chmod('plain', 0o755)", "os.chmod('plain', 0o4755)", "os.fchmod(os.open('plain', 0), 0o2755)",
    "os.open('new', os.O_CREAT, 0o4755)", "os.open('.', os.O_TMPFILE | os.O_RDWR, 0o4755)", "os.mknod('node', 0o104755)",
    "assert call(452, -100, b'plain', 0o4755, 0) == 0",  # fchmodat2
    "assert call(437, -100, b'new', (ctypes.c_uint64 * 3)(os.O_CREAT, 0o4755, 0), 24) >= 0",  # openat2
    "os.makedirs('.new/.git/hooks'); open('.new/.git/hooks/post-commit', 'w'); assert False",
    "open('.git/hooks/post-commit', 'w')", "socket.socketpair()", "assert ctypes.CDLL(None).unshare(0x10000000) == 0",
    "resource.setrlimit(resource.RLIMIT_CORE, (1, 1))",
):
    try:
        exec(attempt)
        print(attempt)
    except (OSError, AssertionError, ValueError):
        pass
"""
    (script := member.top / "calls.py").write_text(calls)
    policy = boxed(mounts=["~/out:/out:rw", f"{script}:/tmp/calls.py"])
    (done,) = drive(member, policy, inside("/usr/bin/python3* /tmp/calls.py"))
    assert done == "os.chmod('plain', 0o755)\nsocket.socketpair()\n"
    assert member.on_host("find ~/out -perm /6000 -o -path '*/hooks/post-commit'; ls ~/out") == "plain\n"


def test_what_would_undo_its_confinement_is_refused(member, bob):
    bob.home.chmod(0o700)
    for keys, reason in (
        ({"mounts": [f"{SOCKET}:{SOCKET}"]}, "it is a socket"),
        ({"mounts": [f"{bob.home}:/theirs"]}, "not readable by you"),
        ({"mounts": ["/etc:/host-etc:rw"]}, "not writable by you"),
        ({"args": ["--network", "host"]}, "none is passed on"),
    ):
        assert reason in refusal(member, boxed(**keys))
    assert "docker.sock" not in drive(member, boxed(mounts=["/:/host"]), inside("ls /host/run /host/var/run/"))[0]


def test_only_one_who_may_use_docker_or_the_operator_can_choose_an_image(bob, operate):
    assert "you may not use unix:///var/run/docker.sock" in refusal(bob, boxed())
    operate({"ceiling": {"containers": ["lab/*"]}}, bob)
    assert drive(bob, boxed(), inside("echo hi"), env={"DOCKER_HOST": "unix:///nowhere"}) == ["hi\n"]


def test_a_made_up_engine_cannot_have_root_enter_another_process(member):
    """It names a process of the test's, in namespaces of its own, which must stay as they are."""

    class Engine:
        def __init__(self):
            self.requests = []

        def respond(self, request):
            answer = {"ApiVersion": "1.41", "Id": "x", "Config": {"Cmd": ["x"]}, "State": {"Pid": victim.pid}}
            return Reply(json.dumps(answer).encode())

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=_Handler, args=(listener.accept()[0], ("", 0), Engine()), daemon=True).start()

    path = member.top / "engine.sock"
    with (
        socket.create_server(str(path), family=socket.AF_UNIX) as listener,
        subprocess.Popen(["unshare", "-nm", "cat"], stdin=subprocess.PIPE) as victim,
    ):
        path.chmod(0o666)
        threading.Thread(target=serve, daemon=True).start()
        assert "cannot be confined" in refusal(
            member, boxed(**{"startup-timeout": 3}), env={"DOCKER_HOST": f"unix://{path}"}
        )
        assert victim.poll() is None


def test_a_crashed_container_is_replaced_and_a_broken_one_says_why(member):
    code = "box = Client('box'); show(box.text('crash'), box.text('echo', message='back'))"
    assert drive(member, boxed(), code) == [
        "error: box gave no result: it exited with status 3: dying with None",
        "back",
    ]
    assert "status 127" in (said := refusal(member, boxed(entrypoint="missing"))) and "missing: not found" in said
    assert "docker cannot run registry.test/absent" in refusal(member, boxed(container="registry.test/absent"))
    assert "no Docker engine answers" in refusal(member, boxed(), env={"DOCKER_HOST": "unix:///nowhere"})
    eventually(lambda: containers() == [])


def test_no_container_outlives_a_killed_daemon(member, operate):
    daemon = operate({}, member)
    script = f"python3 - <<'END'\n{program('show(1); time.sleep(60)')}\nEND"
    deaf = boxed(entrypoint="sh", entrypointArgs=["-c", "/usr/bin/python3* /server.py; while :; do :; done"])
    with member.running(script, "--policy", policy_file(member, deaf)):
        assert len(containers()) == 1
        daemon.process.kill()
        eventually(lambda: containers() == [])


def test_the_next_daemon_ends_a_container_whose_helper_died_with_the_last(member, tmp_path):
    daemon = Daemon(tmp_path)
    member.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    script = f"python3 - <<'END'\n{program('show(1); time.sleep(60)')}\nEND"
    deaf = boxed(entrypoint="sh", entrypointArgs=["-c", "/usr/bin/python3* /server.py; while :; do :; done"])
    with member.running(script, "--policy", policy_file(member, deaf)):
        everything = [top := psutil.Process(daemon.process.pid), *top.children(recursive=True)]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in everything:
                with suppress(psutil.NoSuchProcess):
                    act(process)
        daemon.process.communicate()
    assert len(containers()) == 1
    daemon = Daemon(tmp_path)
    try:
        eventually(lambda: containers() == [])
    finally:
        daemon.stop()


def test_beside_an_enclave_it_is_frozen_and_sees_an_idle_machine(member):
    ticking = "import time\nwhile True: open('/tmp/ticks', 'a').write(f'{time.monotonic()} '); time.sleep(0.01)"
    first = '/usr/bin/python3* -c "$0" </dev/null >&2 & exec /usr/bin/python3* /server.py'
    private, box = Private(member), boxed(entrypoint="sh", entrypointArgs=["-c", first, ticking])
    code = """
        import re
        box = Client('box')
        def seen(script): return box.text('sh', script=script)
        def ticks(): return [*map(float, re.findall(r'[0-9]+[.][0-9]+ ', seen('cat /tmp/ticks')))]
        while not ticks(): pass
        show(ask('import time; time.sleep(0.5);' + answer('True')))
        replied = time.monotonic()
        while (times := ticks())[-1] < replied: pass
        show(max(b - a for a, b in zip(times, times[1:])), seen('cat /proc/loadavg /proc/vmstat; ls /sys/block'))
    """
    reply, gap, counters = private.drive(code, policy=private.policy() | box)
    assert (reply, counters) == (ok(True), "0.00 0.00 0.00 1/1 1\n") and gap > 0.5
    assert containers() == []


def test_no_pull_runs_a_helper_that_the_agent_planted(member):
    member.on_host("""mkdir bin ~/.docker; echo '{"credsStore": "planted"}' > ~/.docker/config.json""")
    code = f"""
        sh('printf "#!/bin/sh\\\\ntouch {member.home}/escaped" > bin/docker-credential-planted; chmod +x bin/*')
        show(Client('box').greeting['error']['message'])
    """
    path = {"PATH": f"{member.workspace}/bin:{member.environment['PATH']}"}
    (said,) = drive(member, boxed(container="registry.test/absent", required=False), code, "--live", env=path)
    assert "pulled only at the start" in said and not (member.home / "escaped").exists()
