"""The jail's first process, once it has no privileges: starts the command, passes signals on, and reaps."""

import errno
import fcntl
import os
import resource
import select
import signal
import socket
import termios
from contextlib import suppress

from msgspec.structs import replace

from sandboxd.audit import sysinfo
from sandboxd.errors import Refusal
from sandboxd.jail.protocol import Aside, Exited, Launch, Signal, Started, Stdio
from sandboxd.jail.sockets import answer_question
from sandboxd.processes.channel import Channel, Ready

_PIPE_BYTES = 1 << 18
_ALL_CHILDREN = 0x40000000
_EVERY_SIGNAL = [int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}]
# A terminal sends these to the whole foreground job.
_TO_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


def supervise(
    channel: Channel, questions: socket.socket, auditor: socket.socket, launch: Launch, omitted: dict[str, str]
) -> None:
    if not os.access(launch.workspace, os.R_OK | os.W_OK | os.X_OK):
        raise Refusal(f"the jail cannot write to the workspace {launch.workspace}; its owner must be able to")
    try:
        os.chdir(launch.cwd)
    except OSError as error:
        raise Refusal(f"cannot start in {launch.cwd}: {error.strerror}; --mount can show it") from None
    os.umask(launch.umask)
    near, far = _open_streams(launch.stdio)
    wakeup, notify = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if launch.is_held:
        channel.receive(Ready)
    channel.send(Started(list(far), omitted), list(far.values()))
    for fd in far.values():
        os.close(fd)
    try:
        command = _spawn(launch, near)
    except OSError as error:
        for fd in set(near):  # or a reader would wait for their end
            os.close(fd)
        return channel.send(_not_started(launch.command[0], error))
    # The terminal stays open here, or it would hang up while a command had only redirected its stdio.
    for fd in set(near) - {near[fd] for fd in launch.stdio.terminal}:
        os.close(fd)

    questions.setblocking(False)
    watched = [channel.fileno(), wakeup, questions.fileno(), *[auditor.fileno()] * bool(launch.apparent_memory)]
    while (status := _reap(command)) is None:
        ready = select.select(watched, [], [])[0]
        if questions.fileno() in ready and not answer_question(questions):
            watched.remove(questions.fileno())
        if auditor.fileno() in ready and not sysinfo.fill(auditor, launch.apparent_memory):
            watched.remove(auditor.fileno())
        if wakeup in ready:
            os.read(wakeup, 4096)
        if channel.fileno() in ready:
            _obey(*channel.receive(Signal | Aside), command, launch)
    questions.close()
    with suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-1, _ALL_CHILDREN)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return channel.send(Exited(status, None, round(used.ru_utime + used.ru_stime, 3), 512 * used.ru_oublock))


def _obey(order: Signal | Aside, pipes: list[int], command: int, launch: Launch) -> None:
    if isinstance(order, Signal):
        with suppress(ProcessLookupError):
            (os.killpg if order.number in _TO_THE_GROUP else os.kill)(command, order.number)
        return
    with suppress(OSError):  # its reader sees the pipes close with nothing said
        os.chdir(launch.workspace)
        _spawn(replace(launch, command=order.command, stdio=replace(launch.stdio, terminal=[])), pipes)
    for fd in pipes:
        os.close(fd)


def _reap(command: int) -> int | None:
    while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
        if reaped[0] == command:
            code = os.waitstatus_to_exitcode(reaped[1])
            return code if code >= 0 else 128 - code
    return None


def _open_streams(stdio: Stdio) -> tuple[list[int], dict[str, int]]:
    """The command's three descriptors, and their far ends. Made by the run's uid, so /dev/stdout opens."""
    near: list[int] = []
    far: dict[str, int] = {}
    if stdio.terminal:
        far["terminal"], terminal = os.openpty()
        termios.tcsetwinsize(terminal, (stdio.rows, stdio.columns))
        if 0 not in stdio.terminal:  # the caller's terminal is not raw then, and adds its own carriage returns
            settings = termios.tcgetattr(terminal)
            settings[1] &= ~termios.OPOST
            termios.tcsetattr(terminal, termios.TCSANOW, settings)
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if fd in stdio.terminal:
            near.append(terminal)
        elif fd == 0 and not stdio.has_stdin:
            near.append(os.open(os.devnull, os.O_RDONLY))
        elif fd == 2 and stdio.merge_stderr:
            near.append(near[1])
        else:
            reading, writing = os.pipe()
            fcntl.fcntl(reading, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            near.append(writing if fd else reading)
            far[name] = reading if fd else writing
    return near, far


def _spawn(launch: Launch, streams: list[int]) -> int:
    actions: list[tuple[object, ...]] = []
    if launch.stdio.terminal:  # a session's leader takes the first terminal that it opens as its own
        actions.append((os.POSIX_SPAWN_OPEN, 0, os.ttyname(streams[launch.stdio.terminal[0]]), os.O_RDWR, 0))
    actions += [(os.POSIX_SPAWN_DUP2, stream, fd) for fd, stream in enumerate(streams)]
    os.environ["PATH"] = launch.environment.get("PATH", os.defpath)  # where posix_spawnp looks

    def spawn(command: list[str]) -> int:
        return os.posix_spawnp(
            command[0],
            command,
            launch.environment,
            file_actions=actions,
            setsid=True,
            setsigmask=(),
            setsigdef=_EVERY_SIGNAL,
        )

    try:
        return spawn(launch.command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return spawn(["/bin/sh", "-c", 'exec "$0" "$@"', *launch.command])  # a script with no #! line


def _not_started(name: str, error: OSError) -> Exited:
    if error.errno != errno.ENOENT:
        return Exited(126, f"cannot run {name}: {error.strerror}")
    for path in [name] if "/" in name else (f"{directory}/{name}" for directory in os.get_exec_path()):
        if os.path.exists(path):
            return Exited(127, f"cannot run {path}: its interpreter is missing or hidden; --mount can show it")
        if os.path.islink(path):
            return Exited(127, f"cannot run {path}: it leads to {os.path.realpath(path)}; --mount can show that")
    return Exited(127, f"{name}: command not found (if it lies in a hidden place, add --mount DIRECTORY)")
