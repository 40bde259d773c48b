"""What the main jail can tell of an enclave through the machine that they share."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lab.daemon import Daemon
from sandboxd.enclaves import levelling
from sandboxd.enclaves.price import BUCKETS, JITTER_SECONDS
from sandboxd.jail.cgroups import find_parents
from tests.caller import eventually
from tests.enclaves import ERROR, Private, causes, ok
from tests.test_fail_closed import alone, named  # noqa: F401
from tests.tools import drive, policy_file, program

LATE_SECONDS = 0.08  # what a busy machine may add to a reply, on its way through the gateway
# Says the longest that it was stopped for.
TICKER = """
import time
gap, last, end = 0, time.monotonic(), time.monotonic() + 2
while last < end:
    time.sleep(0.001); gap, last = max(gap, time.monotonic() - last), time.monotonic()
print(gap)
"""
# Every number about the machine that a jail might read.
COUNTERS = """
        import ctypes, glob
        def contents(path):
            try: return open(path, 'rb').read(9999)
            except OSError: return None
        def counters():
            info = ctypes.create_string_buffer(112)
            assert ctypes.CDLL(None).sysinfo(info) == 0
            found = {'sysinfo': info.raw[8:].hex()}
            for path in [*glob.glob('/proc/[a-z]*'), *glob.glob('/proc/pressure/*'), *glob.glob('/proc/sys/fs/*-[ns]*'), *glob.glob('/sys/devices/system/*/*[0-9]/*')]:
                if os.path.isfile(path) and not os.path.islink(path) and 'k' not in path and os.access(path, os.R_OK):
                    found[path] = contents(path)
            return found
        def changed(work):
            before = counters(); work(); after = counters()
            return sorted(path for path in before if before[path] != after[path])
"""
LOAD = "import os, time; x = b'x' * (50 << 20); [os.fork() or os._exit(0) for _ in range(20)]; open('/query/out', 'w').write('true')"


@pytest.fixture(autouse=True)
def nothing_stays_frozen():
    """After a failure, or the lab could not end. Version 1 lists only the processes of the reader's own lab."""
    yield
    top = find_parents().get("freezer")
    for group in Path(top).glob("sandboxd-*") if top else ():
        with suppress(OSError):
            if (group / "cgroup.procs").read_text() and (group / "freezer.state").read_text() != "THAWED\n":
                (group / "freezer.state").write_text("THAWED")
                time.sleep(3)  # for whatever was waiting to tidy up


def test_run_time_shows_only_as_a_bucket(alice):
    code = """
        for seconds in (0.42, 0.5, 0.58, 0.9):
            began = time.monotonic(); ask(f'import time; time.sleep({began} + {seconds} - time.monotonic())')
            show(time.monotonic() - began)
    """
    waits = Private(alice).drive(code)
    for waited in (*waits, *(each["seconds"] for each in alice.events("mcp.call"))):
        assert any(0 <= waited - each <= JITTER_SECONDS + LATE_SECONDS for each in BUCKETS[4:6]), waits
    assert waits[-1] > BUCKETS[5]


def test_the_agent_and_its_tools_are_frozen_until_the_bucket_even_if_it_cancels(anyone):
    code = f"""
        import threading
        tool = Client('mcpscripts')
        threading.Thread(target=lambda: show(float(json.loads(tool.text('tick'))['stdout']))).start()
        own = subprocess.Popen(['python3', '-c', {TICKER!r}], stdout=-1)
        time.sleep(0.8)
        arguments = {{'privateRepo': ask.__defaults__[1], 'schema': {{'type': 'boolean'}}, 'script': 'import time; time.sleep(0.85)'}}
        waiting = enclave.post({{'id': 99, 'method': 'tools/call', 'params': {{'name': 'enclave_run_script', 'arguments': arguments}}}})
        enclave.notify('notifications/cancelled', {{'requestId': 99}})
        show(float(own.stdout.read()))
    """
    private, tool = Private(anyone), {"tick": {"description": "x", "run": f"python3 -c '{TICKER}'"}}
    gaps = private.drive(code, policy=private.policy() | {"mcp-scripts": tool})
    assert len(gaps) == 2 and min(gaps) > BUCKETS[5] - 0.3


def test_cpu_and_memory_show_in_no_counter(anyone):
    plain = drive(anyone, {}, COUNTERS + "        show(changed(lambda: sh('seq 999999 | sort | tail -1')))")[0]
    assert {"/proc/stat", "/proc/meminfo", "/proc/vmstat", "/proc/loadavg", "/proc/uptime"} <= {*plain}

    code = f"""
        show(changed(lambda: show(ask({LOAD!r}))), os.sysconf('SC_PHYS_PAGES') * 4096, os.getloadavg(), os.cpu_count())
        show(ask(answer('os.sysconf("SC_AVPHYS_PAGES") * 4096 == 512 << 20 and not open("/proc/vmstat").read()')))
    """
    assert Private(anyone).drive(COUNTERS + code, "--memory", "1G") == [
        ok(True),
        [],
        1 << 30,
        [0, 0, 0],
        os.cpu_count(),
        ok(True),
    ]


def test_what_an_enclave_writes_takes_the_same_room_on_the_disk(alice, daemon):
    writing = "import sys; sys.stderr.write('\\\\0' * %d); open('/query/repo/big', 'wb').write(bytes(%d))"
    private = Private(alice)
    assert private.drive(f'        show(ask("{writing % (0, 0)}"), ask("{writing % (99999, 9 << 20)}"))') == [ERROR] * 2
    [record] = daemon.state.glob(f"runs/*/{alice.last_run()['id']}/enclaves.jsonl")
    assert len({*map(len, record.read_bytes().splitlines())}) == 1
    on_disk = "[top for top in ('/tmp', '/query', '/query/repo') if os.statvfs(top).f_blocks * 4096 != 64 << 20]"
    assert private.drive(f'        show(ask(answer("not {on_disk}")))') == [ok(True)]


# One side drops a file's pages from the cache and reads back every other one. The other times its own reads.
PAGES = """
import os, time
def pages(path):
    os.fdatasync(fd := os.open(path, os.O_RDONLY))
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
    return fd, range(0, 16 * 4096, 4096)
def drop(path):
    os.posix_fadvise(pages(path)[0], 0, 0, os.POSIX_FADV_DONTNEED)
def send(path):
    fd, offsets = pages(path)
    for offset in offsets[::2]: os.pread(fd, 1, offset)
def receive(path):
    fd, offsets = pages(path)
    def is_cached(offset):
        read = lambda: int(open('/proc/self/io').read().split('read_bytes: ')[1].split()[0])
        before = read(); os.pread(fd, 1, offset)
        return read() == before
    return [*map(is_cached, offsets)] == [True, False] * 8
"""


def test_no_bit_crosses_through_the_page_cache(alice):
    """Not to the agent, nor to an enclave of a repository with another budget."""
    private, other, path = Private(alice), Private(alice), os.path.realpath("/usr/bin/tar")
    code = f"""
        exec(source := {PAGES!r})
        drop({path!r}); send({path!r}); show(receive({path!r}))
        def inside(work, repo={private.name!r}): return ask(source + answer(work + "({path!r}) or False"), repo=repo)
        drop({path!r}); inside('drop'); inside('send'); show(receive({path!r}))
        inside('drop', {other.name!r}); inside('drop'); inside('send'); show(inside('receive', {other.name!r}), inside('receive'))
    """
    for _ in range(8):  # the kernel may keep or evict a page unasked, and then the controls show no channel
        own, agents, others, enclaves = private.drive(code, policy=private.policy(repos=[private.entry, other.entry]))
        assert (agents, others) == (False, ok(False))
        if (own, enclaves) == (True, ok(True)):
            break
    assert (own, enclaves) == (True, ok(True))


def test_a_script_moves_no_count_of_packets(alice):
    """/proc/net/softnet_stat is the whole machine's, and cannot be covered."""
    code = """
        sending = 'import socket; socket.socket(%d, socket.SOCK_DGRAM).sendto(b"x", (%r, 9));'
        exec(sending % (2, '127.0.0.1'))
        show(*(ask(sending % to + answer('True')) for to in ((2, '127.0.0.1'), (2, '198.18.0.1'), (10, '::1'))))
        show(ask('import asyncio; asyncio.run(asyncio.sleep(0));' + answer('True')))
    """
    assert Private(alice).drive(code) == [ERROR, ERROR, ERROR, ok(True)]


@pytest.mark.parametrize("making", ["os.pipe()", "[os.memfd_create('')]"])
def test_the_kernels_inode_numbers_move_as_far_whatever_an_enclave_made(alice, making):
    """Other work on the machine moves them too, so only the least is certain."""
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    script += f"for _ in range(10 * 1024): [*map(os.close, {making})]\n"
    code = f"""
        import os
        def numbers():
            for cpu in cpus:
                os.sched_setaffinity(0, [cpu]); yield os.fstat({making}[0]).st_ino
        cpus = os.sched_getaffinity(0)
        before = max(numbers()); show(ask({script!r} + answer('True')), min(numbers()) - before)
    """
    reply, moved = Private(alice, "internal").drive(code)
    assert reply == ok(True) and moved > 32 * 1024


def test_a_counter_ends_in_one_state_for_each_level(monkeypatch):
    """Against a model of the kernel's, with three CPUs, where it wraps round."""

    def state_after(*made):
        shared, on = (1 << 32) - 3 * 1024, 0
        held = [shared - 99_999, shared - 1900, shared - 700]

        def make():
            nonlocal shared
            if held[on] % 1024 == 0:
                held[on], shared = shared, shared + 1024
            held[on] = (held[on] + 1) % (1 << 32)
            return ()

        def on_each_cpu():
            nonlocal on
            for on in range(3):  # noqa: B007
                yield

        monkeypatch.setattr(levelling, "_on_each_cpu", on_each_cpu)
        monkeypatch.setattr(levelling.Counter, "_draw", lambda _: make() or held[on] - 1)
        counter = levelling.Counter(make, 1)
        for count, _ in zip(made, on_each_cpu(), strict=False):
            for _ in range(count):
                make()
        counter.level()
        return tuple(held)

    assert len({state_after(), state_after(100), state_after(0, 300, 200)}) == 1
    assert len({state_after(9500), state_after(0, 20_000), state_after(7000, 9000, 11_111)}) == 1
    assert state_after() != state_after(9500)


def test_no_jail_of_a_run_with_enclaves_gets_the_machines_count_of_processes_or_sockets(alice):
    probe = """
import os, socket
def works(attempt):
    try: return attempt() is not None
    except OSError: return False
pidfd, cookie = lambda: os.pidfd_open(os.getpid()), lambda: socket.socket().getsockopt(socket.SOL_SOCKET, 57, 8)
found = [*map(works, (pidfd, cookie, lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 4)))]
"""
    code = f"        exec({probe!r}); show(found)\n"
    assert drive(alice, {}, code)[0][:2] == [True, True]
    code += f"        show(ask({probe!r} + answer('any(found)')))"
    assert Private(alice).drive(code) == [[False] * 3, ok(False)]


# Each of so many threads calls sysinfo(2) until told to stop, and the failures are counted.
SYSINFO = """
import ctypes, sys, threading
count, calls = map(int, sys.argv[1:])
failures, sysinfo, together = [], ctypes.CDLL(None).sysinfo, threading.Barrier(count + 1)
def call():
    info = (ctypes.c_long * 14)()
    together.wait()
    failures.extend(1 for _ in range(calls) if sysinfo(info) or info[4] != 1 << 30)
threads = [threading.Thread(target=call) for _ in range(count)]
for each in threads: each.start()
print(flush=True); together.wait()
for each in threads: each.join()
print(len(failures))
"""


def test_sysinfo_answers_hundreds_of_threads_at_once(alice):
    """They pile up while init is busy."""
    private = Private(alice)
    (alice.workspace / "calls.py").write_text(SYSINFO.replace("print(flush=True)", "print(flush=True); input()"))
    flags = "--policy", policy_file(alice, private.policy()), "--memory", "1G"
    with alice.running("exec python3 calls.py 500 1", *flags) as client:
        init = with_last_words("500", "1").parent()
        init.suspend()
        try:
            print(file=client.stdin, flush=True)
            time.sleep(0.7)
        finally:
            init.resume()
        assert client.stdout.readline() == "0\n"


@pytest.mark.parametrize(
    "busy",
    [
        ["python3", "-c", SYSINFO, "8", "99999999"],
        ["sh", "-c", "echo; for n in 1 2 3; do while :; do /bin/true; done & done; wait"],
    ],
    ids=["sysinfo", "exec"],
)
def test_a_jail_is_frozen_whatever_it_is_doing(alice, busy):
    code = f"""
        subprocess.Popen({busy!r}, stdout=-1).stdout.readline()
        show(*(ask(answer('True')) for _ in range(3)))
    """
    assert Private(alice).drive(code, "--memory", "1G") == [ok(True)] * 3


def test_a_tool_can_time_out_while_it_is_frozen(alice):
    code = """
        import threading
        tool = Client('mcpscripts')
        (calling := threading.Thread(target=lambda: show(tool.call('nap').get('isError')))).start()
        time.sleep(0.5)
        reply = ask('import time; time.sleep(1);' + answer('True'))
        calling.join(); show(reply, ask(answer('True')))
    """
    private, tool = Private(alice), {"description": "x", "run": "sleep 30", "timeout": 1}
    seen = private.drive(code, policy=private.policy() | {"mcp-scripts": {"nap": tool}})
    assert seen == [True, ok(True), ok(True)]


def test_the_callers_record_is_the_same_however_an_enclave_fails(alice):
    """One script, which does as the repository says."""
    private, records = Private(alice), []
    for secret in ("exit(1)", f"{LOAD}; os.system('ls; cat /proc/1/environ'); print('x' * 99999); os.abort()"):
        (private.path / "secret").write_text(secret)
        assert private.drive("        show(ask('exec(open(\"repo/secret\").read())'))") == [ERROR]
        run, events = alice.last_run(), alice.events()
        [call] = (each for each in events if each["type"] == "mcp.call")
        sizes = call["request_bytes"], call["result_bytes"], call["verdict"]
        records.append((sorted(each["type"] for each in events), sizes, run["reason"], run["limits_hit"]))
    assert records[0] == records[1]


def stuck(caller, *flags):
    """A client whose agent waits, frozen, for an enclave. If it runs after SIGUSR1, it leaves a file."""
    private = Private(caller)
    code = """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: open('thawed', 'w'))
        show(1); ask('import time; time.sleep(25)'); open('thawed', 'w')
    """
    (caller.workspace / "agent.py").write_text(program(private.code(code)))
    return caller.running("exec python3 agent.py", "--policy", policy_file(caller, private.policy()), *flags)


def with_last_words(*words):
    def found():
        processes = psutil.process_iter(["cmdline"])
        return next((each for each in processes if tuple(each.info["cmdline"] or ())[-len(words) :] == words), None)

    return eventually(lambda: (each := found()) and each.name().startswith("python") and each)


def wait_for_the_enclave():
    """Then the agent is made to tell if it ever runs again, and would be the first to run."""
    with_last_words("/awf/query-script.py")
    agent = with_last_words("python3", "agent.py")
    os.sched_setscheduler(agent.parent().pid, os.SCHED_IDLE, os.sched_param(0))
    agent.send_signal(signal.SIGUSR1)


@pytest.mark.parametrize("victim", ["sandboxd", "warm-jail", "sandboxd-mcp", "the client", "stop"])
def test_a_frozen_run_can_be_ended_in_every_way_and_leaves_nothing(alone, victim):  # noqa: F811
    with stuck(alone) as client:
        wait_for_the_enclave()
        began = time.monotonic()
        if victim == "stop":
            alone.sandboxd("stop", alone.last_run()["id"])
        else:
            (client if victim == "the client" else named(client, victim)).kill()
        assert client.wait(10) and time.monotonic() - began < 10
    eventually(lambda: alone.last_run()["state"] == "ended")
    assert not (alone.workspace / "thawed").exists()


def test_a_frozen_run_is_ended_by_the_daemons_end_or_else_by_the_next_daemon(alone, tmp_path):  # noqa: F811
    daemon = Daemon(tmp_path)
    alone.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    with stuck(alone):
        wait_for_the_enclave()
        both = [psutil.Process(daemon.process.pid), named(daemon.process, "warm-jail")]
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in both:
                act(process)
        daemon.process.communicate()
    daemon = Daemon(tmp_path)
    try:
        assert alone.last_run()["reason"] == "interrupted"
        assert alone.sandboxd("diff", alone.last_run()["id"]).stdout == ""
        with stuck(alone) as client:
            wait_for_the_enclave()
            daemon.process.terminate()
            assert client.wait(10) == 125
    finally:
        assert daemon.stop() == ""
    assert not (alone.workspace / "thawed").exists()


def test_no_jail_holds_the_lock_that_keeps_the_next_daemon_from_thawing_it(daemon):
    """A tool's jail can be frozen while it is still being built."""

    def holds_it(process):
        with suppress(OSError):
            fds = (f"/proc/{process.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{process.pid}/fd"))
            return any(os.path.dirname(os.readlink(fd)) == str(daemon.state / "daemons") for fd in fds)

    assert [each.name() for each in daemon.settled_processes() if holds_it(each)] == ["warm-jail"]


def test_a_frozen_run_meets_its_timeout(alice, daemon):
    with stuck(alice, "--timeout", "1.5") as client:
        assert client.wait(10) == 124
    eventually(lambda: [*daemon.state.glob(f"runs/*/{alice.last_run()['id']}/enclaves.jsonl")])
    assert causes(daemon, alice)[0]["cause"] == "the run ended"
