"""Turns what is shown and what is masked into mount steps.

A mask is on a host path. It applies wherever a grant of one of its ancestors would show that path,
and a grant of the path itself, or of something below it, lifts it there.
"""

import os
import stat
from dataclasses import dataclass, replace
from typing import Literal

from msgspec.structs import replace as replace_field

from sandboxd.jail.host import KERNEL_DIRECTORIES
from sandboxd.jail.mount_table import HostMount
from sandboxd.jail.steps import Bind, Cover, Overlay, Owner, Patch, Pin, Scratch, Step, Text
from sandboxd.paths import ancestors, is_below, is_within, nearest_above, rebase, relative

Access = Literal["read", "copy-on-write", "staged", "direct"]

_NOT_FILES = """
    autofs binfmt_misc bpf cgroup cgroup2 configfs debugfs devpts devtmpfs efivarfs fusectl hugetlbfs mqueue
    nfsd nsfs proc pstore rpc_pipefs securityfs selinuxfs sysfs tracefs
""".split()


@dataclass(frozen=True)
class Grant:
    source: str
    at: str
    why: str
    access: Access = "read"
    owner: Owner | None = None
    optional: bool = False


class Layout:
    def __init__(
        self, mounts: list[HostMount], hidden: dict[str, str], rewritten: dict[str, str], stand_ins: dict[str, str]
    ) -> None:
        """`hidden` gives the reason for each path, and `rewritten` the text to show in its place.

        A hidden file is absent unless it has a text in `stand_ins`.
        """
        self.staged: dict[str, Overlay] = {}
        self._mounts = mounts
        self._hidden, self._rewritten, self._stand_ins = hidden, rewritten, stand_ins
        self._steps: dict[str, Step] = {}
        self._files: dict[str, str | None] = {}  # None makes a file absent
        self._links: dict[str, str] = {}
        self._layers = 0

    def show(self, grant: Grant) -> None:
        """Call it for parents before their children: a grant replaces all that lay below it."""
        if grant.at != "/":
            self._open_way_to(grant.at)
        self._clear(grant.at)
        self._add(grant)
        below = {path for path in self._hidden if is_below(path, grant.source)}
        masks = {path for path in below if not nearest_above(path, below)}

        def is_shown(path: str) -> bool:
            return is_below(path, grant.source) and path not in masks and not nearest_above(path, masks)

        def seen_at(path: str) -> str:
            return rebase(path, grant.source, grant.at)

        for mount in self._mounts:
            if is_shown(mount.at) and not any(is_within(mount.at, top) for top in KERNEL_DIRECTORIES):
                inner = Grant(mount.at, seen_at(mount.at), grant.why, grant.access, grant.owner, True)
                self._add_mount(mount, inner)
        for path in masks:
            if os.path.isdir(path) and not os.path.islink(path):
                self._steps[seen_at(path)] = Cover(seen_at(path), self._hidden[path])
            elif os.path.lexists(path):
                self.write(seen_at(path), self._stand_ins.get(path))
        for path, text in self._rewritten.items():
            if is_shown(path) or path == grant.source:
                self.write(seen_at(path), text)

    def add_scratch(self, at: str, why: str, mode: int, daemons_layer: str | None = None) -> None:
        self._open_way_to(at)
        self._clear(at)
        self._steps[at] = Scratch(at, why, daemons_layer or self._new_layer(), mode, writable=not daemons_layer)

    def write(self, at: str, text: str | None) -> None:
        self._steps.pop(at, None)
        self._files[at] = text

    def link(self, at: str, target: str) -> None:
        """Put back a link that a cover hides, unless something is shown through it."""
        is_in_use = any(is_within(path, at) for path in (*self._steps, *self._files))
        if not is_in_use and isinstance(self.step_for(at), Cover | Scratch):
            self._links[at] = target

    def pin(self, at: str, why: str) -> None:
        """Make something read-only within a writable step."""
        if at not in self._steps and not (at in self._files and self._files[at] is None):
            self._steps[at] = Pin(at, why)

    def step_for(self, at: str) -> Step:
        """The step that shows this path."""
        pins_aside = {path for path, step in self._steps.items() if not isinstance(step, Pin)}
        return self._steps[at if at in pins_aside else nearest_above(at, pins_aside) or "/"]

    def steps(self) -> list[Step]:
        steps = dict(self._steps)
        trees = {at: step for at, step in steps.items() if not isinstance(step, Pin)}
        patches: dict[str, list[Patch]] = {}
        for at, target in self._links.items():
            parent = nearest_above(at, trees) or "/"
            patches.setdefault(parent, []).append(Patch("link", relative(at, parent), target))
        for at, text in self._files.items():
            parent = nearest_above(at, trees) or "/"
            if isinstance(trees[parent], Bind):
                steps[at] = Text(at, "masked", text or "")
            else:
                patch = Patch("absent" if text is None else "file", relative(at, parent), text)
                patches.setdefault(parent, []).append(patch)
        for at, step in list(steps.items()):
            if (above := nearest_above(at, trees)) is None:
                continue
            if isinstance(trees[above], Bind):
                # Or the jail could rename an ancestor, and put what it likes at this path on the host.
                for ancestor in ancestors(at):
                    if is_below(ancestor, above):
                        steps.setdefault(ancestor, Pin(ancestor, "holds a protected path", writable=True))
            elif not isinstance(step, Pin | Text) and not self._is_there(at, trees[above]):
                is_file = isinstance(step, Bind) and not step.is_directory
                patches.setdefault(above, []).append(Patch("file" if is_file else "directory", relative(at, above)))
        return [replace_field(steps[at], patches=patches[at]) if at in patches else steps[at] for at in sorted(steps)]

    @staticmethod
    def _is_there(at: str, parent: Step) -> bool:
        return (
            isinstance(parent, Overlay) and not parent.optional and os.access(rebase(at, parent.at, parent.source), 0)
        )

    def _add(self, grant: Grant) -> None:
        source, at, why = grant.source, grant.at, grant.why
        is_directory = os.path.isdir(source)
        if grant.access == "direct" or not is_directory:
            self._steps[at] = Bind(at, why, source, is_directory, grant.access == "direct", grant.owner, grant.optional)
            return
        layer = None if grant.access == "read" else self._new_layer()
        self._steps[at] = overlay = Overlay(at, why, source, layer, grant.owner, grant.optional)
        if grant.access == "staged":
            self.staged[at] = overlay

    def _add_mount(self, mount: HostMount, grant: Grant) -> None:
        try:
            mode = stat.S_IFDIR if mount.kind in _NOT_FILES else os.stat(mount.at).st_mode
        except OSError:
            return None  # the caller cannot reach it, so neither can the jail
        if stat.S_ISDIR(mode) and mount.kind in _NOT_FILES:
            if mount.kind == "nsfs":
                return self.write(grant.at, None)
            self._steps[grant.at] = Cover(grant.at, f"a {mount.kind} filesystem")
        elif stat.S_ISDIR(mode):
            # Left out of a writable tree, it would take writes that go nowhere.
            self._add(replace(grant, optional=grant.access in ("read", "copy-on-write")))
        elif stat.S_ISREG(mode):
            self._add(grant if grant.access == "direct" else replace(grant, access="read", owner=None))
        else:
            self.write(grant.at, None)
        return None

    def _open_way_to(self, at: str) -> None:
        """The run's uid cannot pass through a private directory, so one that is in the way is covered."""
        step = self.step_for(at)
        if not isinstance(step, Overlay) or step.owner:
            return
        for ancestor in reversed(list(ancestors(at))):
            if is_within(ancestor, step.at) and ancestor != "/":
                try:
                    is_private = not os.stat(rebase(ancestor, step.at, step.source)).st_mode & stat.S_IXOTH
                except OSError:
                    return
                if is_private:
                    self._clear(ancestor)
                    self._steps[ancestor] = Cover(ancestor, "a private directory")
                    return

    def _clear(self, at: str) -> None:
        for table in (self._steps, self._files, self.staged):
            for path in [path for path in table if is_within(path, at)]:
                del table[path]
        for path in ancestors(at):  # a grant below a hidden file's path wins too
            self._files.pop(path, None)

    def _new_layer(self) -> str:
        self._layers += 1
        return f"layer-{self._layers}"
