"""The errands of a run that has tools."""

import importlib
import os
import shutil
import subprocess
from collections import Counter
from contextlib import suppress
from typing import Annotated, assert_never

from msgspec import Meta

from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel, Message, Ready
from sandboxd.processes.privileges import User, become
from sandboxd.workers.tooling import RunContainer


class Find(Message, frozen=True):
    """Answered by Found."""

    caller: User
    program: str
    path: str


class Found(Message, frozen=True):
    exists: bool


class FindStart(Message, frozen=True):
    """Answered by Start."""

    caller: User
    workspace: str


class Start(Message, frozen=True):
    commit: Annotated[str, Meta(pattern="^[0-9a-f]{40,64}$")] | None


class CheckLinks(Message, frozen=True):
    caller: User
    places: list[str]


class MakeCopy(Message, frozen=True):
    """With an empty directory of the caller's, which gets what `source` holds."""

    caller: User
    source: str


ToolErrand = Find | FindStart | CheckLinks | MakeCopy | RunContainer


def run_tool_errand(channel: Channel, job: ToolErrand, fds: list[int]) -> None:
    match job:
        case Find():
            become(job.caller)
            channel.send(Found(bool(shutil.which(job.program, path=job.path))))
        case FindStart():
            packing = importlib.import_module("sandboxd.outputs.code.packing")
            become(job.caller)
            channel.send(Start(packing.start_of(job.workspace)))
        case CheckLinks():
            become(job.caller)
            for place in job.places:
                _refuse_shared_files(place)
            channel.send(Ready())
        case MakeCopy():
            _copy(job, fds[0])
            channel.send(Ready())
        case RunContainer():
            importlib.import_module("sandboxd.workers.containers").run(channel, job)  # docker is slow to import
        case _:
            assert_never(job)


def _copy(job: MakeCopy, directory: int) -> None:
    os.fchdir(directory)
    become(job.caller)
    command = ["setpriv", "--pdeathsig=KILL", "cp", "--archive", "--reflink=auto", "--", f"{job.source}/.", "."]
    done = subprocess.run(command, env={"PATH": os.defpath}, stderr=subprocess.PIPE, check=False)
    # What the caller cannot read, no jail could have read either.
    problems = [line for line in os.fsdecode(done.stderr).splitlines() if not line.endswith("Permission denied")]
    if done.returncode and (problems or not done.stderr):
        raise Refusal(
            f"with --live, tools need a copy of the workspace, and that failed ({''.join(problems[:1])}); drop --live"
        )


def _refuse_shared_files(top: str) -> None:
    """Through a hard link, a jail that writes here would change a file elsewhere, which a tool might run."""
    links: Counter[int] = Counter()
    shared: dict[int, tuple[str, int]] = {}
    for directory, below, names in os.walk(top):
        below[:] = [name for name in below if name != ".git"]  # it is staged even so
        for path in (f"{directory}/{name}" for name in names):
            with suppress(OSError):
                if (status := os.lstat(path)).st_nlink > 1:
                    links[status.st_ino] += 1
                    shared[status.st_ino] = path, status.st_nlink
    for inode, (path, count) in shared.items():
        if links[inode] < count:
            raise Refusal(
                f"{path} is a hard link to a file elsewhere, so the agent could change what a tool runs; "
                "install by copying (as UV_LINK_MODE=copy does), or do without --live and :rw there"
            )
