"""What is kept on this machine from one run to the next."""

import hashlib
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

MAX_ENTRIES = 3  # of each kind of key


def copy(source: Path, target: Path) -> None:
    """Over what is there, but never through a link."""

    def links(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if (target / Path(directory, name).relative_to(source)).is_symlink()]

    if source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, ignore=links)
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)


def replace(target: Path, source: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    copy(source, target)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Cache:
    """As in Actions, an entry is found by its paths and its key, and is never changed."""

    def __init__(self, state: Path, paths: dict[str, Path]) -> None:
        self._directory = state / "cache" / _digest("\n".join(paths))
        self._paths = list(paths.values())

    def _entries(self) -> list[tuple[str, Path]]:
        """The newest first."""
        keys = sorted(self._directory.glob("[!.]*/key"), key=lambda path: -path.stat().st_mtime_ns)
        return [(path.read_text(), path.parent) for path in keys]

    def restore(self, starts: list[str]) -> str | None:
        """The key that was found."""
        entries = self._entries()
        for start in starts:
            for key, entry in sorted(entries, key=lambda each: each[0] != start):
                if key.startswith(start):
                    for number, path in enumerate(self._paths):
                        copy(entry / str(number), path)
                    return key
        return None

    def save(self, key: str) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", dir=self._directory))
        try:
            for number, path in enumerate(self._paths):
                copy(path, draft / str(number))
            (draft / "key").write_text(key)
            with suppress(OSError):  # the key is taken
                draft.rename(self._directory / _digest(key))
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        kin = [entry for other, entry in self._entries() if _stem(other) == _stem(key)]
        for entry in kin[MAX_ENTRIES:]:
            shutil.rmtree(entry, ignore_errors=True)


def _stem(key: str) -> str:
    """Without its run's id or its files' hash, so that one workflow does not push out another's memory."""
    return re.sub(r"[0-9a-f]{64}\Z|[0-9]{13}", "", key)
