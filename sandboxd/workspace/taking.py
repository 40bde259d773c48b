"""Picks the changes that are made by renaming out of the upper layer, with no copy. No I/O.

It only shortens a finished list of changes, so what is renamed has met every rule that a copy would have.
"""

from collections.abc import Callable

from sandboxd.paths import is_within
from sandboxd.workspace.tree import ancestors, split
from sandboxd.workspace.types import Change


def taking_what_is_plain(
    changes: list[Change], carried: set[str], is_plain: dict[str, bool], may_take: Callable[[Change], bool]
) -> list[Change]:
    """A new directory goes whole if all that is in it is plain and carried, and nothing else is to go there."""
    fit = {path for path in carried if is_plain[path]}
    others = {*is_plain, *(change.path for change in changes)} - fit
    parents = {split(path)[0] for path in others}
    mixed = parents.union(*map(ancestors, parents))
    shortened, inside = [], None
    for change in changes:
        if inside and is_within(change.path, inside):
            continue  # a directory's changes are listed together
        if change.action in ("write", "mkdir") and change.path in fit and change.path not in mixed and may_take(change):
            shortened.append(Change("take", change.path))
            inside = change.path
        else:
            shortened.append(change)
    return shortened
