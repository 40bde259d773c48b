"""A Docker engine of the lab's own, and images made from this machine's programs."""

import glob
import os
import re
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def engine(directory: Path) -> Iterator[None]:
    """It listens at the usual path, which in the lab is the lab's."""
    cgroup = f"lab-docker-{os.urandom(4).hex()}"
    if os.path.isdir("/etc/docker"):  # the machine's settings are not the lab's, and the engine writes there
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/etc/docker"], check=True)
    options = ["--iptables=false", f"--data-root={directory}", "--exec-opt=native.cgroupdriver=cgroupfs"]
    litter = [] if os.path.exists("/opt/containerd") else [f"/opt/containerd/{name}" for name in ("bin", "lib", "")]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(["dockerd", *options, f"--cgroup-parent={cgroup}"], **quiet)
    try:
        deadline = time.monotonic() + 60
        while subprocess.run(["docker", "info"], check=False, **quiet).returncode:
            if time.monotonic() > deadline or process.poll() is not None:
                raise RuntimeError("dockerd did not start")
            time.sleep(0.1)
        yield
    finally:
        process.terminate()
        process.wait()
        for path in (*litter, *glob.glob(f"/sys/fs/cgroup/**/{cgroup}", recursive=True)):
            with suppress(OSError):
                os.rmdir(path)


def make_image(name: str, programs: list[str], files: dict[str, str | Path] | None = None, *changes: str) -> None:
    """It holds the programs with their libraries, and each of `files` at its key. `changes` are Dockerfile lines."""
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    paths = {path: path for path in (*programs, *re.findall(r"(/\S+) \(", listing))} | (files or {})
    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(file.name, "w", dereference=True) as archive:
            for at, source in paths.items():
                archive.add(source, at)
        command = ["docker", "import", *(f"--change={line}" for line in changes), file.name, name]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
