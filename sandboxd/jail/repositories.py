"""What git needs from a jail's plan: its repositories shown, and their hooks and configuration kept safe."""

import os
from collections.abc import Iterator

from sandboxd.errors import Refusal
from sandboxd.jail import host
from sandboxd.jail.layout import Access, Grant, Layout
from sandboxd.jail.site import Site
from sandboxd.paths import ancestors, is_below, is_within, nearest_above, rebase
from sandboxd.workspace.git_layout import INSTRUCTIONS
from sandboxd.workspace.git_survey import GitSurvey


class Repositories:
    def __init__(self, site: Site, chosen: list[Grant]) -> None:
        self._site, self._direct = site, [grant for grant in chosen if grant.access == "direct"]
        environment, workspace = site.environment, site.workspace
        self.survey = survey = GitSurvey(site.home, environment.get("PATH", ""))
        settings_home = environment.get("XDG_CONFIG_HOME") or f"{site.home}/.config"
        files = ("/etc/gitconfig", f"{settings_home}/git/config", f"{site.home}/.gitconfig")
        named = (environment.get(name, "") for name in ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"))
        self.callers_settings = [entry for path in (*files, *named) for entry in survey.add_config(path, workspace)]
        for grant in chosen:
            # A job may check a repository out anywhere, and leaves its token there. Nothing filters a direct write.
            survey.search(grant.source, is_exhaustive=bool(environment.get("GITHUB_ACTIONS")) or grant in self._direct)
        for directory in (*ancestors(workspace), *host.existing([environment.get("GITHUB_WORKSPACE", "")])):
            if os.access(f"{directory}/.git", os.F_OK):
                survey.add_checkout(directory)
        self._own = survey.add_checkout(workspace)
        self.is_checkout = bool(self._own)
        survey.protect_worktrees_outside(workspace)

    def grants(self) -> Iterator[Grant]:
        site, git_dirs = self._site, self.survey.git_dirs
        for git_dir in self._own:
            if self._is_elsewhere(git_dir) and not nearest_above(git_dir, self._own):
                access: Access = "staged" if os.access(git_dir, os.W_OK) else "read"
                yield Grant(git_dir, git_dir, "the workspace's repository", access, site.owner(git_dir))
            for objects in filter(self._is_elsewhere, self.survey.borrowed_objects(git_dir)):
                yield Grant(objects, objects, "objects that the repository borrows", "read", site.owner(objects), True)
        for grant in self._direct:
            if any(is_within(grant.source, git_dir) for git_dir in git_dirs):
                raise Refusal(f"{grant.why} {grant.source} is in a git directory, which cannot be written directly")
            # Staged even here: a file that the jail adds to a git directory can redirect its configuration.
            for git_dir in git_dirs:
                if self._is_shown_by(grant, git_dir) and not nearest_above(git_dir, git_dirs):
                    yield Grant(git_dir, rebase(git_dir, grant.source, grant.at), "a repository", "staged", grant.owner)

    def pin(self, layout: Layout) -> None:
        """Nothing filters a direct mount's writes, so what git would run must be read-only there."""
        survey = self.survey
        parts = [f"{git_dir}/{name}" for git_dir in survey.git_dirs for name in INSTRUCTIONS]
        for grant in self._direct:
            for path in (*parts, *survey.pointers, *survey.instructions):
                if not self._is_shown_by(grant, path):
                    continue
                if os.path.exists(path) and host.real_path(path) == path:
                    layout.pin(rebase(path, grant.source, grant.at), "git's hooks or configuration")
                elif not nearest_above(path, survey.git_dirs):
                    raise Refusal(
                        f"git takes hooks or configuration from {path}, which cannot be made read-only because it is "
                        f"missing or behind a link; create it, or do without direct writes to {grant.source}"
                    )

    def _is_elsewhere(self, path: str) -> bool:
        return not is_within(path, self._site.workspace) and self._site.may_show_unasked(path)

    def _is_shown_by(self, grant: Grant, path: str) -> bool:
        masks = (hidden for hidden in self._site.hidden if is_below(hidden, grant.source))
        return is_below(path, grant.source) and not any(is_within(path, mask) for mask in masks)
