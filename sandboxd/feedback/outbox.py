"""Deliveries wait in the caller's own directory while no daemon takes them."""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from sandboxd.cli.client import Refused
from sandboxd.cli.output import say
from sandboxd.cli.state_home import state_home
from sandboxd.errors import Refusal, explain
from sandboxd.feedback.asking import Asker, daemon_in_passing
from sandboxd.files import write_whole
from sandboxd.store.feedback_types import Delivery

MAX_WAITING = 10_000


def send(deliveries: list[Delivery]) -> None:
    """Raises OSError or Refusal if they can be neither sent nor kept."""
    unsent = [*deliveries]
    try:
        with closing(daemon_in_passing()) as daemon:
            flush(daemon)
            while unsent:
                daemon.call("POST", "/v1/outcomes", msgspec.to_builtins(unsent[0]))
                del unsent[0]
    except (Refusal, OSError, ValueError) as error:
        for each in unsent:
            _keep(msgspec.json.encode(each))
        say(f"this run's outcomes wait in {_directory()} for the next `sandboxd outcomes`, since {explain(error)}")


def flush(daemon: Asker) -> None:
    for path in _waiting():
        try:
            daemon.call("POST", "/v1/outcomes", msgspec.json.decode(path.read_bytes()))
        except FileNotFoundError:  # another command has just sent it
            continue
        except (Refused, ValueError) as error:
            if isinstance(error, Refused) and "problem" not in error.problem:  # the store's fault, not the file's
                raise
            say(f"{path.replace(path.with_suffix('.bad'))} cannot be recorded, and is set aside: {error}")
        path.unlink(missing_ok=True)


def _directory() -> Path:
    return state_home(os.environ) / "outcomes"


def _waiting() -> Iterator[Path]:
    """Not another user's, as under `sudo --preserve-env=HOME`: the daemon would take them for this caller's."""
    directory = _directory()
    if os.path.isdir(directory) and directory.stat().st_uid == os.geteuid():
        yield from sorted(directory.glob("*.json"))


def _keep(content: bytes) -> None:
    (directory := _directory()).mkdir(0o700, parents=True, exist_ok=True)
    if directory.stat().st_uid != os.geteuid():
        raise Refusal(f"no daemon took them, and {directory} is another user's; set XDG_STATE_HOME")
    if len(os.listdir(directory)) >= MAX_WAITING:
        raise Refusal(f"{MAX_WAITING:,} runs' outcomes wait in {directory} already; start the daemon")
    write_whole(directory / f"{time.time_ns()}-{os.getpid()}.json", content)  # named so that they are sent in order
