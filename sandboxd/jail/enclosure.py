"""Keeps the local repositories of a run's enclaves from its other jails."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterable

from sandboxd.errors import Refusal
from sandboxd.jail.layout import Grant
from sandboxd.jail.site import Site
from sandboxd.paths import ancestors, is_within, relative
from sandboxd.workspace.git_config import read_small_file
from sandboxd.workspace.git_survey import GitSurvey

WHY = "an enclave's repository"
_SUBMODULE = b"160000 "  # its mode in an index
_REMOTE = re.compile(r'\[remote "[^\[]*?\burl *= *\S*[/:]([\w-]+/[\w.-]+?)(?:\.git)?/?\s')


def enclose(site: Site, paths: list[str]) -> set[str]:
    """Hides each, and its history wherever that lies. Returns all that it hid."""
    survey, hidden = GitSurvey(site.home, site.environment.get("PATH", "")), {*paths}
    for inner, outer in itertools.permutations(paths, 2):
        if is_within(inner, outer):
            raise Refusal(
                f"{WHY} {inner} is also in {outer}, and so could be asked about on that one's budget; part them"
            )
    for path in paths:
        if not os.path.isdir(path):
            raise Refusal(f"{WHY} {path} is not a directory")
        if own := next((each for each in site.own_paths if is_within(each, path)), None):
            raise Refusal(f"{WHY} {path} holds sandboxd's own {own}; move one of them")
        if not os.listdir(path):
            raise Refusal(f"{WHY} {path} is empty; check it out first, with `git submodule update --init` if it is one")
        _check_untracked(site, path)
        survey.search(path, is_exhaustive=False)
        if path in survey.git_dirs:
            raise Refusal(f"{WHY} {path} is a git directory, and enclaves get no history; give a checkout of it")
    hidden.update(survey.git_dirs, *map(survey.borrowed_objects, survey.git_dirs))
    site.chosen_hidden |= hidden
    site.hide(hidden, WHY)
    return hidden


def _check_untracked(site: Site, path: str) -> None:
    survey = GitSurvey(site.home, site.environment.get("PATH", ""))
    variables = {"PATH": f"{os.defpath}:/usr/local/bin", "GIT_CONFIG_NOSYSTEM": "1", "GIT_ALLOW_PROTOCOL": ""}
    for above in ancestors(path):
        if not (os.access(f"{above}/.git", os.F_OK) and (git_dirs := survey.add_checkout(above))):
            continue
        # Once it is named, git reads it whoever owns it. Nothing that its settings name may run.
        git = ["git", f"--git-dir={git_dirs[0]}", "--work-tree=.", "-c", "core.fsmonitor=false", "--literal-pathspecs"]
        command = [*git, "ls-files", "--stage", "--", relative(path, above)]
        try:
            entries = subprocess.run(command, cwd=above, env=variables, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise Refusal(f"git cannot tell whether {above} tracks {WHY} {path}; move it out of there") from None
        if not all(entry.startswith(_SUBMODULE) for entry in entries.splitlines()):
            raise Refusal(f"{WHY} {path} is part of {above}, whose history the agent can read; give that checkout")


def check_unseen(hidden: set[str], grants: Iterable[Grant]) -> None:
    """A grant of a hidden path, or of something in it, would lift the mask."""
    for grant in grants:
        if path := next((each for each in hidden if is_within(grant.source, each)), None):
            raise Refusal(f"{grant.why} {grant.source} would show {WHY}, at {path}; keep the two apart")


def check_no_clone(site: Site, git_dirs: Iterable[str]) -> None:
    """Of a private repository, among the checkouts that the jail is given."""
    for git_dir in git_dirs if site.wishes.withheld else ():
        if any(is_within(git_dir, hidden) for hidden in site.chosen_hidden):
            continue
        for name in _REMOTE.findall(os.fsdecode(read_small_file(f"{git_dir}/config") or b"").lower()):
            if name in site.wishes.withheld:
                raise Refusal(
                    f"the agent could read {name} in {git_dir}; give that checkout as the repository's `path`, "
                    "which hides it, or remove it"
                )
