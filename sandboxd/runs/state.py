"""The state directory, which several daemons may share.

signing.key            signs the records
runs/UID/RUN/          the record, and any changes that wait to be applied
daemons/NAME/          locked for as long as that daemon or its builder lives
daemons/NAME/JAIL/     one jail's scratch space
"""

import fcntl
import os
import subprocess

from sandboxd.errors import Refusal, explain


def open_state(path: str) -> str:
    """Makes it if need be, and returns its real path."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        state = os.path.realpath(path)
        status = os.stat(state)
        if status.st_uid != 0 or status.st_mode & 0o022:
            raise Refusal(f"the state directory {state} must be root's, and writable by root alone")
        for name in ("runs", "daemons"):
            os.makedirs(f"{state}/{name}", 0o700, exist_ok=True)
    except OSError as error:
        raise Refusal(f"cannot use the state directory: {explain(error)}") from None
    return state


def try_lock(directory: str) -> int | None:
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


def claim_daemon_directory(state: str) -> tuple[str, int]:
    while True:  # another daemon's recovery may take it between the two steps
        os.mkdir(directory := f"{state}/daemons/{os.urandom(4).hex()}", 0o700)
        if (lock := try_lock(directory)) is not None and os.fstat(lock).st_nlink:
            return directory, lock


def remove_tree(path: str) -> None:
    """rm copes with any depth that a jail can make. Blocks."""
    subprocess.run(["rm", "-rf", "--", path], env={"PATH": os.defpath}, stderr=subprocess.DEVNULL, check=False)
