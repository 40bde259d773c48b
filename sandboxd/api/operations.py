"""The API. Each handler's docstring is its description in OpenAPI."""

import asyncio
import signal
from contextlib import suppress
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta

from sandboxd.api import approvals, control, forensics, frames, history, leases, outcomes
from sandboxd.api.openapi import describe_api
from sandboxd.api.routing import Call, Operation
from sandboxd.errors import Refusal
from sandboxd.policy.model import Invalid, RunRequest, Window
from sandboxd.policy.values import Strict
from sandboxd.record_files import EVENTS, PROPOSALS, TRANSCRIPTS
from sandboxd.records.record import to_json
from sandboxd.records.result import BitBalance, Result
from sandboxd.runs.manager import DryRun, WrongState
from sandboxd.runs.run import GRACE_SECONDS, Run

FOLLOW_SECONDS = 0.05


class Listing(Strict, frozen=True):
    all: Annotated[bool, Meta(description="Include runs that have ended.")] = False
    before: Annotated[str, Meta(description="The last id of the previous page.")] = ""
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class Waiting(Strict, frozen=True):
    wait: Annotated[bool, Meta(description="Reply when the run has ended.")] = False


class Following(Strict, frozen=True):
    follow: Annotated[bool, Meta(description="Keep sending until the run has ended.")] = False


class Stopping(Strict, frozen=True):
    grace: Annotated[float, Meta(ge=0, le=3600, description="Seconds from SIGTERM to SIGKILL.")] = GRACE_SECONDS


class Signalling(Strict, frozen=True):
    signal: Literal["SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGKILL"]


class Applying(Strict, frozen=True):
    force: Annotated[bool, Meta(description="Overwrite what the host changed meanwhile.")] = False


async def create_run(call: Call) -> Result | web.StreamResponse:
    """Start a run. With `Accept: application/vnd.sandboxd.stream`, also attach to it from its first byte."""
    is_attached = frames.MEDIA_TYPE in call.request.headers.get("Accept", "")
    try:
        run = call.runs.start(await call.runs.order(call.caller, call.body), is_attached)
        try:
            await run.launched.wait()
        except asyncio.CancelledError:
            run.end("client-gone", "the client went away")
            raise
        if run.refusal:
            raise Refusal(run.refusal)
    except Refusal:
        call.runs.count_refusal()
        raise
    return await _relay(call, run, 201) if is_attached else run.result


async def attach(call: Call) -> web.StreamResponse:
    """Read a run's output, starting with the last MiB. If this connection closes first, the run is killed."""
    run = call.runs.find(call.caller, call.run_id)
    if not run or run.streams.is_attached:
        raise WrongState("this run's output has gone to another client, or is no longer kept")
    run.streams.is_attached = True
    return await _relay(call, run, 200)


async def _relay(call: Call, run: Run, status: int) -> web.StreamResponse:
    response = web.StreamResponse(status=status, headers={"Content-Type": frames.MEDIA_TYPE})
    try:
        await response.prepare(call.request)
        await response.write(frames.frame(frames.STARTED, to_json(run.result)))
        async for name, data in run.streams.output():
            await response.write(frames.frame(frames.OUTPUT_KINDS[name], data))
        if frames.TELLING_OF_EXIT in call.request.headers.get("Accept", ""):
            await response.write(frames.frame(frames.EXITED, b""))
    except BaseException:
        run.end("client-gone", "the client went away")
        raise
    await run.ended.wait()
    last = frames.frame(frames.ENDED, to_json(run.result))
    if frames.WITH_RECORD in call.request.headers.get("Accept", ""):
        with suppress(Refusal, OSError), open(call.runs.record_file(call.caller, run.id, EVENTS), "rb") as file:
            if len(record := file.read(frames.MAX_RECORD_BYTES + 1)) <= frames.MAX_RECORD_BYTES:
                last = frames.frame(frames.RECORD, record) + last
    await response.write_eof(last)
    return response


async def write_stdin(call: Call) -> None:
    """Send the body to the command's stdin as it arrives, then close that."""
    if run := call.runs.find(call.caller, call.run_id):
        try:
            while (data := await call.request.content.readany()) and await run.streams.write(data):
                pass
        finally:
            run.streams.close_input()


async def close_output(call: Call) -> None:
    """Stop reading `stdout` or `stderr`. The command's next write there gets SIGPIPE."""
    if (name := call.request.match_info["stream"]) not in frames.OUTPUT_KINDS:
        raise Invalid((), f"a stream is one of {', '.join(frames.OUTPUT_KINDS)}")
    if run := call.runs.find(call.caller, call.run_id):
        run.streams.close_output(name)


async def resize(call: Call) -> None:
    """Set the size of the run's terminal."""
    if run := call.runs.find(call.caller, call.run_id):
        run.streams.resize(call.body.rows, call.body.columns)


async def send_signal(call: Call) -> None:
    """Send the command a signal."""
    if run := call.runs.find(call.caller, call.run_id):
        await run.signal(signal.Signals[call.body.signal])


async def stop_run(call: Call) -> Result:
    """End a run, and reply when its changes are applied and its record is whole."""
    if run := call.runs.find(call.caller, call.run_id):
        run.end("stopped", "the run was stopped", call.body.grace)
        await run.ended.wait()
    return call.runs.describe(call.caller, call.run_id)


async def list_runs(call: Call) -> list[Result]:
    """Your runs, newest first."""
    return call.runs.listing(call.caller, call.query.all, call.query.before or None, call.query.limit)


async def inspect_run(call: Call) -> Result:
    """A run, in the form of its result.json."""
    if call.query.wait and (run := call.runs.find(call.caller, call.run_id)):
        await run.ended.wait()
    return call.runs.describe(call.caller, call.run_id)


async def read_events(call: Call) -> web.StreamResponse:
    """A run's events.jsonl."""
    return await _send_record(call, EVENTS)


async def read_transcripts(call: Call) -> web.StreamResponse:
    """A run's transcripts.jsonl, if its policy asked for one."""
    return await _send_record(call, TRANSCRIPTS)


async def read_proposals(call: Call) -> web.StreamResponse:
    """A run's proposals.jsonl, if its policy has safe-outputs."""
    return await _send_record(call, PROPOSALS)


async def _send_record(call: Call, name: str) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/jsonl"})
    with open(call.runs.record_file(call.caller, call.run_id, name), "rb", buffering=0) as events:
        await response.prepare(call.request)
        while True:
            is_last = not call.query.follow or call.runs.describe(call.caller, call.run_id).state == "ended"
            while data := events.read(1 << 18):
                await response.write(data)
                await asyncio.sleep(0)
            if is_last:
                return response
            await asyncio.sleep(FOLLOW_SECONDS)


async def show_changes(call: Call) -> web.Response:
    """The changes that a run left waiting."""
    return web.Response(body=await call.runs.diff(call.caller, call.run_id), content_type="text/x-diff")


async def apply_changes(call: Call) -> Result:
    """Apply the changes that a run left waiting. `changes` in the reply says what became of them."""
    return await asyncio.shield(call.runs.decide(call.caller, call.run_id, apply=True, force=call.body.force))


async def discard_changes(call: Call) -> Result:
    """Drop the changes that a run left waiting."""
    return await asyncio.shield(call.runs.decide(call.caller, call.run_id, apply=False))


async def plan_run(call: Call) -> DryRun:
    """What a run would be given. Nothing is started."""
    return await call.runs.dry_run(call.caller, call.body)


async def list_ecosystems(call: Call) -> dict[str, list[str]]:
    """The rules that each ecosystem's name stands for, the operator's included, but for a request's `registries`."""
    return call.runs.ecosystems()


async def read_ledger(call: Call) -> list[BitBalance]:
    """The bits that your runs have paid enclaves in the last 24 hours, by repository."""
    return await call.runs.bit_balances(call.caller)


async def read_description(call: Call) -> dict[str, Any]:
    """This description."""
    return describe_api(OPERATIONS)


_FRAMES = {
    frames.MEDIA_TYPE: "Frames of a kind byte, a 4-byte big-endian length and the data. Kinds: 0 the run as JSON "
    "(first), 1 stdout, 2 stderr, 3 the terminal, 4 the ended run as JSON (last). With `; record=1` in Accept, 5 is a "
    "small events.jsonl, before the last. With `; exit=1` at its end, an empty 6 follows the last output."
}
_RUN = "/v1/runs/{run}"
OPERATIONS = [
    Operation("POST", "/v1/runs", create_run, body=RunRequest, reply=Result, status=201, streams=_FRAMES),
    Operation("GET", "/v1/runs", list_runs, query=Listing, reply=list[Result]),
    Operation("GET", _RUN, inspect_run, query=Waiting, reply=Result),
    Operation("GET", f"{_RUN}/attach", attach, streams=_FRAMES),
    Operation("PUT", f"{_RUN}/stdin", write_stdin, takes_bytes=True),
    Operation("DELETE", f"{_RUN}/output/{{stream}}", close_output),
    Operation("POST", f"{_RUN}/resize", resize, body=Window),
    Operation("POST", f"{_RUN}/signal", send_signal, body=Signalling),
    Operation("POST", f"{_RUN}/stop", stop_run, body=Stopping, reply=Result),
    Operation("GET", f"{_RUN}/events", read_events, query=Following, streams={"application/jsonl": "An event a line."}),
    Operation(
        "GET", f"{_RUN}/transcripts", read_transcripts, query=Following, streams={"application/jsonl": "A call a line."}
    ),
    Operation(
        "GET", f"{_RUN}/proposals", read_proposals, query=Following, streams={"application/jsonl": "An item a line."}
    ),
    Operation("GET", f"{_RUN}/diff", show_changes, streams={"text/x-diff": "In the form of `git diff`."}),
    Operation("POST", f"{_RUN}/apply", apply_changes, body=Applying, reply=Result),
    Operation("POST", f"{_RUN}/discard", discard_changes, reply=Result),
    Operation("POST", "/v1/plans", plan_run, body=RunRequest, reply=DryRun),
    *forensics.OPERATIONS,
    *control.OPERATIONS,
    *history.OPERATIONS,
    *approvals.OPERATIONS,
    *outcomes.OPERATIONS,
    *leases.OPERATIONS,
    Operation("GET", "/v1/ecosystems", list_ecosystems, reply=dict[str, list[str]]),
    Operation("GET", "/v1/enclaves/ledger", read_ledger, reply=list[BitBalance]),
    Operation("GET", "/v1/openapi.json", read_description, reply=dict[str, Any]),
]
