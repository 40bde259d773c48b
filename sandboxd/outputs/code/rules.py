"""The policy on commits. It holds for each of them, since what a later one takes back is published too."""

import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import chain, pairwise

from sandboxd.outputs import sanitise
from sandboxd.outputs.changes import LINK, SUBMODULE, Changes, Commit, FileChange
from sandboxd.outputs.code import paths
from sandboxd.outputs.item import Item, Rejected
from sandboxd.outputs.settings import General
from sandboxd.outputs.types.pulls import ProtectedFiles

MAX_CONTENT_BYTES = 32 << 20  # files are pushed whole, however small their diffs
MAX_COMPARED_LINES = 1_000_000
MESSAGE_LENGTH = 10_000
UNTITLED = "Apply the proposed changes"
_OUR_TRAILER = re.compile(r"(?im)^[ \t]*(sandboxd-[\w-]+|co-authored-by)[ \t]*:.*\n?")


@dataclass(frozen=True)
class Unapplied(Changes):
    """Only the paths of a patch that does not apply. It is always rejected: for a path if need be, else for this."""

    reason: str


def check_changes(item: Item, general: General, rules: sanitise.Rules) -> None:
    """Leaves in `item.changes` what is to be pushed. Raises Rejected."""
    assert item.changes
    given, options = item.changes, item.options
    kept = _without(given, options.excluded_files)
    files = kept.files
    changed = sorted({file.path for file in files})
    if options.allowed_files is not None:
        allowed = ", ".join(options.allowed_files) or "nothing"
        outside = [path for path in changed if not paths.matches(path, options.allowed_files)]
        _refuse(outside, f"not among the allowed-files ({allowed})")
    item.protected = _protected(changed, options.protected_files)
    if isinstance(given, Unapplied):
        raise Rejected(given.reason)
    for mode, what in ((LINK, "a symbolic link"), (SUBMODULE, "a submodule")):
        special = {file.path for file in files if mode in (file.old_mode, file.new_mode)}
        _refuse(sorted(special), f"{what}, which a commit signed through GitHub's API cannot carry")
    if len(changed) > (most := options.max_patch_files or general.max_patch_files):
        raise Rejected(f"the commits change {len(changed):,} files, and max-patch-files is {most:,}")
    _check_size(kept, options.max_patch_size or general.max_patch_size)

    if left_out := {file.path for file in given.files}.difference(changed):
        item.notes.append(f"excluded-files left out {len(left_out):,} of the files")
    if not files:
        if options.if_no_changes == "error":
            raise Rejected("the commits change nothing that may be pushed, and if-no-changes is error")
        item.notes.append("there are no changes, so nothing is pushed")
    item.changes = Changes(kept.base, [Commit(_message(each.message, rules), each.files) for each in kept.commits])


def _without(changes: Changes, excluded: list[str]) -> Changes:
    patterns = [each if "/" in each else f"**/{each}" for each in excluded]  # as in .gitignore
    patterns += [f"{each}/" for each in patterns]  # it may name a directory
    commits = [
        Commit(commit.message, [file for file in commit.files if not paths.matches(file.path, patterns)])
        for commit in changes.commits
    ]
    return Changes(changes.base, [commit for commit in commits if commit.files])


def _refuse(found: list[str], why: str) -> None:
    if found:
        more = f" and {len(found) - 5:,} more" if len(found) > 5 else ""
        raise Rejected(f"{', '.join(map(repr, found[:5]))}{more}: {why}; leave that out of every commit")


def _protected(changed: list[str], setting: str | ProtectedFiles) -> list[str]:
    policy, exclude = (setting, []) if isinstance(setting, str) else (setting.policy, setting.exclude)
    found = [] if policy == "allowed" else [path for path in changed if paths.is_protected(path, exclude)]
    if policy == "blocked":
        _refuse(found, "protected, and protected-files is blocked")
    if policy != "fallback-to-issue":
        why = "protected, and once pushed it could run with the repository's secrets before anyone reviews it"
        _refuse([path for path in found if paths.runs_when_pushed(path)], why)
    return found


def _check_size(changes: Changes, kilobytes: int) -> None:
    if sum(len(file.new or b"") for file in changes.files) > MAX_CONTENT_BYTES:
        raise Rejected(f"the changed files, taken whole in each commit, are over {MAX_CONTENT_BYTES >> 20} MiB")
    files = [file for commit in changes.commits for file in _less_renames(commit.files)]
    lines = sum((file.old or b"").count(b"\n") + (file.new or b"").count(b"\n") for file in files)
    size = sum(len(file.path) + _diff_size(file.old or b"", file.new or b"", lines) for file in files)
    if size > kilobytes * 1024:
        raise Rejected(f"the diff is {-(-size // 1024):,} KB, and max-patch-size is {kilobytes:,}; propose less")


def _less_renames(files: list[FileChange]) -> list[FileChange]:
    """Each file that goes pays for one that comes, or any number of copies would be free."""
    gone = Counter(file.old for file in files if file.new is None)
    come = Counter(file.new for file in files if file.old is None)
    moved_from, moved_to = gone & come, gone & come
    kept = []
    for file in files:
        moved, content = (moved_from, file.old) if file.new is None else (moved_to, file.new)
        if None in (file.old, file.new) and moved[content]:
            moved[content] -= 1
        else:
            kept.append(file)
    return kept


def _diff_size(old: bytes, new: bytes, lines: int) -> int:
    """The bytes of lines that come or go. Each is paired with the one before, so moves count, in linear time."""
    if old == new:
        return 0
    if b"\0" in old or b"\0" in new:
        return len(new)
    if not old or not new or lines > MAX_COMPARED_LINES:
        return len(old) + len(new)
    before, after = (Counter(pairwise(chain([b""], io.BytesIO(text)))) for text in (old, new))
    after.subtract(before)
    return sum(len(line) * abs(count) for (_, line), count in after.items())


def _message(text: str, rules: sanitise.Rules) -> str:
    """Who asked for a commit is for `apply` to say."""
    cleaned = sanitise.commit_message(_OUR_TRAILER.sub("", text[: 10 * MESSAGE_LENGTH]), rules, MESSAGE_LENGTH)
    if _OUR_TRAILER.search(cleaned):  # cleaning can join what hidden characters had parted
        raise Rejected("a commit's message has a disguised Sandboxd- or Co-authored-by trailer; remove it")
    return cleaned.strip() or UNTITLED
