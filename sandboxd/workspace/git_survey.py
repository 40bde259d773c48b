"""Finds the repositories in and around a granted tree, and what about them must be masked or protected."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from sandboxd import linux
from sandboxd.errors import Refusal
from sandboxd.paths import is_within
from sandboxd.workspace import git_config, git_layout

# Start-up must not grow with the workspace, so unless told otherwise the search for nested checkouts
# stops after this many directories, nearest first.
MAX_SEARCHED = 500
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
    other_worktrees: set[str] = field(default_factory=set)  # their git directories
    _expects_pointers: bool = False  # a repository has submodules or worktrees

    def search(self, top: str, is_exhaustive: bool) -> None:
        for directory in self._checkouts(top, is_exhaustive):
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

    def protect_worktrees_outside(self, workspace: str) -> None:
        """A jail cannot see them, so its git would take them for abandoned."""
        for git_dir in self.git_dirs:
            if (work_tree := _work_tree_of(git_dir)) and not is_within(work_tree, workspace):
                self.other_worktrees.add(git_dir)

    def borrowed_objects(self, git_dir: str) -> list[str]:
        """Those of `git clone --shared` or `--reference`."""
        lines = os.fsdecode(git_config.read_small_file(f"{git_dir}/objects/info/alternates") or b"").splitlines()
        paths = [os.path.realpath(os.path.join(git_dir, "objects", line)) for line in lines if "\0" not in line]
        return [path for path in paths if path.endswith("/objects") and _is_git_dir(os.path.dirname(path))]

    def _checkouts(self, top: str, is_exhaustive: bool) -> Iterator[str]:
        if os.path.lexists(f"{top}/.git"):
            yield top
        for searched, (parent, fd, name, is_leaf) in enumerate(_directories_below(top), 1):
            is_far = searched > MAX_SEARCHED
            if is_far and not is_exhaustive:
                return
            # Most directories are leaves, where a `.git` could only point to a git directory elsewhere.
            if (not (is_far and is_leaf) or self._expects_pointers) and os.access(f"{name}/.git", os.F_OK, dir_fd=fd):
                yield f"{parent}/{name}"

    def _mask_reflogs(self, git_dir: str) -> None:
        """`git pull URL` writes its URL there, token and all."""
        if not self._mask_reflog(f"{git_dir}/logs/HEAD"):
            return
        for directory, _, names in os.walk(f"{git_dir}/logs/refs"):
            for name in names:
                self._mask_reflog(f"{directory}/{name}")

    def _mask_reflog(self, path: str) -> bool:
        with suppress(Refusal):  # years of history are no fresh checkout's
            if b"://" in (content := git_config.read_small_file(path) or b""):
                text = os.fsdecode(content)
                if (clean := git_config.without_url_credentials(text)) != text:
                    self.masked[path] = self.portable[path] = clean
        return path in self.masked

    def _add_git_dir(self, git_dir: str, work_tree: str | None) -> None:
        for name in ("config", "config.worktree"):
            self.add_config(f"{git_dir}/{name}", work_tree or git_dir)
        if git_dir in self.git_dirs:
            return
        self.git_dirs.add(git_dir)
        self._add_hooks(f"{git_dir}/hooks")
        self._mask_reflogs(git_dir)
        for nested in (*_git_dirs_below(f"{git_dir}/modules"), *_git_dirs_below(f"{git_dir}/worktrees")):
            self._expects_pointers = True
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


def _directories_below(top: str) -> Iterator[tuple[str, int, str, bool]]:
    """Nearest first: its parent's path and descriptor, its name, and whether it surely has no subdirectory."""
    pending = deque([top])
    while pending:
        parent = pending.popleft()
        with suppress(OSError), linux.closing(os.open(parent, os.O_DIRECTORY)) as fd, os.scandir(fd) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False) and entry.name not in _NOT_SEARCHED:
                    try:
                        is_leaf = entry.stat(follow_symlinks=False).st_nlink == 2
                    except OSError:
                        continue
                    yield parent, fd, entry.name, is_leaf
                    if not is_leaf:
                        pending.append(f"{parent}/{entry.name}")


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
