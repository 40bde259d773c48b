"""Finds the repositories in and around a granted tree, and what about them must be masked or protected."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandboxd.workspace import git_config, git_layout

# Start-up must not grow with the workspace, so the search for nested checkouts is bounded: it lists
# every directory of the first level, and deeper ones, nearest first, up to this many in all.
MAX_LISTED_DIRECTORIES = 200
MAX_INCLUDE_DEPTH = 10  # git's own limit
_NOT_SEARCHED = {".git", "node_modules", "__pycache__"}


@dataclass
class GitSurvey:
    """All paths are absolute, with links resolved."""

    home: str
    search_path: str
    git_dirs: set[str] = field(default_factory=set)
    pointers: set[str] = field(default_factory=set)  # .git files
    instructions: set[str] = field(default_factory=set)  # hooks and configuration outside git directories
    masked: dict[str, str] = field(default_factory=dict)  # configuration less its credentials
    portable: dict[str, str] = field(default_factory=dict)

    def search(self, top: str) -> None:
        for directory in _checkouts(top):
            self.add_checkout(directory)
        if _is_git_dir(top):
            self._add_git_dir(top, None)

    def add_checkout(self, directory: str) -> list[str]:
        """Returns its git directory and, for a linked worktree, the common one."""
        dot_git = os.path.join(directory, ".git")
        if os.path.isdir(dot_git):
            git_dir = os.path.realpath(dot_git)
        elif git_dir := _follow(dot_git, directory, "gitdir: "):
            self.pointers.add(dot_git)
        if not git_dir or not (git_dir == dot_git or _is_git_dir(git_dir)):
            return []
        common = _follow(f"{git_dir}/commondir", git_dir)
        # A linked worktree is believed only if the repository names it in turn.
        if common and not (_is_git_dir(common) and _follow(f"{git_dir}/gitdir", git_dir) == dot_git):
            return []
        found = [git_dir, common] if common else [git_dir]
        for path in found:
            self._add_git_dir(path, directory)
        return found

    def _add_git_dir(self, git_dir: str, work_tree: str | None) -> None:
        for name in ("config", "config.worktree"):
            self.add_config(f"{git_dir}/{name}", work_tree or git_dir)
        if git_dir in self.git_dirs:
            return
        self.git_dirs.add(git_dir)
        self._add_hooks(f"{git_dir}/hooks")
        for nested in (*_git_dirs_below(f"{git_dir}/modules"), *_git_dirs_below(f"{git_dir}/worktrees")):
            self._add_git_dir(nested, _work_tree_of(nested))

    def add_config(self, path: str, work_tree: str, depth: int = 0) -> list[git_config.Entry]:
        """Returns its entries, if it was worth parsing."""
        content = git_config.read_small_file(path)
        if content is None or depth > MAX_INCLUDE_DEPTH:
            return []
        real = os.path.realpath(path)
        if real != path:
            self.instructions.add(real)
        if not git_config.needs_care(content) and b"[user]" not in content:
            return []
        entries = git_config.parse(content, self.search_path)
        if entries is None:
            self.masked[real] = self.portable[real] = ""
            return []
        clean = git_config.without_credentials(entries)
        plain = [(k, v) for k, v in clean if not git_config.is_include(k) and not git_config.is_hooks_path(k)]
        if clean != entries:
            self.masked[real] = git_config.render(clean)
        if plain != entries:
            self.portable[real] = git_config.render(plain)
        for key, value in entries:
            if value and git_config.is_hooks_path(key):
                self._add_hooks(self._protect(work_tree, value))
            elif value and git_config.is_include(key):
                self.add_config(self._protect(os.path.dirname(path), value), work_tree, depth + 1)
        return entries

    def _protect(self, base: str, spelled: str) -> str:
        path = os.path.join(base, self.home + spelled[1:] if spelled.startswith("~/") else spelled)
        self.instructions |= {os.path.normpath(path), os.path.realpath(path)}
        return os.path.realpath(path)

    def _add_hooks(self, directory: str) -> None:
        """A hook is often a link to a script in the checkout."""
        if os.path.islink(directory):
            self.instructions.add(os.path.realpath(directory))
        self.instructions.update(os.path.realpath(entry) for entry in _entries(directory) if entry.is_symlink())


def _entries(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(entries)
    except OSError:
        return []


def _checkouts(top: str) -> Iterator[str]:
    if os.path.lexists(f"{top}/.git"):
        yield top
    pending, listed = deque([(top, 0)]), 0
    while pending:
        directory, depth = pending.popleft()
        if depth > 1 and listed >= MAX_LISTED_DIRECTORIES:
            return
        listed += 1
        for entry in _entries(directory):
            if entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_SEARCHED:
                if os.access(f"{entry.path}/.git", os.F_OK):
                    yield entry.path
                if _may_have_subdirectories(entry):
                    pending.append((entry.path, depth + 1))


def _may_have_subdirectories(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.stat(follow_symlinks=False).st_nlink != 2
    except OSError:
        return False


def _is_git_dir(path: str) -> bool:
    return git_layout.is_git_dir({name for name in git_layout.MARKERS if os.access(f"{path}/{name}", os.F_OK)})


def _git_dirs_below(directory: str) -> Iterator[str]:
    for entry in _entries(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from [entry.path] if os.path.exists(f"{entry.path}/HEAD") else _git_dirs_below(entry.path)


def _work_tree_of(git_dir: str) -> str | None:
    pointer = _follow(f"{git_dir}/gitdir", git_dir)
    return pointer and os.path.dirname(pointer)


def _follow(path: str, base: str, prefix: str = "") -> str:
    """Where a one-line file of git's points; empty if nowhere."""
    text = os.fsdecode(git_config.read_small_file(path) or b"").rstrip("\r\n")
    if not text or not text.startswith(prefix) or "\0" in text:
        return ""
    return os.path.realpath(os.path.join(base, text.removeprefix(prefix)))
