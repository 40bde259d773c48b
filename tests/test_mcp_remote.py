"""Servers at a URL, whose headers are added outside the jail."""

import json
import time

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


def test_calls_at_once_all_outlive_a_forgotten_session(alice, internet):
    internet.site("mcp.test", Far())
    code = """
        from concurrent.futures import ThreadPoolExecutor
        clients = [Client('far') for _ in range(6)]
        for _ in range(3):
            clients[0].text('echo', message='forget')
            show([*ThreadPoolExecutor(6).map(lambda each: each.text('echo', message='hi'), clients)])
    """
    assert drive(alice, POLICY, code, **WITH_TOKEN) == [["hi"] * 6] * 3


def test_odd_replies_leak_nothing_and_repeat_nothing(alice, internet):
    far, kind = Far(), {"Content-Type": "application/json"}

    def odd(request):
        if b"garble" in request.body:
            return Reply(json.dumps({"error": f"bad token {TOKEN}"}).encode(), 200, kind)
        if b"misuse" in request.body:
            error = {"code": -32602, "message": "invalid session name"}
            return Reply(json.dumps({"jsonrpc": "2.0", "id": 1, "error": error}).encode(), 400, kind)
        return far(request)

    site = internet.site("mcp.test", odd)
    code = "far = Client('far'); show(*(far.text('echo', message=each) for each in ('garble', 'misuse')))"
    said = drive(alice, POLICY, code, **WITH_TOKEN)
    assert said == ["error: far gave no result: its reply is not valid MCP", "error: invalid session name"]
    assert TOKEN[-10:] not in json.dumps(alice.events()) and sum(b"misuse" in each.body for each in site.requests) == 1


def test_a_cancellation_that_hangs_holds_up_no_later_call_for_long(alice, internet):
    far = Far()

    def deaf(request):
        time.sleep(20 * (b"cancelled" in request.body or b"slow" in request.body))
        return far(request)

    internet.site("mcp.test", deaf)
    code = "far = Client('far'); show(far.text('echo', message='slow')); time.sleep(2); show(far.text('echo', message='hi'))"
    late, fine = drive(alice, POLICY | {"tools": {"timeout": 1}}, code, **WITH_TOKEN)
    assert "did not answer in time" in late and fine == "hi"
