"""Help, completion and progress."""

import os
import re
import subprocess
import sys

import click

from lab.places import CHECKOUT, SANDBOXD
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
