"""`sandboxd verify`: gathers a record's parts and a key to trust. Each function returns what to tell of a good one."""

import base64
import os
from contextlib import closing, suppress

from sandboxd.cli.client import Daemon, Refused
from sandboxd.errors import Refusal
from sandboxd.record_files import EVENTS, RESULT, TRANSCRIPTS
from sandboxd.records.signing import PUBLIC_KEY
from sandboxd.records.store import RUN_ID
from sandboxd.records.verification import (
    MAX_LINE_BYTES,
    Chain,
    Unverified,
    check_result,
    check_signature,
    check_signed,
    check_transcripts,
    lines_of,
    read_chain,
)

_MAX_KEY_FILE_CHARACTERS = 4096


def read_key(given: str) -> str:
    """A key is never taken for a file, which an agent could have left under that name."""
    text = given
    if not PUBLIC_KEY.fullmatch(given.strip()) and os.path.exists(given):
        with open(given, encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_MAX_KEY_FILE_CHARACTERS)
    if not PUBLIC_KEY.fullmatch(text := text.strip()):
        raise Refusal("--key takes the line that `sandboxd key` prints (ed25519:...), or a UTF-8 file that holds it")
    return text


def verify_run(run_id: str, key: str | None) -> list[str]:
    with closing(Daemon()) as daemon:
        held = daemon.call("GET", f"/v1/runs/{run_id}/holdings")
        if EVENTS not in held["files"]:
            raise Unverified(f"{EVENTS} was removed")
        with daemon.open("GET", f"/v1/runs/{run_id}/events") as events:
            chain = read_chain(lines_of(events), held["is_running"])
        _check_run(chain, run_id)
        if held["is_running"]:
            raise Unverified(f"the run is still going, and is signed when it ends; its {chain.events:,} events chain")
        check_signed(chain)
        check_signature(chain, key := key or daemon.call("GET", "/v1/key")["key"])
        if held["result"] is None:
            raise Unverified(f"{RESULT} was removed")
        check_result(chain, base64.b64decode(held["result"]), key)
        if chain.waiting and "staged" not in held["files"]:
            raise Unverified("the record ends with changes waiting, but none wait: an apply or discard was cut off")
        checked, extra = [EVENTS, RESULT], 0
        if TRANSCRIPTS in held["files"]:
            with daemon.open("GET", f"/v1/runs/{run_id}/transcripts") as transcripts:
                checked, extra = [*checked, TRANSCRIPTS], check_transcripts(chain, transcripts)
        elif chain.transcripts:
            raise Unverified(f"{TRANSCRIPTS} was removed")
    return _good(chain, checked, extra)


def verify_file(path: str, key: str | None, run_id: str | None) -> list[str]:
    with open(path, "rb") as file:
        chain = read_chain(lines_of(file))
    _check_run(chain, run_id or chain.run)
    check_signed(chain)
    key, latest = (key, None) if key else _ask_daemon(chain.run)
    check_signature(chain, key)
    checked, notes, extra = [EVENTS], [], 0
    # A file under another name may lie among other runs' files.
    directory = os.path.dirname(path) or "."
    beside = os.listdir(directory) if os.path.basename(path) == EVENTS else []
    if RESULT in beside:
        with open(f"{directory}/{RESULT}", "rb") as file:
            check_result(chain, file.read(MAX_LINE_BYTES), key)
        checked.append(RESULT)
    if TRANSCRIPTS in beside and chain.has_transcripts:
        with open(f"{directory}/{TRANSCRIPTS}", "rb") as file:
            checked, extra = [*checked, TRANSCRIPTS], check_transcripts(chain, file)
    elif TRANSCRIPTS in beside:
        notes.append(f"the {TRANSCRIPTS} beside it is not this run's, which kept none")
    if absent := [name for name in [RESULT, *[TRANSCRIPTS] * chain.has_transcripts] if name not in checked]:
        notes.append(f"not found beside it, so not checked: {', '.join(absent)}")
    if chain.waiting and latest:
        check_result(chain, latest, key, f"the daemon's {RESULT}")
    elif chain.waiting:
        notes.append("changes were waiting when this was signed; only the daemon knows of a later apply or discard")
    return _good(chain, checked, extra) + [f"note: {note}" for note in notes]


def _ask_daemon(run_id: str) -> tuple[str, bytes | None]:
    """Its key, and its own result.json of that run if it has one for this caller."""
    try:
        daemon = Daemon()
    except Refusal as error:
        raise Refusal(f"no key to check with: pass --key with what `sandboxd key` prints, since {error}") from None
    with closing(daemon):
        key, result = daemon.call("GET", "/v1/key")["key"], None
        with suppress(Refused):
            result = daemon.call("GET", f"/v1/runs/{run_id}/holdings")["result"] if RUN_ID.fullmatch(run_id) else None
    return key, base64.b64decode(result) if result else None


def _check_run(chain: Chain, run_id: str) -> None:
    if chain.run != run_id:
        raise Unverified(f"this is the record of run {chain.run[:40]}, not of {run_id}")


def _good(chain: Chain, checked: list[str], extra_transcripts: int) -> list[str]:
    lines = [f"verified: run {chain.run}, {chain.events:,} events ({', '.join(checked)})", f"signed by {chain.signer}"]
    if chain.ending == "interrupted":
        lines.append("note: the run was interrupted; if its daemon died, the last events may not have been recorded")
    if extra_transcripts:
        lines.append(f"note: nothing vouches for the last {extra_transcripts} of the lines in {TRANSCRIPTS}")
    return lines
