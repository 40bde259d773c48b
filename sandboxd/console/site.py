"""From a request to its page: the guard, the routes and the templates."""

import asyncio
import logging
import os
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

import jinja2
from aiohttp import web

from sandboxd import __version__
from sandboxd.console import guard, menu, text
from sandboxd.console.pages import ROUTES
from sandboxd.console.source import Declined, Source, address
from sandboxd.console.visit import DAYS, Done, Handler, Page, Visit, status_of
from sandboxd.errors import Refusal, explain
from sandboxd.records.history import Summary

MAX_FORM_BYTES = 1 << 20
_HERE = Path(__file__).parent
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILTERS = "amount counted diff_lines dollars duration exact moment percent relative sentence".split()
# A link cannot put words of its own on a page.
_DONE = {
    "approved": "Approved. Its job makes the write once all of that job's proposals are decided.",
    "rejected": "Rejected. Nothing of it will be written.",
    "saved": "The lesson is saved, for the workflow's next run.",
    "deleted": "The lesson is deleted.",
}
_OWN_LINK = re.compile(r' (?:href|action|formaction)="(?=/(?!assets/))')  # no text matches: its quotes are escaped
_Respond = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Site:
    """It reads all of its files when it is made, since later it may not be allowed to."""

    def __init__(self, settings: menu.Settings, source: Source) -> None:
        self._guard, self._source = guard.Guard(settings.token, settings.names), source
        self._assets = {f"/assets/{path.name}": path.read_bytes() for path in (_HERE / "assets").iterdir()}
        self._templates = jinja2.Environment(
            loader=jinja2.DictLoader({path.name: path.read_text() for path in _HERE.glob("templates/*.html")}),
            autoescape=True,
            finalize=text.visible,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters |= {name: getattr(text, name) for name in _FILTERS}
        self._templates.globals |= {"address": address, "DAYS": DAYS, "now": lambda: datetime.now(UTC)}
        self._templates.globals |= {"csrf": self._guard.csrf, "account": settings.caller, "version": __version__}

    def application(self) -> web.Application:
        @web.middleware
        async def guarded(request: web.Request, handler: _Respond) -> web.StreamResponse:
            return await self._respond(request, handler)

        async def protect(request: web.Request, response: web.StreamResponse) -> None:
            response.headers.update(guard.HEADERS)

        app = web.Application(middlewares=[guarded], client_max_size=MAX_FORM_BYTES)
        app.on_response_prepare.append(protect)
        for method, path, handler in ROUTES:
            add = app.router.add_get if method == "GET" else app.router.add_post
            for base in ("", self._guard.base):  # a script's, and a browser's
                add(base + path.replace("{id}", f"{{id:{menu.ID}}}"), self._route(handler, base))
        return app

    async def _respond(self, request: web.Request, handler: _Respond) -> web.StreamResponse:
        is_reading = request.method in ("GET", "HEAD")
        try:
            self._guard.check_host(request)
            if is_reading and (asset := self._assets.get(request.path)):  # the page that refuses needs them too
                return web.Response(body=asset, content_type=_MEDIA_TYPES[os.path.splitext(request.path)[1]])
            if is_reading and "token" in request.query:
                return self._guard.sign_in(request)
            self._guard.check_caller(request)
            if not is_reading:
                await self._guard.check_form(request)
            return await handler(request)
        except web.HTTPException as error:
            said = {404: "There is no such page.", 413: f"A form may hold at most {MAX_FORM_BYTES >> 20} MiB."}
            page = _trouble("refused", error.status, said.get(error.status) or error.text or "")
            return self._html(page, self._guard.base_of(request))

    def _route(self, handler: Handler, base: str) -> _Respond:
        async def respond(request: web.Request) -> web.StreamResponse:
            given = await request.post() if request.method == "POST" else request.query
            visit = Visit(self._source, request.match_info.get("id", ""), {name: str(given[name]) for name in given})
            return await asyncio.to_thread(self._serve, handler, visit, base, request.path.removeprefix(base))

        return respond

    def _serve(self, handler: Handler, visit: Visit, base: str, path: str) -> web.Response:
        frame = {"path": path, "done": _DONE.get(visit.text("done")), "waiting": 0}
        try:
            if isinstance(page := handler(visit), Done):
                return web.Response(status=303, headers={"Location": base + page.location})
            with suppress(Declined):
                summary = page.values.get("summary") or self._source.get(Summary, "history/summary", days=1)
                frame["waiting"] = summary.approvals_waiting + summary.changes_waiting
            return self._html(page, base, **frame)
        except Refusal as error:
            return self._html(_trouble("trouble", status_of(error), str(error)), base, **frame)
        except Exception as error:
            logging.error("sandboxd: console: %s: %s", path, explain(error))
            return self._html(_trouble("trouble", 500, explain(error)), base, **frame)

    def _html(self, page: Page, base: str, **frame: object) -> web.Response:
        html = self._templates.get_template(f"{page.template}.html").render(page.values | frame)
        html = _OWN_LINK.sub(rf"\g<0>{base}", html)
        return web.Response(status=page.status, text=html, content_type="text/html")


def _trouble(template: str, status: int, message: str) -> Page:
    titles = {401: "Sign in", 403: "Refused", 404: "Not found", 409: "That has changed", 422: "That did not work"}
    return Page(template, status, title=titles.get(status) or HTTPStatus(status).phrase.capitalize(), message=message)
