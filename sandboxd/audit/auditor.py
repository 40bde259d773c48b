"""Watches one jail. Every exec, and every call that the filter refuses, waits for its answer here."""

import errno
import os
import re
import select
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sandboxd import linux
from sandboxd.audit import kernel, sysinfo
from sandboxd.audit.events import AuditEvent, CallRefused, FileTouched, ProgramStarted
from sandboxd.audit.priority import Priority

MAX_ARGUMENT_BYTES = 128 << 10
MAX_PATH_BYTES = 4096
MAX_REMEMBERED = 1 << 16
WRITES_SECONDS = 0.2

_ENVIRON = re.compile(r"/proc/([0-9]+)/(?:task/[0-9]+/)?environ")
_HERE = re.compile(rb"^(?:\./+)+")
_STATUS = re.compile(rb"Name:\t(.*)(?s:.*?)\nNStgid:.*\t([0-9]+)\n")
_OWN_ARCHITECTURE = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_LONGEST_SECRET = 4096
_AT_FDCWD = -100 & 0xFFFFFFFF


class _Process(NamedTuple):
    pid: int  # in the jail
    name: str


class Auditor:
    """Its root directory is the jail's. `proc` is the host's /proc, by whose numbers the kernel names processes."""

    def __init__(
        self,
        proc: int,
        init: socket.socket,
        calls: dict[int, str],
        mask: Callable[[str], str],
        sink: Callable[[AuditEvent], None],
    ) -> None:
        self._proc, self._calls, self._mask, self._sink = proc, calls, mask, sink
        self._init = init
        self._for_init: deque[bytes] = deque()  # calls of sysinfo that its socket has had no room for
        self._architecture = _OWN_ARCHITECTURE[os.uname().machine]
        self._environs = kernel.OpenWatches()
        self._programs: dict[int, _Process] = {}
        self._reported: set[str] = set()
        self._opened: list[str] = []
        self._made: Counter[str] = Counter()  # how many of each call
        self._is_first_exec = True

    def serve(
        self, listener: kernel.Listener, reads: int, writes: list[int], until_readable: int, priority: Priority
    ) -> None:
        """`reads` and `writes` are fanotify's. Waking for each write would slow a build, so those wait their turn."""
        watched = select.poll()
        for fd in (listener.fd, self._init.fileno(), reads, until_readable):
            watched.register(fd, select.POLLIN)
        writes_due = 0.0
        while True:
            for fd, happened in watched.poll(max(0, 1000 * (writes_due - time.monotonic())) if writes else None):
                if fd in (reads, until_readable):
                    if self._report_reads(reads) and fd == until_readable and all(map(self._report_files, writes)):
                        return
                elif not happened & select.POLLIN or happened & select.POLLHUP:  # the jail has ended
                    watched.unregister(fd)
                elif fd != listener.fd:
                    with suppress(OSError):
                        listener.conclude(*sysinfo.FILLED.unpack(self._init.recv(sysinfo.FILLED.size)))
                    self._ask_init()
                elif notice := listener.receive():
                    self._answer(listener, notice)
            if writes and writes_due <= time.monotonic() and all(map(self._report_files, writes)):
                writes_due = time.monotonic() + WRITES_SECONDS
            if not self._is_first_exec and priority.is_overused():  # a thread keeps the capabilities that it got
                with suppress(KeyError):
                    watched.unregister(listener.fd)
                # A sysinfo that has been taken waits for init, so with many taken the jail could not be frozen.
                priority.give_up(listener.relay() if self._made["sysinfo"] < self._made.total() / 2 else None)
                watched.register(listener.fd, select.POLLIN)

    def _answer(self, listener: kernel.Listener, notice: kernel.Notice) -> None:
        is_known = notice.architecture == self._architecture and notice.number in self._calls
        call = self._calls[notice.number] if is_known else f"32-bit call {notice.number}"
        self._made[call if is_known else ""] += 1
        if call in ("execve", "execveat"):
            return self._start(listener, notice, call == "execveat")
        process = self._identify(notice.pid)
        if call == "sysinfo" and process:
            self._for_init.append(sysinfo.ASKED.pack(notice.id, process.pid, notice.first))
            return self._ask_init()
        code = errno.EAFNOSUPPORT if call.startswith("socket") else errno.EPERM if is_known else errno.ENOSYS
        if listener.answer(notice, code) and process:
            self._sink(CallRefused(call, *process))
        return None

    def _ask_init(self) -> None:
        with suppress(OSError):
            while self._for_init:
                self._init.send(self._for_init[0], socket.MSG_DONTWAIT)
                self._for_init.popleft()

    def _start(self, listener: kernel.Listener, notice: kernel.Notice, is_at: bool) -> None:
        """What cannot be recorded does not start."""
        if self._is_first_exec:
            self._meet_command(notice.pid)
        memory, directory = kernel.Memory(notice.pid), notice.first & 0xFFFFFFFF if is_at else _AT_FDCWD
        name, vector = (notice.second, notice.third) if is_at else (notice.first, notice.second)
        try:
            program = self._locate(memory.text(name, MAX_PATH_BYTES), notice.pid, directory)
            arguments, is_truncated = _arguments(memory, vector)
            if not (process := self._identify(notice.pid)):
                raise ProcessLookupError(errno.ESRCH, "")
            parent = int(_read(f"/proc/{process.pid}/stat").rpartition(b")")[2].split(None, 2)[1])
        except OSError as error:
            listener.answer(notice, error.errno or errno.EPERM)
            return
        self._environs.add(f"/proc/{process.pid}/environ")
        if not listener.answer(notice, 0):
            return
        path, *words = (whole := _text(b"\0".join([program, *arguments]))).split("\0")
        if self._mask(whole) != whole:  # then word by word, or a mask could run on into the next
            path, *words = map(self._mask, (path, *words))
        if is_truncated:  # half a secret is not masked
            words[-1] = words[-1][:-_LONGEST_SECRET]
        self._sink(ProgramStarted(process.pid, parent, process.name, path, words, is_truncated))
        if len(self._programs) >= MAX_REMEMBERED:
            self._programs.clear()
        self._programs[notice.pid] = _Process(process.pid, os.path.basename(path)[:64])

    def _meet_command(self, pid: int) -> None:
        """Init's child hides its environ. The right to pass that goes before any path of the jail's is looked up."""
        self._is_first_exec = False
        if process := self._identify(pid):
            self._environs.add(f"/proc/{process.pid}/environ")
        linux.keep_capabilities(linux.CAP_SYS_PTRACE)

    def _locate(self, name: bytes, pid: int, directory: int) -> bytes:
        """The whole path. It keeps each `..`, since what comes before one may be a link."""
        base = b"/" if name.startswith(b"/") else self._base(pid, directory)
        if not name:  # the descriptor is the program
            return base
        path = os.path.join(base, _HERE.sub(b"", name))
        has_a_path = base.startswith(b"/") and not base.endswith(b" (deleted)")
        if has_a_path and _is_absent(path):  # a search of PATH
            raise FileNotFoundError(errno.ENOENT, "")
        return path

    def _base(self, pid: int, directory: int) -> bytes:
        link = "cwd" if directory == _AT_FDCWD else f"fd/{directory}"
        try:
            return os.readlink(f"{pid}/{link}".encode(), dir_fd=self._proc)
        except OSError:  # a process that is not dumpable hides its descriptors
            return f"/proc/self/{link}".encode()

    def _identify(self, pid: int) -> _Process | None:
        with suppress(OSError):
            if found := _STATUS.match(_read(f"{pid}/status", self._proc)):
                return _Process(int(found[2]), _text(found[1]))
        return None

    def _report_files(self, fanotify: int) -> bool:
        """One batch, so that no exec waits behind a flood. True when there are no more."""
        for kind, fd, pid in kernel.fanotify_events(fanotify):
            with linux.closing(fd):
                self._report_file(self._path_of(fd), kind, pid)
        return not select.select([fanotify], [], [], 0)[0]

    def _report_reads(self, fanotify: int) -> bool:
        self._opened += self._environs.opened()
        if not self._report_files(fanotify):
            return False
        for path in self._opened:  # last, since fanotify also says who opened it
            if path not in self._reported:
                self._sink(FileTouched("environ", path))
        self._opened.clear()
        return True

    def _path_of(self, fd: int) -> str:
        try:
            return _text(os.readlink(f"self/fd/{fd}".encode(), dir_fd=self._proc)).removesuffix(" (deleted)")
        except OSError:
            return f"(inode {os.fstat(fd).st_ino}, whose path is too long)"

    def _report_file(self, path: str, kind: int, pid: int) -> None:
        if len(self._reported) >= MAX_REMEMBERED:
            self._reported.clear()
        if kind & linux.FAN_CLOSE_WRITE:
            if path not in self._reported:
                self._sink(FileTouched("written", self._mask(path), *self._programs.get(pid, ())))
        elif (is_environ := _ENVIRON.fullmatch(path)) or not path.startswith("/proc/"):
            process = self._identify(pid) or self._programs.get(pid)
            self._sink(FileTouched("environ" if is_environ else "decoy", path, *process or (None, None)))
        else:
            return
        self._reported.add(path)


def _arguments(memory: kernel.Memory, vector: int) -> tuple[list[bytes], bool]:
    """And whether they go on beyond these."""
    arguments, room = [], MAX_ARGUMENT_BYTES
    for pointer in memory.pointers(vector):
        arguments.append(argument := memory.text(pointer, room))
        if (room := room - len(argument) - 1) < 0:
            return arguments, True
    return arguments, False


def _is_absent(path: bytes) -> bool:
    """True only if that is certain: a path through /proc/self leads nowhere from outside the jail's processes."""
    if os.access(path, os.F_OK, effective_ids=True, follow_symlinks=False):
        return False
    while True:
        try:
            os.lstat(path)
        except FileNotFoundError:
            path = os.path.dirname(path)
        except OSError:
            return False
        else:
            return os.path.isdir(path)


def _read(path: str, directory: int | None = None) -> bytes:
    fd = os.open(path, os.O_RDONLY, dir_fd=directory)
    try:
        return os.read(fd, 4096)
    finally:
        os.close(fd)


def _text(raw: bytes) -> str:
    return raw.decode(errors="backslashreplace")
