"""One table of operations gives the routes, their checks, and the OpenAPI description."""

import errno
import json
import socket
import struct
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from msgspec import Struct

from sandboxd.errors import Refusal, explain
from sandboxd.policy.model import Invalid, convert
from sandboxd.processes.privileges import User
from sandboxd.processes.uids import RESERVED, has_account
from sandboxd.records.record import to_json
from sandboxd.runs.manager import Busy, Elsewhere, NoSuchRun, Runs, WrongState
from sandboxd.runs.order import Caller

MAX_REQUEST_BYTES = 16 << 20
_SO_PEERGROUPS = 59


class Problem(Struct, omit_defaults=True):
    error: str
    location: list[str | int] = []  # of the value at fault
    problem: str | None = None  # `error` without the location
    socket: str | None = None  # of the daemon to ask instead


@dataclass(frozen=True)
class Call:
    runs: Runs
    caller: Caller
    request: web.Request
    body: Any
    query: Any

    @property
    def run_id(self) -> str:
        return self.request.match_info["run"]


Handler = Callable[[Call], Awaitable[Any]]


@dataclass(frozen=True)
class Operation:
    method: str
    path: str
    handler: Handler
    body: type | None = None
    query: type | None = None
    reply: Any = None  # None is "204 No Content"
    status: int = 200
    streams: dict[str, str] = field(default_factory=dict)  # other media types of the reply, described
    takes_bytes: bool = False


class _Forbidden(Refusal):
    pass


_STATUSES = {_Forbidden: 403, NoSuchRun: 404, WrongState: 409, Busy: 429, Invalid: 400, Refusal: 422}


def application(operations: list[Operation], runs: Runs, only_root: bool) -> web.Application:
    def route(operation: Operation) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = _caller(request, only_root)
            body = operation.body and convert(await _read_json(request), operation.body)
            query = operation.query and convert(dict(request.query), operation.query)
            reply = await operation.handler(Call(runs, caller, request, body, query))
            if isinstance(reply, web.StreamResponse):
                return reply
            return web.Response(status=204) if reply is None else _json(operation.status, reply)

        return web.route(operation.method, operation.path, handle)

    app = web.Application(middlewares=[_explain_errors], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(map(route, operations))
    return app


@web.middleware
async def _explain_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        hint = f"at most {MAX_REQUEST_BYTES >> 20} MiB" if error.status == 413 else "see /v1/openapi.json"
        return _json(error.status, Problem(f"{error.reason}; {hint}"))
    except Refusal as error:
        problem = Problem(str(error), socket=error.socket if isinstance(error, Elsewhere) else None)
        if isinstance(error, Invalid):
            problem.location, problem.problem = list(error.location), error.problem
        return _json(next(status for kind, status in _STATUSES.items() if isinstance(error, kind)), problem)
    except ConnectionError:
        return web.Response(status=400)  # nobody is left to read it
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        return _json(500, Problem(explain(error)))


def _json(status: int, value: object) -> web.Response:
    return web.Response(status=status, body=to_json(value) + b"\n", content_type="application/json")


async def _read_json(request: web.Request) -> object:
    try:
        return json.loads(await request.read() or b"{}")
    except (ValueError, RecursionError) as error:
        raise Invalid((), f"the body is not JSON: {error}") from None


def _caller(request: web.Request, only_root: bool) -> Caller:
    sock = request.get_extra_info("socket")
    if sock is None:
        raise ConnectionResetError
    pid, uid, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    # A jail could reach this socket through a directory that root mounted for it directly.
    if (uid in RESERVED and not has_account(uid)) or (only_root and uid != 0):
        raise _Forbidden("this daemon does not serve you")
    try:
        groups = memoryview(sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I").tolist()
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
        raise _Forbidden("a caller may be in at most 256 groups") from None
    return Caller(User(uid, gid, list(groups)), pid)
