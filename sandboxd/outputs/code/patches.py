"""A patch as commits. Git applies it, and what is vetted is the trees that result, never the patch's text."""

import codecs
import re
from collections.abc import Iterator

from sandboxd.outputs.changes import Changes, Commit, FileChange
from sandboxd.outputs.code import paths
from sandboxd.outputs.code.reading import MAX_CHANGED_ENTRIES, History, check_count
from sandboxd.outputs.code.rules import Unapplied
from sandboxd.outputs.code.scratch import GitFailed, Scratch


def read_patch(data: bytes, base: str, subject: str, scratch: Scratch) -> Changes:
    """`subject` is for a plain diff. Without the base's objects, it can only add files. Raises Rejected."""
    history, steps = History(scratch.lookup), [(m, diff) for m, diff in _steps(data, subject, scratch) if diff.strip()]
    before = history.commit(base.encode())[0] if base and scratch.lookup(base.encode()) else b""
    if before:
        scratch.git("read-tree", before.decode())
        reason = f"the patch does not apply to commit {base[:12]}; make it again from that commit"
    else:
        reason = "the patch changes existing files, so it must be read at the top of a checkout that has its base"
    commits = []
    for message, diff in steps:
        try:
            scratch.git("apply", "--cached", "--whitespace=nowarn", given=diff)
        except GitFailed:
            named = {path for _, diff in steps for path in _paths(diff, scratch)}
            return Unapplied(base, [Commit("", [FileChange(path, None, None) for path in named])], reason)
        tree = scratch.git("write-tree", "--missing-ok").strip()
        commits.append(Commit(message, history.difference(before, tree)))
        before = tree
    return Changes(base, commits)


def _steps(data: bytes, subject: str, scratch: Scratch) -> Iterator[tuple[str, bytes]]:
    """Each commit's message and diff."""
    data = data.removeprefix(codecs.BOM_UTF8).lstrip(b"\r\n")
    if not data.startswith((b"From ", b"From:")):
        yield subject, data
        return
    mails = re.split(rb"(?m)^From [0-9a-f]{40} Mon Sep 17 00:00:00 2001\r?\n", data)  # format-patch's fixed date
    check_count(len(mails) - 1)
    for mail in filter(None, mails):
        headers = scratch.git("mailinfo", "-b", "-u", "message", "diff", given=mail)
        title = b"".join(re.findall(rb"(?m)^Subject: (.*)", headers))
        message = title + b"\n\n" + (scratch.directory / "message").read_bytes()
        yield message.decode(errors="replace"), (scratch.directory / "diff").read_bytes()


def _paths(diff: bytes, scratch: Scratch) -> Iterator[str]:
    for direction in ([], ["--reverse"]):  # each gives one of a rename's two names
        listed = scratch.git("apply", "--numstat", "-z", *direction, given=diff).split(b"\0")[:-1]
        yield from (paths.checked(line.split(b"\t", 2)[-1]) for line in listed[:MAX_CHANGED_ENTRIES])
