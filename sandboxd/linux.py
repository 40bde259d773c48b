"""System calls that the standard library lacks. Each raises an OSError that says what was tried."""

import ctypes
import fcntl
import os
import signal
import struct
from collections.abc import Iterable

CLONE_VM = 0x100
CLONE_NEWNS = 0x20000
CLONE_NEWCGROUP = 0x2000000
CLONE_NEWUTS = 0x4000000
CLONE_NEWIPC = 0x8000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000

READ_ONLY, NO_SETUID, NO_DEVICES, NO_EXEC = 0x1, 0x2, 0x4, 0x8
_IDMAP = 0x100000
_PRIVATE = 0x40000

CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH, CAP_SETGID, CAP_SETUID = 1, 2, 6, 7
CAP_SYS_CHROOT, CAP_SYS_PTRACE = 18, 19

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_KEEPCAPS = 8
PR_SET_NAME = 15
PR_CAPBSET_DROP = 24
PR_SET_NO_NEW_PRIVS = 38

SECCOMP_NEW_LISTENER, _SECCOMP_WAIT_KILLABLE = 0x8, 0x20

FAN_CLOSE_WRITE, FAN_OPEN = 0x8, 0x20
_FAN_UNLIMITED_QUEUE, _FAN_CLOEXEC, _FAN_NONBLOCK = 0x10, 0x1, 0x2
_FAN_MARK_ADD, _FAN_MARK_DONT_FOLLOW, _FAN_MARK_MOUNT = 0x1, 0x4, 0x10

# Calls added since Linux 5.0 have the same number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT = range(428, 433)
_OPENAT2, _MOUNT_SETATTR = 437, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_RESOLVE_NO_SYMLINKS, _RESOLVE_BENEATH = 0x4, 0x8
_FS_IOC_GETFLAGS = 0x80086601
_LAYOUT_FLAGS = 0x1000 | 0x80000 | 0x10000000  # indexed, in extents, inline

libc = ctypes.CDLL(None, use_errno=True)
_long = ctypes.c_long
# As pointers, numbers and bytes alike fill a register.
_system_call = ctypes.CFUNCTYPE(_long, *[ctypes.c_void_p] * 7, use_errno=True)(("syscall", libc))


def checked(result: int, attempt: str) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot {attempt}: {os.strerror(code)}")
    return result


def _syscall(attempt: str, *arguments: int | bytes | None) -> int:
    return checked(_system_call(*(*arguments, 0, 0, 0, 0, 0, 0)[:7]), attempt)


class closing:
    """Not a generator, which would cost more than most of the calls that it surrounds."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __enter__(self) -> int:
        return self._fd

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)


def write_setting(path: str, value: object) -> None:
    """One write to a file of the kernel's."""
    with closing(os.open(path, os.O_WRONLY)) as fd:
        os.write(fd, str(value).encode())


def open_without_links(path: str, flags: int = os.O_PATH, beneath: int | None = None) -> int:
    """No part of `path` may be a symbolic link, and a relative one cannot leave `beneath`."""
    resolve = _RESOLVE_NO_SYMLINKS | (0 if beneath is None else _RESOLVE_BENEATH)
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve)
    start = _AT_FDCWD if beneath is None else beneath
    return _syscall(f"open {path}", _OPENAT2, start, os.fsencode(path or "."), how, len(how))


def chosen_inode_flags(fd: int) -> int:
    """Those of chattr, less the ones that only say how the filesystem stores it."""
    flags: int = struct.unpack("I4x", fcntl.ioctl(fd, _FS_IOC_GETFLAGS, bytes(8)))[0]
    return flags & ~_LAYOUT_FLAGS


def file_handle(fd: int) -> bytes:
    """What names a file for as long as it exists, whatever its path."""
    most = 128
    handle = ctypes.create_string_buffer(struct.pack("Ii", most, 0), 8 + most)
    checked(libc.name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), _AT_EMPTY_PATH), "name a file")
    return handle.raw[8 : 8 + struct.unpack_from("I", handle)[0]]


def unshare(namespaces: int) -> None:
    checked(libc.unshare(namespaces), "make namespaces")


def enter_namespace(fd: int) -> None:
    checked(libc.setns(fd, 0), "enter a namespace")


def user_namespace(uids: Iterable[tuple[int, int, int]], gids: Iterable[tuple[int, int, int]]) -> int:
    """A namespace that no process is in, mapping ranges of (first id inside, first id outside, count)."""
    # Only a process can make one. This one shares our memory, so it is cheap. It exits at once, so that it cannot
    # outlive us, and keeps its namespace until it is reaped.
    stack = ctypes.create_string_buffer(1 << 16)
    top = ctypes.c_void_p((ctypes.addressof(stack) + len(stack)) & ~15)
    flags = CLONE_VM | CLONE_NEWUSER | signal.SIGCHLD
    pid = checked(libc.clone(libc.getpid, top, flags, None), "make a user namespace")
    try:
        # /proc may number processes for another PID namespace than ours.
        with closing(os.pidfd_open(pid)) as pidfd, open(f"/proc/self/fdinfo/{pidfd}", "rb") as info:
            proc = "/proc/" + info.read().partition(b"\nPid:")[2].split()[0].decode()
        for name, ranges in (("uid_map", uids), ("gid_map", gids)):
            write_setting(f"{proc}/{name}", "".join(f"{a} {b} {count}\n" for a, b, count in ranges if count))
        return os.open(f"{proc}/ns/user", os.O_RDONLY)
    finally:
        os.waitpid(pid, 0)


def new_filesystem(kind: str, attributes: int, **options: str | None) -> int:
    """A detached mount of a new filesystem. An option whose value is None is a flag."""
    attempt = f"mount {kind}"
    with closing(_syscall(attempt, _FSOPEN, kind.encode(), 1)) as context:
        for name, value in {"source": kind, **options}.items():
            command, text = (0, None) if value is None else (1, os.fsencode(value))
            _syscall(f"{attempt} with {name}", _FSCONFIG, context, command, name.encode(), text, 0)
        _syscall(attempt, _FSCONFIG, context, 6, None, None, 0)
        return _syscall(attempt, _FSMOUNT, context, 1, attributes)


def clone_mount(fd: int, attributes: int, idmap: int | None = None, recursive: bool = False) -> int:
    """A detached bind mount of what `fd` names."""
    scope = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    tree = _syscall("bind it", _OPEN_TREE, fd, b"", scope | os.O_CLOEXEC | 1)
    try:
        if idmap is None:
            _set_mount("restrict it", tree, b"", scope, attributes)
        else:
            _set_mount("map its owner", tree, b"", scope, attributes | _IDMAP, userns=idmap)
    except OSError:
        os.close(tree)
        raise
    return tree


def make_mounts_private() -> None:
    _set_mount("make mounts private", _AT_FDCWD, b"/", _AT_RECURSIVE, 0, propagation=_PRIVATE)


def _set_mount(
    attempt: str, fd: int, path: bytes, scope: int, attributes: int, propagation: int = 0, userns: int = 0
) -> None:
    request = struct.pack("QQQQ", attributes, 0, propagation, userns)
    _syscall(attempt, _MOUNT_SETATTR, fd, path, scope, request, len(request))


def attach_mount(tree: int, target: int) -> None:
    _syscall("attach a mount", _MOVE_MOUNT, tree, b"", target, b"", 0x44)  # both are named by descriptor


def pivot_root(new_root: int) -> None:
    """The old root lands on top of the new one and is then detached, so there is no way back."""
    os.fchdir(new_root)
    number = {"x86_64": 155, "aarch64": 41}[os.uname().machine]
    _syscall("pivot the root", number, b".", b".")
    checked(libc.umount2(b".", 2), "detach the old root")
    os.chdir("/")


def new_fanotify() -> int:
    """Its queue drops nothing, and is charged to the memory of the cgroup that made it."""
    flags = _FAN_UNLIMITED_QUEUE | _FAN_CLOEXEC | _FAN_NONBLOCK
    return checked(libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC), "start fanotify")


def watch(fanotify: int, path: str, events: int, whole_mount: bool) -> None:
    flags = _FAN_MARK_ADD | _FAN_MARK_DONT_FOLLOW | (_FAN_MARK_MOUNT if whole_mount else 0)
    checked(libc.fanotify_mark(fanotify, flags, ctypes.c_uint64(events), -1, os.fsencode(path)), f"watch {path}")


def sync_filesystem(fd: int) -> None:
    checked(libc.syncfs(fd), "write to disk")


def set_filesystem_ids(uid: int, gid: int) -> None:
    libc.setfsgid(gid)
    libc.setfsuid(uid)
    # These calls report no errors, only the previous id.
    if (libc.setfsuid(-1) & 0xFFFFFFFF, libc.setfsgid(-1) & 0xFFFFFFFF) != (uid, gid):
        raise PermissionError(f"cannot act as uid {uid}")


def prctl(option: int, *arguments: int | bytes) -> None:
    padded = [_long(a) if isinstance(a, int) else a for a in (*arguments, 0, 0, 0, 0)][:4]
    checked(libc.prctl(option, *padded), f"set process option {option}")


def empty_bounding_set() -> None:
    capability = 0
    while libc.prctl(PR_CAPBSET_DROP, _long(capability), _long(0), _long(0), _long(0)) == 0:
        capability += 1


def keep_capabilities(*capabilities: int) -> None:
    mask = sum(1 << capability for capability in capabilities)
    checked(libc.capset(_capabilities_header(), struct.pack("6I", mask, mask, 0, 0, 0, 0)), "drop capabilities")


def raise_capabilities() -> None:
    """Makes every permitted one effective again."""
    sets = (ctypes.c_uint32 * 6)()
    checked(libc.capget(_capabilities_header(), sets), "read capabilities")
    sets[0], sets[3] = sets[1], sets[4]
    checked(libc.capset(_capabilities_header(), sets), "raise capabilities")


def _capabilities_header() -> object:
    return ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))


def load_seccomp(program: bytes, notifies: bool = False) -> int:
    """If it notifies, returns the descriptor that is told."""
    instructions = ctypes.create_string_buffer(program, len(program))
    described = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    number = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    flags = SECCOMP_NEW_LISTENER | _SECCOMP_WAIT_KILLABLE if notifies else 0
    return _syscall("load a system call filter", number, 1, flags, described)
