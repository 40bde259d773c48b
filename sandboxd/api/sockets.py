"""The sockets that a daemon listens on."""

import glob
import grp
import os
import socket
import stat
from contextlib import suppress

from sandboxd.api import GROUP
from sandboxd.errors import Refusal
from sandboxd.processes.uids import RUNTIME_DIR


def listen_for_scrapes(address: str) -> socket.socket:
    return listen_on_port(address, "--metrics")


def listen_on_port(address: str, what: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or "expected HOST:PORT"
        raise Refusal(f"cannot serve {what} on {address}: {cause}") from None


def listen(path: str) -> socket.socket:
    """For root and the group."""
    listener = socket.socket(socket.AF_UNIX)
    os.umask(0o022)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise Refusal(f"{path} is not a socket; remove it, or choose another --socket")
            if _answers(path):
                raise Refusal(f"a daemon is already listening on {path}")
            os.unlink(path)
        os.umask(0o117)
        listener.bind(path)
        with suppress(KeyError):
            os.chown(path, 0, grp.getgrnam(GROUP).gr_gid, follow_symlinks=False)
        listener.listen(1024)
    except OSError as error:
        raise Refusal(f"cannot listen on {path}: {error.strerror or error}") from None
    return listener


def listen_beside(shared: socket.socket) -> socket.socket:
    """A socket for the same users, which stays this daemon's when another takes over the shared one."""
    for path in glob.glob(f"{RUNTIME_DIR}/daemon-*.sock"):
        if not _answers(path):
            remove(path)
    model = os.stat(shared.getsockname())
    listener = listen(path := f"{RUNTIME_DIR}/daemon-{os.urandom(4).hex()}.sock")
    os.chown(path, model.st_uid, model.st_gid)
    os.chmod(path, stat.S_IMODE(model.st_mode))
    return listener


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _answers(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0
