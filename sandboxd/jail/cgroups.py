"""A jail's bounds on memory, processes and CPU, and its freezer, under cgroup version 1 or 2."""

import errno
import os
import signal
from contextlib import suppress
from functools import cache

from sandboxd.errors import Refusal, explain
from sandboxd.jail.mount_table import read_mounts
from sandboxd.linux import write_setting
from sandboxd.paths import ancestors, is_within, rebase

CONTROLLERS = ("memory", "pids", "cpu")
CONTAINERS_GROUP = "container"  # in a scratch space: a link to the group of the container that it was lent to
_CPU_PERIOD = 100_000
_DAEMONS_LEAF, _JAILS_LEAF = "sandboxd", "jail"

Parents = dict[str, str]  # for each controller, the directory under which jails' groups are made


def find_parents() -> Parents:
    """Under the daemon's own cgroup wherever the kernel allows it."""
    own = _groups_of("self")
    parents: Parents = {}
    unified = None
    for mount in read_mounts():
        if mount.kind == "cgroup":
            for name in {*CONTROLLERS, "freezer"} & set(mount.options.split(",")):
                if is_within(own[name], mount.root):
                    parents[name] = rebase(own[name], mount.root, mount.at)
        elif mount.kind == "cgroup2" and is_within(own[""], mount.root):
            unified = rebase(own[""], mount.root, mount.at), mount.at
    if not parents.keys() & CONTROLLERS and unified:
        parents = _delegate(*unified)
    if "memory" not in parents or "pids" not in parents:
        raise Refusal(
            "cannot bound a jail: no writable cgroup has the memory and pids controllers; under systemd set "
            "Delegate=yes, and in a container mount /sys/fs/cgroup writable and start sandboxd in a cgroup of its own"
        )
    return parents


def _groups_of(process: int | str) -> dict[str, str]:
    with open(f"/proc/{process}/cgroup") as table:
        lines = [line.rstrip("\n").split(":", 2) for line in table]
    return {name: path for _, names, path in lines for name in names.split(",")}  # version 2 has no name


def _delegate(own: str, top: str) -> Parents:
    """In version 2, a group that holds processes cannot hand controllers down, unless it is the root."""
    with suppress(OSError):
        is_root = not os.path.exists(f"{own}/cgroup.type")
        is_alone = _words(f"{own}/cgroup.procs") == [str(os.getpid())]
        if is_alone and not is_root and os.path.basename(own) != _DAEMONS_LEAF:
            os.makedirs(f"{own}/{_DAEMONS_LEAF}", exist_ok=True)
            write_setting(f"{own}/{_DAEMONS_LEAF}/cgroup.procs", 0)
    for directory in (own, *(above for above in ancestors(own) if is_within(above, top))):
        with suppress(OSError):
            _hand_down(directory)
            return dict.fromkeys(CONTROLLERS, directory)
    return {}


def _hand_down(directory: str, controllers: str = "+memory +pids") -> None:
    write_setting(f"{directory}/cgroup.subtree_control", controllers)


def _words(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


@cache
def tcp_pool_bytes() -> int:
    """The last figure of `tcp_mem`, at which the kernel refuses buffers to every socket on the machine."""
    try:
        pages = int(_words("/proc/sys/net/ipv4/tcp_mem")[2])
    except FileNotFoundError:  # only the first network namespace shows it, so this is its default
        pages = os.sysconf("SC_PHYS_PAGES") * 3 // 32
    return pages * os.sysconf("SC_PAGE_SIZE")


class Freezable:
    """A group whose processes can be stopped, and killed, all at once."""

    def __init__(self, directory: str) -> None:
        self._freezer: str | None = directory
        self._is_v2 = os.path.exists(f"{directory}/cgroup.freeze")

    @property
    def exists(self) -> bool:
        return os.path.exists(str(self._freezer))

    def make_freezable(self) -> None:
        """It already is."""

    def freeze(self) -> bool:
        """True once none of its processes runs."""
        try:
            self._set_frozen(True)
            words = _words(f"{self._freezer}/{'cgroup.events' if self._is_v2 else 'freezer.state'}")
        except FileNotFoundError:
            return not self.exists
        return words[words.index("frozen") + 1] == "1" if self._is_v2 else words == ["FROZEN"]

    def thaw(self) -> None:
        with suppress(OSError):
            self._set_frozen(False)

    def kill_and_thaw(self) -> None:
        """Killing init is not enough: the rest would run until it had gone."""
        with suppress(OSError):
            if self._is_v2:
                write_setting(f"{self._freezer}/cgroup.kill", 1)
            else:
                for pid in _words(f"{self._freezer}/cgroup.procs"):
                    with suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
        self.thaw()

    def _set_frozen(self, is_frozen: bool) -> None:
        name, states = ("cgroup.freeze", "01") if self._is_v2 else ("freezer.state", ("THAWED", "FROZEN"))
        write_setting(f"{self._freezer}/{name}", states[is_frozen])


def freezer_of(pid: int) -> str | None:
    """The group that freezes this process and no other, if it has one."""
    with suppress(OSError, KeyError):
        own = _groups_of(pid)
        kind, name = ("cgroup", "freezer") if "freezer" in own else ("cgroup2", "")
        for mount in read_mounts():
            if mount.kind == kind and name in ("", *mount.options.split(",")) and is_within(own[name], mount.root):
                directory = rebase(own[name], mount.root, mount.at)
                is_leaf = next(os.walk(directory), ("", [], []))[1] == []
                return directory if is_leaf and _words(f"{directory}/cgroup.procs") == [str(pid)] else None
    return None


class Cgroup(Freezable):
    """In version 2 the jail's group lies inside a holder, which does nothing but hand controllers down to it.

    On a reload, systemd turns off the controllers that its own units do not need, and the limits go with them.
    The kernel refuses that while a group below is handing them down.
    """

    def __init__(self, parents: Parents, name: str) -> None:
        self._of = {controller: f"{parent}/sandboxd-{name}" for controller, parent in parents.items()}
        self._is_v2 = self._of["memory"] == self._of["pids"] and os.path.exists(
            f"{parents['memory']}/cgroup.controllers"
        )
        self._holder = self._of["memory"] if self._is_v2 else None
        if self._holder:
            self._of = dict.fromkeys(parents, f"{self._holder}/{_JAILS_LEAF}")
        # In version 1 it is a group apart, which only the jails that need it join.
        self._freezer = self._of["memory"] if self._is_v2 else self._of.pop("freezer", None)

    def create(self) -> dict[str, str]:
        """Returns each directory, with where the jail sees it."""
        try:
            if self._holder:
                _hand_down(os.path.dirname(self._holder))  # again, since nothing kept them on between jails
                os.mkdir(self._holder, 0o755)
                _hand_down(self._holder)
            for directory in set(self._of.values()):
                os.mkdir(directory, 0o755)
                os.chmod(directory, 0o755)
        except OSError as error:
            raise Refusal(f"cannot make a cgroup: {explain(error)}; /sys/fs/cgroup must be writable") from None
        self._limit_tcp(tcp_pool_bytes() // 4)  # the first limit turns the counting on, which is slow
        return {path: "/sys/fs/cgroup" + ("" if self._is_v2 else f"/{name}") for name, path in self._of.items()}

    def limit(self, memory: int, pids: int, cpus: float | None) -> None:
        self._set("pids", "max", pids + 1)  # init is not the command's to pay for
        self._set("memory", "max" if self._is_v2 else "limit_in_bytes", memory)
        if memory < tcp_pool_bytes() // 4:
            self._limit_tcp(memory)
        try:
            self._set("memory", *(("swap.max", 0) if self._is_v2 else ("memsw.limit_in_bytes", memory)))
        except FileNotFoundError:  # this kernel does not count swap
            if not self._is_v2:
                self._set("memory", "swappiness", 0)
        if cpus is None:
            return
        quota = round(cpus * _CPU_PERIOD)
        # Enabled only now, because it changes how the kernel shares time among our neighbours.
        for above in reversed(list(ancestors(self._of["cpu"]))) if self._is_v2 else ():
            with suppress(OSError):
                _hand_down(above, "+cpu")
        try:
            self._set("cpu", *(("max", f"{quota} {_CPU_PERIOD}") if self._is_v2 else ("cfs_quota_us", quota)))
        except (KeyError, OSError):
            raise Refusal(
                f"--cpus {cpus:g} cannot be enforced: sandboxd's own cgroup has less, or no cpu controller"
            ) from None

    def _limit_tcp(self, most: int) -> None:
        """Version 1 keeps TCP buffers apart from the rest of memory."""
        if not self._is_v2:
            with suppress(FileNotFoundError):  # it is deprecated, and runs/buffers.py does not need it
                self._set("memory", "kmem.tcp.limit_in_bytes", most)

    def limits_hit(self) -> list[str]:
        counters = {"memory": ("events" if self._is_v2 else "oom_control", "oom_kill"), "pids": ("events", "max")}
        hit = []
        for controller, (name, counter) in counters.items():
            words = _words(f"{self._of[controller]}/{controller}.{name}")
            if words[words.index(counter) + 1] != "0":
                hit.append(controller)
        return hit

    def peak_memory(self) -> int:
        return int(_words(f"{self._of['memory']}/memory.{'peak' if self._is_v2 else 'max_usage_in_bytes'}")[0])

    def processes(self) -> list[int]:
        return [*map(int, _words(f"{self._of['pids']}/cgroup.procs"))]

    @property
    def directories(self) -> list[str]:
        return sorted(set(self._of.values()))

    @property
    def exists(self) -> bool:
        return os.path.exists(self._of["memory"])

    def make_freezable(self) -> None:
        """While init is its only process. Blocks."""
        if not self._freezer:
            raise Refusal("enclaves need the cgroup freezer; mount /sys/fs/cgroup/freezer writable")
        if not self._is_v2:
            os.makedirs(self._freezer, 0o755, exist_ok=True)
            for pid in self.processes():
                write_setting(f"{self._freezer}/cgroup.procs", pid)

    def remove(self) -> bool:
        """False while the kernel still counts a process in it."""
        for directory in filter(None, (self._freezer, *([self._holder] if self._holder else self._of.values()))):
            try:
                os.rmdir(directory)
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
        return True

    def _set(self, controller: str, name: str, value: object) -> None:
        write_setting(f"{self._of[controller]}/{controller}.{name}", value)
