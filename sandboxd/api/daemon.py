"""Starts a daemon: `sandboxd serve`, or as a module the private one of a single command."""

import grp
import os
import resource
import socket
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress

from sandboxd import linux
from sandboxd.api import GROUP
from sandboxd.errors import EXIT_FAILED, Refusal, explain, own_path
from sandboxd.jail import cgroups
from sandboxd.runs.parents import Parents
from sandboxd.runs.state import open_state, remove_tree


def serve_publicly(path: str, state_dir: str, config: str, metrics: str) -> None:
    if os.geteuid() != 0:
        raise Refusal(f"the daemon builds jails, which needs root: run `sudo {own_path()} serve`")
    path = os.path.abspath(path)
    watched = _listen_for_scrapes(metrics) if metrics else None
    listener = _listen(path)
    try:
        _run(listener, state_dir, config, ("jail", "llm"), None, watched)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _listen_for_scrapes(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        return socket.create_server((host.strip("[]") or "127.0.0.1", int(port)), family=family)
    except (OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or "expected HOST:PORT"
        raise Refusal(f"cannot serve --metrics on {address}: {cause}") from None


def _listen(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    os.umask(0o022)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
            if not stat.S_ISSOCK(os.lstat(path).st_mode):
                raise Refusal(f"{path} is not a socket; remove it, or choose another --socket")
            if probe.connect_ex(path) == 0:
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


def _run(
    listener: socket.socket,
    state_dir: str,
    config: str,
    needs: Iterable[str],
    lifeline: int | None,
    metrics: socket.socket | None = None,
) -> None:
    os.umask(0o022)
    linux.prctl(linux.PR_SET_NAME, b"sandboxd")
    linux.prctl(linux.PR_SET_DUMPABLE, 0)  # keys pass through on their way to a proxy
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    cgroup_parents = cgroups.find_parents() if "jail" in needs else {}
    parents = Parents(open_state(state_dir))
    parents.warm(needs)

    # Imported only now, so that the parents load at the same time.
    import uvloop

    from sandboxd.api.server import serve
    from sandboxd.policy.operator import read_operator

    try:
        uvloop.run(serve(listener, parents, cgroup_parents, read_operator(config), lifeline, metrics))
    except Refusal:
        parents.stop()
        remove_tree(parents.directory)
        raise
    remove_tree(parents.directory)


def _serve_privately(state_dir: str, config: str, *needs: str) -> None:
    """Standard input is the listening socket. Standard output is a socket to the client, for a last word."""
    try:
        _run(socket.socket(fileno=os.dup(0)), state_dir, config, needs, lifeline=1)
    except (Refusal, OSError) as error:
        os.write(1, os.fsencode(explain(error)))
        os._exit(EXIT_FAILED)
    os._exit(0)


if __name__ == "__main__":
    _serve_privately(*sys.argv[1:])
