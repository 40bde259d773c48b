"""Who may ask, and what a browser may do with the reply."""

import hashlib
import hmac
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with `no-referrer`, a form's Origin would be null
    "Server": "sandboxd",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_COOKIE = "sandboxd"


class Guard:
    def __init__(self, token: str, names: Iterable[str]) -> None:
        self._token = token
        self._names = {"localhost", *(_name_in(name) for name in names)}
        self._session, self.csrf = self._derived("session"), self._derived("csrf")
        # A cookie goes to every port of a host, but only below its path. So a browser's pages lie below a secret one.
        self.base = "/" + self._derived("base")[:22]

    def check_host(self, request: web.Request) -> None:
        """A site can point its own name at this port, but cannot make its name an address."""
        name = _name_in(request.headers.get("Host", ""))
        if not name or not (name in self._names or _is_address(name)):
            raise web.HTTPForbidden(text="The console does not answer to this name. Add it with --host NAME.")

    def sign_in(self, request: web.Request) -> web.Response:
        """Trades the token for a cookie, so that it leaves the address bar."""
        if not _same(request.query["token"], self._token):
            raise web.HTTPUnauthorized(text="This token is wrong or old. Each start of the console prints a new link.")
        rest = request.rel_url.without_query_params("token").raw_path_qs.removeprefix(self.base_of(request))
        response = web.Response(status=303, headers={"Location": self.base + rest})
        response.set_cookie(_COOKIE, self._session, path=f"{self.base}/", httponly=True, samesite="Lax")
        return response

    def base_of(self, request: web.Request) -> str:
        """Only a request that knows the secret path is told of it."""
        return self.base if _same(request.path[: len(self.base) + 1], f"{self.base}/") else ""

    def check_caller(self, request: web.Request) -> None:
        is_known = _same(request.cookies.get(_COOKIE, ""), self._session)
        if not (is_known or _same(request.headers.get("Authorization", ""), f"Bearer {self._token}")):
            raise web.HTTPUnauthorized(text="Open the link that `sandboxd console` printed when it started.")

    async def check_form(self, request: web.Request) -> None:
        host = request.headers.get("Host", "")
        is_from_here = request.headers.get("Origin", f"http://{host}") in (f"http://{host}", f"https://{host}")
        if not is_from_here or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPForbidden(text="This request came from another site, so nothing was done.")
        given = ""
        if request.content_type == "application/x-www-form-urlencoded":
            with suppress(LookupError, ValueError):  # its charset
                given = str((await request.post()).get("csrf", ""))
        if not _same(given, self.csrf):
            raise web.HTTPForbidden(text="This form is not from this console. Reload the page, and try again.")

    def _derived(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), purpose.encode(), hashlib.sha256).hexdigest()


def _name_in(host: str) -> str:
    with suppress(ValueError):
        return "" if "@" in host else urlsplit(f"//{host}").hostname or ""
    return ""


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
