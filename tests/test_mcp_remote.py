"""Servers at a URL, whose headers are added outside the jail."""

import json

from lab.internet import Reply
from lab.mcp_server import reply
from tests.tools import TOKEN, attempt, drive, refusal

POLICY = {"mcp-servers": {"far": {"url": "https://mcp.test/mcp", "headers": {"Authorization": "Bearer ${FAR}"}}}}
WITH_TOKEN = {"env": {"FAR": TOKEN}}


class Far:
    """Streamable HTTP with sessions, which it can forget."""

    def __init__(self, gone_status=404):
        self.session, self.gone_status = 0, gone_status

    def __call__(self, request):
        if request.headers["Authorization"] != f"Bearer {TOKEN}":
            return Reply(status=401)
        if request.method != "POST":
            return Reply(status=405)
        message = json.loads(request.body)
        if message["method"] != "initialize" and request.headers["Mcp-Session-Id"] != str(self.session):
            return Reply(b"No valid session ID", self.gone_status)
        if "id" not in message:
            return Reply(status=202)
        headers = {"Content-Type": "application/json", "Mcp-Session-Id": str(self.session)}
        self.session += b"forget" in request.body
        return Reply(
            json.dumps(reply(message)).replace("your header", request.headers["Authorization"]).encode(), 200, headers
        )


def test_the_header_is_added_outside_and_masked_coming_back(anyone, internet):
    site = internet.site("mcp.test", Far())
    code = """
        far = Client('far')
        far.headers['X-Mine'] = 'from the jail'
        show(far.text('echo', message='your header'), sh('env; cat /run/mcp/*.json; curl -sS https://mcp.test/mcp'))
    """
    echoed, jail = drive(anyone, POLICY, code, **WITH_TOKEN)
    assert echoed == "Bearer [masked]" and TOKEN not in jail and "curl: (" in jail
    assert site.requests[-1].headers["Mcp-Protocol-Version"] == "2025-11-25"
    assert not any("X-Mine" in each.headers for each in site.requests) and site.connections <= 3
    assert TOKEN not in json.dumps(anyone.events())


def test_a_forgotten_session_is_opened_again_unnoticed(alice, internet):
    site = internet.site("mcp.test")
    for status in (404, 400):
        site.respond = Far(status)
        code = "far = Client('far'); show(*(far.text('echo', message=each) for each in ('forget', 'next')))"
        assert drive(alice, POLICY, code, **WITH_TOKEN) == ["forget", "next"]


def test_a_refused_header_and_a_redirect_stop_the_run_and_the_header_goes_nowhere_else(alice, internet):
    site, other = internet.site("mcp.test", Far()), internet.site("other.test", Far())
    assert "HTTP 401" in refusal(alice, POLICY, env={"FAR": "not-the-right-token"})
    site.respond = lambda request: Reply(status=307, headers={"Location": "https://other.test/mcp"})
    assert "Redirect to https://other.test/mcp not followed" in refusal(alice, POLICY, **WITH_TOKEN)
    assert other.connections == 0


def test_a_server_that_goes_away_gives_a_tool_error_and_can_come_back(alice, internet):
    far = Far()

    def flaky(request):
        if b"hang up" in request.body:
            raise ConnectionError
        return Reply(status=503) if b"unwell" in request.body else far(request)

    internet.site("mcp.test", flaky)
    code = "far = Client('far'); show(*(far.text('echo', message=each) for each in ('hang up', 'unwell', 'fine')))"
    done = attempt(alice, POLICY, code, **WITH_TOKEN)
    broken, unwell, fine = map(json.loads, done.stdout.splitlines())
    assert broken.startswith("error: far gave no result") and "broke off" in broken
    assert (unwell, fine) == ("error: far gave no result: it answered HTTP 503", "fine")
