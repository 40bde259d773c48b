"""Carries out a mount plan, as root, in the jail's own mount namespace.

Why a caller gains nothing by it: each source is opened with the caller's rights and without following
links, an overlay or idmap shows it with its own modes, and the only ids remapped are the caller's.
"""

import errno
import os
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import assert_never

from sandboxd import linux
from sandboxd.errors import Refusal, explain
from sandboxd.jail.protocol import Copy
from sandboxd.jail.steps import Bind, Cover, Device, Overlay, Owner, Patch, Pin, Scratch, Step, Text
from sandboxd.linux import NO_DEVICES, NO_EXEC, NO_SETUID, READ_ONLY, closing
from sandboxd.paths import is_within, relative
from sandboxd.processes.privileges import User, acting_as

_WRITABLE = NO_SETUID | NO_DEVICES
_FIXED = _WRITABLE | READ_ONLY
_ALL_IDS = (1 << 32) - 1

_DEVICES = {"null": (1, 3), "zero": (1, 5), "full": (1, 7), "random": (1, 8), "urandom": (1, 9), "tty": (5, 0)}
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))
}


def kernel_filesystems(cgroups: dict[str, str]) -> list[tuple[str, int]]:
    """/proc, /sys and /dev, detached. They depend on no plan, so a spare makes them ahead."""
    dev = linux.new_filesystem("tmpfs", NO_SETUID | NO_EXEC, mode="755")
    for name, numbers in _DEVICES.items():
        os.mknod(name, stat.S_IFCHR | 0o666, os.makedev(*numbers), dir_fd=dev)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, name, dir_fd=dev)
    for name in ("pts", "shm"):
        os.mkdir(name, 0o755, dir_fd=dev)
    mounts = [
        ("/proc", linux.new_filesystem("proc", _WRITABLE | NO_EXEC)),
        ("/sys", linux.new_filesystem("sysfs", _FIXED | NO_EXEC)),
        ("/dev", dev),
        ("/dev/pts", linux.new_filesystem("devpts", NO_SETUID | NO_EXEC, ptmxmode="666", mode="620", max="256")),
        ("/dev/shm", linux.new_filesystem("tmpfs", _WRITABLE, mode="1777")),
    ]
    if "/sys/fs/cgroup" not in cgroups.values():  # version 1 has a directory for each controller
        mounts.append(("/sys/fs/cgroup", controllers := linux.new_filesystem("tmpfs", _WRITABLE, mode="755")))
        for at in cgroups.values():
            os.mkdir(os.path.basename(at), 0o755, dir_fd=controllers)
    for directory, at in cgroups.items():
        with closing(os.open(directory, os.O_PATH)) as fd:
            mounts.append((at, linux.clone_mount(fd, _FIXED | NO_EXEC)))
    return mounts


class Assembly:
    """Builds the jail's root at `host` on a tmpfs, which is also the working directory and holds the patches."""

    def __init__(self, scratch: str, uid: int, caller: User, copy: Copy | None = None, in_memory: int = 0) -> None:
        self.omitted: dict[str, str] = {}
        self._uid, self._caller, self._copy = uid, caller, copy
        self._idmaps: dict[Owner, int] = {}
        linux.unshare(linux.CLONE_NEWNS)
        linux.make_mounts_private()
        self._scratch = f"/proc/self/fd/{os.open(scratch, os.O_PATH)}"  # no character that overlayfs parses
        bench = linux.new_filesystem("tmpfs", _WRITABLE, mode="700")
        _attach(bench, os.open(f"{scratch}/bench", os.O_PATH), keep=True)
        os.fchdir(bench)
        for name in ("host", "empty"):
            os.mkdir(name, 0o755)
        if in_memory:
            os.mkdir("scratch")
            _attach(linux.new_filesystem("tmpfs", _WRITABLE, size=str(in_memory)), os.open("scratch", os.O_PATH))
            self._scratch = "scratch"

    def enter(self, steps: list[Step], kernel: Sequence[tuple[str, int]] = (), veil: Sequence[Step] = ()) -> None:
        for number, step in enumerate(steps):
            try:
                self._mount(step, str(number))
            except OSError as error:
                if not isinstance(step, Overlay | Bind) or not step.optional:
                    raise Refusal(_failure(step, error)) from None
                self.omitted[step.at] = explain(error)
                # Or the jail would see what the host's mount hides.
                if isinstance(step, Overlay):
                    with suppress(FileNotFoundError):
                        mountpoints = [patch for patch in step.patches if patch.kind != "absent"]
                        self._mount(Cover(step.at, step.why, mountpoints), f"{number}-instead")
        for at, tree in kernel:
            _attach(tree, self._target(at))
        for number, step in enumerate(veil):
            self._mount(step, f"veil-{number}")
        for device in (step for step in steps if isinstance(step, Device)):
            os.makedirs(os.path.dirname(path := "host" + device.at), 0o755, exist_ok=True)  # in the jail's own /dev
            os.mknod(path, stat.S_IFCHR | 0o666, device.number)
        linux.pivot_root(self._target("/"))

    def _mount(self, step: Step, name: str) -> None:
        match step:
            case Overlay():
                tree = self._overlay(step, name)
            case Cover(patches=[]):
                tree = _bind("empty", _FIXED)
            case Cover():
                os.mkdir(name, 0o755)
                _write_patches(name, step.patches, None, 0)
                tree = _bind(name, _FIXED)
            case Scratch():
                os.mkdir(directory := f"{self._scratch}/{step.layer}", step.mode)
                os.chown(directory, self._uid, self._uid)
                _write_patches(directory, step.patches, None, self._uid)
                tree = _bind(directory, _WRITABLE if step.writable else _FIXED)
            case Bind():
                with closing(self._open_source(step.source, step.is_directory, step.writable)) as source:
                    attributes = _WRITABLE if step.writable else _FIXED
                    tree = linux.clone_mount(source, attributes, self._idmap(step.owner))
            case Text():
                _write_file(name, step.text)
                tree = _bind(name, _FIXED)
            case Pin():
                with closing(self._target(step.at)) as target:
                    tree = linux.clone_mount(target, _WRITABLE if step.writable else _FIXED)
            case Device():
                return
            case _:
                assert_never(step)
        _attach(tree, self._target(step.at))

    def _overlay(self, step: Overlay, name: str) -> int:
        with ExitStack() as opened:
            lower = opened.enter_context(closing(self._open_source(step.source, True)))
            if step.owner:
                try:
                    mapped = linux.clone_mount(lower, _FIXED, self._idmap(step.owner))
                except OSError:
                    if not step.optional:  # an optional one still shows what anyone may read
                        raise
                else:
                    os.mkdir(f"{name}-lower")  # older kernels take only attached layers
                    lower = opened.enter_context(closing(mapped))
                    _attach(lower, os.open(f"{name}-lower", os.O_PATH), keep=True)
            os.mkdir(name)
            is_patched = _write_patches(name, step.patches, lower, self._uid if step.layer else 0)
            layers = f"/proc/self/fd/{lower}"
            if is_patched or not step.layer:  # a read-only overlay needs two layers anyway
                layers = f"{name}:{layers}"
            if not step.layer:
                _imitate(name, os.fstat(lower))
                return linux.new_filesystem("overlay", _FIXED, lowerdir=layers, xino="auto")
            layer = f"{self._scratch}/{step.layer}"
            for directory in (layer, f"{layer}/new", f"{layer}/work"):
                os.mkdir(directory, 0o700)
            _imitate(f"{layer}/new", os.fstat(lower))
            os.rename(f"{layer}/new", f"{layer}/upper")  # or a jail that ended here would seem to have changed its mode
            return linux.new_filesystem(
                "overlay",
                _WRITABLE,
                lowerdir=layers,
                upperdir=f"{layer}/upper",
                workdir=f"{layer}/work",
                xino="auto",
                volatile=None,  # or unmounting would sync the whole disk
                redirect_dir="on",  # or renaming a directory would give EXDEV
                index="off",  # with these two off, the upper layer alone says what changed
                metacopy="off",
            )

    def _open_source(self, path: str, is_directory: bool, is_written: bool = False) -> int:
        with ExitStack() as undo:
            beneath = None
            if self._copy and is_within(path, self._copy.of) and not is_written:
                beneath = undo.enter_context(closing(linux.open_without_links(self._copy.at)))
                path = relative(path, self._copy.of)
            with acting_as(self._caller):
                fd = linux.open_without_links(path, beneath=beneath)
        if stat.S_IFMT(os.fstat(fd).st_mode) != (stat.S_IFDIR if is_directory else stat.S_IFREG):
            os.close(fd)
            raise Refusal(f"{path} was replaced while the jail was being built")
        return fd

    def _idmap(self, owner: Owner | None) -> int | None:
        if owner and owner not in self._idmaps:
            self._idmaps[owner] = linux.user_namespace(_swap(owner.uid, self._uid), _swap(owner.gid, self._uid))
        return self._idmaps[owner] if owner else None

    def _target(self, at: str) -> int:
        return linux.open_without_links("host" + at)


def _swap(first: int, second: int) -> list[tuple[int, int, int]]:
    """An id map that exchanges two ids and leaves the rest as they are."""
    low, high = sorted((first, second))
    others = [(0, low), (low + 1, high - low - 1), (high + 1, _ALL_IDS - high - 1)]
    return [(low, high, 1), (high, low, 1), *((start, start, count) for start, count in others)]


def _bind(path: str, attributes: int) -> int:
    with closing(os.open(path, os.O_PATH)) as fd:
        return linux.clone_mount(fd, attributes)


def _attach(tree: int, target: int, keep: bool = False) -> None:
    with closing(target):
        linux.attach_mount(tree, target)
    if not keep:
        os.close(tree)


def _write_patches(top: str, patches: list[Patch], lower: int | None, uid: int) -> bool:
    """Returns whether any was needed. An overlay shows the topmost copy of a directory, so copies must match."""
    made: dict[str, os.stat_result | None] = {}
    for patch in patches:
        original = _status(lower, patch.path)
        if patch.kind != "absent" and patch.text is None and original:
            continue
        parts = patch.path.split("/")
        for depth in range(1, len(parts) + (patch.kind == "directory")):
            if (directory := "/".join(parts[:depth])) not in made:
                os.mkdir(f"{top}/{directory}", 0o755)
                made[directory] = _status(lower, directory)
        if patch.kind == "absent":
            os.mknod(f"{top}/{patch.path}", stat.S_IFCHR, 0)  # a whiteout
        elif patch.kind == "link":
            os.symlink(patch.text or "", f"{top}/{patch.path}")
        elif patch.kind == "file":
            _write_file(f"{top}/{patch.path}", patch.text or "")
            made[patch.path] = original if original and stat.S_ISREG(original.st_mode) else None
    for path, original in made.items():
        if original:
            _imitate(f"{top}/{path}", original)
        elif uid:
            os.chown(f"{top}/{path}", uid, uid)
    return bool(made) or any(patch.kind == "absent" for patch in patches)


def _status(lower: int | None, path: str) -> os.stat_result | None:
    if lower is not None:
        with suppress(OSError), closing(linux.open_without_links(path, os.O_PATH | os.O_NOFOLLOW, lower)) as fd:
            return os.fstat(fd)
    return None


def _imitate(path: str, original: os.stat_result) -> None:
    os.chown(path, original.st_uid, original.st_gid)
    os.chmod(path, stat.S_IMODE(original.st_mode))
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


def _write_file(path: str, text: str) -> None:
    mode = 0o755 if text.startswith("#!") else 0o644
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(os.fsencode(text))


def _failure(step: Step, error: OSError) -> str:
    message = f"cannot mount {step.at} ({step.why}): {explain(error)}".replace("open host/", "open /")
    if error.errno == errno.EINVAL and isinstance(step, Overlay | Bind):
        message += (
            "; it and sandboxd's state directory must be on a local filesystem such as ext4, xfs or btrfs"
            " (in a container, a volume)"
        )
    return message
