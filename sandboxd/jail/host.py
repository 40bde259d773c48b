"""What on a host is private. Looked up with the caller's rights."""

import os
import pwd
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache

from sandboxd.jail.mount_table import HostMount
from sandboxd.paths import ancestors, is_below, is_within, nearest_above, rebase
from sandboxd.policy.credentials import holds_a_credential
from sandboxd.policy.environment import RUNNER_FILE_VARIABLES
from sandboxd.policy.registries import SYSTEM_FILES
from sandboxd.runner import runners_above
from sandboxd.workspace.git_config import read_small_file

KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")
TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")

_PRIVATE = {
    "runtime state": "/run /var/run /var/spool /var/mail /var/backups /var/crash /var/lib/systemd/coredump",
    "logs": "/var/log",
    "container state": """/var/lib/docker /var/lib/containerd /var/lib/containers /var/lib/kubelet /var/lib/lxc
        /var/lib/lxd /var/lib/rancher /var/snap/docker /var/snap/lxd /etc/docker /etc/kubernetes /etc/rancher""",
    "sandboxd's own": "/var/lib/sandboxd /etc/sandboxd",
    "credentials": """/etc/environment /etc/environment.d /etc/apt/auth.conf /etc/apt/auth.conf.d /etc/netrc
        /etc/boto.cfg /etc/krb5.keytab /etc/ssl/private /etc/pki/tls/private /etc/pki/entitlement
        /var/lib/cloud /var/lib/waagent""",
}
# These hold settings that builds need, and sometimes a password too. Only then are they hidden.
_MAYBE_PRIVATE = [
    *(path for paths in SYSTEM_FILES.values() for path in paths),
    *("/etc/gemrc", "/etc/apt/apt.conf", "/etc/yum.conf", "/etc/dnf/dnf.conf"),
]
_MAYBE_PRIVATE_DIRECTORIES = ("/etc/apt/apt.conf.d", "/etc/apt/sources.list.d", "/etc/yum.repos.d", "/etc/profile.d")

_PASSWORD_SETTING = re.compile(r"(?im)^[^#;\n]*(_auth|_password|<password>\s*[^\s<$]{3,}</)")
_COMMENT = re.compile(r"(?ms)<!--.*?-->|^\s*(#|;|//(?=\s))[^\n]*")
_SYSTEM_TOPS = {"bin", "sbin", "usr", "lib", "lib64", "etc", "proc", "sys", "dev"}
_SHARED = {"/", "/opt", "/srv", "/var", "/var/lib", "/mnt", *TEMPORARY_DIRECTORIES}
_FIRST_PERSON_UID = 1000


def existing(paths: Iterable[str]) -> Iterator[str]:
    """Those that exist, with links resolved."""
    return (real_path(path) for path in paths if path.startswith("/") and os.access(path, os.F_OK))


def real_path(path: str) -> str:
    """Several times faster than os.path.realpath, for a path that exists."""
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return os.path.realpath(path)
    try:
        return os.readlink(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


def homes(own: str) -> set[str]:
    """Of everyone who can log in. A daemon's "home" is as likely to be /usr/sbin."""
    found = {own, "/root", *names_in("/home")}
    for account in pwd.getpwall():
        if account.pw_uid >= _FIRST_PERSON_UID or not account.pw_shell.endswith(("nologin", "false")):
            found.add(account.pw_dir)
    return {home for home in existing(found) if is_fit_for_a_home(home)}


def is_fit_for_a_home(path: str) -> bool:
    return path not in _SHARED and (path.split("/")[1] not in _SYSTEM_TOPS or is_below(path, "/usr/home"))


def private_paths() -> dict[str, str]:
    return {path: why for why, paths in _PRIVATE.items() for path in existing(paths.split())}


def runner_paths(environment: Mapping[str, str], workspace: str, caller_pid: int) -> set[str]:
    """Actions runners' own directories, their work directories, and this job's command files."""
    found = {environment.get(name, "") for name in ("RUNNER_TEMP", *RUNNER_FILE_VARIABLES)}
    temporary = environment.get("RUNNER_TEMP", "").rstrip("/")
    if temporary.endswith("/_temp"):
        found.add(os.path.dirname(temporary))
    found.add(environment.get("RUNNER_WORKSPACE", ""))
    found.update(runners_above(caller_pid))
    candidates = {above for path in existing([workspace, *found]) for above in (path, *ancestors(path))}
    candidates.update(path for top in ("/", "/opt", "/srv", "/mnt", "/data") for path in names_in(top))
    runners = set(filter(_is_runner, candidates - {workspace}))
    for runner in list(runners):  # one machine often has several, side by side
        runners.update(filter(_is_runner, names_in(os.path.dirname(runner))))
    return set(existing(found | runners)) - _SHARED


def agents_summary(passed: str | None, environment: Mapping[str, str]) -> set[str]:
    """gh-aw gives its agent a summary file of its own. The runner's lies in RUNNER_TEMP, or by its other files."""
    if not passed or not (temporary := {*existing([environment.get("RUNNER_TEMP", "")])}):
        return set()
    others = (environment.get(name, "") for name in RUNNER_FILE_VARIABLES if name != "GITHUB_STEP_SUMMARY")
    runners = set(map(os.path.dirname, existing(others)))
    files = filter(os.path.isfile, existing([passed]))
    return {path for path in files if not nearest_above(path, temporary) and os.path.dirname(path) not in runners}


def _is_runner(directory: str) -> bool:
    return any(os.access(f"{directory}/{name}", os.F_OK) for name in (".runner", ".credentials", "bin/Runner.Listener"))


def configuration_with_passwords() -> Iterator[str]:
    listed = (path for directory in _MAYBE_PRIVATE_DIRECTORIES for path in names_in(directory))
    return filter(holds_a_password, (*_MAYBE_PRIVATE, *listed))


def holds_a_password(path: str) -> bool:
    return _has_a_password(read_small_file(path) or b"")


@cache
def _has_a_password(content: bytes) -> bool:
    settings = _COMMENT.sub("", os.fsdecode(content))
    return holds_a_credential(settings) or bool(_PASSWORD_SETTING.search(settings))


def aliases(path: str, mounts: Mapping[str, HostMount]) -> Iterator[str]:
    """Other places where the same file shows, because its filesystem is mounted more than once."""
    if own := mounts.get(path) or mounts.get(nearest_above(path, mounts) or ""):
        inside = rebase(path, own.at, own.root)
        for other in mounts.values():
            if other.device == own.device and other is not own and is_within(inside, other.root):
                with suppress(OSError):
                    if os.path.samefile(alias := rebase(inside, other.root, other.at), path):
                        yield alias


def names_in(directory: str) -> list[str]:
    try:
        return [f"{directory.rstrip('/')}/{name}" for name in os.listdir(directory)]
    except OSError:
        return []
