"""Keeps the local repositories of a run's enclaves from its other jails."""

import os
from collections.abc import Iterable

from sandboxd.errors import Refusal
from sandboxd.jail.layout import Grant
from sandboxd.jail.site import Site
from sandboxd.paths import is_within
from sandboxd.workspace.git_survey import GitSurvey

WHY = "an enclave's repository"


def enclose(site: Site, paths: Iterable[str]) -> set[str]:
    """Hides each, and its history wherever that lies. Returns all that it hid."""
    survey, hidden = GitSurvey(site.home, site.environment.get("PATH", "")), set()
    for path in paths:
        if not os.path.isdir(path):
            raise Refusal(f"{WHY} {path} is not a directory")
        if own := next((each for each in site.own_paths if is_within(each, path)), None):
            raise Refusal(f"{WHY} {path} holds sandboxd's own {own}; move one of them")
        hidden.add(path)
        survey.search(path, is_exhaustive=False)
        survey.add_checkout(path)
    hidden.update(survey.git_dirs, *map(survey.borrowed_objects, survey.git_dirs))
    site.chosen_hidden |= hidden
    site.hide(hidden, WHY)
    return hidden


def check_unseen(hidden: set[str], grants: Iterable[Grant]) -> None:
    """A grant of a hidden path, or of something in it, would lift the mask."""
    for grant in grants:
        if path := next((each for each in hidden if is_within(grant.source, each)), None):
            raise Refusal(f"{grant.why} {grant.source} would show {WHY}, at {path}; keep the two apart")
