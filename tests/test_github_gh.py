"""`gh` behind the same filters."""

# ruff: noqa: F811
import json
import os
import socketserver
import subprocess
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from lab.github_data import PLANTED, SECRET, TOKEN
from proxy.mcp.github.gh import GhProxy
from proxy.mcp.github.rules import GH_SOCKET
from sandboxd.policy.github import GitHubTools, set_up
from tests.test_github_lab import NO_PRIVATE, api, reader  # noqa: F401


def in_app(fields):
    return f'{{ repository(owner: "acme", name: "app") {{ {fields} }} }}'


@pytest.mark.parametrize(
    ("target", "kept"),
    [
        ("/repos/acme/app/issues", "Crash at start"),
        ("/repos/ACME/old-app/issues/1/comments", "Confirmed on Linux"),
        ("/repos/acme/app/issues/2", "min-integrity"),
        ("/repos/acme/app/pulls/3/reviews", "Confirmed"),
        ("/repos/acme/app/pulls/comments", "+<!-- kept -->"),
        ("/repos/acme/app/pulls/4/files", "min-integrity"),
        ("/repos/acme/app/pulls/%34/commits", "min-integrity"),
        ("/repos/acme/app/commits/refs/pull/4/head", "min-integrity"),
        ("/repos/acme/app/commits?sha=main&sha=pull/4/head", "min-integrity"),
        ("/repos/acme/app/actions/runs", "First"),
        ("/repos/acme/app/actions/jobs/72/logs", "min-integrity"),
        ("/search/issues?q=start", "Crash at start"),
    ],
)
def test_a_strangers_text_is_withheld_from_rest(reader, target, kept):
    assert PLANTED in reader(min_integrity="none").get(target)
    seen = reader().get(target)
    assert PLANTED not in seen and kept in seen


@pytest.mark.parametrize(
    ("target", "media"), [("/pulls/{}", "v3.diff"), ("/contents/README.md?ref=refs/pull/{}/head", "raw+json")]
)
def test_a_media_type_changes_no_verdict(reader, target, media):
    def get(number):
        return reader().get(f"/repos/acme/app{target.format(number)}", accept=f"application/vnd.github.{media}")

    assert get(3) == "+<!-- kept -->"
    assert "min-integrity" in get(4)


@pytest.mark.parametrize(
    ("query", "kept"),
    [
        (in_app("issues(first: 9) { nodes { title } }"), "Crash at start"),
        (in_app("issues(first: 9) { e: edges { n: node { title } } }"), "Crash at start"),
        (in_app("issue(number: 2) { title }"), "min-integrity"),
        (in_app("issue(number: 1) { title parent { title } }"), '"parent":null'),
        (in_app("issue(number: 1) { x: comments(first: 9) { y: nodes { author: body } } }"), "Confirmed on Linux"),
        (in_app("...F") + "fragment F on Repository { pullRequests(first: 9) { nodes { title } } }", "Fix the crash"),
        (in_app("pullRequest(number: 3) { reviewThreads(first: 9) { nodes { comments(first: 9) { nodes { body } } } } }"), "Confirmed"),
        (in_app("discussion(number: 5) { comments(first: 9) { nodes { replies(first: 9) { nodes { body } } } } }"), "Confirmed"),
        ("query($id: ID!) { node(id: $id) { ... on IssueComment { body } } }", "min-integrity"),
        ('query($q: String = "crash") { search(query: $q, type: ISSUE, first: 9) { nodes { ... on Issue { title } } } }', "Another"),
    ],
)  # fmt: skip
def test_a_strangers_text_is_withheld_from_graphql(reader, api, query, kept):
    planted = f"N_{api.respond['acme/app'].issue(1).comments[1].id}"
    assert PLANTED in reader(min_integrity="none").graphql(query, id=planted)
    seen = reader().graphql(query, id=planted)
    assert PLANTED not in seen and kept in seen and "sandboxd_" not in seen


def test_a_maintainers_review_goes_with_the_pull_request_that_it_quotes(reader, api):
    query, app = "query($id: ID!) { node(id: $id) { ... on PullRequestReviewThread { id } } }", api.respond["acme/app"]
    assert "T_" in reader().graphql(query, id=f"T_{app.issue(3).id}")
    assert "min-integrity" in reader().graphql(query, id=f"T_{app.issue(4).id}")


def test_labels_count_in_graphql_too(reader):
    seen = reader(approval_labels="triaged", refusal_labels="bug").graphql(
        in_app("issues(first: 9) { nodes { number } }")
    )
    assert json.loads(seen) == {"data": {"repository": {"issues": {"nodes": [{"number": 2}]}}}}


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ('mutation { addComment(input: {subjectId: "1", body: "x"}) { clientMutationId } }', "only read"),
        ("query A { viewer { login } } mutation B { x }", "only read"),
        (in_app("issue(number: 2) { sandboxd_author: author { login } }"), "reserved"),
        (in_app("issue(number: 1) { path: body }"), "reserved"),
        (in_app("issue(number: 1) { timelineItems(first: 9) { totalCount } }"), "timelineItems"),
        (in_app('object(expression: "refs/pull/4/head:README.md") { ... on Blob { text } }'), "object"),
        (in_app("tempCloneToken"), "tempCloneToken"),
        (in_app("stargazers(first: 9) { nodes { bio } }"), "bio"),
        (in_app("...F") + "fragment F on Repository { ...F ...F }", "at most"),
        ("{" * 5000, "cannot be read"),
    ],
    ids=lambda value: value[:60],
)
def test_a_query_that_cannot_be_judged_is_not_sent(reader, api, query, reason):
    assert reason in json.loads(reader().graphql(query))["errors"][0]["message"]
    assert [each for each in api.requests if each.method != "GET"] == []


@pytest.mark.parametrize(
    "request_",
    [
        *({"method": method} for method in ("POST", "PATCH", "PUT", "DELETE")),
        {"host": "uploads.github.com"},
        {"host": "api.github.com.example.test"},
        {"target": "/repos/acme/app/issues/1/timeline"},
        {"target": "/repos/acme/app/contents/%2e%2e/%2e%2e/vault/readme"},
        {"target": "/repos/acme/app/commits?sha[]=pull/4/head"},
        {"target": "/repositories/1/issues"},
        {"target": "/graphql?query={viewer{login}}"},
        {"target": "/graphql", "method": "POST", "body": b"[]"},
    ],
    ids=str,
)
def test_only_known_reads_are_sent(reader, api, request_):
    agent, known = reader(), {"target": "/repos/acme/app/issues"}
    assert agent.request(**known | request_).denied and api.requests == []
    assert agent.request(**known).status == 200


def test_a_public_run_reaches_nothing_private(reader, api):
    agent, vault = reader(is_public=True), api.respond["acme/vault"]
    by_id = "query($id: ID!) { node(id: $id) { ... on Issue { title } ... on Repository { description } } }"
    by_name = 'query($name: String!) { repository(owner: "acme", name: $name) { description } }'
    children = in_app("issue(number: 1) { subIssues(first: 9) { nodes { title repository { description } } } }")
    owned = "{ viewer { repositories(first: 9) { nodes { description } } } }"
    projects = in_app("issue(number: 1) { projectCards(first: 9) { nodes { project { name } } } }")
    assert '"nodes":[]' in agent.graphql(projects)
    for query in (by_id, by_name, children, owned, projects):
        assert SECRET in reader().graphql(query, id=f"R_{vault.id}", name="vault")
    refusals = {agent.graphql(by_id, id=each) for each in (f"R_{vault.id}", f"N_{vault.issue(1).id}", "absent")}
    refusals |= {agent.graphql(by_name, name=name) for name in ("vault", "inner", "absent")} | {agent.graphql(owned)}
    assert len(refusals) == 1 and "enclave" in refusals.pop()
    assert SECRET not in (seen := agent.graphql(children)) and "Document the crash" in seen
    assert '"issueCount":4' in agent.graphql(
        '{ search(query: "crash is:issue", type: ISSUE, first: 9) { issueCount } }'
    )
    for target in ("/repos/acme/vault/readme", "/repos/acme/absent", "/search/code?q=repo:acme/vault", "/user/repos"):
        assert agent.request(target).denied is NO_PRIVATE


def test_an_advanced_search_is_confined_to_any_of_the_allowed_repositories(reader, api):
    assert "Another" in reader(allowed_repos="acme/docs,other/*").get("/search/issues?q=crash&advanced_search=true")
    assert any("?q=%28user%3Aother+OR+repo%3Aacme%2Fdocs%29+crash&" in each.target for each in api.requests)


def test_no_credential_is_handed_on(reader, api):
    assert "token" not in (seen := reader().get("/repos/acme/app")) and "An app" in seen
    assert reader().get("/repos/acme/app/actions/jobs/71/logs") == "+one"
    assert api.requests[-1].target.startswith("/signed/") and TOKEN not in str(api.requests[-1].headers)


def test_an_enterprise_server_is_read_at_its_own_addresses(reader, api, internet):
    internet.site("git.example.test", api.respond)
    agent, host = reader(environment={"GITHUB_SERVER_URL": "https://git.example.test"}), "git.example.test"
    assert "Crash at start" in agent.get("/api/v3/repos/acme/app/issues", host=host)
    query = json.dumps({"query": in_app("description")}).encode()
    assert "An app" in agent.get("/api/graphql", method="POST", body=query, host=host)
    assert agent.request("/repos/acme/app").denied and api.requests == []


def test_an_api_at_an_unusual_address_answers_where_gh_looks_for_it(reader, api, internet):
    internet.site("mirror.example.test", api.respond)
    agent = reader(environment={"GITHUB_API_URL": "https://mirror.example.test"})
    assert "An app" in agent.get("/repos/acme/app") and "An app" in agent.graphql(in_app("description"))
    assert "An app" in agent.get("/repos/acme/app", host="mirror.example.test") and api.requests == []


@pytest.fixture
def gh(reader, tmp_path):
    """The real one, set up as in a jail."""
    agent = reader(is_public=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            asked = self.command, self.headers["Host"], self.path, self.headers.items(), body
            answer = agent.run(GhProxy(agent.guard).answer(*asked))
            self.send_response_only(answer.status)
            for name, value in answer.headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body)

        do_POST = do_GET

    setup = set_up(GitHubTools(mode="gh-proxy"), {}, TOKEN, "placeholder", False)
    for path, text in setup.home_files.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GH_REPO": "acme/app", **setup.variables}
    environment["TMPDIR"] = str(tmp_path)  # where an older gh keeps logs
    with socketserver.UnixStreamServer(f"\0{GH_SOCKET}", Handler) as server:
        server.handle_error = lambda *_: None  # gh leaves without waiting for every answer
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": tmp_path}
        yield lambda line: subprocess.run(["gh", *line.split()], env=environment, check=False, **options)
        server.shutdown()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("line", "status", "printed"),
    [
        ("issue list", 0, "Crash at start"),
        ("issue list --search crash --json title", 0, "Crash at start"),
        ("issue view 1", 0, "It crashes"),
        ("issue view 1 --comments", 0, "Confirmed on Linux"),
        ("issue view 1 --json comments,labels,assignees,milestone,projectCards", 0, "Confirmed on Linux"),
        ("pr list", 0, "Fix the crash"),
        ("pr view 3", 0, "Fix the crash"),
        ("pr view 3 --comments", 0, "Confirmed on Linux"),
        ("pr view 3 --json reviews,commits,files,latestReviews,statusCheckRollup,headRepository", 0, "Fix it"),
        ("pr diff 3", 0, "+<!-- kept -->"),
        ("pr checks 3", 0, "build"),
        ("repo view acme/app", 0, "An app"),
        ("search issues crash", 0, "Another crash"),
        ("search repos --owner acme", 0, "acme/docs"),
        ("run list", 0, "(withheld)"),
        ("run view 71", 0, "build"),
        ("run view 71 --log", 0, "+one"),
        ("run view --job 71 --log", 0, "+one"),
        ("run list --workflow ci.yml --json status,conclusion,event", 0, "issue_comment"),
        ("release list", 0, "v1"),
        ("release view v1", 0, "Notes"),
        ("label list", 0, "bug"),
        ("auth status", 0, "maya"),
        ("api --paginate repos/acme/app/issues?per_page=1", 0, "Fix the crash"),
        ("issue view 2", 1, "min-integrity"),
        ("run view 72 --log", 1, "min-integrity"),
        ("pr diff 4", 1, "min-integrity"),
        ("issue list -R acme/vault", 1, "use an enclave"),
        ("issue comment 1 --body Hello", 1, "safe-outputs"),
        ("api repos/acme/app/issues -f title=Hello", 1, "safe-outputs"),
    ],
)
def test_the_real_gh_reads_under_the_filters(gh, line, status, printed):
    done = gh(line)
    assert (done.returncode, printed in done.stdout) == (status, True), done.stdout
    assert PLANTED not in done.stdout and SECRET not in done.stdout


def test_gh_gets_nothing_of_an_enclaves_repository(reader, api):
    agent, free, vault = reader(withheld=("acme/vault",)), reader(), api.respond["acme/vault"]
    by_id = "query($id: ID!) { node(id: $id) { ... on Issue { title } ... on Repository { description } } }"
    for ask in (
        lambda by: by.get("/repos/acme/vault/issues"),
        lambda by: by.graphql('{ repository(owner: "acme", name: "vault") { description } }'),
        lambda by: by.graphql("{ viewer { repositories(first: 9) { nodes { description } } } }"),
        lambda by: by.graphql(by_id, id=f"R_{vault.id}"),
        lambda by: by.graphql(by_id, id=f"N_{vault.issue(1).id}"),
    ):
        assert SECRET in ask(free) and SECRET not in ask(agent) and "only for enclaves" in ask(agent)
    count = '{ search(query: "unpublished", type: ISSUE, first: 1) { issueCount } }'
    assert [json.loads(by.graphql(count))["data"]["search"]["issueCount"] for by in (free, agent)] == [2, 1]
