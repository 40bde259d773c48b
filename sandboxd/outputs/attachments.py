"""The commits or the file that belong to a record: inline, as ours are, or in a file that it names, as gh-aw's."""

import errno
import os
import re
import stat
from contextlib import ExitStack
from typing import Protocol

from sandboxd.outputs.changes import Changes
from sandboxd.outputs.code.checkout import COMMIT_ID, start_of
from sandboxd.outputs.code.inline import Inline
from sandboxd.outputs.code.patches import read_patch
from sandboxd.outputs.code.reading import MAX_BUNDLE_BYTES, read_bundle
from sandboxd.outputs.code.scratch import borrowing
from sandboxd.outputs.item import Json, Rejected

__all__ = ["Files", "Inline"]

MAX_FILE_BYTES = MAX_BUNDLE_BYTES
MAX_TOTAL_BYTES = 512 << 20


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def hexdigest(self) -> str: ...


class _Absent(Rejected):
    pass


class Files(Inline):
    """A name is the agent's word, so it can only choose among the regular files beneath `directory`."""

    def __init__(self, directory: str, digest: Digest) -> None:
        self._directory, self.digest = directory, digest
        self._read: dict[str, bytes] = {}

    def changes(self, record: Json) -> Changes:
        if "bundle" in record:
            return super().changes(record)
        key, data = self._first(_transports(record))
        base = record.get("base_commit")
        if base and not (isinstance(base, str) and re.fullmatch(COMMIT_ID, base)):
            raise Rejected("base_commit: expected a commit's id, in 40 hex digits")
        with borrowing(".") as scratch:
            if key == "bundle_path":
                return read_bundle(data, scratch.lookup)
            subject = str(record.get("title") or record.get("message") or "")
            return read_patch(data, base or start_of(".") or "", subject, scratch)

    def content(self, record: Json) -> bytes:
        if "content" in record:
            return super().content(record)
        named = _given(record, "path", "fileName", "targetFileName")
        # The policy judges the ending of `path`, so no other name may lead to a file of another kind.
        if len({os.path.splitext(name)[1].lower() for _, name in named if isinstance(name, str)}) > 1:
            raise Rejected("fileName and targetFileName must end as path does")
        return self._first(named)[1]

    def _first(self, named: list[tuple[str, object]]) -> tuple[str, bytes]:
        """Of the keys whose files are there."""
        absent = Rejected("the record has nothing attached; give bundle_path or patch_path, or for a file, path")
        for key, name in named:
            try:
                return key, self._file(key, name)
            except _Absent as error:
                absent = error
        raise absent

    def _file(self, key: str, given: object) -> bytes:
        if not isinstance(given, str) or not given.isprintable() or ".." in given.split("/"):
            raise Rejected(f"{key}: expected the name of a file beside the proposals, with no `..`")
        name = os.path.normpath(os.path.basename(given) if os.path.isabs(given) else given)
        if name not in self._read:
            try:
                data = _read_beneath(self._directory, name)
            except FileNotFoundError:
                raise _Absent(f"{key}: there is no {name[:200]!r} beside the proposals") from None
            except OSError as error:
                why = "it lies beneath a link or a file" if error.errno == errno.ENOTDIR else error.strerror
                raise Rejected(f"{key}: cannot read {name[:200]!r}: {why}") from None
            if len(data) + sum(map(len, self._read.values())) > MAX_TOTAL_BYTES:
                raise Rejected(f"{key}: the proposals' files are over {MAX_TOTAL_BYTES >> 20} MiB in all")
            self._read[name] = data
            self.digest.update(b"\0%b\0%d\0%b" % (name.encode(), len(data), data))
        return self._read[name]


def _given(record: Json, *keys: str) -> list[tuple[str, object]]:
    return [(key, record[key]) for key in keys if record.get(key)]


def _transports(record: Json) -> list[tuple[str, object]]:
    """Later versions of gh-aw give no name, and call the file after the branch."""
    if (named := _given(record, "bundle_path", "patch_path")) or not record.get("branch"):
        return named
    places = [f"{record['repo']}/"] if record.get("repo") else []
    stems = [re.sub(r'[-/<>|"]+', "-", f"aw/{place}{record['branch']}").rstrip("-").lower() for place in [*places, ""]]
    return [(f"{form}_path", f"{stem}.{form}") for stem in stems for form in ("bundle", "patch")]


def _read_beneath(directory: str, name: str) -> bytes:
    with ExitStack() as opened:
        opened.callback(os.close, found := os.open(directory, os.O_PATH))
        for part in name.split("/"):  # O_PATH opens no device, and waits for no pipe
            opened.callback(os.close, found := os.open(part, os.O_PATH | os.O_NOFOLLOW, dir_fd=found))
        about = os.fstat(found)
        if not stat.S_ISREG(about.st_mode):
            raise OSError(errno.EINVAL, "it is a link, or otherwise not a regular file")
        if about.st_size > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"it is over {MAX_FILE_BYTES >> 20} MiB")
        with open(f"/proc/self/fd/{found}", "rb") as file:
            return file.read(about.st_size)
