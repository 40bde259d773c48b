"""A run behaves like a process."""

import fcntl
import os
import random
import signal
import subprocess
import sys
import termios
import time

import psutil
import pytest

from lab.places import SANDBOXD
from tests.caller import eventually


def is_running(marker):
    return any(process.info["cmdline"] == ["sleep", marker] for process in psutil.process_iter(["cmdline"]))


def test_streams_are_binary_safe_and_kept_apart(anyone):
    data = random.Random(1).randbytes(5_000_000)
    done = anyone.run(r"cat; printf 'e\0\377' >&2", input=data, text=False)
    assert (done.returncode, done.stdout == data, done.stderr) == (0, True, b"e\0\xff")


def test_streams_that_share_a_pipe_keep_their_order(root):
    done = root.run("for i in $(seq 200); do echo o$i; echo e$i >&2; done", stderr=subprocess.STDOUT)
    assert done.stdout.split() == [f"{stream}{i}" for i in range(1, 201) for stream in "oe"]


def test_arguments_and_variables_need_not_be_utf8(root):
    done = root.run(b"printf %s \xff $V", "--env", "V", env={"V": os.fsdecode(b"\xfe")}, text=False)
    assert done.stdout == b"\xff\xfe"
    assert root.last_run()["command"][2] == r"printf %s \xff $V"


def test_the_jail_never_holds_the_callers_descriptors(root, tmp_path):
    with (tmp_path / "out").open("w") as file:
        root.run("readlink /proc/$$/fd/*; echo again > /dev/stdout", stdout=file, pass_fds=[file.fileno()])
    held = (tmp_path / "out").read_text().split()
    assert [line.partition(":")[0] for line in held] == ["/dev/null", "pipe", "pipe", "again"]


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        (["sh", "-c", "exit 7"], 7, ""),
        (["sh", "-c", "kill -SEGV $$"], 139, ""),
        (["no-such-program"], 127, "command not found"),
        (["/etc/passwd"], 126, "Permission denied"),
        (["./no-interpreter-line"], 3, ""),
    ],
)
def test_exit_statuses_are_a_shells(root, command, status, said):
    root.on_host("echo 'exit 3' > no-interpreter-line; chmod +x no-interpreter-line")
    done = root.sandboxd("run", "--", *command)
    assert (done.returncode, said in done.stderr, bool(done.stderr)) == (status, True, bool(said))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1])
def test_signals_reach_the_command(root, number):
    with root.running(f"trap 'exit 42' {number.value}; echo ready; while :; do sleep 0.02; done") as client:
        client.send_signal(number)
        assert client.wait(5) == 42


def test_a_signal_that_interrupts_no_read_is_passed_on_too(root):
    """As one does that comes just before the read. Here another thread takes it."""
    client = """
import os, signal, threading, time
from sandboxd.cli import main
def take():
    while not os.path.exists("ready"):
        time.sleep(0.01)
    time.sleep(0.5)
    signal.raise_signal(signal.SIGHUP)
threading.Thread(target=take, daemon=True).start()
exit(main())
"""
    script = "trap 'exit 42' HUP; touch ready; sleep 10 & wait"
    command = [sys.executable, "-c", client, "run", "--live", "--", "sh", "-c", script]
    assert subprocess.run(command, check=False, **root._options({})).returncode == 42


def test_a_signal_passes_input_that_nobody_reads(root):
    with open("/dev/zero") as endless, root.running("echo ready; exec sleep 60", stdin=endless) as client:
        time.sleep(0.2)
        client.terminate()
        assert client.wait(5) == 143


def test_a_closed_pipe_ends_the_writer(root):
    with root.running("exec yes") as client:
        client.stdout.close()
        assert client.wait(5) == 141


def test_output_that_cannot_be_written_is_a_failure(root):
    with open("/dev/full", "w") as full:
        done = root.run("echo lost", stdout=full)
    assert (done.returncode, "No space left" in done.stderr) == (125, True)


def test_a_slow_reader_loses_nothing(root):
    with root.popen("run", "--", "head", "-c", "20000000", "/dev/zero", text=False) as client:
        time.sleep(0.5)
        assert len(client.stdout.read()) == 20_000_000


def test_background_children_end_with_the_command(root):
    assert root.output("setsid sleep 601 & sleep 0.1; cat /proc/$!/comm") == "sleep\n"
    assert not is_running("601")


def test_the_run_ends_within_a_second_of_its_client(anyone):
    with anyone.running("trap '' TERM; echo kept > file; echo ready; sleep 602") as client:
        eventually(lambda: is_running("602"))
        client.kill()
        eventually(lambda: not is_running("602"), seconds=1)
    assert eventually(lambda: anyone.last_run()["reason"]) == "client-gone"
    assert (anyone.workspace / "file").read_text() == "kept\n"


def test_a_terminal_is_passed_on_and_follows_its_size(root):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(screen, (30, 100))
    before = termios.tcgetattr(terminal)
    script = (
        "trap 'stty size' WINCH; trap 'exit 9' INT; tty; stty size; read x; echo got-$x; while :; do sleep .02; done"
    )
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    own_it = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}

    def expect(text):
        seen = b""
        while text not in seen:
            seen += os.read(screen, 1000)

    with root.popen("run", "--", "sh", "-c", script, **streams, **own_it) as client:
        expect(b"/dev/pts/0\r\n30 100\r\n")
        os.write(screen, b"hello\r")
        expect(b"got-hello\r\n")
        termios.tcsetwinsize(screen, (40, 120))
        expect(b"40 120")
        os.write(screen, b"\x03")
        assert client.wait(5) == 9
    assert termios.tcgetattr(terminal) == before


def test_closed_streams_are_harmless(root):
    assert root.on_host(f"{SANDBOXD} run -- sh -c 'cat; echo ok' <&- 2>&-") == "ok\n"


def test_workflow_commands_are_inert_under_actions(root, tmp_path):
    script = "printf '::set-env name=A::b\\n  ::ERROR::x\\nsee ##[add-path]/x std::error::Error\\n' | tee /dev/stderr"
    live = "::set-env name=A::b\n  ::ERROR::x\nsee ##[add-path]/x std::error::Error\n"
    inert = ": :set-env name=A::b\n  : :ERROR::x\nsee # #[add-path]/x std::error::Error\n"
    actions = {"GITHUB_ACTIONS": "true"}
    assert root.output(script) == live
    done = root.run(script, env=actions)
    assert done.stdout == inert and done.stderr.startswith(f"{inert}sandboxd: spaces were put into stdout")
    with (tmp_path / "out").open("w") as file:
        root.run(script, env=actions, stdout=file)
    assert (tmp_path / "out").read_text() == live


def test_names_in_the_summary_stay_text(root):
    done = root.run("mkfifo 'a\n::error::x ##[error]y \033[2J'", env={"GITHUB_ACTIONS": "true"})
    assert r"withheld a\n::error::x # #[error]y \x1b[2J" in done.stderr
