"""Which logs `awf logs` reads: a directory's, or those of a run that is still going."""

import glob
import os
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial

import msgspec

from sandboxd.awf.logs.access import Request, requests_in, timestamp_of
from sandboxd.awf.logs.manifest import manifest_of
from sandboxd.awf.logs.parsing import Manifest, parse_request
from sandboxd.awf.logs.places import behind_sudo, temporary_directory
from sandboxd.awf.logs.writing import ACCESS, AUDIT, AUDIT_PREFIX, LOGS_PREFIX, MANIFEST
from sandboxd.cli.client import Daemon
from sandboxd.cli.output import say
from sandboxd.cli.sources import open_lines, parse_event
from sandboxd.errors import Refusal, explain
from sandboxd.files import open_regular

MAX_LINE_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 64 << 20
_FOLLOW_SECONDS = 0.2


@dataclass
class Saved:
    path: str  # of access.log, or of whichever file was named

    def __str__(self) -> str:
        return self.directory

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)

    @property
    def written(self) -> float:
        """Unlike a name or a modification time, this cannot be set to a later one."""
        return os.lstat(self.path).st_ctime

    def lines(self, follow: bool = False) -> Iterator[str]:
        return _lines(self.path, follow)

    def requests(self, follow: bool = False) -> Iterator[Request]:
        return _parsed(self.path, follow)

    def audited(self) -> Iterator[Request]:
        """audit.jsonl has the firewall's reasons, so reports prefer it."""
        is_empty, path = True, f"{self.directory}/{AUDIT}"
        if os.path.basename(self.path) == ACCESS and os.path.lexists(path):
            for request in _parsed(path, False):
                is_empty = False
                yield request
        if is_empty:
            yield from self.requests()

    def manifest(self) -> Manifest | None:
        above, name = os.path.split(self.directory)
        twin = f"{above}/{name.replace(LOGS_PREFIX, AUDIT_PREFIX)}"
        for directory in filter(None, (self.directory, twin, f"{above}/audit", os.environ.get("AWF_AUDIT_DIR"))):
            if os.path.lexists(path := f"{directory}/{MANIFEST}"):
                try:
                    with open_regular(path) as file:
                        return msgspec.json.decode(file.read(MAX_MANIFEST_BYTES).decode("utf-8-sig"), type=Manifest)
                except OSError as error:
                    say(explain(error))
                except (ValueError, RecursionError) as error:
                    say(f"{path} is not a manifest of at most {MAX_MANIFEST_BYTES >> 20} MiB: {error}")
        return None


@dataclass
class Live:
    run: str

    def __str__(self) -> str:
        return f"run {self.run}"

    def lines(self, follow: bool = False) -> Iterator[str]:
        return map(Request.squid_line, self.requests(follow))

    def requests(self, follow: bool = False) -> Iterator[Request]:
        with open_lines(self.run, follow=follow) as lines:
            yield from requests_in(filter(None, map(parse_event, lines)))

    audited = requests

    def manifest(self) -> Manifest | None:
        with open_lines(self.run) as lines:
            started = parse_event(next(lines, b""))
        return msgspec.convert(manifest_of(started["policy"], 0), Manifest) if started else None


Source = Saved | Live


def choose(asked: str | None, follow: bool = False) -> Source:
    if asked == "running":
        if not (live := _live(may_be_private=True)):
            raise Refusal("none of your runs is going; leave --source out to read the newest logs")
        return live[0]
    if asked:
        if not os.path.exists(asked):
            raise Refusal(f"there is no {asked}; give --source the directory that holds {ACCESS}, or `running`")
        if not (found := _saved_in(asked) if os.path.isdir(asked) else Saved(os.path.abspath(asked))):
            raise Refusal(f"{asked} holds no {ACCESS}; give --source a run's --proxy-logs-dir")
        return found
    # On a shared runner the run that is going may be another job's, so a job that names its logs is believed.
    sources = [*(_live_if_any() if follow or not _named() else ()), *_saved()]
    if not sources:
        raise Refusal("no logs were found; run a command with awf first, or give --source DIR or set AWF_LOGS_DIR")
    say(f"reading the logs of {sources[0]}")
    return sources[0]


def listing() -> list[str]:
    named = _named()
    lines = [f"  [running] {live.run}" for live in _live_if_any()]
    for saved in _saved():
        lines.append(f"  [{'AWF_LOGS_DIR' if saved == named else 'preserved'}] {saved} ({timestamp_of(saved.written)})")
    if not lines:
        return ["No log sources found. Run a command with awf first, or set AWF_LOGS_DIR."]
    return ["Available log sources:", *lines]


def _live(may_be_private: bool) -> list[Live]:
    with closing(Daemon(may_be_private=may_be_private)) as daemon:
        return [Live(run["id"]) for run in daemon.call("GET", "/v1/runs")]


def _live_if_any() -> list[Live]:
    with suppress(Refusal):  # saved logs need no daemon
        return _live(may_be_private=False)
    return []


def _saved() -> list[Saved]:
    """Newest first. Anyone can make a directory in /tmp, so only the caller's own and root's count."""
    owners, found = {0, os.geteuid(), *(behind_sudo() or ())[:1]}, [_named()]
    for directory in glob.glob(f"{glob.escape(temporary_directory())}/{LOGS_PREFIX}[0-9]*"):
        with suppress(FileNotFoundError):
            if os.lstat(directory).st_uid in owners and (saved := _saved_in(directory)) not in found:
                found.append(saved)
    return sorted(filter(None, found), key=lambda saved: (saved.written, saved.path), reverse=True)


def _named() -> Saved | None:
    return _saved_in(directory) if (directory := os.environ.get("AWF_LOGS_DIR")) else None


def _saved_in(directory: str) -> Saved | None:
    paths = (os.path.abspath(f"{directory}/{name}") for name in (ACCESS, f"squid-logs/{ACCESS}", AUDIT))
    return next((Saved(path) for path in paths if os.path.lexists(path)), None)


def _parsed(path: str, follow: bool) -> Iterator[Request]:
    first = unreadable = 0
    for number, line in enumerate(_lines(path, follow), 1):
        if request := parse_request(line):
            yield request
        elif line:
            first, unreadable = first or number, unreadable + 1
    if unreadable:
        say(f"{path}:{first}: this is no request, and is left out ({unreadable:,} such in all)")


def _lines(path: str, follow: bool) -> Iterator[str]:
    with open_regular(path) as file:
        while True:
            for line in iter(partial(file.readline, MAX_LINE_BYTES), b""):
                if len(line) == MAX_LINE_BYTES:
                    raise Refusal(f"{path} has a line of over {MAX_LINE_BYTES >> 20} MiB, so it is not a log")
                if follow and not line.endswith(b"\n"):  # the rest is being written
                    file.seek(-len(line), os.SEEK_CUR)
                    break
                yield line.decode(errors="replace").removeprefix("\ufeff").strip()
            if not follow:
                return
            time.sleep(_FOLLOW_SECONDS)
