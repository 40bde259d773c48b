"""Covers what /proc and /sys say of the whole machine, by which one jail could watch another's work."""

import os
import stat
import time
from collections.abc import Iterator

from sandboxd.jail.host import names_in
from sandboxd.jail.steps import Cover, Patch, Step, Text

_WHY = "the machine's counters"
# The jail's own, or the same at all times. Whatever else a kernel has is covered.
_SHOWN = "cmdline filesystems mounts net self sys sysvipc thread-self version".split()
_COUNTING_SETTINGS = """
    fs/aio-nr fs/dentry-state fs/file-nr fs/inode-nr fs/inode-state fs/quota kernel/pty/nr kernel/random/entropy_avail
""".split()
_FREE = "MemTotal MemFree MemAvailable".split()
_UNUSED = "Buffers Cached SwapCached Active Inactive SwapTotal SwapFree Dirty Shmem Slab SReclaimable".split()


def veil(memory_bytes: int) -> list[Step]:
    """Programs that must read these find an idle machine."""
    with open("/proc/cpuinfo") as file:
        processors = "".join(line for line in file if "MHz" not in line)
    uptime, ticks = time.clock_gettime(time.CLOCK_BOOTTIME), " 0" * 10
    cpus = "".join(f"cpu{name}{ticks}\n" for name in (" ", *range(os.cpu_count() or 1)))
    kilobytes = dict.fromkeys(_FREE, memory_bytes >> 10) | dict.fromkeys(_UNUSED, 0)
    texts = {
        "/proc/cpuinfo": processors,
        "/proc/loadavg": "0.00 0.00 0.00 1/1 1\n",
        "/proc/meminfo": "".join(f"{name + ':':15} {amount:8} kB\n" for name, amount in kilobytes.items()),
        "/proc/stat": f"{cpus}intr 0\nctxt 0\nbtime {time.time() - uptime:.0f}\nprocesses 0\nprocs_running 1\n",
        "/proc/uptime": f"{uptime:.2f} 0.00\n",
    }
    return [*_cover(texts)]


def staged(steps: list[Step]) -> tuple[list[Step], dict[str, str]]:
    """For a container, whose /proc and /sys the engine makes: a step that holds each cover, and where each goes."""
    patches, targets = [], {}
    for number, step in enumerate(steps):
        targets[f"/proc/{number}"] = step.at
        if isinstance(step, Text):
            patches.append(Patch("file", str(number), step.text))
        elif isinstance(step, Cover):
            patches.append(Patch("directory", str(number)))
            patches += (Patch(each.kind, f"{number}/{each.path}", each.text) for each in step.patches)
    return [Cover("/proc", _WHY, patches)] if patches else [], targets


def _cover(texts: dict[str, str]) -> Iterator[Step]:
    paths = [path for path in names_in("/proc") if not (name := path[6:]).isdigit() and name not in _SHOWN]
    paths += (path for name in _COUNTING_SETTINGS if os.path.exists(path := f"/proc/sys/{name}"))
    paths += (
        path for top in ("/sys", "/sys/fs") for path in names_in(top) if path not in ("/sys/fs", "/sys/fs/cgroup")
    )
    for path in sorted(paths):
        if stat.S_ISDIR(mode := os.lstat(path).st_mode):
            yield Cover(path, _WHY, [*_processor_lists()] if path == "/sys/devices" else [])
        elif not stat.S_ISLNK(mode):
            yield Text(path, _WHY, texts.get(path, ""))


def _processor_lists() -> Iterator[Patch]:
    for name in ("online", "possible", "present"):
        with open(f"/sys/devices/system/cpu/{name}") as file:
            yield Patch("file", f"system/cpu/{name}", file.read())
