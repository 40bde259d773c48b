"""Records for tests: written through the product's own code, or forged without it."""

import hashlib
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sandboxd.records.events import RunEnded, RunStarted
from sandboxd.records.store import Store, new_run_id

START = datetime(2026, 3, 1, 14, 0, tzinfo=UTC)


def write_record(state, events, command=("make",), ending=None):
    """`events` are (seconds, event). Returns the path of events.jsonl."""
    Path(state).mkdir(exist_ok=True)
    record = Store(str(state)).create(0, run := new_run_id())
    record.extend([(START, RunStarted(run, 0, 70000, [*command], "/work", {}, [], []))])
    timed = [(START + timedelta(seconds=seconds), event) for seconds, event in events]
    end = max([START, *(time for time, _ in timed)]) + timedelta(seconds=1)
    record.extend([*timed, (end, ending or RunEnded("exited", 0))])
    record.write_result()
    record.finish()
    record.close()
    return Path(record.directory, "events.jsonl")


def read_events(path):
    return [*map(json.loads, path.read_bytes().splitlines())]


def rechain(path, events, without=()):
    """As a forger would, who has read the manual."""
    previous, lines = "0" * 64, []
    for number, event in enumerate(events, 1):
        fields = {name: value for name, value in event.items() if name not in without}
        lines.append(json.dumps(fields | {"seq": number, "prev": previous}, separators=(",", ":")).encode())
        previous = hashlib.sha256(lines[-1]).hexdigest()
    path.write_bytes(b"".join(line + b"\n" for line in lines))


def verdict(caller, *arguments):
    done = caller.sandboxd("verify", *map(str, arguments))
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def fails(caller, why, *arguments):
    status, said = verdict(caller, *arguments)
    assert (status, why in said) == (1, True), said
    return True
