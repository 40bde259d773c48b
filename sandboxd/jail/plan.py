"""Decides what a jail sees. It runs as the caller, so it learns nothing that the caller could not."""

import fnmatch
import os
import pwd
import re
import stat
from collections.abc import Iterable, Iterator

from msgspec import Struct

from sandboxd.errors import Refusal
from sandboxd.jail import host, identity
from sandboxd.jail.layout import Access, Grant, Layout
from sandboxd.jail.mount_table import read_mounts
from sandboxd.jail.paths import ancestors, is_below, is_within, nearest_above, rebase, relative
from sandboxd.jail.steps import Cover, Overlay, Owner, Scratch, Step
from sandboxd.policy.credentials import holds_a_credential
from sandboxd.policy.environment import TRUST_VARIABLES
from sandboxd.policy.values import Mount
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User
from sandboxd.workspace.git_config import read_small_file
from sandboxd.workspace.git_layout import INSTRUCTIONS
from sandboxd.workspace.git_survey import GitSurvey
from sandboxd.workspace.types import StagedTree

RECORD_FILES = ("events.jsonl", "result.json")
_PASSWORD_SETTING = re.compile(r"(?im)^[^#;\n]*(_auth|_password|<password>\s*[^\s<$]{3,}</)")


class Wishes(Struct, frozen=True):
    """The part of a request that shapes the filesystem."""

    cwd: str
    workspace: str | None
    live: bool
    mounts: list[str]
    hide: list[str]
    audit_dir: str | None
    environment: dict[str, str]  # the caller's


class Plan(Message, frozen=True):
    steps: list[Step]
    staged: list[StagedTree]
    workspace: str
    cwd: str
    home: str
    user_name: str
    sources: list[str]  # the paths that the caller named


class Planner:
    def __init__(self, wishes: Wishes, caller: User, caller_pid: int, run_uid: int, own_paths: list[str]) -> None:
        """`own_paths` are the daemon's state directory and socket."""
        self._wishes, self._caller, self._run_uid = wishes, caller, run_uid
        self._environment = wishes.environment
        self._name, self._home = _account(caller.uid, wishes.environment)
        self._homes = host.homes(self._home)
        self._own_paths = own_paths
        self._workspace = self._source(wishes.workspace or ".", "the workspace")
        self.audit_dir = wishes.audit_dir and self._resolve(wishes.audit_dir)
        self._chosen_hidden = {self._resolve(path) for path in wishes.hide}
        self._git = GitSurvey(self._home, wishes.environment.get("PATH", ""))
        self._hidden = host.private_paths()
        self._hidden |= dict.fromkeys(host.existing(host.TEMPORARY_DIRECTORIES), "temporary files")
        self._hidden |= dict.fromkeys([*host.existing(["/home"]), *self._homes], "a home")
        runner = host.runner_paths(wishes.environment, self._workspace, caller_pid)
        self._hidden |= dict.fromkeys(runner, "the Actions runner's")
        self._hidden |= dict.fromkeys(own_paths, "sandboxd's own")
        self._hidden |= dict.fromkeys(self._chosen_hidden, "--hide")

    def plan(self) -> Plan:
        self._check_workspace()
        callers_git = self._git.add_config(f"{self._home}/.gitconfig", self._workspace)
        self._git.add_config("/etc/gitconfig", self._workspace)
        chosen = [self._grant_of_workspace(), *map(self._grant_of_mount, map(Mount, self._wishes.mounts))]
        for grant in chosen:
            self._check_grant(grant, chosen)
        grants = [*self._survey_git(chosen), *chosen]
        grants = [*self._tools(grants), *grants]
        self._hide_credentials()
        self._hide_record(chosen)

        mounts = read_mounts()
        if len({mount.device for mount in mounts}) < len(mounts):
            for path, why in list(self._hidden.items()):
                self._hidden |= dict.fromkeys(host.aliases(path, mounts), why)
        layout = Layout(mounts, self._hidden, self._git.masked)
        layout.show(Grant("/", "/", "the host"))
        for path, text in identity.system_files(self._name, self._home, self._run_uid).items():
            layout.write(path, text)
        scratch = dict.fromkeys(map(host.real_path, host.TEMPORARY_DIRECTORIES), ("temporary files", 0o1777))
        scratch.setdefault(self._home, ("HOME", 0o700))
        by_place = {grant.at: grant for grant in grants}
        for at in sorted({*scratch, *by_place}):
            if at in by_place:
                layout.show(by_place[at])
            else:
                layout.add_scratch(at, *scratch[at])
        git_settings = f"{self._home}/.gitconfig"
        if isinstance(layout.step_for(git_settings), Scratch):
            layout.write(git_settings, identity.git_settings(self._name, callers_git))
        for grant in chosen:
            if grant.access == "direct":
                self._pin_git(layout, grant)

        cwd = host.real_path(self._wishes.cwd)
        is_cwd_shown = is_within(cwd, self._workspace) and not isinstance(layout.step_for(cwd), Cover)
        return Plan(
            steps=layout.steps(),
            staged=[self._staged(overlay) for overlay in layout.staged.values()],
            workspace=self._workspace,
            cwd=cwd if is_cwd_shown else self._workspace,
            home=self._home,
            user_name=self._name,
            sources=[grant.source for grant in chosen],
        )

    def _absolute(self, path: str) -> str:
        return os.path.join(self._wishes.cwd, self._home + path[1:] if f"{path}/".startswith("~/") else path)

    def _resolve(self, path: str) -> str:
        return host.real_path(self._absolute(path))

    def _source(self, path: str, what: str) -> str:
        try:
            mode = os.stat(self._absolute(path)).st_mode
        except OSError as error:
            raise Refusal(f"cannot use {self._resolve(path)} as {what}: {error.strerror}") from None
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            raise Refusal(f"cannot use {path} as {what}: it is a socket, a pipe or a device")
        return self._resolve(path)

    def _place(self, path: str) -> str:
        """Where a path leads in the jail, which has the host's links except under a cover."""
        path = "/" + os.path.normpath(path).lstrip("/")
        covers = [above for above in ancestors(path) if above in self._hidden]
        for above in reversed(list(ancestors(path))):
            if not covers and (real := host.real_path(above)) != above:
                return self._place(rebase(path, above, real))
        return path if covers and not is_within(path, self._workspace) else host.real_path(path)

    def _owner(self, path: str) -> Owner:
        status, caller = os.stat(path), self._caller
        if caller.uid == 0:
            return Owner(status.st_uid, status.st_gid)
        return Owner(caller.uid, status.st_gid if status.st_gid in caller.groups else caller.gid)

    def _check_workspace(self) -> None:
        workspace, fix = self._workspace, "run from a project's directory, or name one with --workspace"
        if not os.path.isdir(workspace):
            raise Refusal(f"the workspace {workspace} is not a directory")
        if workspace == "/":
            raise Refusal(f"the workspace cannot be /; {fix}")
        for home in sorted({*self._homes, self._home}):
            if is_within(home, workspace):
                relation = "is a home" if home == workspace else f"holds the home {home}"
                raise Refusal(f"the workspace {workspace} {relation}, with its keys; {fix}")

    def _grant_of_workspace(self) -> Grant:
        access: Access = "direct" if self._wishes.live else "staged"
        return Grant(self._workspace, self._workspace, "the workspace", access, self._owner(self._workspace))

    def _grant_of_mount(self, mount: Mount) -> Grant:
        source = self._source(mount.source, "a mount")
        at = self._place(self._absolute(mount.target))
        return Grant(source, at, "--mount", "direct" if mount.writable else "read", self._owner(source))

    def _check_grant(self, grant: Grant, chosen: list[Grant]) -> None:
        subject = f"{grant.why} {grant.source}"
        if grant.at == "/":
            raise Refusal(f"{subject} cannot be the jail's root; give it another DST")
        for top in host.KERNEL_DIRECTORIES:
            if is_within(grant.source, top) or is_within(grant.at, top):
                raise Refusal(f"{subject} cannot be shown: a jail has its own {top}")
        for own in self._own_paths:
            if is_within(grant.source, own) or (
                grant.access == "staged" and is_below(own, grant.source) and os.path.isdir(own)
            ):
                raise Refusal(f"{subject} overlaps sandboxd's own {own}; move one of them")
        if grant.source in self._chosen_hidden or (
            grant is chosen[0] and nearest_above(grant.source, self._chosen_hidden) == "/"
        ):
            raise Refusal(f"{subject} is also named by --hide; drop one of them")
        if "/" in self._chosen_hidden:
            raise Refusal("--hide / would leave nothing to run")
        if sum(other.at == grant.at for other in chosen) > 1:
            raise Refusal(f"{grant.at} is mounted twice; for a workspace that the host sees at once, use --live")
        needed = os.R_OK if grant.access == "read" else os.R_OK | os.W_OK
        if not os.access(grant.source, needed):
            raise Refusal(f"{subject} is not {'readable' if needed == os.R_OK else 'writable'} by you")
        if grant.access == "direct" and any(
            other.access == "staged" and is_within(other.source, grant.source) for other in chosen
        ):
            raise Refusal(f"{subject} holds the workspace, which would then not be staged; add --live")

    def _survey_git(self, chosen: list[Grant]) -> Iterator[Grant]:
        """Yields the git directories that need staging on their own."""
        for grant in chosen:
            self._git.search(grant.source)
        checkouts = [*ancestors(self._workspace), *host.existing([self._environment.get("GITHUB_WORKSPACE", "")])]
        for directory in checkouts:
            if os.access(f"{directory}/.git", os.F_OK):
                self._git.add_checkout(directory)
        own = self._git.add_checkout(self._workspace)
        for git_dir in own:
            if not is_within(git_dir, self._workspace) and not nearest_above(git_dir, own) and self._may_show(git_dir):
                access: Access = "staged" if os.access(git_dir, os.W_OK) else "read"
                yield Grant(git_dir, git_dir, "the workspace's repository", access, self._owner(git_dir))
        # Even in a direct mount: a file that the jail adds to a git directory can redirect its configuration.
        for grant in chosen:
            for git_dir in self._git.git_dirs if grant.access == "direct" else ():
                if (
                    is_below(git_dir, grant.source)
                    and not nearest_above(git_dir, self._git.git_dirs)
                    and self._is_shown_by(grant, git_dir)
                ):
                    yield Grant(git_dir, rebase(git_dir, grant.source, grant.at), "a repository", "staged", grant.owner)
            if grant.access == "direct" and any(is_within(grant.source, git_dir) for git_dir in self._git.git_dirs):
                raise Refusal(f"{grant.why} {grant.source} is in a git directory, which cannot be written directly")

    def _is_shown_by(self, grant: Grant, path: str) -> bool:
        return is_below(path, grant.source) and not any(
            is_within(path, hidden) and is_below(hidden, grant.source) for hidden in self._hidden
        )

    def _pin_git(self, layout: Layout, grant: Grant) -> None:
        parts = [f"{git_dir}/{name}" for git_dir in self._git.git_dirs for name in INSTRUCTIONS]
        for path in (*parts, *self._git.pointers, *self._git.instructions):
            if self._is_shown_by(grant, path) and os.path.exists(path) and host.real_path(path) == path:
                layout.pin(rebase(path, grant.source, grant.at), "git's hooks or configuration")

    def _may_show(self, source: str) -> bool:
        """Unasked. Nothing that is, or holds, something private; nothing that the caller chose to hide."""
        return not (
            any(is_within(hidden, source) for hidden in self._hidden if hidden not in self._chosen_hidden)
            or any(is_within(source, top) for top in (*self._chosen_hidden, *self._own_paths, *host.KERNEL_DIRECTORIES))
        )

    def _tools(self, granted: list[Grant]) -> Iterator[Grant]:
        """Toolchains, then whatever else on PATH, or in a trust variable, would be out of sight."""
        shown = {grant.at for grant in granted}
        toolchains = sorted(
            {(self._place(path), host.real_path(path)) for path in host.toolchains(self._home, self._environment)}
        )
        others = [
            *self._environment.get("PATH", "").split(":"),
            *(self._environment.get(name, "") for name in TRUST_VARIABLES),
        ]
        wanted: list[tuple[str, str, Access]] = [(at, source, "copy-on-write") for at, source in toolchains]
        wanted += sorted(
            {
                (self._place(path), source, "read")
                for path in set(others)
                for source in host.existing([path])
                if nearest_above(source, self._hidden) or not _is_public(source)
            }
        )
        for at, source, access in wanted:
            if (
                at in shown
                or nearest_above(at, shown)
                or is_within(source, self._workspace)
                or not self._may_show(source)
            ):
                continue
            if not os.path.isdir(source) and not os.path.isfile(source):
                continue
            shown.add(at)
            certain, possible = host.toolchain_credentials(source)
            self._hidden |= dict.fromkeys([*certain, *filter(_holds_a_password, possible)], "credentials")
            why = "a toolchain" if access == "copy-on-write" else "named by PATH or a trust variable"
            yield Grant(source, at, why, access, self._owner(source), optional=True)

    def _hide_credentials(self) -> None:
        listed = [path for directory in host.MAYBE_PRIVATE_DIRECTORIES for path in host.names_in(directory)]
        found = [*filter(_holds_a_password, [*host.MAYBE_PRIVATE, *listed])]
        for checkout in {self._workspace, *host.existing([self._environment.get("GITHUB_WORKSPACE", "")])}:
            found += (path for path in host.names_in(checkout) if fnmatch.fnmatch(path, "*/gha-creds-*.json"))
        self._hidden |= dict.fromkeys(host.existing(found), "credentials")

    def _hide_record(self, chosen: list[Grant]) -> None:
        """Within a grant the whole directory is covered, so that the jail cannot remove or replace it."""
        if directory := self.audit_dir:
            is_inside = any(is_below(directory, grant.source) for grant in chosen)
            records = [directory] if is_inside else [f"{directory}/{name}" for name in RECORD_FILES]
            self._hidden |= dict.fromkeys(records, "the record")

    def _staged(self, overlay: Overlay) -> StagedTree:
        top, owner, status = overlay.source, overlay.owner, os.stat(overlay.source)
        assert overlay.layer and owner

        def inside(paths: Iterable[str]) -> list[str]:
            return sorted(relative(path, top) for path in paths if is_below(path, top))

        return StagedTree(
            path=top,
            inode=status.st_ino,
            mode=status.st_mode,
            layer=overlay.layer,
            owner=User(owner.uid, owner.gid, [] if self._caller.uid == 0 else [self._caller.gid, *self._caller.groups]),
            hidden=inside(self._hidden),
            protected=inside(self._git.instructions),
            git_dirs=[relative(path, top) for path in self._git.git_dirs if is_within(path, top)],
            portable={relative(path, top): text for path, text in self._git.portable.items() if is_below(path, top)},
        )


def _account(uid: int, environment: dict[str, str]) -> tuple[str, str]:
    try:
        account = pwd.getpwuid(uid)
        name, homes = account.pw_name, [environment.get("HOME", ""), account.pw_dir]
    except KeyError:
        name, homes = f"user{uid}", [environment.get("HOME", "")]
    for home in (host.real_path(home) for home in homes if re.fullmatch(r"/[^:\n]*", home)):
        if host.is_fit_for_a_home(home) and not os.path.isfile(home):
            return name, home
    return name, f"/home/{name}"


def _is_public(path: str) -> bool:
    return all(os.stat(directory).st_mode & stat.S_IXOTH for directory in ancestors(path))


def _holds_a_password(path: str) -> bool:
    text = os.fsdecode(read_small_file(path) or b"")
    settings = re.sub(r"(?ms)<!--.*?-->|^\s*(#|;|//(?=\s))[^\n]*", "", text)
    return holds_a_credential(settings) or bool(_PASSWORD_SETTING.search(settings))
