"""Tries each thing that a jail needs of the kernel, with the builder's own code. For `sandboxd doctor`, as root.

A trial raises if it fails. It changes the process that runs it, so each gets a fork of its own.
"""

import ctypes
import errno
import os
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandboxd import linux
from sandboxd.audit import kernel
from sandboxd.errors import Refusal, explain
from sandboxd.jail import blueprint, cgroups, mounts, network
from sandboxd.jail.protocol import Blueprint
from sandboxd.jail.steps import Bind, Overlay, Owner, Step
from sandboxd.processes.privileges import User, become, become_keeping
from sandboxd.processes.uids import RESERVED, Uid

SECONDS = 60
_LANDMARK = ctypes.create_string_buffer(b"at one address in every fork")
_DOCUMENTATION_ADDRESS = "192.0.2.1"  # dialled only in a namespace that has nothing but a loopback


def apart(trial: Callable[[], None]) -> None:
    """Runs it in a fork, and raises a Refusal with whatever went wrong there."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            signal.alarm(SECONDS)
            trial()
        except BaseException as error:
            os.write(writing, os.fsencode(explain(error)))
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        said = os.fsdecode(pipe.read())
    if (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) or said:
        raise Refusal(said or f"the trial was killed by signal {-status}")


def namespaces() -> None:
    os.close(linux.user_namespace([(0, 0, 1)], [(0, 0, 1)]))
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP)
    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWPID)
    linux.make_mounts_private()


def fresh_proc() -> None:
    def mount() -> None:
        mounts.kernel_filesystems({})

    linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWNET | linux.CLONE_NEWPID)
    apart(mount)


def overlay(scratch: str) -> None:
    os.makedirs(f"{scratch}/lower/directory")
    _enter(scratch, Overlay("/", "a trial", f"{scratch}/lower", layer="layer"))
    os.rename("/directory", "/renamed")


def idmap(scratch: str, directory: str) -> None:
    status = os.stat(directory)
    _enter(scratch, Bind("/", "a trial", directory, True, owner=Owner(status.st_uid, status.st_gid)))
    if os.stat("/").st_uid != RESERVED[0]:
        raise Refusal(f"the owner of {directory} was not mapped")


def _enter(scratch: str, root: Step) -> None:
    os.mkdir(f"{scratch}/bench")
    mounts.Assembly(scratch, RESERVED[0], User(0, 0)).enter([root])


def tproxy() -> None:
    linux.unshare(linux.CLONE_NEWNET)
    messages = blueprint.route_messages(), blueprint.nftables_messages()
    listeners = network.set_up(Blueprint(*messages, b"", [], b"", b"", {}))
    try:
        socket.create_connection((_DOCUMENTATION_ADDRESS, 443), timeout=5).close()
    except OSError:
        raise Refusal("a connection was not handed to the firewall's socket") from None
    finally:
        for listener in listeners:
            listener.close()


def limits() -> None:
    def join() -> None:
        for directory in directories:
            linux.write_setting(f"{directory}/cgroup.procs", 0)

    cgroup = cgroups.Cgroup(cgroups.find_parents(), os.urandom(6).hex())
    try:
        directories = cgroup.create()
        cgroup.limit(256 << 20, 8, None)
        apart(join)
        cgroup.peak_memory()
    finally:
        cgroup.remove()


def seccomp() -> None:
    """Loads a jail's filter, and answers a system call in the kernel's place."""
    try:
        program = blueprint.jail_filter(writes_directly=False, is_veiled=False).program()
    except RuntimeError as error:
        raise Refusal(str(error)) from None

    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    listener = kernel.Listener(linux.load_seccomp(program, notifies=True))
    call = ThreadPoolExecutor().submit(lambda: linux.libc.setns(-1, 0) and ctypes.get_errno())
    if not (notice := listener.receive()) or not listener.answer(notice, errno.EDOM) or call.result() != errno.EDOM:
        raise Refusal("a system call did not get its answer")


def arguments() -> None:
    """Reads another user's memory, as an auditor does."""
    parent, number = os.getppid(), RESERVED[0]
    become_keeping(User(number, number), number, linux.CAP_SYS_PTRACE)
    if kernel.Memory(parent).text(ctypes.addressof(_LANDMARK), len(_LANDMARK)) != _LANDMARK.value:
        raise Refusal("another process's memory was misread")


def fanotify() -> None:
    linux.unshare(linux.CLONE_NEWNS)
    linux.make_mounts_private()
    linux.attach_mount(linux.new_filesystem("proc", 0), os.open("/proc", os.O_PATH))
    linux.watch(fd := linux.new_fanotify(), "/proc", linux.FAN_OPEN, whole_mount=True)
    Path("/proc/self/environ").read_bytes()
    if not kernel.fanotify_events(fd):
        raise Refusal("a read of /proc was not reported")
    kernel.OpenWatches()


def uids() -> None:
    for number in (RESERVED[0], RESERVED[-1], Uid().number):
        try:
            apart(lambda: become(User(number, number)))  # noqa: B023  it is called at once
        except Refusal as refusal:
            raise Refusal(f"cannot become uid {number}: {refusal}") from None
