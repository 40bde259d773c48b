"""Fills a run's depot before the agent starts. Each repository has a shelf there: `repo`, and a `runtime` of its own.

Of its own, or an enclave could signal to one of a repository with a larger budget.
"""

import os
import shutil
import subprocess
from collections.abc import Mapping

from sandboxd import linux
from sandboxd.enclaves.runtime import Runtime
from sandboxd.errors import Refusal, explain
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User, become
from sandboxd.workspace.git_variables import as_variables, token_header

MAX_SECONDS = 600  # for each command
_MOST_COPIERS = 8
_DEPOT = "/dev/shm"  # in this process alone. Its real path leads through root's own directories
_NO_SETTINGS = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
_PLAINER = {"terminal prompts disabled": "GitHub wants a token that can read it", "301": "it has been renamed or moved"}


class Equip(Message, frozen=True):
    """Each of these comes with the depot."""

    caller: User
    shelves: list[str]
    engine: str | None
    search_path: str


class CopySeed(Message, frozen=True):
    caller: User
    shelf: str
    path: str


class FetchSeed(Message, frozen=True):
    caller: User
    shelf: str
    url: str
    token: str | None
    variables: dict[str, str]  # for git: its PATH, proxy and roots


Stocking = Equip | CopySeed | FetchSeed


def stock(job: Stocking, depot: int) -> None:
    shown = linux.clone_mount(depot, linux.NO_SETUID | linux.NO_DEVICES)
    linux.unshare(linux.CLONE_NEWNS)
    linux.make_mounts_private()
    linux.attach_mount(shown, os.open(_DEPOT, os.O_PATH))
    os.chdir(_DEPOT)
    os.umask(0o022)
    if isinstance(job, Equip):
        return _equip(job)
    become(job.caller)
    (_copy if isinstance(job, CopySeed) else _fetch)(job, seed := f"{job.shelf}/repo")  # type: ignore[arg-type]
    # History holds more than was meant to be asked about, and settings hold a checkout's token.
    _call(["find", seed, "-name", ".git", "-prune", "-exec", "rm", "-rf", "--", "{}", "+"], "remove its history")
    return None


def _equip(job: Equip) -> None:
    """Root works on no shelf, since the caller's own git runs there meanwhile and could lead it elsewhere."""
    first, *others = (f"{_DEPOT}/{shelf}/runtime" for shelf in job.shelves)
    try:
        os.mkdir(bench := f"{_DEPOT}/bench", 0o700)
        (runtime := Runtime(made := f"{bench}/runtime")).add_system()
        for directory, _, _ in os.walk(bench, topdown=False):  # the way in is the last to be given up
            os.chown(directory, job.caller.uid, job.caller.gid)
        become(job.caller)
        if job.engine:
            runtime.add_program(job.engine, job.search_path)
        os.rename(made, first)
    except OSError as error:
        raise Refusal(f"cannot copy the programs that they run: {explain(error)}") from None
    for other in others:
        _call(["cp", "-dR", "--preserve=mode,timestamps", "--reflink=auto", first, other], "copy their programs")


def _copy(job: CopySeed, seed: str) -> None:
    os.mkdir(seed)
    if entries := [f"{job.path}/{name}" for name in os.listdir(job.path) if name != ".git"]:
        at_once = min(len(os.sched_getaffinity(0)), _MOST_COPIERS)
        sharing = ["xargs", "-0", f"--max-procs={at_once}", f"--max-args={len(entries) // (4 * at_once) + 1}"]
        command = [*sharing, "cp", "-dR", "--preserve=mode,timestamps", "--reflink=auto", "-t", seed]
        _call(command, f"copy {job.path}", os.fsencode("\0".join(entries)))


def _fetch(job: FetchSeed, seed: str) -> None:
    settings = {"http.followRedirects": "false"}  # the token goes nowhere else, and the ledger has the true name
    if job.token:
        settings["http.extraHeader"] = token_header(job.token)
    variables = job.variables | _NO_SETTINGS | as_variables(settings)
    if not (git := shutil.which("git", path=variables.pop("PATH"))):
        raise Refusal("fetching it needs git; install that, or give a `path`")
    command = [git, "clone", "--quiet", "--depth=1", "--no-tags", "--template=", job.url, seed]
    if cause := _run(command, variables):
        cause = _PLAINER.get(cause) or "HTTP status " * cause.isdigit() + cause
        raise Refusal(f"cannot fetch {job.url}: {cause}; check its name and GH_TOKEN, or give a `path`")


def _call(command: list[str], attempt: str, feed: bytes = b"") -> None:
    if cause := _run(command, {}, feed):
        raise Refusal(f"cannot {attempt}: {cause}")


def _run(command: list[str], variables: Mapping[str, str], feed: bytes = b"") -> str | None:
    """Why it failed, if it did. The caller's log may be public, so the names of private files are left out."""
    command, variables = ["setpriv", "--pdeathsig=KILL", *command], {"PATH": os.defpath, **variables}
    try:
        subprocess.run(command, env=variables, input=feed, capture_output=True, timeout=MAX_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        return f"it took over {MAX_SECONDS // 60} minutes"
    except subprocess.CalledProcessError as error:
        lines = os.fsdecode(error.stderr).splitlines()
        said = next((line for line in lines if line.startswith("fatal")), "".join(lines[:1]))
        return said.rpartition(": ")[2][:300] or f"it ended with status {error.returncode}"
    return None
