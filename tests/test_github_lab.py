"""What the tests of GitHub's tools share, and the stand-in's own promise."""

import asyncio
import json
import ssl

import pytest
from msgspec.structs import replace

from lab.github import API, GitHub
from lab.github_data import PLANTED, TOKEN
from lab.github_graphql import execute
from lab.github_mcp import Server
from proxy.client import Client
from proxy.mcp.github.gh import GhProxy
from proxy.mcp.github.guard import GitHubGuard
from proxy.mcp.guard import Denied
from sandboxd.policy.github import GitHubTools, set_up
from sandboxd.policy.model import convert

APP = {"owner": "acme", "repo": "app"}
NO_PRIVATE = Denied("a public run reads nothing private", "use an enclave")


class Reader:
    """An agent behind the guard, with no gateway between them."""

    def __init__(self, runner, client, settings, environment, withheld=()):
        asked = convert({key.replace("_", "-"): value for key, value in settings.items()}, GitHubTools)
        rules = set_up(asked, environment, TOKEN, "placeholder", True).rules
        self.guard = GitHubGuard(replace(rules, withheld_repos=withheld), client)
        self.run, self.forwarded, self.serve = runner.run, [], Server(API, TOKEN).call

    def vetted(self, tool, **arguments):
        async def forward(tool, arguments):
            self.forwarded.append(arguments)
            return await asyncio.to_thread(self.serve, tool, arguments)

        return self.run(self.guard.call(tool, arguments, forward))

    def sees(self, tool, **arguments):
        """All that the model would be given."""
        try:
            return json.dumps(self.vetted(tool, **arguments).result, ensure_ascii=False)
        except Denied as denied:
            return f"denied: {denied}"

    def document(self, tool, **arguments):
        return json.loads(self.vetted(tool, **arguments).result["content"][0]["text"])

    def request(self, target, method="GET", body=b"", accept="*/*", host="api.github.com"):
        return self.run(GhProxy(self.guard).answer(method, host, target, [("Accept", accept)], body))

    def get(self, target, **options):
        return self.request(target, **options).body.decode()

    def graphql(self, query, **variables):
        return self.get("/graphql", method="POST", body=json.dumps({"query": query, "variables": variables}).encode())


@pytest.fixture
def api(internet, monkeypatch):
    """Its `respond` is the stand-in GitHub."""
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.authority.file))  # for the stand-in server, in this process
    monkeypatch.setattr("urllib.request._opener", None)
    return internet.site("api.github.com", GitHub())


@pytest.fixture
def reader(api, internet):
    client = Client(ssl.create_default_context(cafile=internet.authority.file), [], None)

    def make(is_public=False, environment=None, withheld=(), **settings):
        made = Reader(runner, client, settings, environment or {}, withheld)
        made.guard.private_denial = NO_PRIVATE if is_public else None
        return made

    with asyncio.Runner() as runner:
        yield make
        client.close()
        runner.run(asyncio.sleep(0))


def test_the_stand_in_server_withholds_nothing_itself(api):
    server = Server(API, TOKEN)
    assert PLANTED in str(server.call("issue_read", {**APP, "method": "get_comments", "issue_number": 1}))
    server.call("add_issue_comment", {**APP, "issue_number": 1, "body": "Hello"})
    assert api.requests[-1].method == "POST"


@pytest.mark.heavy
def test_the_stand_in_holds_queries_to_githubs_published_schema():
    assert "Cannot query field 'nonsense'" in str(execute([], "{ viewer { nonsense } }", {}))
