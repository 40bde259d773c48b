"""The status `sandboxd/approvals`, against a stand-in for GitHub Enterprise."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

import graphql
import pytest
from ruamel.yaml import YAML

from lab.github_graphql import published_schema
from lab.internet import Reply
from lab.places import CHECKOUT
from sandboxd.errors import Refusal
from sandboxd.outputs import approvals

IDS = {"ann": 1, "ben": 2, "cat": 3, "reader": 4, "stranger": 5, "helper[bot]": 6}
BY_ANN = "Fix\n\nCo-authored-by: ann <1+ann@users.noreply.git.test>\nSandboxd-Requester: Ann\nSandboxd-Run: https://git.test/r"
BY_NOBODY = "Fix\n\nSandboxd-Requester: none\nSandboxd-Run: https://git.test/r"


def pull(number, base="main", **more):
    head = {"sha": "head", "ref": "topic"}
    return {
        "number": number,
        "state": "open",
        "body": None,
        "head": head,
        "base": {"sha": base, "repo": {"id": 1}},
    } | more


class Hub:
    def __init__(self):
        self.pulls, self.commits = {7: pull(7)}, {"main...head": [BY_ANN]}
        self.reviews, self.former, self.statuses, self.broken = [], [], [], "nothing"
        self.environment = {
            "GITHUB_SERVER_URL": "https://git.test",
            "GITHUB_REPOSITORY": "o/r",
            "GITHUB_TOKEN": "made-up",
        }

    def review(self, login, state="APPROVED", commit="head", id=None):
        user = {"login": login, "id": id or IDS[login], "type": "Bot" if "[" in login else "User"}
        self.reviews.append({"user": user, "state": state, "commit_id": commit})

    def passes(self, number=7, required=1):
        passed, self.reason = approvals.check(self.environment, number, required)
        assert self.statuses[-1] == {
            "context": "sandboxd/approvals",
            "state": "success" if passed else "failure",
            "description": self.reason,
        }
        return passed

    def __call__(self, request):
        url = urlsplit(request.target)
        is_refused = self.broken in url.path or request.headers["Authorization"] != "token made-up"
        answer = (
            None if is_refused else self.answer(url.path, dict(parse_qsl(url.query)), json.loads(request.body or "0"))
        )
        return Reply(json.dumps(answer).encode(), 404 if answer is None else 200, {"Content-Type": "application/json"})

    def answer(self, path, query, body):
        def page(entries):
            size = int(query["per_page"])
            return entries[(int(query["page"]) - 1) * size :][:size]

        if path == "/api/graphql":  # one event a page
            at = int(body["variables"].get("after", 0))
            nodes = [{"beforeCommit": each and {"oid": each}} for each in self.former[at : at + 1]]
            events = {"nodes": nodes, "pageInfo": {"hasNextPage": at + 1 < len(self.former), "endCursor": str(at + 1)}}
            return {"data": {"repository": {"pullRequest": {"timelineItems": events}}}}
        match path.removeprefix("/api/v3/repos/o/r/").split("/"):
            case ["pulls", number]:
                return self.pulls.get(int(number))
            case ["pulls", _, "reviews"]:
                return page(self.reviews)
            case ["commits", "head", "pulls"]:
                return page([*self.pulls.values()])
            case ["compare", ends] if ends in self.commits:
                return {"commits": page([{"commit": {"message": each}} for each in self.commits[ends]])}
            case ["collaborators", login, "permission"] if login != "stranger":
                return {"permission": "read" if login == "reader" else "write"}
            case ["statuses", "head"]:
                self.statuses.append(body)
                return {}
        return None


@pytest.fixture
def hub(internet, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.authority.file))
    internet.site("git.test", hub := Hub())
    return hub


def test_only_anothers_standing_approval_of_the_head_counts(hub):
    for login in ("ann", "reader", "stranger", "helper[bot]"):
        hub.review(login)
    hub.review("ben", commit="older")
    hub.review("cat")
    hub.review("cat", "CHANGES_REQUESTED")
    hub.review("ann-renamed", id=IDS["ann"])
    assert not hub.passes()
    assert hub.reason == "0 of 1 approvals of this commit; requesters do not count: ann"

    for state in [*["COMMENTED"] * 120, "APPROVED", "APPROVED", "COMMENTED"]:
        hub.review("ben", state)
    assert hub.passes()
    assert not hub.passes(required=2)


def test_a_requester_is_known_by_login_alone_and_in_a_long_history(hub):
    hub.commits["main...head"] = [*["Mine"] * 300, "Fix\n\nSandboxd-Requester: ANN"]
    hub.review("ann")
    assert not hub.passes()
    hub.commits["main...head"].pop()
    assert hub.passes()
    assert hub.reason == "No commit is an agent's"


@pytest.mark.parametrize(
    ("messages", "more"),
    [
        ([BY_NOBODY, BY_ANN], {}),
        (["Fix\n\nSandboxd-Requester: helper[bot]"], {}),
        (["Fix"], {"head": {"sha": "head", "ref": "sandboxd/fix"}}),
        (["Fix"], {"body": "<!-- gh-aw-workflow-id: triage -->"}),
    ],
)
def test_what_is_attributed_to_nobody_needs_one_more(hub, messages, more):
    hub.commits["main...head"], hub.pulls[7] = messages, pull(7, **more)
    hub.review("ben")
    assert not hub.passes()
    hub.review("cat")
    assert hub.passes()


@pytest.mark.parametrize("rewritten", ["Fix", "Fix\n\nSandboxd-Requester: cat"])
def test_rewriting_the_commits_frees_no_requester(hub, rewritten):
    hub.commits = {"main...head": [rewritten], "main...second": [rewritten], "main...first": [BY_ANN]}
    hub.former = ["second", "first"]
    hub.review("ann")
    assert not hub.passes()
    hub.review("ben")
    assert hub.passes()
    hub.former.append(None)
    assert not hub.passes()


def test_a_former_head_that_cannot_be_compared_costs_one_approval_and_blocks_nothing_for_good(hub):
    hub.former = ["unrelated"]
    hub.review("ben")
    assert not hub.passes()
    hub.review("cat")
    assert hub.passes()
    hub.commits.clear()
    with pytest.raises(Refusal, match="404"):  # the head itself must be read
        hub.passes()


def test_a_second_pull_request_cannot_earn_the_status_for_the_first(hub):
    hub.pulls[8], hub.commits["holds-it...head"] = pull(8, base="holds-it"), ["Mine"]
    assert not hub.passes(8)
    assert hub.reason.startswith("#7 has the same head")
    hub.pulls[7]["state"] = "closed"
    assert hub.passes(8)


def test_a_failure_leaves_no_old_success(hub, tmp_path):
    (event := tmp_path / "event.json").write_text('{"issue": {"number": 7, "pull_request": {}}}')
    hub.environment["GITHUB_EVENT_PATH"] = str(event)
    hub.review("ben")
    assert hub.passes(None)
    hub.broken = "graphql"
    with pytest.raises(Refusal, match="GitHub answered 404 to POST /api/graphql"):
        hub.passes()
    assert hub.statuses[-1]["state"] == "pending"


@pytest.mark.parametrize(
    ("changed", "number", "advice"),
    [
        ({}, None, "give its number"),
        ({"GITHUB_TOKEN": ""}, 7, "set GITHUB_TOKEN"),
        ({"GITHUB_REPOSITORY": ""}, 7, "set GITHUB_REPOSITORY"),
        ({"GITHUB_SERVER_URL": "https://absent.test"}, 7, "no usable answer"),
    ],
)
def test_a_job_that_is_set_up_wrongly_is_told_why(hub, changed, number, advice):
    with pytest.raises(Refusal, match=advice):
        approvals.check(hub.environment | changed, number, 1)


@pytest.mark.heavy
def test_the_query_fits_githubs_schema():
    assert graphql.validate(published_schema(), graphql.parse(approvals._FORCE_PUSHES)) == []


def test_the_example_runs_nothing_of_a_pull_requests():
    (step,) = YAML(typ="safe").load(CHECKOUT / "examples/approvals.yml")["jobs"]["count"]["steps"]
    assert re.fullmatch(r"sandboxd outputs approvals --required \d", step["run"])
