"""A bundle's commits as data. It opens no file and starts no process, so a confined process can do it."""

import re
from collections.abc import Iterator

from dulwich.errors import ObjectFormatException
from dulwich.objects import parse_tree

from sandboxd.outputs.changes import EXECUTABLE, LINK, REGULAR, SUBMODULE, Changes, Commit, FileChange
from sandboxd.outputs.code import paths
from sandboxd.outputs.code.objects import MAX_UNPACKED_BYTES, Allowance, Lookup, unpack
from sandboxd.outputs.item import Rejected

MAX_BUNDLE_BYTES = 32 << 20
MAX_COMMITS = 100
MAX_TREE_BYTES = 16 << 20
MAX_CHANGED_ENTRIES = 30_000
_MAX_HEADER_BYTES = 1 << 16
_DIRECTORY = 0o40000
_MODES = {mode: mode for mode in (REGULAR, EXECUTABLE, LINK, SUBMODULE, _DIRECTORY)} | {0o100664: REGULAR}  # early git

_Entry = tuple[int, bytes]  # a mode and an id
_ABSENT: _Entry = (0, b"")


def read_bundle(data: bytes, elsewhere: Lookup = lambda _: None) -> Changes:
    """`elsewhere` has the base's objects, if the bundle lacks them. Raises Rejected."""
    if len(data) > MAX_BUNDLE_BYTES:
        raise Rejected(f"the bundle is over {MAX_BUNDLE_BYTES >> 20} MiB; leave large files out of every commit")
    header, _, pack = data.partition(b"\n\n")
    bases, name = _ends(header)
    packed = unpack(pack, elsewhere)
    history = History(lambda name: packed.get(name) or elsewhere(name))
    newest_first = []
    while name not in bases:
        tree, parents, message = history.commit(name)
        if len(parents) != 1:
            what = "is a merge" if parents else "has no parent"
            raise Rejected(f"commit {name[:12].decode()} {what}; rebase onto the branch that the commits are for")
        newest_first.append((tree, message))
        check_count(len(newest_first))
        name = parents[0]
    commits, before = [], history.commit(name)[0]
    for tree, message in reversed(newest_first):
        commits.append(Commit(message, history.difference(before, tree)))
        before = tree
    return Changes(name.decode(), commits)


def check_count(commits: int) -> None:
    if commits > MAX_COMMITS:
        raise Rejected(f"there are over {MAX_COMMITS} commits; squash them")


def _ends(header: bytes) -> tuple[set[bytes], bytes]:
    """The commits that the bundle builds on, and its last."""
    if len(header) > _MAX_HEADER_BYTES or not header.startswith((b"# v2 git bundle\n", b"# v3 git bundle\n")):
        raise Rejected("the commits are not a git bundle")
    tips = set(re.findall(rb"(?m)^([0-9a-f]{40}) ", header))
    if len(tips) != 1:
        raise Rejected("the bundle must hold one branch, with SHA-1 ids")
    return set(re.findall(rb"(?m)^-([0-9a-f]{40})\b", header)), tips.pop()


class History:
    """Each use of an object is charged, since a few small trees can name one another a billion times."""

    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup
        self._bytes = Allowance(MAX_UNPACKED_BYTES, "bytes in changed files and directories")
        self._tree_bytes = Allowance(MAX_TREE_BYTES, "bytes in the listings of changed directories")
        self._changed = Allowance(MAX_CHANGED_ENTRIES, "changes to files and directories")

    def commit(self, name: bytes) -> tuple[bytes, list[bytes], str]:
        """Its tree, parents and message. The rest is not pushed, so it is not read."""
        header, _, message = self._content(name, b"commit").partition(b"\n\n")
        if not (found := re.match(rb"tree ([0-9a-f]{40})((?:\nparent [0-9a-f]{40}){0,2})", header)):
            raise Rejected(f"commit {name[:12].decode()} is damaged")
        return found[1], found[2].split()[1::2], message.decode(errors="replace")

    def difference(self, old_tree: bytes, new_tree: bytes) -> list[FileChange]:
        files, waiting = [], [(b"", old_tree, new_tree)]
        while waiting:
            prefix, *trees = waiting.pop()
            for name, *entries in self._differing(*trees):
                path = paths.checked(prefix + name)
                # A name can be a file on one side and a directory on the other.
                old_tree, new_tree = (each[1] if each[0] == _DIRECTORY else b"" for each in entries)
                old, new = (_ABSENT if each[0] == _DIRECTORY else each for each in entries)
                if old_tree != new_tree:
                    waiting.append((prefix + name + b"/", old_tree, new_tree))
                if old != new:
                    files.append(FileChange(path, self._file(old), self._file(new), old[0], new[0]))
        return sorted(files, key=lambda file: file.path)

    def _differing(self, old_tree: bytes, new_tree: bytes) -> Iterator[tuple[bytes, _Entry, _Entry]]:
        old, new = self._tree(old_tree), self._tree(new_tree)
        for name in old | new:
            if old.get(name) != new.get(name):
                self._changed.spend(1)
                yield name, old.get(name, _ABSENT), new.get(name, _ABSENT)

    def _tree(self, name: bytes) -> dict[bytes, _Entry]:
        content = self._content(name, b"tree") if name else b""
        self._tree_bytes.spend(len(content))
        try:
            listed = [(entry, (_MODES[mode], target)) for entry, mode, target in parse_tree(content, 20)]
        except (ObjectFormatException, KeyError, ValueError):
            raise Rejected(f"tree {name[:12].decode()} is damaged") from None
        entries = dict(listed)
        if len(entries) != len(listed) or b"/" in b"".join(entries):
            raise Rejected(f"tree {name[:12].decode()} has a name twice, or one with a slash")
        return entries

    def _file(self, entry: _Entry) -> bytes | None:
        mode, name = entry
        return name if mode == SUBMODULE else self._content(name, b"blob") if mode else None

    def _content(self, name: bytes, kind: bytes) -> bytes:
        found = self._lookup(name)
        if not found or found[0] != kind:
            raise Rejected(
                f"{kind.decode()} {name[:12].decode()} is missing; "
                "a bundle that lacks its base must be read at the top of a checkout that has it"
            )
        self._bytes.spend(len(found[1]))
        return found[1]
