"""What the agent's job asks to have remembered, checked from the start by a job that does not trust it."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

import msgspec

from sandboxd.errors import explain
from sandboxd.files import open_regular
from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.gates.lines import added_lines
from sandboxd.outputs.gates.secrets import SecretGate
from sandboxd.outputs.item import Rejected
from sandboxd.workflows.job import Job
from sandboxd.workflows.memory import branch
from sandboxd.workflows.memory.files import Files, TooLarge, check_size, filter_problem, path_problem
from sandboxd.workflows.memory.keeping import Parcel, parcel_path
from sandboxd.workflows.memory.settings import MAX_BYTES, Memory

MAX_PARCEL_BYTES = 2 * MAX_BYTES


@dataclass
class Offer:
    memory: Memory
    base: str | None = None
    changes: list[FileChange] = field(default_factory=list)  # of a cache: every file, as new
    start: Files = field(default_factory=dict)  # what `base` holds
    problem: str | None = None  # why it is not saved

    @property
    def files(self) -> Files:
        whole = self.start | {each.path: each.new for each in self.changes}
        return {path: content for path, content in whole.items() if content is not None}


def offers(job: Job, gate: SecretGate) -> list[Offer]:
    """One for each memory that the workflow saves and that has a parcel."""
    saved = (each for each in job.workflow.memories if each.is_saved and parcel_path(job, each).exists())
    return [_offer(job, memory, gate) for memory in saved]


def _offer(job: Job, memory: Memory, gate: SecretGate) -> Offer:
    try:
        parcel = _read(job, memory)
        # First, since any other reason may quote a path.
        gate.check_record({"a path": [*parcel.files]})
        _check_files(memory, parcel)
        changes = differences(start := _base(job, memory, parcel.base), parcel.files)
        _check_changes(memory, changes)
        gate.check_files(changes, memory.name)
    except Rejected as rejection:
        return Offer(memory, problem=str(rejection))
    return Offer(memory, parcel.base, changes, start)


def differences(old: Files, new: dict[str, bytes | None]) -> list[FileChange]:
    return [FileChange(path, old.get(path), new[path]) for path in sorted(new) if old.get(path) != new[path]]


def added_bytes(changes: list[FileChange]) -> int:
    return sum(len(line) + 1 for each in changes if each.new for line in added_lines(each.old, each.new).values())


def _read(job: Job, memory: Memory) -> Parcel:
    try:
        with open_regular(str(parcel_path(job, memory))) as file:
            content = file.read(MAX_PARCEL_BYTES + 1)
        if len(content) > MAX_PARCEL_BYTES or (parcel := msgspec.json.decode(content, type=Parcel)).is_too_large:
            raise TooLarge
    except OSError as error:
        raise Rejected(f"cannot read {explain(error)}") from None
    except (ValueError, RecursionError):
        raise Rejected("it was not packed by this version of sandboxd; install the same on every runner") from None
    return parcel


def _check_files(memory: Memory, parcel: Parcel) -> None:
    present = {path: content for path, content in parcel.files.items() if content is not None}
    check_size(len(parcel.files), sum(map(len, present.values())))
    for path in parcel.files:
        if problem := path_problem(path) or filter_problem(memory, path):
            raise Rejected(f"{path[:200]!r}: {problem}")
    for path, content in present.items():
        if any(str(folder) in present for folder in PurePosixPath(path).parents):
            raise Rejected(f"{path[:200]!r} lies beneath a file")
        if len(content) > memory.max_file_bytes:
            raise Rejected(f"{path[:200]!r} has {len(content):,} bytes, over max-file-size ({memory.max_file_bytes:,})")


def _base(job: Job, memory: Memory, commit: str | None) -> Files:
    """From the branch itself. A start of the agent's choosing could make new text look old."""
    if commit is None or memory.kind == "cache":
        return {}
    with branch.opened(memory, job.environment) as remote:
        if commit not in remote.fetch():
            raise Rejected(
                f"it began at {commit[:12]}, not one of the last {branch.HISTORY} commits of {memory.branch}"
            )
        return remote.files(commit)


def _check_changes(memory: Memory, changes: list[FileChange]) -> None:
    if len(changes) > memory.max_files:
        raise Rejected(f"{len(changes):,} files were changed, over max-file-count ({memory.max_files:,})")
    if memory.kind == "repo" and (size := added_bytes(changes)) > memory.max_patch_bytes:
        raise Rejected(f"{size:,} bytes were added, over max-patch-size ({memory.max_patch_bytes:,})")
