"""The files that tell programs in a jail who and where they are."""

import os

from sandboxd.jail.host import real_path
from sandboxd.jail.protocol import HOSTNAME, OWN_ADDRESS
from sandboxd.workspace.git_config import Entry, read_small_file, render

_NEED_ROOT = ("sudo", "apt", "apt-get", "dnf", "yum")
AHEAD_ON_PATH = "/usr/local/bin"
_EXPLAINER = """#!/bin/sh
/usr/bin/{program} "$@" && exit
status=$?
echo "sandboxd: nothing in a jail can become root or change the system. \
Install system packages in a step before sandboxd runs." >&2
exit $status
"""


def system_files(name: str, home: str, uid: int, hosts: dict[str, str]) -> dict[str, str]:
    others = "".join(f"{address} {host}\n" for host, address in hosts.items())
    shell = "/bin/bash" if os.access("/bin/bash", os.X_OK) else "/bin/sh"
    # The run's entry comes first, so that its name leads to its uid.
    return {
        "/etc/passwd": f"{name}:x:{uid}:{uid}:{name}:{home}:{shell}\n" + _host_text("/etc/passwd"),
        "/etc/group": f"{name}:x:{uid}:\n" + _host_text("/etc/group"),
        "/etc/hostname": f"{HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost\n{others}",
        "/etc/resolv.conf": f"nameserver {OWN_ADDRESS}\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        **_explainers(),
    }


def _explainers() -> dict[str, str]:
    """Their own errors blame a container's settings, or ask a user called root whether they are root."""
    if real_path(AHEAD_ON_PATH) != AHEAD_ON_PATH:
        return {}
    return {
        f"{AHEAD_ON_PATH}/{program}": _EXPLAINER.format(program=program)
        for program in _NEED_ROOT
        if os.access(f"/usr/bin/{program}", os.X_OK) and not os.access(f"{AHEAD_ON_PATH}/{program}", os.F_OK)
    }


def git_settings(name: str, callers: list[Entry]) -> str:
    settings: dict[str, str | None] = {"user.name": name, "user.email": f"{name}@{HOSTNAME}.invalid"}
    settings |= {key: value for key, value in callers if key in ("user.name", "user.email", "init.defaultbranch")}
    # An idmap changes each file's owner, and git would read them all again to see if more had changed.
    settings["core.checkStat"] = "minimal"
    settings["safe.directory"] = "*"
    settings["gc.worktreePruneExpire"] = "never"  # other worktrees are hidden, not gone
    settings["gc.autoDetach"] = settings["maintenance.autoDetach"] = "false"  # a run's end would kill it midway
    return render(list(settings.items()))


def _host_text(path: str) -> str:
    return os.fsdecode(read_small_file(path) or b"")
