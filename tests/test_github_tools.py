"""GitHub's MCP tools behind the guard."""

# ruff: noqa: F811
import json

import pytest

from lab.github_data import PLANTED, SECRET, Comment, Issue, Run
from lab.internet import Reply
from proxy.mcp.guard import Denied
from tests.test_github_lab import APP, NO_PRIVATE, api, reader  # noqa: F401

FORKED = "refs/pull/4/head"


def issue(method, number=1):
    return "issue_read", {"method": method, "issue_number": number}


def pull(method, number):
    return "pull_request_read", {"method": method, "pullNumber": number}


def answering(document):
    return lambda *_: {"content": [{"type": "text", "text": json.dumps(document)}]}


def titles(found):
    return [item["title"] for item in found["items"]]


@pytest.mark.parametrize(
    ("call", "kept"),
    [
        (issue("get"), "It crashes"),
        (issue("get", 2), "min-integrity"),
        (issue("get_parent"), "min-integrity"),
        (issue("get_comments"), "Confirmed on Linux"),
        (issue("get_sub_issues"), "Document the crash"),
        (("list_issues", {}), "Crash at start"),
        (("list_issues", {"fields": ["title"]}), "Crash at start"),
        (("list_pull_requests", {"fields": ["body", "title"]}), "Fix the crash"),
        *((pull(method, 3), "Confirmed") for method in ("get_comments", "get_reviews", "get_review_comments")),
        *((pull(method, 4), "min-integrity") for method in ("get", "get_diff", "get_files", "get_commits")),
        (("search_issues", {"query": "start"}), "Crash at start"),
        (("search_pull_requests", {"query": "fix", "fields": ["title"]}), "Fix the crash"),
        (("list_discussions", {}), "Roadmap"),
        (("get_discussion", {"discussionNumber": 6}), "min-integrity"),
        (("get_discussion_comments", {"discussionNumber": 5, "includeReplies": True}), "Confirmed"),
        (("get_file_contents", {"path": "README.md", "ref": FORKED}), "min-integrity"),
        (("list_commits", {"sha": "pull/4/head"}), "min-integrity"),
        (("actions_list", {"method": "list_workflow_runs"}), "First"),
        (("actions_get", {"method": "get_workflow_run", "resource_id": "73"}), "(withheld)"),
        (("get_job_logs", {"job_id": 72}), "min-integrity"),
    ],
    ids=str,
)
def test_a_strangers_text_is_withheld(reader, call, kept):
    tool, arguments = call
    assert PLANTED in reader(min_integrity="none").sees(tool, **APP, **arguments)
    seen = reader().sees(tool, **APP, **arguments)
    assert PLANTED not in seen and kept in seen


def test_the_agent_is_told_what_was_withheld_and_gets_the_fields_it_chose(reader):
    result, withheld = reader().vetted("list_issues", **APP, fields=["number"])
    assert result["structuredContent"]["issues"] == [{"number": 1}]
    assert withheld == 1 and "1 item(s) is withheld" in result["content"][1]["text"]


def test_a_maintainers_work_is_read_and_files_and_diffs_are_unchanged(reader):
    agent = reader()
    assert "Plans" in agent.sees("get_discussion", **APP, discussionNumber=5)
    assert "+one" in agent.sees("get_job_logs", **APP, job_id=71.0, run_id=0)
    assert "build" in agent.sees("actions_list", **APP, method="list_workflow_jobs", resource_id="71")
    assert "<!-- kept -->\u200b" in agent.sees("get_file_contents", **APP, path="README.md")
    for tool, arguments in (pull("get_diff", 3), pull("get_files", 3), ("get_commit", {"sha": "fix"})):
        assert "+<!-- kept -->" in agent.sees(tool, **APP, **arguments)


def test_a_commit_is_judged_by_its_place_and_not_by_its_author(reader, api):
    app = api.respond["acme/app"]
    main, fix, forked = (app.commit(ref).sha for ref in ("main", "fix", FORKED))

    def readable(**settings):
        return ["denied" not in reader(**settings).sees("get_commit", **APP, sha=sha) for sha in (main, fix, forked)]

    assert readable() == [True, True, False]
    assert readable(min_integrity="merged") == [True, False, False]
    assert readable(trusted_users="mallory") == [True, True, True]
    app.issue(4).merged = True
    assert readable(min_integrity="merged") == [True, False, True]


@pytest.mark.parametrize(
    ("settings", "numbers"),
    [
        ({}, [1, 9]),
        ({"lockdown": False}, [1, 2, 7, 8, 9]),
        ({"min_integrity": "unapproved"}, [1, 7, 8, 9]),
        ({"min_integrity": "merged"}, []),
        ({"trusted_users": "Mallory, nobody"}, [1, 2, 9]),
        ({"approval_labels": ["Triaged"]}, [1, 2, 9]),
        ({"approval_labels": "triaged", "refusal_labels": "triaged\nbug"}, [9]),
        ({"blocked_users": ["maya", "github-actions[bot]"], "trusted_users": "maya", "lockdown": False}, [2, 7, 8]),
    ],
    ids=str,
)
def test_the_policy_sets_whose_issues_are_read(reader, api, settings, numbers):
    authors = {7: "regular", 8: "reader", 9: "github-actions[bot]"}
    api.respond["acme/app"].issues += [Issue(number, author, "Hello") for number, author in authors.items()]
    assert [each["number"] for each in reader(**settings).document("list_issues", **APP)["issues"]] == numbers


def refusing(api, part, status):
    github = api.respond
    api.respond = lambda request: Reply(status=status) if part in request.target else github(request)


@pytest.mark.parametrize(
    ("refused", "authors"),
    [
        ({"/permission": 403}, ["maya"]),
        ({"/permission": 404}, ["maya"]),
        ({"/permission": 403, "/activity": 403}, []),
        ({"/permission": 404, "/activity": 404}, ["maya", "reader"]),
    ],
    ids=str,
)
def test_without_the_lookup_of_write_access_pushes_tell_and_last_the_association(reader, api, refused, authors):
    api.respond["acme/app"].issues += [Issue(7, "regular", "Hello"), Issue(8, "reader", "Hello")]
    for part, status in refused.items():
        refusing(api, part, status)
    agent = reader()
    comments = agent.document("issue_read", **APP, method="get_comments", issue_number=1)
    assert [each["user"]["login"] for each in comments] == authors
    assert [each["user"]["login"] for each in agent.document("list_issues", **APP)["issues"]] == authors
    reviewed = agent.sees("pull_request_read", **APP, method="get_review_comments", pullNumber=3)
    assert [login for login in ("maya", "reader", "mallory") if login in reviewed] == authors


def test_a_trusted_bot_is_told_from_a_person_of_its_name(reader, api):
    app, authors = api.respond["acme/app"], ("renovate[bot]", "renovate", "copilot-swe-agent[bot]", "copilot-swe-agent")
    app.issues += [Issue(7 + at, author, author) for at, author in enumerate(authors)]
    app.issue(3).review_comments = [Comment(author, author) for author in authors]
    agent = reader(trusted_users="renovate[bot]")
    [thread] = agent.document("pull_request_read", **APP, method="get_review_comments", pullNumber=3)["review_threads"]
    assert [each["title"] for each in agent.document("list_issues", **APP)["issues"][1:]] == [*authors[::2]]
    assert [each["body"] for each in thread["comments"]] == [*authors[::2]]


def test_a_token_that_may_not_read_issues_reads_a_maintainers_pull_request(reader, api):
    refusing(api, "/issues/", 403)
    seen = [reader().sees("pull_request_read", **APP, method="get_diff", pullNumber=number) for number in (3, 4)]
    assert "kept" in seen[0] and "min-integrity" in seen[1]


def test_a_repository_that_the_api_does_not_describe_is_taken_at_its_worst(reader, api):
    github = api.respond
    api.respond = lambda request: Reply(status=404) if request.target == "/repos/acme/app" else github(request)
    tool, arguments = issue("get_comments")
    assert "Confirmed" in (seen := reader().sees(tool, **APP, **arguments)) and PLANTED not in seen
    assert reader(is_public=True).sees(tool, **APP, **arguments) == f"denied: {NO_PRIVATE}"


def test_main_stands_for_a_default_branch_of_another_name(reader, api):
    api.respond = lambda _: Reply(b'{"private": false, "default_branch": "trunk"}')
    refusing(api, "main", 404)
    agent = reader()
    agent.serve = answering("The text")
    assert "The text" in agent.sees("get_file_contents", **APP, path="README.md", ref="main")


def test_a_run_goes_with_a_strangers_pull_request_between_the_repositorys_own_branches(reader, api):
    app = api.respond["acme/app"]
    app.runs.append(Run(74, "pull_request", "maya", "Its title", app.branches["fix"]))
    assert "Its title" in reader().sees("actions_list", **APP, method="list_workflow_runs")
    app.issue(3).author = "mallory"
    assert "Its title" not in reader().sees("actions_list", **APP, method="list_workflow_runs")


BY_MAYA = {"body": "Kept", "user": {"login": "maya"}, "author_association": "MEMBER"}


@pytest.mark.parametrize(
    ("call", "document"),
    [
        (pull("get_reviews", 3), [{"id": 1, "state": "APPROVED", "author_association": "NONE"}, BY_MAYA]),
        (("search_issues", {"query": "x"}), {"items": [BY_MAYA | {"repository": "acme/app"}], "lexical_fallback_reason": []}),
        (("get_discussion_comments", {"discussionNumber": 5}), {"comments": [BY_MAYA | {"id": "N_1"}]}),
    ],
    ids=["a deleted account's approval", "a semantic search", "comments that name their authors"],
)  # fmt: skip
def test_rarer_shapes_are_read(reader, api, call, document):
    refusing(api, "/graphql", 404)
    agent, (tool, arguments) = reader(), call
    agent.serve = answering(document)
    assert "Kept" in agent.sees(tool, **APP, **arguments)


def test_no_tool_writes_whatever_the_server_says_of_it(reader):
    agent = reader()
    offered = [tool["name"] for tool in agent.serve.__self__.tools() if agent.guard.offer(tool)]
    assert "issue_read" in offered and "add_issue_comment" not in offered
    assert "safe-outputs" in agent.sees("add_issue_comment", **APP, issue_number=1, body="Hello")
    assert "get_comments" in agent.sees("issue_read", **APP, issue_number=1, method="delete")
    assert "denied" in agent.sees("issue_read.get", **APP, issue_number=1)
    assert agent.forwarded == []


@pytest.mark.parametrize(
    "document", [{"novel": [{"body": PLANTED}]}, [PLANTED], PLANTED, [{"text": PLANTED}], [{"body": PLANTED}]]
)
def test_a_result_that_cannot_be_judged_is_withheld(reader, document):
    agent = reader()
    agent.serve = answering(document)
    seen = agent.sees("issue_read", **APP, method="get_comments", issue_number=1)
    assert PLANTED not in seen and "withheld" in seen


def test_structured_content_holds_only_what_was_judged(reader):
    agent = reader()
    agent.serve = lambda *_: answering([])() | {"structuredContent": {"new": PLANTED}, "_meta": {"new": PLANTED}}
    assert PLANTED not in agent.sees("list_pull_requests", **APP)


@pytest.mark.parametrize(
    "arguments",
    [
        {"owner": "other", "repo": "lib"},
        {"owner": "acme", "repo": "lib"},  # it has moved to other/lib
        {"owner": "acme", "repo": "app/../../other/lib"},
        {"owner": "acme", "repo": ".."},
        {"owner": ["acme"]},
        {"Owner": "other", "Repo": "lib"},
        {"path": "../../../other/lib/contents/README.md"},
        {"path": "%2e%2e/%2E%2E/x"},
        {"ref": "other:main"},
    ],
    ids=str,
)
def test_only_allowed_repositories_are_read(reader, arguments):
    agent = reader(allowed_repos="ACME/*", lockdown=False)
    assert agent.sees("get_file_contents", **APP | {"path": "README.md"} | arguments).startswith("denied")
    assert agent.forwarded == []
    for name in ("App", "old-app"):
        assert "# App" in agent.sees("get_file_contents", owner="Acme", repo=name, path="README.md")


def test_a_search_is_confined_before_it_is_sent(reader):
    assert len(titles(reader().document("search_issues", query="crash"))) == 5
    agent = reader(allowed_repos=["acme/docs", "other/*"])
    found = agent.document("search_issues", query="crash")
    assert (titles(found), found["total_count"]) == (["Document the crash", "Another crash"], 2)
    assert agent.document("search_issues", query="(crash) repo:acme/docs")["total_count"] == 1
    assert [each["query"] for each in agent.forwarded] == [
        "user:other repo:acme/docs crash",
        "repo:acme/docs (crash) repo:acme/docs",
    ]
    for query in ("repo:acme/app", 'REPO:"acme/app"', "(org:acme)", "x) OR (y", "@acme", 'x" y'):
        assert agent.sees("search_issues", query=query).startswith("denied"), query
    assert all(agent.sees("search_issues", query=query).startswith("denied") for query in ("x OR " * 20, "(x OR y"))
    agent.sees("search_issues", query="NOT repo:acme/docs")
    assert agent.forwarded[-1]["query"].startswith("user:other repo:acme/docs ")
    assert "repo:OWNER/NAME" in reader(allowed_repos="acme/d*").sees("search_issues", query="crash")


@pytest.mark.parametrize(
    ("query", "sent"),
    [
        ("repo:acme/app crash OR bug", "repo:acme/app repo:acme/app crash OR repo:acme/app bug"),
        ('a OR(b OR c) "d OR e"', 'is:public a OR is:public (b OR c) "d OR e"'),
        ("repo:acme/app a OR org:acme", "repo:acme/app org:acme is:public repo:acme/app a OR repo:acme/app org:acme is:public org:acme"),
    ],
)  # fmt: skip
def test_each_alternative_of_a_search_is_confined(reader, query, sent):
    agent = reader(is_public=True)
    agent.vetted("search_issues", query=query)
    assert agent.forwarded == [{"query": sent}]


@pytest.mark.parametrize(
    ("tool", "query"), [("search_issues", "crash"), ("search_code", "app"), ("search_repositories", "")]
)
def test_a_search_that_strays_is_filtered_with_its_total(reader, tool, query):
    agent = reader(allowed_repos="acme/app")
    serve, agent.serve = agent.serve, lambda *_: serve(tool, {"query": query})
    found = agent.document(tool, query=query)
    assert found["total_count"] == len(found["items"]) == 1 and SECRET not in str(found)


def test_a_public_run_cannot_tell_a_private_repository_from_an_absent_one(reader):
    assert SECRET in reader().sees("list_issues", owner="acme", repo="vault")  # by a member who only reads
    agent = reader(is_public=True)
    for name in ("vault", "inner", "absent"):
        for tool, arguments in (("list_issues", {}), ("search_code", {"query": "app"})):
            with pytest.raises(Denied) as raised:
                agent.vetted(tool, owner="acme", repo=name, **arguments)
            assert raised.value is NO_PRIVATE
    for tool, arguments in (("list_gists", {}), ("get_teams", {}), ("list_secret_scanning_alerts", APP)):
        assert agent.sees(tool, **arguments) == f"denied: {NO_PRIVATE}"
    assert "repo:OWNER/NAME" in agent.sees("search_code", query="org:acme app")
    assert agent.forwarded == []
    assert "# App" in agent.sees("search_code", **APP, query="app")
    assert agent.document("search_repositories", query="org:acme")["total_count"] == 2
    assert agent.forwarded[-1]["query"] == "org:acme is:public org:acme"
    assert SECRET not in agent.sees("issue_read", **APP, method="get_sub_issues", issue_number=1)
    assert agent.document("get_me") == {"login": "maya"}


def test_a_public_run_reads_a_public_repositorys_issue_types_and_no_private_parents_name(reader, api):
    agent = reader(is_public=True)
    assert "Bug" in agent.sees("list_issue_types", **APP)
    for arguments in ({"owner": "acme"}, {"owner": "acme", "repo": "vault"}):
        assert agent.sees("list_issue_types", **arguments) == f"denied: {NO_PRIVATE}"
    api.respond["acme/docs"].issue(1).parent = "acme/vault", 1
    assert "acme/vault" in reader().sees("search_issues", query="document")
    assert "acme/vault" not in (seen := agent.sees("search_issues", query="crash")) and "acme/app/issues/2" in seen


def test_what_has_no_known_author_needs_the_lowest_integrity(reader):
    assert "who wrote it" in reader().sees("list_gists")
    assert "Notes" in reader(min_integrity="none").sees("list_gists")


@pytest.mark.parametrize(
    ("name", "is_public"), [("", False), ("Acme/App", True), ("acme/vault", False), ("acme/absent", True)]
)
def test_a_run_is_public_unless_its_repository_is_known_to_be_private(reader, name, is_public):
    agent = reader(environment={"GITHUB_REPOSITORY": name})
    assert agent.run(agent.guard.is_run_public()) is is_public


def test_each_author_is_looked_up_once(reader, api):
    api.respond["acme/app"].issue(1).comments += [Comment("mallory", PLANTED) for _ in range(20)]
    agent, (tool, arguments) = reader(), issue("get_comments")
    assert [agent.vetted(tool, **APP, **arguments).withheld for _ in range(2)] == [22, 22]
    assert len([each for each in api.requests if "/comments" not in each.target]) == 4


def test_a_lookup_that_graphql_fails_denies_and_is_not_remembered(reader, api):
    agent, github = reader(), api.respond
    agent.serve = answering({"number": 5, "title": "Roadmap"})
    limited = Reply(b'{"errors": [{"type": "RATE_LIMITED"}]}')
    api.respond = lambda request: limited if request.method == "POST" else github(request)
    assert "try again" in agent.sees("get_discussion", **APP, discussionNumber=5)
    api.respond = github
    assert "Roadmap" in agent.sees("get_discussion", **APP, discussionNumber=5)


def test_a_failed_lookup_denies_and_a_rate_limit_is_waited_out(reader, api):
    agent, github = reader(environment={"GITHUB_REPOSITORY": "acme/vault"}), api.respond
    api.respond = lambda _: Reply(status=502)
    assert "502" in agent.sees("list_issues", **APP) and agent.run(agent.guard.is_run_public())
    api.respond = github
    assert "Crash" in agent.sees("list_issues", **APP)
    api.respond = lambda _: Reply(status=403, headers={"Retry-After": "60"})
    before = len(api.requests)
    assert all("rate limit" in agent.sees("list_issues", owner="acme", repo=name) for name in ("docs", "vault"))
    assert len(api.requests) == before + 1


@pytest.mark.parametrize("listed", ["acme/vault", "acme/old-vault"])
@pytest.mark.parametrize("settings", [{}, {"allowed_repos": "acme/*"}, {"min_integrity": "none"}])
def test_an_enclaves_repository_is_withheld_under_any_name(reader, api, listed, settings):
    api.respond["acme/vault"].old_names.append("acme/old-vault")
    agent, free = reader(withheld=(listed,), **settings), reader(**settings)
    for name in ("Vault", "old-vault"):
        for tool, arguments in (("list_issues", {}), ("search_code", {"query": "app"})):
            assert "only for enclaves" in agent.sees(tool, owner="acme", repo=name, **arguments)
    assert agent.forwarded == []
    assert SECRET in agent.sees("list_issues", owner="acme", repo="inner")  # other private ones stay open
    children = {**APP, "method": "get_sub_issues", "issue_number": 1}
    assert SECRET in free.sees("issue_read", **children) and SECRET not in agent.sees("issue_read", **children)
    for tool, query in (("search_issues", "crash"), ("search_code", "app"), ("search_repositories", "org:acme")):
        assert "acme/vault" in free.sees(tool, query=query)
        found = agent.vetted(tool, query=query)
        assert "acme/vault" not in str(found) and "acme/inner" in str(found)
        assert "-repo:acme/vault" in agent.forwarded[-1]["query"]
        serve, agent.serve = agent.serve, lambda *_, tool=tool, query=query: free.serve(tool, {"query": query})
        assert "acme/vault" not in agent.sees(tool, query=query)  # even if the search strays
        agent.serve = serve
