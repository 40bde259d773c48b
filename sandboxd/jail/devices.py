"""The host's devices that a jail gets: those that the caller names and may use, and the operator allows."""

import glob
import os
import stat
from collections.abc import Iterator
from pathlib import PurePath

from sandboxd.errors import Refusal
from sandboxd.jail.site import AllowedPaths
from sandboxd.jail.steps import Device
from sandboxd.paths import is_within

_THE_JAILS_OWN = "null zero full random urandom tty ptmx pts shm fd stdin stdout stderr".split()


def devices(patterns: list[str], allowed: AllowedPaths | None) -> list[Device]:
    return sorted({device for pattern in patterns for device in _matching(pattern, allowed)}, key=lambda each: each.at)


def _matching(pattern: str, allowed: AllowedPaths | None) -> Iterator[Device]:
    paths = [path for path in glob.glob(pattern) if not os.path.isdir(path)]
    if not paths:
        hint = f"; for a directory's, write {pattern}/*" if os.path.isdir(pattern) else ""
        raise Refusal(f"--device {pattern} matches no device{hint}")
    for path in paths:
        real = os.path.realpath(path)
        if any(is_within(each, f"/dev/{name}") for each in (path, real) for name in _THE_JAILS_OWN):
            raise Refusal(f"--device {path} cannot be granted: a jail has its own")
        if allowed and not any(PurePath(real).match(each) for each in allowed.entries):
            raise allowed.refusal(f"--device {real}")
        if not allowed:
            raise Refusal(f"--device {path} is not allowed; the operator can list {real} under `ceiling.devices`")
        if not os.access(real, os.R_OK | os.W_OK) or not stat.S_ISCHR((status := os.stat(real)).st_mode):
            raise Refusal(f"--device {path} is not a character device that you may read and write")
        yield Device(path, "--device", status.st_rdev)
