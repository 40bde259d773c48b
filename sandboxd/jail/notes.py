"""Where a plan does what was asked but probably not what was meant."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress

from sandboxd.errors import Refusal
from sandboxd.jail.site import Site
from sandboxd.paths import ancestors, is_below, relative


def notes_on(site: Site, is_checkout: bool) -> Iterator[str]:
    workspace = site.workspace
    for path in sorted(site.chosen_hidden):
        if not os.path.lexists(path):
            if any(wildcard in path for wildcard in "*?"):
                raise Refusal(f"--hide {path} matches nothing: it takes a path, not a pattern")
            yield f"--hide {path} matches nothing"
        elif is_below(path, workspace) and is_tracked(workspace, relative(path, workspace)):
            yield f"--hide {path} is tracked: git still has its content, and `git commit -a` commits its deletion"
    for above in () if is_checkout else ancestors(workspace):
        if os.access(f"{above}/.git", os.F_OK) and above not in site.homes:
            yield f"the workspace is only part of a checkout; for git to work, add --workspace {above}"
            break


def is_tracked(checkout: str, path: str) -> bool:
    """An index spells each path after its 2 bytes of flags, whose low byte is the path's length."""
    name = os.fsencode(path)
    wanted = name + b"/" if os.path.isdir(f"{checkout}/{path}") else bytes([len(name) % 256]) + name + b"\0"
    with suppress(OSError, ValueError), open(f"{checkout}/.git/index", "rb") as index:
        return mmap.mmap(index.fileno(), 0, prot=mmap.PROT_READ).find(wanted) >= 0
    return False
