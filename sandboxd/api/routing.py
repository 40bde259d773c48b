"""One table of operations gives the routes, their checks, and the OpenAPI description."""

import errno
import json
import socket
import struct
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web
from msgspec import Struct

from sandboxd import __version__
from sandboxd.api import SOCKET_HEADER, VERSION_HEADER, frames
from sandboxd.errors import NotFound, Refusal, explain
from sandboxd.policy.model import Invalid, convert
from sandboxd.processes.privileges import User
from sandboxd.processes.uids import RESERVED, has_account
from sandboxd.records.record import to_json
from sandboxd.runs.jail_order import Caller
from sandboxd.runs.manager import Busy, Elsewhere, Runs, WrongState

MAX_REQUEST_BYTES = 16 << 20
_SO_PEERGROUPS = 59


class Problem(Struct, omit_defaults=True):
    error: str
    location: list[str | int] = []  # of the value at fault
    problem: str | None = None  # `error` without the location
    socket: str | None = None  # of the daemon to ask instead


class Reloaded(Struct):
    upgraded: bool  # a newly installed version has taken over


class Daemon(Protocol):
    runs: Runs
    own_address: str | None  # if it can be replaced, a socket that stays its own
    moved_to: str | None  # once another daemon has taken over, the socket that it serves

    async def reload(self) -> Reloaded: ...

    async def await_upgrade(self) -> None: ...


@dataclass(frozen=True)
class Call:
    daemon: Daemon
    caller: Caller
    request: web.Request
    body: Any
    query: Any

    @property
    def runs(self) -> Runs:
        return self.daemon.runs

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
    is_operators: bool = False  # root's alone

    @property
    def is_about_a_run(self) -> bool:
        return "{run}" in self.path


class _Forbidden(Refusal):
    pass


_STATUSES = {_Forbidden: 403, NotFound: 404, WrongState: 409, Busy: 429, Invalid: 400, Refusal: 422}


def application(operations: list[Operation], daemon: Daemon, only_root: bool) -> web.Application:
    def route(operation: Operation) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            caller = _caller(request, only_root)
            if operation.is_operators and caller.user.uid != 0:
                raise _Forbidden("only root may do this; use sudo")
            if request.headers.get("Content-Encoding", "identity").lower() != "identity":  # root unpacks nothing
                raise Invalid((), "the body is compressed; send it as it is, with no Content-Encoding")
            # A run outlives an upgrade, so it stays within reach of the old version and of the new.
            if not operation.is_about_a_run:
                version = __version__ if operation.is_operators else request.headers.get(VERSION_HEADER, __version__)
                await _check_serves(daemon, version)
            body = operation.body and convert(await _read_json(request), operation.body)
            query = operation.query and convert(dict(request.query), operation.query)
            reply = await operation.handler(Call(daemon, caller, request, body, query))
            if isinstance(reply, web.StreamResponse):
                return reply
            return web.Response(status=204) if reply is None else _json(operation.status, reply)

        return web.route(operation.method, operation.path, handle)

    async def name_own_socket(request: web.Request, response: web.StreamResponse) -> None:
        if daemon.own_address and response.content_type == frames.MEDIA_TYPE:
            response.headers[SOCKET_HEADER] = daemon.own_address

    app = web.Application(middlewares=[_explain_errors], client_max_size=MAX_REQUEST_BYTES)
    app.add_routes(map(route, operations))
    app.on_response_prepare.append(name_own_socket)
    return app


async def _check_serves(daemon: Daemon, version: str) -> None:
    """Releases that differ only in their third number speak the same API."""
    if not (fits := version.split(".")[:2] == __version__.split(".")[:2]):
        await daemon.await_upgrade()
    if daemon.moved_to:
        raise Elsewhere(daemon.moved_to)
    if not fits:
        raise Refusal(
            f"this client is sandboxd {version[:40]}, which does not fit the daemon, {__version__}; use the "
            "`sandboxd` that was installed with the daemon, or after an upgrade `sudo systemctl reload sandboxd`"
        )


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
