"""Starts a daemon: `sandboxd serve`, or as a module the private one of a single command."""

import os
import resource
import socket
import sys
from collections.abc import Iterable
from contextlib import ExitStack

from sandboxd import linux
from sandboxd.api import sockets, succession, systemd
from sandboxd.api.setup import Setup
from sandboxd.errors import EXIT_FAILED, Refusal, explain, own_path
from sandboxd.jail import cgroups
from sandboxd.runs.parents import Parents
from sandboxd.runs.state import open_state, remove_tree


def serve_publicly(path: str, state_dir: str, config: str, metrics: str, patience: float) -> None:
    """Sockets that systemd or an older daemon passes take the place of `path` and `metrics`."""
    if os.geteuid() != 0:
        raise Refusal(f"the daemon builds jails, which needs root: run `sudo {own_path()} serve`")
    passed = succession.handed_descriptors() or systemd.passed_descriptors()
    if passed and "api" not in passed:
        raise Refusal("systemd passed no socket named api; give the socket's unit FileDescriptorName=api")
    for fd in passed.values():
        os.set_inheritable(fd, False)
    predecessor = succession.Predecessor(passed["predecessor"], passed["channel"]) if "channel" in passed else None
    with ExitStack() as undo:
        try:
            watched = own = None
            if "metrics" in passed:
                watched = socket.socket(fileno=passed["metrics"])
            elif metrics:
                watched = sockets.listen_for_scrapes(metrics)
            if passed:
                own = sockets.listen_beside(listener := socket.socket(fileno=passed["api"]))
            else:
                listener = sockets.listen(os.path.abspath(path))
            undo.callback(sockets.remove, (own or listener).getsockname())
            _run(Setup(listener, config, watched, patience, own, predecessor), state_dir, ("jail", "llm"))
        except Exception as error:
            if predecessor:
                predecessor.report(error)
            raise


def _run(setup: Setup, state_dir: str, needs: Iterable[str]) -> None:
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
    from sandboxd.policy.operator_file import read_operator

    try:
        uvloop.run(serve(setup, parents, cgroup_parents, read_operator(setup.config)))
    except Refusal:
        parents.stop()
        remove_tree(parents.directory)
        raise
    remove_tree(parents.directory)


def _serve_privately(state_dir: str, config: str, *needs: str) -> None:
    """Standard input is the listening socket. Standard output is a socket to the client, for a last word."""
    try:
        _run(Setup(socket.socket(fileno=os.dup(0)), config, lifeline=1), state_dir, needs)
    except (Refusal, OSError) as error:
        os.write(1, os.fsencode(explain(error)))
        os._exit(EXIT_FAILED)
    os._exit(0)


if __name__ == "__main__":
    _serve_privately(*sys.argv[1:])
