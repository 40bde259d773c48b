"""`sandboxd doctor`: what is tried, and the fix for each failure."""

import os
import re
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from sandboxd.cli.client import Daemon
from sandboxd.cli.deadline import deadline
from sandboxd.errors import Refusal, explain, own_path
from sandboxd.jail import trials
from sandboxd.policy.operator_file import read_operator
from sandboxd.processes.uids import RESERVED
from sandboxd.runs.disk import DiskWatch
from sandboxd.runs.state import claim_daemon_directory, open_state, remove_tree

_LEAST_KERNEL = (6, 1)
_PRIVILEGES = (
    "The daemon needs root with all capabilities. With Docker use --privileged; in Kubernetes, privileged: true in a "
    "namespace whose Pod Security level is `privileged`. A restricted pod cannot run it; use a VM runner."
)
_VOLUME = "on a local filesystem such as ext4, xfs or btrfs, not NFS or overlayfs; in a container, on a volume"
_IS_DENIAL = re.compile("not permitted|Permission denied").search


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "skip", "FAIL"]
    name: str
    detail: str = ""
    fixes: tuple[str, ...] = ()

    def lines(self) -> list[str]:
        wrap = partial(textwrap.wrap, width=110, break_on_hyphens=False, break_long_words=False)
        fixes = (wrap(fix, initial_indent="      fix: ", subsequent_indent=" " * 11) for fix in self.fixes)
        head = f"{self.verdict:<5} {self.name}" + (f": {self.detail}" if self.detail else "")
        return [head, *(line for fix in fixes for line in fix)]


def examine(state_dir: str, config: str) -> Iterator[Finding]:
    yield _try("kernel", _kernel, "Boot Linux {}.{} or newer.".format(*_LEAST_KERNEL))
    if os.geteuid() == 0:
        yield from _as_root(state_dir, config)
    else:
        yield Finding("skip", "kernel features, state directory and operator's file", f"try `sudo {own_path()} doctor`")
    yield _mitmproxy()
    # A private daemon reads these.
    os.environ.update(SANDBOXD_STATE_DIR=state_dir, SANDBOXD_CONFIG=config)
    yield (daemon := _try("daemon", _daemon, "If it is installed, see `systemctl status sandboxd`.", _PRIVILEGES))
    if daemon.verdict == "ok":
        yield _try("a whole run", _run, "Mend what failed above, or else what the message names.")
    else:
        yield Finding("skip", "a whole run", "it needs the daemon")


def _as_root(state_dir: str, config: str) -> Iterator[Finding]:
    yield _trial("namespaces", trials.namespaces, "No user.max_*_namespaces sysctl may be 0.")
    yield _trial("a fresh /proc", trials.fresh_proc, "A container must not mask /proc or /sys, or forbid mknod.")
    yield _trial("nftables tproxy", trials.tproxy, "On the host: sudo modprobe nft_tproxy")
    yield _trial("cgroups", trials.limits, "Mount /sys/fs/cgroup writable, with the memory and pids controllers.")
    yield _trial(
        "seccomp with user notification",
        trials.seccomp,
        "Install libseccomp2, 2.5 or newer. No container runtime or jail above may take the notifications itself.",
    )
    yield _trial(
        "reading programs' arguments",
        trials.arguments,
        "The auditor needs CAP_SYS_PTRACE, and the sysctl kernel.yama.ptrace_scope below 3, which takes a reboot.",
    )
    yield _trial(
        "fanotify",
        trials.fanotify,
        "It needs CONFIG_FANOTIFY and CONFIG_INOTIFY_USER, and a container with no user namespace.",
    )
    yield _trial(
        "uid range",
        trials.uids,
        f"Leave the ids {RESERVED[0]} to {RESERVED[-1]} unused. A rootless container, or hostUsers: false, lacks them.",
    )
    yield (found := _try("operator's file", partial(_operator, config), "Correct it; see docs/operator.md."))
    if found.verdict == "ok" and (url := read_operator(config).settings.store.url):
        yield _try("shared store", partial(_store, url), "Check the server and `store`; see docs/fleet.md.")
    yield (found := _try("state directory", partial(open_state, state_dir), "Or choose another with --state-dir."))
    if found.verdict != "ok":
        return
    state = found.detail
    yield _try("disk", partial(_disk, state), "Free some space, or shorten `retention` in the operator's file.")
    move_state = f"The kernel needs overlayfs, and {state} must be {_VOLUME}."
    yield _trial("overlayfs", trials.overlay, move_state, state)
    yield _trial("idmapped state directory", lambda scratch: trials.idmap(scratch, state), move_state, state)
    yield _trial("idmapped workspace", lambda scratch: trials.idmap(scratch, os.getcwd()), f"Work {_VOLUME}.", state)


def _try(name: str, check: Callable[[], str | None], *fixes: str) -> Finding:
    try:
        return Finding("ok", name, check() or "")
    except (Refusal, OSError) as error:
        return Finding("FAIL", name, explain(error), fixes)


def _trial(name: str, trial: Callable[..., None], fix: str, state: str | None = None) -> Finding:
    """With a `state`, the trial is given a scratch directory there."""

    def check() -> None:
        if state is None:
            return trials.apart(trial)
        with _scratch(state) as scratch:
            return trials.apart(partial(trial, scratch))

    found = _try(name, check, fix)
    return found._replace(fixes=(*_who_denies(), fix)) if _IS_DENIAL(found.detail) else found


@contextmanager
def _scratch(state: str) -> Iterator[str]:
    """As a daemon's, so that it is reclaimed if this process is killed."""
    directory, lock = claim_daemon_directory(state)
    try:
        yield directory
    finally:
        remove_tree(directory)
        os.close(lock)


def _who_denies() -> Iterator[str]:
    yield _PRIVILEGES
    with suppress(OSError):
        if (profile := Path("/proc/self/attr/apparmor/current").read_text().strip()).endswith("(enforce)"):
            yield (
                f"AppArmor confines this process as {profile}. With Docker add --security-opt apparmor=unconfined; "
                "in Kubernetes, appArmorProfile: {type: Unconfined}."
            )
    if "\nSeccomp:\t2" in Path("/proc/self/status").read_text():
        yield "A system call filter confines this process. With Docker add --security-opt seccomp=unconfined."


def _kernel() -> str:
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _LEAST_KERNEL:
        raise Refusal(f"Linux {release} is too old")
    return f"Linux {release}"


def _operator(config: str) -> str:
    return next(iter(read_operator(config).files), "there is none")


def _store(url: str) -> str:
    from sandboxd.store.database import Database

    with closing(Database(url)) as database, database.transaction():
        return database.name


def _disk(state: str) -> str:
    DiskWatch(state).check_room()
    disk = os.statvfs(state)
    return f"{disk.f_bavail * disk.f_frsize / (1 << 30):.1f}G free"


def _mitmproxy() -> Finding:
    def load() -> None:
        import_module("firewall.inspection.session")

    if not find_spec("mitmproxy"):
        fix = "Install sandboxd with Python 3.12 or newer: sudo make install PYTHON=/usr/bin/python3.12"
        return Finding("warn", "mitmproxy", "it is missing, so --allow-urls and --credential are refused", (fix,))
    return _trial("mitmproxy", load, "Install sandboxd again.")


@deadline(trials.SECONDS)
def _daemon() -> str:
    with closing(Daemon()) as daemon:
        version = daemon.call("GET", "/v1/openapi.json")["info"]["version"]
        return "none answers, so each command starts its own" if daemon.is_private else f"version {version}"


@deadline(trials.SECONDS)
def _run() -> None:
    """In a new directory within the current one, which is where workspaces are likely to lie."""
    place = "." if os.access(".", os.W_OK | os.X_OK) else "/var/tmp"
    with tempfile.TemporaryDirectory(prefix=".sandboxd-doctor-", dir=place) as workspace:
        command = [own_path(), "run", "--", "sh", "-c", "echo well > proof"]
        done = subprocess.run(command, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            said = " ".join(line.removeprefix("sandboxd: ") for line in os.fsdecode(done.stderr).splitlines())
            raise Refusal(said or f"it ended with status {done.returncode}")
        if not Path(workspace, "proof").exists():
            raise Refusal(f"its change did not arrive; the daemon must see {workspace} at the same path")
