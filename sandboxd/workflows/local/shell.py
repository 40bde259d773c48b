"""Runs one `run` step as a runner would."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from sandboxd.errors import Refusal, own_path

MAX_FILE_BYTES = 16 << 20
GRACE_SECONDS = 10

_SHELLS = {
    "": "bash -e {0}",
    "bash": "bash --noprofile --norc -eo pipefail {0}",
    "sh": "sh -e {0}",
    "python": "python3 {0}",
    "pwsh": "pwsh -File {0}",
}


def stage_of(step: dict[str, object]) -> str | None:
    return found[1] if (found := re.fullmatch(r"sandboxd stage (\w+)", str(step.get("run")))) else None


def command_for(script: str, shell: str, file: Path) -> list[str]:
    if stage := stage_of({"run": script}):
        return [own_path(), "stage", stage]  # whichever sandboxd PATH may hold
    if "{0}" not in (pattern := _SHELLS.get(shell, shell)):
        raise Refusal(f"the shell {shell} is not known here; use bash, sh or python, or a command with {{0}}")
    file = file.with_suffix(".ps1") if shell == "pwsh" else file
    file.write_text(script, errors="replace")
    return [word.replace("{0}", str(file)) for word in shlex.split(pattern)]


class Processes:
    """Of one job. What a step leaves running, such as a server for the agent, lasts until the job ends."""

    def __init__(self) -> None:
        self._groups: list[subprocess.Popen[bytes]] = []

    def run(self, command: list[str], directory: Path, variables: dict[str, str], seconds: float) -> int:
        is_ours = command[0] == own_path()  # it keeps the terminal, on which it may ask for approvals
        process = subprocess.Popen(
            command, cwd=directory, env=variables, stdin=subprocess.DEVNULL, stdout=2, start_new_session=not is_ours
        )
        self._groups += [] if is_ours else [process]
        try:
            return process.wait(seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            for number in (signal.SIGTERM, signal.SIGKILL):
                process.send_signal(number) if is_ours else _signal_group(process, number)
                try:
                    process.wait(GRACE_SECONDS)
                    break
                except subprocess.TimeoutExpired:
                    continue
            if isinstance(error, KeyboardInterrupt):
                raise
            raise Refusal("it ran out of time; raise its timeout-minutes") from None

    def end(self) -> None:
        for process in self._groups:
            _signal_group(process, signal.SIGKILL)


def _signal_group(leader: "subprocess.Popen[bytes]", number: int) -> None:
    """No pid is reused while it names a group. So if a gone leader's pid is in use, its group is gone too."""
    if leader.returncode is None or not os.path.exists(f"/proc/{leader.pid}"):
        try:
            os.killpg(leader.pid, number)
        except (ProcessLookupError, PermissionError):
            return


def read_file(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise Refusal(f"it wrote over {MAX_FILE_BYTES >> 20} MiB to {path.name}")
    return path.read_bytes().decode(errors="replace") if path.is_file() else ""


def read_pairs(path: Path) -> dict[str, str]:
    """NAME=VALUE, or NAME<<END and the lines up to END."""
    pairs, lines = {}, iter(read_file(path).split("\n"))
    for line in filter(None, lines):
        if not (found := re.fullmatch(r"(?s)(.+?)(=|<<)(.*)", line)):
            raise Refusal(f"it wrote a line to {path.name} that is neither NAME=VALUE nor NAME<<END")
        name, sign, value = found.groups()
        if sign == "<<":
            held = []
            while (each := next(lines, None)) != value:
                if each is None:
                    raise Refusal(f"it never ended {name[:80]} in {path.name}")
                held.append(each)
            value = "\n".join(held)
        pairs[name] = value
    return pairs
