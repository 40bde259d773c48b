"""`mcp-scripts`, as a server: each call runs in a jail of its own."""

import asyncio
import json
import re
from contextlib import suppress
from typing import Any

import anyio
from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from proxy.mcp import launcher
from proxy.mcp.backend import Asker, Broadcast
from proxy.mcp.guard import Denied, Json
from proxy.mcp.hosting import Done, Ending, Failure, Host, run_to_the_end
from proxy.mcp.masks import Masks
from proxy.mcp.policy import Script, Server
from proxy.mcp.results import text_result, to_json

_OUTPUT = re.compile(r"^([^=\n]+?)(?:=(.*)|<<(.+)\n((?s:.*?))\n?^\3)$", re.MULTILINE)  # as GitHub Actions reads them


class Scripts:
    def __init__(self, server: Server, host: Host, masks: Masks, at_once: int) -> None:
        self.broadcast: Broadcast | None = None
        self._server, self._host, self._masks = server, host, masks
        self._scripts = {script.name: script for script in server.scripts}
        self._code: dict[str, bytes] = {}
        self._slots = asyncio.Semaphore(at_once)

    async def greeting(self) -> Json:
        """Go is compiled now, once, since a fresh jail has no cache to make that quick."""
        for script in self._scripts.values():
            if script.name not in self._code:
                code = launcher.program(script.language, script.source, [*script.schema["properties"]])
                self._code[script.name] = await self._build(script, code) if script.language == "go" else code
        return {"capabilities": {"tools": {}}, "serverInfo": {"name": self._server.name, "version": "1"}}

    async def request(self, method: str, params: Json, asker: Asker | None = None) -> Json:
        if method == "tools/list":
            scripts = self._scripts.values()
            return {"tools": [{"name": s.name, "description": s.description, "inputSchema": s.schema} for s in scripts]}
        if not (script := self._scripts.get(params["name"])):
            raise Denied(f"there is no such script; choose from {', '.join(self._scripts)}")
        feed = launcher.feed(script.language, self._code[script.name], _inputs(script, params.get("arguments") or {}))
        done = await self._run(script, feed, script.timeout)
        return text_result(to_json(self._masks.value(_outcome(script, done))), is_error=done.ending != Ending(0))

    async def close(self) -> None:
        pass

    async def _build(self, script: Script, source: bytes) -> bytes:
        try:
            done = await self._run(script, launcher.feed("build", source, {}), self._server.startup_timeout)
        except TimeoutError:
            raise Failure(f"{script.name} was not compiled within the startup-timeout") from None
        if done.ending != Ending(0):
            said = " ".join(self._masks.text(done.stderr.decode(errors="replace")).split())
            raise Failure(f"{script.name} cannot be compiled: {said[:1000] or done.ending}")
        return done.stdout

    async def _run(self, script: Script, feed: bytes, seconds: float) -> Done:
        async with self._slots:
            with anyio.fail_after(seconds):
                return await run_to_the_end(self._host, script.job, feed)


def _inputs(script: Script, arguments: Json) -> Json:
    properties = script.schema["properties"]
    given = {name: value for name, value in arguments.items() if value is not None}  # how some models leave one out
    inputs = {name: each["default"] for name, each in properties.items() if "default" in each} | given
    if error := best_match(Draft202012Validator(script.schema).iter_errors(inputs)):
        problem = error.message if len(error.message) < 400 else f"{error.message[:100]}...{error.message[-250:]}"
        raise Denied(": ".join([*map(str, error.path), problem]))
    # To JSON Schema 3.0 is a whole number, but not to a shell.
    return {name: int(value) if properties[name]["type"] == "integer" else value for name, value in inputs.items()}


def _outcome(script: Script, done: Done) -> Any:
    errors, mark, outputs = done.stderr.rpartition(launcher.OUTPUTS_FOLLOW)
    streams: Json = {"stdout": _text(done.stdout), "stderr": _text(errors if mark else outputs)}
    if done.ending != Ending(0):
        return {"error": str(done.ending)} | streams
    if script.language == "run":
        found = _OUTPUT.finditer(_text(outputs))
        return streams | {"outputs": {each[1]: each[4] if each[3] else each[2] for each in found}}
    with suppress(ValueError, RecursionError):
        value = json.loads(done.stdout)
        to_json(value)  # half an emoji is JSON, but no text
        return value
    return streams


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
