"""Rejects commits that bring in a dependency with malware, or with a High or Critical advisory."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote

from sandboxd.outputs.changes import LINK, Changes
from sandboxd.outputs.context import Context
from sandboxd.outputs.gates.advisories import Advisory, Database, Vulnerability
from sandboxd.outputs.gates.lines import shown
from sandboxd.outputs.gates.manifests import Dependency, dependencies_in, is_manifest
from sandboxd.outputs.gates.settings import Gates
from sandboxd.outputs.gates.versions import LOWEST, exact, span
from sandboxd.outputs.item import Rejected

MAX_QUERY_LENGTH = 6000  # servers commonly stop at 8 KB; this also keeps under GitHub's 1,000 packages


class DependencyGate:
    def __init__(self, gates: Gates, context: Context, environment: Mapping[str, str]) -> None:
        url = (gates.advisories_url or context.api_url).rstrip("/")
        token = environment.get("GITHUB_TOKEN") or environment.get("GH_TOKEN") or ""
        self._database = Database(url, token.strip() if url == context.api_url else "")

    def check(self, changes: Changes) -> None:
        """Raises Rejected."""
        added = _added(changes)
        for kind in ("malware", "reviewed"):
            for batch in _batches(sorted(added)):
                for dependency, advisory in self._affected(kind, batch):
                    what = "is malware" if kind == "malware" else f"has a {advisory.severity} vulnerability"
                    named = shown(f"{dependency.name} {dependency.spec}".strip())
                    raise Rejected(
                        f"{shown(added[dependency])}: {named} {what} ({shown(advisory.ghsa_id)});"
                        " choose another version or another package"
                    )

    def _affected(self, kind: str, batch: list[Dependency]) -> Iterator[tuple[Dependency, Advisory]]:
        """GitHub judges an exact version, by its ecosystem's rules. A range is judged here."""
        asked = [question for dependency in batch for question in _questions(dependency)]
        for advisory in self._database.ask(kind, batch[0].ecosystem, asked):
            if kind != "malware" and advisory.severity not in ("high", "critical"):
                continue
            for dependency in batch:
                entries = [
                    each
                    for each in advisory.vulnerabilities or ()
                    if each.package and _plain(each.package.name or "") == _plain(dependency.name)
                ]
                if entries and not exact(dependency.spec):
                    is_affected = any(_takes(dependency.spec, each, kind) for each in entries)
                else:  # the answer does not say which of the versions asked about it is for
                    alone = kind, dependency.ecosystem, _questions(dependency)
                    is_suspect = bool(entries) or not advisory.vulnerabilities
                    is_affected = is_suspect and advisory in self._database.ask(*alone)
                if is_affected:
                    yield dependency, advisory


def _added(changes: Changes) -> dict[Dependency, str]:
    """With the path of each."""
    added: dict[Dependency, str] = {}
    for file in changes.files:
        if file.new is None or not is_manifest(file.path):
            continue
        if file.new_mode == LINK or (now := dependencies_in(file.path, file.new)) is None:
            problem = "it is a link" if file.new_mode == LINK else "it cannot be parsed"
            raise Rejected(f"{shown(file.path)}: {problem}, so its dependencies cannot be checked; correct it")
        added = dict.fromkeys(now - (dependencies_in(file.path, file.old) or set()), file.path) | added
    return added


def _plain(name: str) -> str:
    return re.sub("[-_.]+", "-", name).lower()


def _questions(dependency: Dependency) -> list[str]:
    version = exact(dependency.spec)
    names = {dependency.name, _plain(dependency.name)} if dependency.ecosystem == "pip" else {dependency.name}
    return [f"{name}@{version}" if version else name for name in sorted(names)]


def _batches(dependencies: list[Dependency]) -> list[list[Dependency]]:
    batches: list[list[Dependency]] = []
    room = 0
    for dependency in dependencies:
        size = sum(len(quote(f"{question},", safe="")) + 3 for question in _questions(dependency))
        if size > room or dependency.ecosystem != batches[-1][0].ecosystem:
            batches.append([])
            room = MAX_QUERY_LENGTH
        batches[-1].append(dependency)
        room -= size
    return batches


def _takes(spec: str, entry: Vulnerability, kind: str) -> bool:
    """A range must allow no malware. Otherwise what counts is its newest version, which an installer takes."""
    allowed, affected = span(spec), span(entry.vulnerable_version_range or "")
    has_no_fix = not entry.first_patched_version and allowed.low > LOWEST
    return allowed.meets(affected) and (kind == "malware" or affected.high >= allowed.high or has_no_fix)
