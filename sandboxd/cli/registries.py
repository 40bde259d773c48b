"""The caller's registries, learnt once and kept in their home, so that a start costs only a few stats."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress

from sandboxd.cli.progress import Progress
from sandboxd.paths import ancestors, is_within
from sandboxd.policy.registries import Runner

DIRECTORY = ".local/state/sandboxd"
FRESH_SECONDS = 86400
RETRY_SECONDS = 600  # after a mirror did not answer

Registry = dict[str, list[str]]


def writable_places(workspace: str, mounts: list[str]) -> list[str]:
    """Where a run could have left files: its writable mounts, its workspace, and the checkout that holds that."""
    home, workspace = (os.path.realpath(os.path.expanduser(path)) for path in ("~", workspace))
    checkouts = [workspace, *(above for above in ancestors(workspace) if os.path.exists(f"{above}/.git"))]
    sources = (os.path.expanduser(mount.partition(":")[0]) for mount in mounts if mount.endswith(":rw"))
    return [*(path for path in checkouts if not is_within(home, path)), *sources]  # no workspace holds a home


def registries(families: Iterable[str], untrusted: list[str], refresh: bool = False) -> dict[str, Registry]:
    return {family: _registry(Runner(family, dict(os.environ), untrusted), refresh) for family in families}


def _registry(runner: Runner, refresh: bool) -> Registry:
    path = f"{runner.environment['HOME']}/{DIRECTORY}/{runner.family}.json"
    state = hashlib.sha256(os.fsencode(runner.state())).hexdigest()  # a setting may hold a password
    with suppress(OSError, ValueError, LookupError, TypeError), open(path, "rb") as file:
        kept = json.load(file)
        if kept["state"] == state and not refresh and runner.trusts(path):
            if kept["until"] < time.time():
                import threading

                threading.Thread(target=_learn, args=(runner, path, state), daemon=True).start()
            return dict(kept["registry"])
    with Progress(f"asking the package managers which hosts `{runner.family}` stands for"):
        return _learn(runner, path, state)


def _learn(runner: Runner, path: str, state: str) -> Registry:
    from sandboxd.policy.registry_probe import learn

    home, owner = runner.environment["HOME"], None
    with suppress(OSError):  # under sudo, the home's owner must not be left with root's files
        if os.geteuid() == 0 and (status := os.stat(home)).st_uid:
            owner = status.st_uid, status.st_gid
    hosts, mirrors, is_whole = learn(runner, owner)
    registry = {"hosts": hosts, "mirrors": mirrors}
    until = time.time() + (FRESH_SECONDS if is_whole and hosts else RETRY_SECONDS)
    with suppress(OSError):  # with no home to keep it in, it is learnt each time
        if runner.trusts(path):
            _keep(home, path, json.dumps({"state": state, "until": until, "registry": registry}), owner)
    return registry


def _keep(home: str, path: str, text: str, owner: tuple[int, int] | None) -> None:
    from sandboxd.files import write_whole
    from sandboxd.processes.privileges import User, acting_as

    os.stat(home)
    with acting_as(User(*owner)) if owner else nullcontext():
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        write_whole(path, text.encode())
