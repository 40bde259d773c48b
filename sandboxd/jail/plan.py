"""Decides what a jail sees. It runs as the caller, so it learns nothing that the caller could not."""

import os
import shutil
from collections.abc import Iterable

from proxy.mcp.policy import RESULTS_DIRECTORY
from sandboxd.errors import Refusal
from sandboxd.jail import enclosure, host, identity, package_settings, tools
from sandboxd.jail.devices import devices
from sandboxd.jail.layout import Access, Grant, Layout
from sandboxd.jail.mount_table import read_mounts
from sandboxd.jail.notes import notes_on
from sandboxd.jail.repositories import Repositories
from sandboxd.jail.site import Site
from sandboxd.jail.steps import Cover, Overlay, Owner, Scratch, Step
from sandboxd.jail.sweeping import DirectTree
from sandboxd.jail.trust import Trust
from sandboxd.jail.veil import veil
from sandboxd.paths import is_below, is_within, relative
from sandboxd.policy import tool_access
from sandboxd.policy.values import Mount
from sandboxd.processes.channel import Message
from sandboxd.processes.privileges import User
from sandboxd.record_files import RECORD_FILES
from sandboxd.workspace.git_survey import GitSurvey
from sandboxd.workspace.types import StagedTree

RESULTS_LAYER = "results"
_ACCESS: dict[str, Access] = {":ro": "read", ":rw": "direct", ":copy": "copy-on-write"}


class Plan(Message, frozen=True):
    steps: list[Step]
    staged: list[StagedTree]
    direct: list[DirectTree]
    workspace: str
    cwd: str
    home: str
    user_name: str
    sources: list[str]  # the paths that the caller named
    notes: list[str]
    variables: dict[str, str]
    decoys: list[str]
    enclosed: dict[str, str]  # the real path of each that the wishes name
    veil: list[Step]  # mounted last, over the jail's own /proc and /sys


def make_plan(site: Site, run_uid: int) -> Plan:
    chosen = _chosen_grants(site)
    _hide_record(site, chosen)
    enclosed = {path: site.source(path, enclosure.WHY) for path in site.wishes.enclosed}
    for source in enclosed.values():
        _check_grant(site, Grant(source, "/query/repo", enclosure.WHY))
    kept_apart = enclosure.enclose(site, [enclosed[path] for path in site.wishes.enclosed])
    repositories = Repositories(site, chosen)
    grants = [*repositories.grants(), *chosen]
    grants = [*tools.grants(site, {grant.at for grant in grants}), *grants]
    enclosure.check_unseen(kept_apart, grants)
    enclosure.check_no_clone(site, repositories.survey.git_dirs)
    site.hide(package_settings.named_with_passwords(site, repositories.survey.git_dirs), "credentials")

    settings = package_settings.for_home(site)
    rewritten, variables = repositories.survey.masked, {}
    system_files = (
        identity.system_files(site.user_name, site.home, run_uid, site.wishes.hosts) | site.wishes.system_files
    )
    if site.wishes.authority:
        trust = Trust(site, site.wishes.authority, settings)
        rewritten, system_files, variables = trust.rewritten | rewritten, trust.added | system_files, trust.variables
    layout = _lay_out(site, grants, rewritten)
    for path, text in system_files.items():
        if layout.step_for(path).why in ("the host", "runtime state"):
            layout.write(path, text)
    if site.wishes.tool_files:
        _lead_to_gateway(site, layout)
    git_settings = identity.git_settings(site.user_name, repositories.callers_settings)
    for name, text in {".gitconfig": git_settings, **settings, **site.wishes.home_files}.items():
        if isinstance(layout.step_for(f"{site.home}/{name}"), Scratch):
            layout.write(f"{site.home}/{name}", text)
    decoys = {f"{site.home}/{name}": text for name, text in site.wishes.decoys.items()}
    shown = [grant.at for grant in grants if is_below(grant.at, site.home)]
    for path in list(decoys):
        if isinstance(layout.step_for(path), Scratch) and not any(is_within(at, path) for at in shown):
            layout.write(path, decoys[path])
        else:
            del decoys[path]
    if (link := site.place_by_links(site.spelled_home)) != site.home:
        layout.link(link, site.home)
    repositories.pin(layout)

    cwd = host.real_path(site.wishes.cwd)
    if site.wishes.workdir:
        cwd = site.place(site.absolute(site.wishes.workdir))
    elif not is_within(cwd, site.workspace) or isinstance(layout.step_for(cwd), Cover):
        cwd = site.workspace
    return Plan(
        steps=[*layout.steps(), *devices(site.wishes.devices, site.wishes.ceiling.get("devices"))],
        staged=[_staged(site, repositories.survey, overlay) for overlay in layout.staged.values()],
        direct=[_direct(site, repositories.survey, grant) for grant in chosen if _is_direct_tree(grant)],
        workspace=site.workspace,
        cwd=cwd,
        home=site.home,
        user_name=site.user_name,
        sources=[*(grant.source for grant in chosen), *enclosed.values()],
        notes=[*notes_on(site, repositories.is_checkout)],
        variables=variables,
        decoys=[*decoys],
        enclosed=enclosed,
        veil=veil(site.wishes.apparent_memory) if site.wishes.apparent_memory else [],
    )


def _lead_to_gateway(site: Site, layout: Layout) -> None:
    if not isinstance(layout.step_for(RESULTS_DIRECTORY), Cover):
        raise Refusal(f"a run with tools keeps files in {tool_access.DIRECTORY}; mount nothing there")
    layout.add_scratch(RESULTS_DIRECTORY, "large results of tools", 0o755, RESULTS_LAYER)
    for path, text in site.wishes.tool_files.items():
        layout.write(path, text)
        # A login shell sets PATH anew. No program is shadowed, though.
        usual = f"{identity.AHEAD_ON_PATH}/{(name := os.path.basename(path))}"
        is_command = is_below(path, tool_access.COMMANDS) and not shutil.which(name, path=site.environment["PATH"])
        if is_command and host.real_path(usual) == usual and layout.step_for(usual).why == "the host":
            layout.write(usual, text)


def _chosen_grants(site: Site) -> list[Grant]:
    """The workspace, then each mount."""
    workspace = site.workspace
    _check_workspace(site)
    _check_hidden(site)
    chosen = [
        Grant(workspace, workspace, "the workspace", "direct" if site.wishes.live else "staged", site.owner(workspace))
    ]
    for mount in map(Mount, site.wishes.mounts):
        source, at = site.source(mount.source, "a mount"), site.place(site.absolute(mount.target))
        chosen.append(grant := Grant(source, at, "--mount", _ACCESS[mount.mode], site.owner(source)))
        if mount.mode == ":copy" and not os.path.isdir(source):
            raise Refusal(f"--mount {source}:copy needs a directory; mount the one that holds it")
        holds_workspace = grant.access == "direct" and not site.wishes.live and is_within(workspace, source)
        if site.wishes.written_by_others is not None and (at == workspace or holds_workspace):
            raise Refusal(f"mounts: {source} is or holds the workspace, of which a tool has only a copy of its own")
        if site.wishes.is_copied and is_below(workspace, source):
            raise Refusal(f"mounts: {source} holds the workspace, which the agent changes with --live; mount less")
        if any(other.at == at for other in chosen[:-1]):
            raise Refusal(f"{at} is mounted twice; for a workspace that the host sees at once, use --live")
        if holds_workspace:
            raise Refusal(f"--mount {source} holds the workspace, which would then not be staged; add --live")
    for grant in chosen:
        _check_grant(site, grant)
    return chosen


def _check_workspace(site: Site) -> None:
    workspace, fix = site.workspace, "run from a project's directory, or name one with --workspace"
    if not os.path.isdir(workspace):
        raise Refusal(f"the workspace {workspace} is not a directory")
    if workspace == "/":
        raise Refusal(f"the workspace cannot be /; {fix}")
    for home in sorted(site.homes):
        if is_within(home, workspace):
            relation = "is a home" if home == workspace else f"holds the home {home}"
            raise Refusal(f"the workspace {workspace} {relation}, with its keys; {fix}")


def _check_hidden(site: Site) -> None:
    if "/" in site.chosen_hidden:
        raise Refusal("--hide / would leave nothing to run")
    for path in sorted(site.chosen_hidden):
        for top in ("/proc", "/sys"):
            if is_within(path, top) and os.path.lexists(path):
                raise Refusal(f"--hide {path} cannot be enforced: a jail has a fresh {top} of its own; leave it out")


def _check_grant(site: Site, grant: Grant) -> None:
    subject = f"{grant.why} {grant.source}"
    if grant.at == "/":
        raise Refusal(f"{subject} cannot be the jail's root; give it another DST")
    for top in host.KERNEL_DIRECTORIES:
        if is_within(grant.source, top) or is_within(grant.at, top):
            raise Refusal(f"{subject} cannot be shown: a jail has its own {top}")
    for own in site.own_paths:
        holds_its_own_layer = (
            grant.access in ("staged", "copy-on-write") and is_below(own, grant.source) and os.path.isdir(own)
        )
        if is_within(grant.source, own) or holds_its_own_layer:
            raise Refusal(f"{subject} overlaps sandboxd's own {own}; move one of them")
    is_workspace, only_reads = grant.why == "the workspace", grant.access in ("read", "copy-on-write")
    if allowed := site.wishes.ceiling.get("workspace" if is_workspace else "mount"):
        tops = (each.source for each in map(Mount, allowed.entries) if is_workspace or each.writable or only_reads)
        if not any(is_within(grant.source, host.real_path(top)) for top in tops):
            raise allowed.refusal(subject + ":rw" * (not is_workspace and not only_reads))
    if grant.source in site.chosen_hidden:
        raise Refusal(f"{subject} is also named by --hide; drop one of them")
    if not os.access(grant.source, os.R_OK if only_reads else os.R_OK | os.W_OK):
        raise Refusal(f"{subject} is not {'readable' if only_reads else 'writable'} by you")


def _hide_record(site: Site, chosen: list[Grant]) -> None:
    """Within a grant the whole directory is covered, so that the jail cannot remove or replace it."""
    if directory := site.audit_dir:
        is_inside = any(is_below(directory, grant.source) for grant in chosen)
        site.hide([directory] if is_inside else [f"{directory}/{name}" for name in RECORD_FILES], "the record")


def _lay_out(site: Site, grants: list[Grant], masked: dict[str, str]) -> Layout:
    mounts = read_mounts()
    if len({mount.device for mount in mounts}) < len(mounts):
        by_place = {mount.at: mount for mount in mounts}
        for table in (site.hidden, masked):
            for path, value in list(table.items()):
                table.update(dict.fromkeys(host.aliases(path, by_place), value))
    layout = Layout(mounts, site.hidden, masked, package_settings.stand_ins(site))
    layout.show(Grant("/", "/", "the host"))
    scratch = dict.fromkeys(map(host.real_path, host.TEMPORARY_DIRECTORIES), ("temporary files", 0o1777))
    scratch.setdefault(site.home, ("HOME", 0o700))
    shown = {grant.at: grant for grant in grants}
    scratch |= dict.fromkeys(tools.missing_caches(site, {*scratch, *shown}), ("a tool's cache", 0o700))
    for at in sorted({*scratch, *shown}):
        if at in shown:
            layout.show(shown[at])
        else:
            layout.add_scratch(at, *scratch[at])
    return layout


def _is_direct_tree(grant: Grant) -> bool:
    return grant.access == "direct" and os.path.isdir(grant.source)


def _direct(site: Site, git: GitSurvey, grant: Grant) -> DirectTree:
    assert grant.owner
    known = map(os.stat, host.existing(path for path in git.git_dirs if is_below(path, grant.source)))
    return DirectTree(grant.source, _as_user(site, grant.owner), [(each.st_dev, each.st_ino) for each in known])


def _as_user(site: Site, owner: Owner) -> User:
    caller = site.caller
    return User(owner.uid, owner.gid, [] if caller.uid == 0 else [caller.gid, *caller.groups])


def _staged(site: Site, git: GitSurvey, overlay: Overlay) -> StagedTree:
    top, owner, status = overlay.source, overlay.owner, os.stat(overlay.source)
    assert overlay.layer and owner

    def inside(paths: Iterable[str]) -> list[str]:
        return sorted(relative(path, top) for path in paths if is_below(path, top))

    return StagedTree(
        path=top,
        inode=status.st_ino,
        mode=status.st_mode,
        layer=overlay.layer,
        owner=_as_user(site, owner),
        hidden=inside(site.hidden),
        protected=inside({*git.instructions, *git.other_worktrees}),
        git_dirs=[relative(path, top) for path in git.git_dirs if is_within(path, top)],
        portable={relative(path, top): text for path, text in git.portable.items() if is_below(path, top)},
    )
