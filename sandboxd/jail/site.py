"""The host as one caller sees it: who they are, where their workspace is, and what must stay out of sight."""

import os
import pwd
import re
import stat
from collections.abc import Iterable

from msgspec import Struct

from sandboxd.errors import Refusal
from sandboxd.jail import host
from sandboxd.jail.steps import Owner
from sandboxd.paths import ancestors, is_within, rebase
from sandboxd.policy.environment import private_places
from sandboxd.processes.privileges import User

_GOOGLE_CREDENTIALS = re.compile(r"/gha-creds-[^/]*\.json\Z")
_PLAIN_PATH = re.compile(r"/[^:\n]*")  # which a line of /etc/passwd can hold


class AllowedPaths(Struct, frozen=True):
    entries: list[str]
    line: str  # of the operator's file

    def refusal(self, what: str) -> Refusal:
        return Refusal(f"{what} is over the operator's ceiling, at {self.line}")


class Wishes(Struct, frozen=True):
    """The part of a request that shapes the filesystem."""

    cwd: str
    workspace: str | None
    live: bool
    mounts: list[str]
    hide: list[str]
    audit_dir: str | None
    environment: dict[str, str]  # the caller's
    home_files: dict[str, str]
    devices: list[str]
    decoys: dict[str, str]  # in the home too
    ceiling: dict[str, AllowedPaths]  # by its key: workspace, mount or devices
    authority: str | None  # the certificate that the jail's tools must trust
    tool_files: dict[str, str] = {}  # that lead to the gateway, by their paths
    written_by_others: list[str] | None = None  # for a tool's jail: where the run's other jails write directly
    is_copied: bool = False  # the workspace, for a tool's jail, since the agent's is live
    enclosed: list[str] = []  # the repositories that only enclaves may see
    withheld: list[str] = []  # the names of the private ones, local or not
    apparent_memory: int = 0  # with this, the machine's counters are covered
    workdir: str | None = None  # in the jail
    passed_summary: str | None = None  # the jail's GITHUB_STEP_SUMMARY
    hosts: dict[str, str] = {}  # more for /etc/hosts: each name's address
    system_files: dict[str, str] = {}
    credential_files: list[str] = []  # that the caller's variables name


class Site:
    def __init__(self, wishes: Wishes, caller: User, caller_pid: int, own_paths: list[str]) -> None:
        """`own_paths` are the daemon's, such as its state directory and socket."""
        self.wishes, self.environment, self.caller, self.own_paths = wishes, wishes.environment, caller, own_paths
        self.user_name, self.spelled_home = _account(caller.uid, wishes.environment)
        self.home = host.real_path(self.spelled_home)
        self.homes = host.homes(self.home) | {self.home}
        self.workspace = self.source(wishes.workspace or ".", "the workspace")
        self.audit_dir = wishes.audit_dir and self.resolve(wishes.audit_dir)
        self.chosen_hidden = {self.resolve(path) for path in wishes.hide}

        self.hidden = host.private_paths()  # each path, with why
        self.hide(host.existing(host.TEMPORARY_DIRECTORIES), "temporary files")
        self.hide(host.existing(["/home", *self.homes]), "a home")
        runners = host.runner_paths(wishes.environment, self.workspace, caller_pid)
        self.hide(runners - host.agents_summary(wishes.passed_summary, wishes.environment), "the Actions runner's")
        self.hide(host.existing(private_places(wishes.environment)), "the caller's own")
        self.hide(own_paths, "sandboxd's own")
        self._private = list(self.hidden)
        self._changing = {self.resolve(path) for path in wishes.written_by_others or ()}
        self.hide(self._changing, "written by another jail")
        self.hide(self.chosen_hidden, "--hide")
        self.hide(host.existing(host.configuration_with_passwords()), "credentials")
        for checkout in {self.workspace, *host.existing([self.environment.get("GITHUB_WORKSPACE", "")])}:
            self.hide(host.existing(filter(_GOOGLE_CREDENTIALS.search, host.names_in(checkout))), "credentials")

    def hide(self, paths: Iterable[str], why: str) -> None:
        self.hidden |= dict.fromkeys(paths, why)

    def absolute(self, path: str) -> str:
        return os.path.join(self.wishes.cwd, self.home + path[1:] if f"{path}/".startswith("~/") else path)

    def resolve(self, path: str) -> str:
        return host.real_path(self.absolute(path))

    def source(self, path: str, what: str) -> str:
        try:
            mode = os.stat(self.absolute(path)).st_mode
        except OSError as error:
            raise Refusal(f"cannot use {self.resolve(path)} as {what}: {error.strerror}") from None
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise Refusal(f"cannot use {path} as {what}: it is a socket, a pipe or a device")
        return self.resolve(path)

    def place(self, path: str) -> str:
        """Where a path leads in the jail, which has the host's links except under a cover."""
        path = "/" + os.path.normpath(path).lstrip("/")
        if is_within(path, self.spelled_home):
            path = rebase(path, self.spelled_home, self.home)
        return self.place_by_links(path)

    def place_by_links(self, path: str) -> str:
        if is_within(path, self.workspace):
            return host.real_path(path)
        for above in reversed([path, *ancestors(path)]):
            if above in self.hidden:
                break
            if (real := host.real_path(above)) != above:
                return self.place_by_links(rebase(path, above, real))
        return path

    def owner(self, path: str) -> Owner:
        status, caller = os.stat(path), self.caller
        if caller.uid == 0:
            return Owner(status.st_uid, status.st_gid)
        return Owner(caller.uid, status.st_gid if status.st_gid in caller.groups else caller.gid)

    def may_show_unasked(self, source: str) -> bool:
        """Nothing that is, or holds, a private place, and nothing that the caller chose to hide."""
        forbidden = (*self.chosen_hidden, *self._changing, *self.own_paths, *host.KERNEL_DIRECTORIES)
        holds_private = any(is_within(private, source) for private in self._private)
        return not holds_private and not any(is_within(source, top) for top in forbidden)


def _account(uid: int, environment: dict[str, str]) -> tuple[str, str]:
    try:
        account = pwd.getpwuid(uid)
        name, homes = account.pw_name, [environment.get("HOME", ""), account.pw_dir]
    except KeyError:
        name, homes = f"user{uid}", [environment.get("HOME", "")]
    for home in homes:
        if _PLAIN_PATH.fullmatch(home) and host.is_fit_for_a_home(host.real_path(home)) and not os.path.isfile(home):
            return name, "/" + os.path.normpath(home).lstrip("/")
    return name, f"/home/{name}"
