"""Where a plan does what was asked but probably not what was meant."""

import hashlib
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from sandboxd.errors import Refusal
from sandboxd.jail.site import Site
from sandboxd.paths import ancestors, is_below, relative
from sandboxd.workspace.git_config import read_small_file


def notes_on(site: Site, is_checkout: bool) -> Iterator[str]:
    workspace = site.workspace
    for path in sorted(site.chosen_hidden):
        if not os.path.lexists(path):
            if any(wildcard in path for wildcard in "*?"):
                raise Refusal(f"--hide {path} matches nothing: it takes a path, not a pattern")
            yield f"--hide {path} matches nothing"
        elif is_below(path, workspace) and _is_tracked(workspace, relative(path, workspace)):
            yield f"--hide {path} is tracked: git still has its content, and `git commit -a` commits its deletion"
    for above in () if is_checkout else ancestors(workspace):
        if os.access(f"{above}/.git", os.F_OK) and above not in site.homes:
            yield f"the workspace is only part of a checkout; for git to work, add --workspace {above}"
            break


def is_in_an_index(path: str, git_dirs: Iterable[str]) -> bool:
    """By its content. A job may write a real key over a tracked sample, and a jail can list any path in an index."""
    with suppress(Refusal):
        if (content := read_small_file(path)) is not None:
            blob = b"blob %d\0" % len(content) + content
            names = [hashlib.new(kind, blob, usedforsecurity=False).digest() for kind in ("sha1", "sha256")]
            return any(_holds(f"{git_dir}/index", name) for git_dir in git_dirs for name in names)
    return False


def _is_tracked(checkout: str, path: str) -> bool:
    """An index spells each path after its 2 bytes of flags, whose low byte is the path's length."""
    name = os.fsencode(path)
    wanted = name + b"/" if os.path.isdir(f"{checkout}/{path}") else bytes([len(name) % 256]) + name + b"\0"
    return _holds(f"{checkout}/.git/index", wanted)


def _holds(path: str, wanted: bytes) -> bool:
    with suppress(OSError, ValueError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(wanted) >= 0
    return False
