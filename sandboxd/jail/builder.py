"""The builder: the warm parent of every jail. It runs as root and is never told a secret.

Each child is born as process 1 of a new PID namespace, makes what needs no plan, and waits as a spare.
Its arguments are a command to run if the daemon dies, which inherits the jails.
"""

import os
import resource
import socket
import sys

from sandboxd import linux
from sandboxd.jail import mounts, network
from sandboxd.jail.furnishing import furnish
from sandboxd.jail.init import supervise
from sandboxd.jail.protocol import HOSTNAME, Furnish, Launch, Listen, Prepare
from sandboxd.jail.steps import Bind
from sandboxd.jail.watched import Watches
from sandboxd.processes.channel import Channel, Ready
from sandboxd.processes.privileges import User, become
from sandboxd.processes.warm import serve_forks

MAX_OPEN_FILES = 65536


def build(channel: Channel) -> None:
    os.setsid()
    os.umask(0)
    _close_all_but([channel.fileno()])  # frozen with the daemon's lock, it would keep the next one from thawing it
    prepare, (auditor,) = channel.receive(Prepare)
    # Joining a cgroup waits for the kernel's other CPUs, which is the best reason to keep spares.
    for directory in prepare.cgroups:
        linux.write_setting(f"{directory}/cgroup.procs", 0)
    linux.unshare(linux.CLONE_NEWNET | linux.CLONE_NEWIPC | linux.CLONE_NEWUTS | linux.CLONE_NEWCGROUP)
    socket.sethostname(HOSTNAME)
    kernel_filesystems = mounts.kernel_filesystems(prepare.cgroups)
    watches = Watches(auditor, prepare.uid)
    questions, asking = socket.socketpair(type=socket.SOCK_SEQPACKET)
    _hand_over(channel, [*network.set_up(prepare.blueprint), asking])

    launch, namespaces = channel.receive(Listen | Launch | Furnish)
    if isinstance(launch, Furnish):
        return _hand_over(channel, furnish(prepare, launch, *namespaces))
    if isinstance(launch, Listen):
        sidecar = network.listen_as_sidecar(prepare.blueprint, launch.sidecar)
        _hand_over(channel, sidecar + network.listen_on_localhost(launch.ports, launch.abstract))
        launch = channel.receive(Launch)[0]
    assembly = mounts.Assembly(prepare.scratch, prepare.uid, launch.caller, launch.copy, launch.scratch_in_memory)
    assembly.enter(launch.steps, kernel_filesystems, launch.veil)
    watches.set(launch)
    _confine(prepare, launch, watches, kept=sorted([channel.fileno(), questions.fileno(), auditor]))
    return supervise(channel, questions, watches.auditor, launch, assembly.omitted)


def _hand_over(channel: Channel, listeners: list[socket.socket]) -> None:
    channel.send(Ready(), [listener.fileno() for listener in listeners])
    for listener in listeners:
        listener.close()


def _confine(prepare: Prepare, launch: Launch, watches: Watches, kept: list[int]) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, MAX_OPEN_FILES), most_files))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the host's core handler would run as root
    most_bytes = resource.getrlimit(resource.RLIMIT_FSIZE)[1] % (1 << 64)  # no limit is -1
    resource.setrlimit(resource.RLIMIT_FSIZE, (min(most_bytes, launch.max_file_bytes),) * 2)
    linux.empty_bounding_set()
    become(User(prepare.uid, prepare.uid))
    linux.keep_capabilities()
    is_direct = any(isinstance(step, Bind) and step.writable for step in launch.steps)
    program = prepare.blueprint.jail_filters[is_direct + 2 * bool(launch.apparent_memory)]
    watches.hand_over(linux.load_seccomp(program, notifies=True))
    _close_all_but(kept)


def _close_all_but(kept: list[int]) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for below, above in zip([2, *kept], [*kept, most_files], strict=True):
        os.closerange(below + 1, above)


def _fork_as_init() -> int:
    with linux.closing(os.open("/proc/self/ns/pid", os.O_RDONLY)) as own:
        linux.unshare(linux.CLONE_NEWPID)
        pid = -1
        try:
            return (pid := os.fork())
        finally:
            if pid != 0:
                linux.enter_namespace(own)


def main() -> None:
    serve_forks("jail", build, _fork_as_init, then=sys.argv[1:])


if __name__ == "__main__":
    main()
