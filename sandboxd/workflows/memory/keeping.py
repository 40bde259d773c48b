"""Memory in the agent's job: put in place before the run, and packed after it. No later job relies on these checks."""

from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sandboxd.cli.output import say
from sandboxd.errors import Refusal
from sandboxd.outputs.item import Rejected
from sandboxd.policy.file import read_policy
from sandboxd.workflows.job import POLICY, Job
from sandboxd.workflows.memory import branch
from sandboxd.workflows.memory.files import Files, Found, TooLarge, filter_problem, gather, lay
from sandboxd.workflows.memory.flow import check_flow
from sandboxd.workflows.memory.settings import Memory

MAX_WARNINGS = 20


class Parcel(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One file, since an artifact drops hidden files and refuses some names.

    Of a cache it holds every file. Of a branch it holds those that differ from `base`, with None for a deletion.
    """

    base: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40}\Z")] | None = None
    files: dict[str, bytes | None] = {}
    is_too_large: bool = False


def parcel_path(job: Job, memory: Memory, artifact: str = "agent") -> Path:
    return job.directory / artifact / "memory" / f"{memory.name}.json"


def restore(job: Job) -> None:
    """Raises Refusal."""
    if saved := [each for each in job.workflow.memories if each.is_saved]:
        check_flow(saved, read_policy(str(job.activation / POLICY)))
    for memory in job.workflow.memories:
        base, files = _from_branch(job, memory) if memory.kind == "repo" else (None, cached(job, memory))
        lay(job.shared / memory.directory, files)
        if memory.name != memory.directory and not (alias := job.shared / memory.name).is_symlink():
            alias.symlink_to(memory.directory)  # gh-aw's manual has one spelling, and its workflows the other
        _write(parcel_path(job, memory, "restored"), Parcel(base=base, files={**files}))
        say(f"{memory.name}: {len(files):,} restored")


def cached(job: Job, memory: Memory) -> Files:
    """What this job's cache step left, less all that the memory may not hold."""
    try:
        found = gather(job.shared, memory, partial(filter_problem, memory)) or Found()
    except TooLarge as error:
        say(f"{memory.name}: the cache is not used, since {error}")
        return {}
    _warn(memory, found.skipped, "is not restored")
    return found.files


def _from_branch(job: Job, memory: Memory) -> tuple[str | None, Files]:
    if job.is_preview and not job.environment.get("GITHUB_TOKEN"):
        return None, {}
    try:
        with branch.opened(memory, job.environment) as remote:
            head = next(iter(remote.fetch(depth=1)), None)
            files = remote.files(head)
    except Rejected as error:
        if not (job.is_preview and isinstance(error, branch.Unreachable)):
            raise Refusal(f"{memory.name}: {error}") from None
        say(f"{memory.name} starts empty in this preview: {error}")
        return None, {}
    if not head and not memory.creates_branch:
        raise Refusal(f"{memory.name}: there is no branch {memory.branch}; make it, or remove `create-orphan: false`")
    return head, files


def pack(job: Job) -> None:
    """A memory that is as it was restored gets no parcel."""
    for memory in (each for each in job.workflow.memories if each.is_saved):
        try:
            start = msgspec.json.decode(parcel_path(job, memory, "restored").read_bytes(), type=Parcel)
        except FileNotFoundError:
            raise Refusal(f"{memory.name} was not restored in this job; compile the workflow again") from None
        try:
            parcel = _parcel(job, memory, start)
        except TooLarge:
            parcel = Parcel(is_too_large=True)
        if parcel:
            _write(parcel_path(job, memory), parcel)


def _parcel(job: Job, memory: Memory, start: Parcel) -> Parcel | None:
    # What the branch holds beyond the filters is read too, so as to warn only if it was changed.
    found = gather(job.shared, memory, lambda path: None if path in start.files else filter_problem(memory, path))
    if found is None:
        say(f"{memory.name}: its directory is gone or is a link, so the memory stays as it was")
        return None
    changes: dict[str, bytes | None] = {}
    for path in sorted({*start.files, *found.files}):
        is_unread = path in found.skipped or any(str(up) in found.skipped for up in PurePosixPath(path).parents)
        if found.files.get(path) == start.files.get(path) or is_unread or "" in found.skipped:
            continue
        if problem := filter_problem(memory, path):
            found.skipped[path] = problem
        elif (content := _formatted(memory, path, found.files.get(path))) != start.files.get(path):
            changes[path] = content
    _warn(memory, found.skipped, "is not kept")
    if changes and memory.kind == "cache":
        return Parcel(files={path: content for path, content in (start.files | changes).items() if content is not None})
    return Parcel(base=start.base, files=changes) if changes else None


def _formatted(memory: Memory, path: str, content: bytes | None) -> bytes | None:
    if content and memory.formats_json and path.lower().endswith(".json") and len(content) <= memory.max_file_bytes:
        with suppress(ValueError, RecursionError):  # what is not JSON is kept as it is
            return msgspec.json.format(content, indent=2).rstrip() + b"\n"
    return content


def _write(path: Path, parcel: Parcel) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(msgspec.json.encode(parcel))


def _warn(memory: Memory, skipped: dict[str, str], what: str) -> None:
    for path in sorted(skipped)[:MAX_WARNINGS]:
        say(f"{memory.name}: {path[:200]!r} {what}: {skipped[path]}")
    if len(skipped) > MAX_WARNINGS:
        say(f"{memory.name}: and {len(skipped) - MAX_WARNINGS:,} more")
