"""Help, completion and progress."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import suppress

import click
import pytest

from lab.places import CHECKOUT, SANDBOXD
from sandboxd.api import frames
from sandboxd.cli.client import Daemon
from sandboxd.cli.commands import sandboxd
from sandboxd.cli.completion import script as script_for
from tests.caller import eventually


def commands(command=sandboxd, parent=None):
    yield command, (context := click.Context(command, parent, command.name, terminal_width=78))
    for each in getattr(command, "commands", {}).values():
        yield from commands(each, context) if not each.hidden else ()


def test_help_lists_and_explains_everything():
    for command, context in commands():
        text = command.get_help(context)
        for option in (each for each in command.params if isinstance(each, click.Option)):
            assert option.help and option.opts[-1] in text, (command.name, option.name)
        for name, each in getattr(command, "commands", {}).items():
            assert each.hidden or re.search(rf"(?m)^  {name} +[A-Z]", text), name
        assert not re.search(r"(?m)[a-z,]\.\.\.$", text), command.name  # cut short


def test_tab_offers_flags_values_and_the_runs_that_fit(alice):
    """Through bash itself, and the script that the installer puts in place."""
    alice.output("echo x > file", "--stage")
    waiting = alice.last_run()["id"]
    script = f"""
        {script_for(sandboxd, "bash")}
        compopt() {{ echo -n "$2"; }}
        tab() {{
            COMP_WORDS=(sandboxd "$@") COMP_CWORD=$# COMPREPLY=()
            _sandboxd_completion {SANDBOXD}; echo "${{COMPREPLY[@]}}"
        }}
        tab run --allow-domains a.test,rus; tab run --policy ''
        tab discard {waiting[:-1]}; tab stop {waiting[:-1]}; SANDBOXD_SOCKET=/no/such tab discard ''
    """
    done = subprocess.run(alice.as_self("bash", "-c", script), env=alice.environment, capture_output=True, text=True)
    alice.sandboxd("discard", waiting)
    # `default` asks for bash's own file names.
    assert (done.stdout.splitlines(), done.stderr) == (["a.test,rust", "default", waiting, "", ""], "")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("shell", "set_up"),
    [
        (["zsh", "-f"], 'autoload compinit; compinit -uD; eval "$(sandboxd completion zsh)"'),
        (["fish", "--no-config"], "sandboxd completion fish | source"),
    ],
    ids=["zsh", "fish"],
)
def test_tab_works_at_the_prompt_of_other_shells(root, shell, set_up):
    screen, terminal = os.openpty()
    os.set_blocking(screen, False)
    seen = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            seen.extend(os.read(screen, 1 << 16))
        return text in seen

    environment = root.environment | {"PATH": f"{os.path.dirname(SANDBOXD)}:/usr/bin", "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(["setsid", "--ctty", *shell], env=environment, cwd=root.workspace, **streams) as process:
        try:
            os.write(screen, f"{set_up}; printf 'is%s\\n' ready\n".encode())
            eventually(lambda: shows(b"isready"), 60)
            os.write(screen, b"sandboxd ru\t--allow-dom\trub\t--dry-run -- true > plan; printf 'is%s\\n' done\n")
            eventually(lambda: shows(b"isdone"), 60)
        finally:
            process.kill()
            os.close(screen), os.close(terminal)
    assert re.search(r"\bruby\b", (root.workspace / "plan").read_text()), seen


SLOW = """
import sys
from sandboxd.cli import output, progress
progress.QUIET_SECONDS = 0
with progress.Progress("working") as shown:
    print(progress.Progress.current is shown, flush=True)
    sys.stdin.read()
    output.say("a line")
"""


def test_progress_is_on_a_terminal_alone_and_makes_way_for_output():
    options = {"args": [sys.executable, "-c", SLOW], "env": {"TERM": "xterm"}, "stdout": subprocess.PIPE}
    piped = subprocess.run(**options, input=b"", stderr=subprocess.PIPE)
    assert (piped.stdout, piped.stderr) == (b"False\n", b"sandboxd: a line\n")

    screen, terminal = os.openpty()
    seen = bytearray()

    def shows(text):
        seen.extend(os.read(screen, 1000))
        return text in seen

    with subprocess.Popen(**options, stdin=subprocess.PIPE, stderr=terminal) as child:
        eventually(lambda: shows(b"sandboxd: working ("), 60)
        assert child.communicate()[0] == b"True\n"
    eventually(lambda: shows(b"a line"), 60)
    assert b" s)\r\x1b[Ksandboxd: a line" in seen
    os.close(screen), os.close(terminal)


def test_possessive_patterns_work_on_the_systems_python():
    """The installer uses that one, and Debian 12's needs mending."""
    code = r"import re, sandboxd; print(re.match(r'(?:[^}]|\}(?!\}))*+', 'a}b}}')[0], re.match('(?:ab?c)*+', 'aca')[0])"
    said = subprocess.check_output(["/usr/bin/python3", "-B", "-c", code], cwd=CHECKOUT, text=True)
    assert said == "a}b ac\n"


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        ("\nmemry: 1G", [], ":2: memry: unknown key"),
        ("\nmemory: lots", ["--memory=1G"], ":2: memory: "),
        ("network:\n  allowed: {a.test: b}", ["--allow-domains=c.test"], ":2: network.allowed: expected"),
        ("network:\n  allowed: [1]", [], ":2: network.allowed: expected"),
        ("\nbudget-key: 2026-03-01", [], ":2: budget-key: "),
    ],
    ids=["refused", "replaced", "reshaped", "unusable", "no JSON"],
)
def test_a_mistake_in_a_policy_file_is_located_though_the_daemon_does_the_checking(root, text, flags, said):
    (root.top / "p.yaml").write_text(text)
    done = root.run("echo ran", "--policy=../p.yaml", *flags)
    assert (done.returncode, done.stdout) == (125, "") and done.stderr.startswith(f"sandboxd: ../p.yaml{said}")


def test_a_mistake_in_a_policy_from_a_pipe_is_located(root):
    done = root.run("echo ran", "--policy=/dev/stdin", input="\nmemry: 1G")
    assert done.returncode == 125 and "/dev/stdin:2: memry: unknown key" in done.stderr


def test_a_run_with_a_sound_policy_file_loads_no_model(root):
    (root.top / "p.yaml").write_text("network: {allowed: [a.test]}\nmemory: 1G")
    done = root.run("true", "--policy=../p.yaml", "--allow-domains=b.test", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0 and "ruamel" in done.stderr and "msgspec" not in done.stderr


def test_a_run_shows_progress_below_its_last_words_until_its_changes_are_settled(root, tmp_path):
    """A stand-in daemon holds back the run's end until the line has been seen."""
    screen, terminal = os.openpty()
    seen = bytearray()
    code = "from sandboxd import cli; from sandboxd.cli import progress; progress.QUIET_SECONDS = 0; cli.main()"
    root.output("true")
    ended = frames.frame(frames.ENDED, json.dumps(root.last_run()).encode())
    variables = {"TERM": "xterm", "SANDBOXD_SOCKET": str(tmp_path / "api")}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(variables["SANDBOXD_SOCKET"])
        listener.listen()
        streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
        client = subprocess.Popen([sys.executable, "-c", code, "run", "true"], env=variables, **streams)
        with client, listener.accept()[0] as connection:
            assert frames.TELLING_OF_EXIT.encode() in connection.recv(1 << 20)
            sent = (frames.STARTED, b'{"id": "a"}'), (frames.TERMINAL, b"last words"), (frames.EXITED, b"")
            connection.sendall(b"HTTP/1.0 201 Created\r\n\r\n" + b"".join(frames.frame(*each) for each in sent))
            eventually(lambda: seen.extend(os.read(screen, 1000)) or b"settling its changes" in seen, 60)
            connection.sendall(ended)
            assert client.wait(60) == 0
    assert b"last words\r\n\r\x1b[Ksandboxd: the command has ended" in seen
    os.close(screen), os.close(terminal)


def test_the_daemon_tells_of_a_commands_exit_only_if_asked(root, monkeypatch):
    monkeypatch.setenv("SANDBOXD_SOCKET", root.environment["SANDBOXD_SOCKET"])
    request = {"command": ["/bin/echo"], "cwd": str(root.workspace)}
    for accept, kinds in (
        (frames.MEDIA_TYPE, [0, 1, 4]),
        (frames.WITH_RECORD + frames.TELLING_OF_EXIT, [0, 1, 6, 5, 4]),
    ):
        with Daemon().open("POST", "/v1/runs", request, accept) as stream:
            heads = iter(lambda: stream.read(frames.HEADER_BYTES), b"")
            assert [(head[0], stream.read(int.from_bytes(head[1:])))[0] for head in heads] == kinds


def test_logs_holds_back_no_line_of_a_pipe_and_loses_none_before_a_fault(root):
    line = b'{"type": "note", "time": "2026-03-01T14:05:00Z"}\n'
    with root.popen("logs", "--json", "/dev/stdin", stdin=subprocess.PIPE, text=False) as client:
        client.stdin.write(line)
        client.stdin.flush()
        assert client.stdout.readline() == line
    (file := root.top / "events.jsonl").write_bytes(line * 3001 + "\ufeff".encode("utf-16-le"))
    done = root.sandboxd("logs", "--json", file, text=False)
    assert (done.returncode, done.stdout) == (125, line * 3001)
