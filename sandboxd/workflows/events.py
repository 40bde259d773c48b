"""Events that started an agent, stored for `sandboxd workflow eval` to replay."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from sandboxd.errors import Refusal
from sandboxd.record_files import RESULT
from sandboxd.workflows.basics import Json
from sandboxd.workflows.contexts import field, github_context, read_event

FILE = "event.json"  # in the artifact `agent`
MAX_KEPT, MAX_BYTES = 200, 1 << 20  # for each workflow, and of each event
_THREADS = {"issue", "pull_request", "discussion"}
# Not `changes`, which has the text that an edit took out, and the private repository that an issue was moved to.
_PUBLISHED = {
    *_THREADS,
    *"action number before after comment review label assignee milestone sender repository".split(),
}


def _encoded(name: str, event: Json) -> bytes | None:
    content = json.dumps({"event_name": name, "event": event}, sort_keys=True).encode()
    return content if len(content) <= MAX_BYTES else None


def add_to_artifact(directory: Path, environment: Mapping[str, str]) -> None:
    """Anyone can download a public repository's artifacts, so they get nothing that is not public already."""
    github = github_context(environment)
    if field(event := github["event"], "repository", "private") is not True:
        if not event.keys() & _THREADS:
            return
        event = {key: value for key, value in event.items() if key in _PUBLISHED}
    if content := _encoded(github["event_name"], event):
        (directory / FILE).write_bytes(content)


def keep(directory: Path, name: str, event: Json) -> None:
    """The same event is kept once, and the oldest make room."""
    if content := _encoded(name, event):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        (directory / f"{hashlib.sha256(content).hexdigest()[:12]}.json").write_bytes(content)
        for path in [*files_in(directory)][MAX_KEPT:]:
            path.unlink(missing_ok=True)


def files_in(place: Path) -> Iterator[Path]:
    """The newest first. A directory holds events, or artifacts that each hold one."""
    if not place.exists():
        raise Refusal(f"there is no {place}; name an event's JSON, or a directory of them")
    found = [place] if place.is_file() else [*place.rglob(FILE)]
    if place.is_dir() and not (place / RESULT).exists():
        found += (path for path in place.glob("*.json") if path.name != FILE)
    return iter(sorted(found, key=lambda path: (-path.stat().st_mtime_ns, path)))


def load(path: str) -> tuple[str | None, Json]:
    """With its name, unless the file is the bare event, as GitHub sends it."""
    content = read_event(path)
    if content.keys() == {"event_name", "event"} and isinstance(content["event"], dict):
        return str(content["event_name"]), content["event"]
    return None, content
