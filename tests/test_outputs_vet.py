"""`sandboxd outputs vet`: the declarations' checks, with no daemon."""

import json
import re
import time

import pytest

from lab.places import CHECKOUT
from sandboxd.errors import Refusal
from sandboxd.outputs.manual import page
from sandboxd.outputs.proposals import vet
from sandboxd.outputs.settings import parse
from sandboxd.outputs.types import TYPES

JOB = {"GITHUB_REPOSITORY": "acme/app", "GITHUB_ACTOR": "maya"}
ISSUE, PULL = {"issue": {"number": 7}}, {"issue": {"number": 7, "pull_request": {}}}
NEW = {"title": "A title", "body": "A body"}


@pytest.fixture
def vetted(tmp_path):
    def run(section, *records, event=ISSUE, **policy):
        (tmp_path / "p.yaml").write_text(json.dumps({"safe-outputs": section, **policy}, indent=1))
        lines = (each if isinstance(each, str) else json.dumps(each) for each in records)
        (tmp_path / "proposals.jsonl").write_text("\n".join(lines))
        (tmp_path / "event.json").write_text(json.dumps(event))
        environment = JOB | ({} if event is None else {"GITHUB_EVENT_PATH": str(tmp_path / "event.json")})
        return [each.shown() for each in vet(str(tmp_path / "p.yaml"), str(tmp_path), environment).outcomes]

    return run


# A type, its options, the arguments that pass, and those that then make it fail.
TWINS = [
    ("add_comment", {}, {"body": "b", "item_number": "#7"}, {"item_number": 8}, "target is #7"),
    ("add_comment", {"target": 3}, {"body": "b"}, {"item_number": 7}, "target is #3"),
    ("add_comment", {"target": "*"}, {"body": "b", "item_number": 99}, {"item_number": -1}, "expected a number"),
    ("add_comment", {}, {"body": "b"}, {"body": "<!-- only this -->"}, "nothing was left"),
    ("add_comment", {}, {"body": "b"}, {"bodi": "b"}, "the nearest is body"),
    ("add_comment", {}, {"body": "b"}, {"body": ["b"]}, "body: expected text"),
    ("add_comment", {"allowed-repos": "acme/*"}, {"body": "b"}, {"repo": "acme/lib"}, "not about any issue"),
    (
        "create_issue",
        {"allowed-repos": ["acme/l*"]},
        NEW | {"repo": "Acme/Lib"},
        {"repo": "other/lib"},
        "is not allowed",
    ),
    ("create_issue", {"allowed-repos": ["acme/*"]}, NEW, {"repo": "acme/.."}, "not of the form"),
    ("create_issue", {"target-repo": "acme/lib"}, NEW, {"repo": "acme/app"}, "is not allowed"),
    ("create_issue", {"allowed-labels": ["bug"]}, NEW | {"labels": ["Bug"]}, {"labels": ["urgent"]}, "not allowed"),
    ("create_issue", {}, NEW, {"parent": "aw_nobody"}, "no approved item"),
    (
        "create_issue",
        {"require-temporary-id": True},
        NEW | {"temporary_id": "aw_one"},
        {"temporary_id": None},
        "required",
    ),
    ("add_labels", {"allowed": ["a*"], "blocked": ["admin*"]}, {"labels": ["api"]}, {"labels": ["admin-ok"]}, "blocks"),
    ("add_labels", {"max": 2}, {"labels": ["a", "b"]}, {"labels": ["a", "b", "c"]}, "max is 2 labels"),
    ("add_labels", {}, {"labels": ["ошибка"]}, {"labels": ["b\u200bug"]}, "visible"),
    ("update_issue", {"status": None}, {"status": "closed"}, {"title": "new"}, "does not let title"),
    ("update_issue", {"body": False}, {"title": "new"}, {"body": "new"}, "does not let body"),
    ("hide_comment", {"allowed-reasons": ["spam"]}, {"comment_id": "IC_kwDO"}, {"reason": "abuse"}, "not allowed"),
    ("assign_to_user", {"allowed": ["maya"]}, {"assignee": "@maya"}, {"assignee": "sam"}, "not allowed"),
    ("assign_to_agent", {}, {"agent": "copilot"}, {"agent": "sam"}, "choose from copilot"),
    (
        "link_sub_issue",
        {},
        {"parent_issue_number": 1, "sub_issue_number": 2},
        {"sub_issue_number": 1},
        "its own parent",
    ),
    ("dispatch_workflow", ["deploy"], {"workflow_name": "deploy"}, {"workflow_name": "release"}, "choose from deploy"),
    ("dispatch_workflow", ["d"], {"workflow_name": "d", "inputs": {"a": 1.5}}, {"inputs": {"a": 1e999}}, "numbers"),
    ("dispatch_workflow", ["d"], {"workflow_name": "d", "inputs": {"a": True}}, {"inputs": {"a": []}}, "booleans"),
    (
        "create_code_scanning_alert",
        {},
        {"file": "a.py", "line": 1, "severity": "note", "message": "m"},
        {"file": "../a"},
        "top",
    ),
]


@pytest.mark.parametrize(("kind", "options", "good", "bad", "reason"), TWINS, ids=[f"{e[0]}-{e[4]}" for e in TWINS])
def test_each_check_passes_one_twin_and_names_the_others_fault(vetted, kind, options, good, bad, reason):
    section = {kind.replace("_", "-"): options}
    (passed,), (failed,) = vetted(section, {"type": kind} | good), vetted(section, {"type": kind} | good | bad)
    assert (passed["state"], failed["state"]) == ("approved", "rejected"), (passed, failed)
    assert reason in failed["reason"]


def test_only_what_passes_counts_towards_max_and_the_policys_dress_is_added_once(vetted):
    records = [{"type": "create_issue", "title": title, "body": "b"} for title in ("", "[bot] one", "two", "three")]
    items = vetted({"create-issue": {"max": 2, "title-prefix": "[bot] ", "labels": "auto"}}, *records)
    assert [each["state"] for each in items] == ["rejected", "approved", "approved", "rejected"]
    assert [(each["title"], each["labels"]) for each in items[1:3]] == [
        ("[bot] one", ["auto"]),
        ("[bot] two", ["auto"]),
    ]


def test_a_review_never_approves(vetted):
    review = {"type": "submit_pull_request_review", "event": "approve", "body": "Fine"}
    (item,) = vetted({"submit-pull-request-review": None}, review, event=PULL)
    assert (item["event"], item["state"], item["pull_request_number"]) == ("COMMENT", "approved", 7)
    assert "only a person approves" in item["reason"]
    assert "not about any pull request" in vetted({"submit-pull-request-review": None}, review)[0]["reason"]


@pytest.mark.parametrize(
    ("allowed", "states"),
    [("comment", "aar"), ("APPROVE", "aar"), ("REQUEST_CHANGES", "rra")],
)
def test_a_review_has_only_an_allowed_event(vetted, allowed, states):
    events = ("COMMENT", "APPROVE", "REQUEST_CHANGES")
    reviews = [{"type": "submit_pull_request_review", "event": each, "body": "b"} for each in events]
    items = vetted({"submit-pull-request-review": {"allowed-events": allowed, "max": 3}}, *reviews, event=PULL)
    assert "".join(each["state"][0] for each in items) == states


def test_discussions_false_holds_for_the_runs_own_too(vetted):
    comment, event = {"type": "add_comment", "body": "b"}, {"discussion": {"number": 7}}
    assert vetted({"add-comment": None}, comment, event=event)[0]["state"] == "approved"
    assert vetted({"add-comment": {"discussions": False}}, comment)[0]["state"] == "approved"
    assert "is a discussion" in vetted({"add-comment": {"discussions": False}}, comment, event=event)[0]["reason"]


def test_a_reason_says_what_was_not_checked_or_not_understood(vetted):
    records = {"type": "add_comment", "body": "b", "item_number": 9}, {"type": "add_coment"}, {"items": []}
    unchecked, misspelt, wrapped = (each["reason"] for each in vetted({"add-comment": None}, *records, event=None))
    assert "#9 started the run is not checked" in unchecked and "'add_coment'" in misspelt and 'no "type"' in wrapped


@pytest.mark.parametrize("name", ["aw-fix-parser.patch", "aw-acme-app-fix-parser.patch"])
def test_gh_aws_later_records_name_their_commits_by_the_branch(vetted, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text("--- /dev/null\n+++ b/a.txt\n@@ -0,0 +1 @@\n+new\n")
    record = {"type": "push_to_pull_request_branch", "message": "m", "branch": "Fix/parser", "repo": "acme/app"}
    record |= {"base_branch": "main", "head_repo": "acme/app", "repo_cwd": "/w", "diff_size": 4}
    found, absent = vetted({"push-to-pull-request-branch": None}, record, record | {"branch": "b"}, event=PULL)
    assert (found["state"], found["files"]) == ("approved", ["a.txt"]) and "'aw-b.patch'" in absent["reason"]


def test_a_long_chain_of_temporary_ids_takes_no_longer_than_as_many_items(vetted):
    def seconds(is_chained):
        issues = [{"type": "create_issue", **NEW, "temporary_id": f"aw_{n:04}"} for n in range(3000)]
        for issue, parent in zip(issues, issues[1:] * is_chained, strict=False):
            issue["parent"] = parent["temporary_id"]
        start = time.process_time()
        assert {each["state"] for each in vetted({"create-issue": {"max": 3000}}, *issues)} == {"approved"}
        return time.process_time() - start

    assert seconds(False) * 3 > seconds(True)


def test_temporary_ids_work_in_any_order_but_not_in_a_circle_or_twice(vetted):
    def issue(name, parent=None):
        return {"type": "create_issue", **NEW, "temporary_id": name, "parent": parent}

    records = [
        issue("aw_child", "#AW_TOP"),
        issue("aw_top"),
        issue("aw_top"),
        issue("aw_yin", "aw_yang"),
        issue("aw_yang", "aw_yin"),
    ]
    states = [each["state"] for each in vetted({"create-issue": {"max": 9}}, *records)]
    assert states == ["approved", "approved", "rejected", "rejected", "rejected"]


def test_links_may_lead_to_github_and_the_policys_hosts_and_mentions_to_those_involved(vetted):
    body = "https://github.com/a https://docs.test/b https://more.test/c https://evil.test/d @maya @stranger"
    section = {"add-comment": None, "allowed-domains": "more.test"}
    (item,) = vetted(section, {"type": "add_comment", "body": body}, network={"allowed": ["docs.test", "python"]})
    assert item["body"].startswith("https://github.com/a https://docs.test/b https://more.test/c ")
    assert " https://evil.test" not in item["body"] and " @maya " in item["body"] and " @stranger" not in item["body"]


def test_a_custom_job_is_a_type(vetted):
    job = {
        "description": "d",
        "inputs": {"channel": {"type": "choice", "options": ["a"], "default": "a"}, "text": {"required": True}},
        "steps": [],
    }
    fine, wrong = vetted(
        {"jobs": {"tell-team": job}},
        {"type": "tell_team", "text": "hi"},
        {"type": "tell_team", "text": "hi", "channel": "b"},
    )
    assert (fine["channel"], fine["state"]) == ("a", "approved") and "one of a" in wrong["reason"]


def test_a_line_that_cannot_be_read_is_rejected_alone(vetted):
    lines = [
        "{",
        "[]",
        '{"type": {}}',
        '{"type": "noop", "message": "\\ud83d"}',
        "[" * 100_000,
        '{"type": "noop", "message": "ok"}',
    ]
    assert [each["state"] for each in vetted({}, *lines)] == ["rejected"] * 5 + ["approved"]


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"add-coment": None}, "p.yaml:3: safe-outputs.add-coment: unknown key; the nearest is add-comment"),
        ({"merge-pull-request": None}, "nothing approves, merges or marks ready"),
        ({"add-comment": {"max": -1}}, "p.yaml:4: safe-outputs.add-comment.max: expected"),
        ({"allowed-domains": ["no such"]}, "safe-outputs.allowed-domains"),
        ({"jobs": {"noop": {}}}, "another type has this name"),
        ({"jobs": {"j": {"inputs": {"temporary_id": {"type": "number"}}}}}, "inputs.temporary_id: every record has"),
        ({"jobs": {"j": {"inputs": {"a": {"options": ["x"]}}}}}, "`type: choice` and `options` together"),
        ({"jobs": {"j": {"inputs": {"a": {"type": "choice", "options": ["x"], "default": "y"}}}}}, "not among"),
        ({"messages": {"foter": "f"}}, "p.yaml:4: safe-outputs.messages.foter: unknown key"),
        ({"hide-comment": {"allowed-reasons": ["spma"]}}, "allowed-reasons: choose from SPAM"),
        ({"dispatch-workflow": None}, "workflows is required"),
        ({"add-comment": 1}, "expected `object`"),
    ],
)
def test_a_mistake_in_the_policy_is_named(vetted, section, said):
    with pytest.raises(Refusal, match=re.escape(said)):
        vetted(section)


def test_the_command_needs_no_daemon_and_reads_a_file_saved_on_windows(alice):
    (alice.workspace / "p.yaml").write_text("safe-outputs:\n  add-comment:\n")
    lines = [
        {"type": "add_comment", "body": "Привет ##[error]"},
        {"type": "missing_tool", "reason": "why"},
        {"type": "add_comment", "body": "b"},
    ]

    def run(count, start="", end="\n"):
        text = start + "".join(json.dumps(each, ensure_ascii=False) + end for each in lines[:count])
        (alice.workspace / "p.jsonl").write_bytes(text.encode())
        done = alice.sandboxd("outputs", "vet", "--policy", "p.yaml", "p.jsonl", env={"SANDBOXD_SOCKET": "/nowhere"})
        assert "##[" not in done.stdout
        return done.returncode, [*map(json.loads, done.stdout.splitlines())]

    status, (comment, tool) = run(2)
    assert (status, comment["body"], comment["state"], tool["given_reason"]) == (
        0,
        "Привет ##[error]",
        "approved",
        "why",
    )
    assert run(2, "\ufeff", "\r\n\r\n") == run(2) and run(3)[0] == 1 and run(0) == (0, [])


def test_permissions_and_the_manual_follow_from_the_declarations():
    section = {"create-issue": None, "update-release": {"staged": True}, "add-comment": {"discussions": True}}
    assert parse(section).permissions == ["discussions", "issues", "pull-requests"]
    assert len(TYPES) == 30
    assert (CHECKOUT / "docs/output-types.md").read_text() == page(), (
        "run: python -m sandboxd.outputs.manual > docs/output-types.md"
    )
