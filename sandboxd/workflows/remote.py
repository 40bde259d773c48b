"""Imports from other repositories. Each is fetched once, and kept in the repository under its commit's hash."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from sandboxd.errors import Refusal, explain
from sandboxd.files import write_whole
from sandboxd.workflows.source import MAX_FILE_BYTES

CACHE = ".github/aw/imports"
_COMMIT = "[0-9a-f]{40}"


class Remote(NamedTuple):
    repository: str
    path: str
    ref: str

    @classmethod
    def parse(cls, text: str) -> "Remote | None":
        found = re.fullmatch(r"([\w-]+/\w[\w.-]*|[\w-]+/\.github)/([^@]+\.md)@([\w./+-]{1,200})", text, re.ASCII)
        return cls(*found.groups()) if found else None

    def file(self, root: Path) -> Path:
        """Under the name that gh-aw gives it."""
        return root / CACHE / self.repository / self.ref / self.path.replace("/", "_")


class Absent(Refusal):
    pass


def keep(remote: Remote, root: Path, may_fetch: bool) -> Remote:
    """The same at a commit, once its file is in the cache. A branch is followed only the first time."""
    note = root / CACHE / remote.repository / "refs" / quote(remote.ref, safe="")
    if not note.resolve().is_relative_to(root) or ".." in remote.ref:
        raise Refusal("its copy would be outside the repository; check the ref, and links in .github")
    try:
        pinned = remote._replace(ref=_known_commit(remote, root, note))
        if pinned.ref and pinned.file(root).is_file():
            return pinned
        if not may_fetch:
            raise Absent(f"it is not in {CACHE}; run `sandboxd compile`, and commit that directory")
        commit, content = _fetch(pinned if pinned.ref else remote)
        pinned = remote._replace(ref=commit)
        _write(pinned.file(root), content, root)
        if commit != remote.ref:
            _write(note, f"{commit}\n".encode(), root)
    except OSError as error:
        raise Refusal(f"cannot keep a copy: {explain(error)}") from None
    return pinned


def _known_commit(remote: Remote, root: Path, note: Path) -> str:
    if re.fullmatch(_COMMIT, remote.ref):
        return remote.ref
    if note.is_file():
        found = re.match(_COMMIT, note.read_text(errors="replace"))
        return found[0] if found else ""
    if note.parent.exists():
        return ""
    # gh-aw keeps copies and no note of their refs, so one of its caches is usable if it leaves no doubt.
    commits = [each.name for each in note.parent.parent.glob("*") if re.fullmatch(_COMMIT, each.name)]
    commits = [each for each in commits if remote._replace(ref=each).file(root).is_file()]
    return commits[0] if len(commits) == 1 else ""


def _write(file: Path, content: bytes, root: Path) -> None:
    if not file.resolve().is_relative_to(root):
        raise Refusal(f"its copy would be outside the repository; remove the link in {CACHE}")
    file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, content)


def _fetch(remote: Remote) -> tuple[str, bytes]:
    from base64 import b64decode

    from githubkit import GitHub
    from githubkit.exception import GitHubException, RequestFailed

    from sandboxd.policy.github import addresses

    token = (os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN") or "").strip()
    api = addresses(os.environ)[1]
    try:
        with GitHub(token or None, base_url=api, auto_retry=False, timeout=30) as github:
            commit = github.request("GET", f"/repos/{remote.repository}/commits/{quote(remote.ref)}").json()["sha"]
            url = f"/repos/{remote.repository}/contents/{quote(remote.path)}"
            file = github.request("GET", url, params={"ref": commit}).json()
        if re.fullmatch(_COMMIT, commit) and len(content := b64decode(file["content"])) <= MAX_FILE_BYTES and content:
            return commit, content
    except RequestFailed as error:
        kind = Absent if (status := error.response.status_code) in (404, 422) else Refusal
        raise kind(f"GitHub answered {status}; check the path and the ref, or set GH_TOKEN") from None
    except GitHubException:
        raise Refusal(f"cannot reach {api}; compile where it can be reached, and commit {CACHE}") from None
    except (ValueError, TypeError, KeyError):
        pass
    raise Refusal(f"GitHub sent no file of 1 byte to {MAX_FILE_BYTES >> 20} MiB; check the path")
