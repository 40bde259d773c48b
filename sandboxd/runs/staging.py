"""What becomes of a run's staged changes: applied, or kept beside its record until someone decides."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

from msgspec import Struct

from sandboxd import linux
from sandboxd.errors import Refusal, explain
from sandboxd.files import write_whole
from sandboxd.jail.sweeping import DirectTree
from sandboxd.processes.channel import decode, encode
from sandboxd.processes.children import Died
from sandboxd.processes.privileges import User
from sandboxd.records.events import Event, FilesChanged, WorkspaceSettled
from sandboxd.records.record import Record
from sandboxd.runs.state import remove_tree
from sandboxd.runs.sweeps import sweep_all
from sandboxd.runs.workshop import Errands
from sandboxd.workers.applying import Applied, Apply
from sandboxd.workspace.published import PUBLISHED
from sandboxd.workspace.types import Listing, StagedTree

KEPT = "staged"  # the directory in a run's record
PATHS_AN_EVENT = 500
_CLAIM = "claim.json"


class Claim(Struct, frozen=True):
    """Written beside the layers before a jail starts, so that any later process can finish the job."""

    run_id: str
    caller: User
    run_uid: int
    since_ns: int
    trees: list[StagedTree]
    waits: bool  # --stage
    socket: str  # of the daemon that has the run
    direct: list[DirectTree] = []
    version: int = 1

    def write(self, directory: str) -> str:
        write_whole(path := f"{directory}/{_CLAIM}", encode(self))
        return path

    @classmethod
    def read(cls, directory: str) -> Self | None:
        with suppress(FileNotFoundError, NotADirectoryError, ValueError), open(f"{directory}/{_CLAIM}", "rb") as file:
            claim: Self = decode(file.read(), cls)
            return claim
        return None


def changed_trees(claim: Claim, directory: str) -> list[StagedTree]:
    changed = []
    for tree in claim.trees:
        with suppress(FileNotFoundError), os.scandir(upper := f"{directory}/{tree.layer}/upper") as entries:
            is_touched = any(entries) or os.stat(upper).st_mode != tree.mode
            if (
                is_touched
                or is_partly_applied(directory, tree)
                or os.path.exists(f"{directory}/{tree.layer}/{PUBLISHED}")
            ):
                changed.append(tree)
    return changed


async def _work_on(
    errands: Errands, claim: Claim, directory: str, tree: StagedTree, force: bool = False, only_lists: bool = False
) -> tuple[WorkspaceSettled, Listing]:
    job = Apply(claim.caller, claim.run_id, claim.run_uid, directory, tree, claim.since_ns, force, only_lists)
    try:
        try:
            done: Applied = (await errands.run(job, Applied))[0]
        except Died:
            done = (await errands.run(job, Applied))[0]  # the journal lets another helper carry on
    except (Refusal, OSError) as error:
        return WorkspaceSettled(tree.path, "failed", error=explain(error)), Listing()
    return WorkspaceSettled(tree.path, "conflict" if done.report.conflicts else "applied", done.report), done.listing


def _listed(tree: StagedTree, listing: Listing) -> Iterator[FilesChanged]:
    for key, paths in ("written", listing.written), ("deleted", listing.deleted):
        for at in range(0, len(paths), PATHS_AN_EVENT):
            some = paths[at : at + PATHS_AN_EVENT]
            yield FilesChanged(tree.path, written=some) if key == "written" else FilesChanged(tree.path, deleted=some)
    if listing.unlisted:
        yield FilesChanged(tree.path, unlisted=listing.unlisted)


async def write_diff(errands: Errands, claim: Claim, directory: str, file: int) -> None:
    for tree in changed_trees(claim, directory):
        await errands.run(
            Apply(claim.caller, claim.run_id, claim.run_uid, directory, tree, claim.since_ns, False), Applied, [file]
        )


async def settle(errands: Errands, claim: Claim, scratch: str, record_directory: str) -> list[Event]:
    """Once the jail is dead."""
    outcomes, kept = await sweep_all(errands, claim.caller, claim.direct, claim.since_ns), []
    for tree in changed_trees(claim, scratch):
        outcome, listing = WorkspaceSettled(tree.path, "staged"), Listing()
        if not claim.waits:
            outcome, listing = await _work_on(errands, claim, scratch, tree)
        if outcome.state in ("staged", "failed"):
            listing = (await _work_on(errands, claim, scratch, tree, only_lists=True))[1]
        outcomes += (*_listed(tree, listing), outcome)
        if outcome.state != "applied":
            kept.append(tree)
    if kept:
        await asyncio.to_thread(_keep, kept, scratch, f"{record_directory}/{KEPT}")
    return outcomes


def _keep(trees: list[StagedTree], scratch: str, directory: str) -> None:
    try:
        os.makedirs(directory, 0o700, exist_ok=True)
    except OSError:  # a full disk has no block for a directory, but the dead jail has one to spare
        os.rename(f"{scratch}/bench", directory)
    for tree in trees:
        os.rename(f"{scratch}/{tree.layer}", f"{directory}/{tree.layer}")
    os.link(f"{scratch}/{_CLAIM}", f"{directory}/{_CLAIM}")  # a link, since the disk may be full
    with linux.closing(os.open(directory, os.O_RDONLY)) as fd:
        linux.sync_filesystem(fd)  # the overlay was mounted not to


def is_partly_applied(directory: str, tree: StagedTree) -> bool:
    """Then files may have left the upper layer, and the host's own may be in the holding directory."""
    journal = f"{directory}/{tree.layer}/journal"
    return os.path.exists(journal) and os.path.getsize(journal) > 0


async def decide(errands: Errands, claim: Claim, kept: str, record: Record, apply: bool, force: bool) -> None:
    """Applies or discards what was kept."""
    for tree in changed_trees(claim, kept):
        outcome = WorkspaceSettled(tree.path, "discarded")
        if apply:
            outcome, _ = await _work_on(errands, claim, kept, tree, force)
        record.add(outcome)
        if outcome.state in ("applied", "discarded"):
            # In one step: half a layer would read as other changes than the whole.
            os.rename(f"{kept}/{tree.layer}", f"{kept}/{tree.layer}.done")
    record.write_result()
    await asyncio.to_thread(record.finish)
    if not changed_trees(claim, kept):
        await asyncio.to_thread(remove_tree, kept)
