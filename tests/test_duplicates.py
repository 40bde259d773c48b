"""A proposal that duplicates an open item is caught, against the stand-in GitHub."""

import pytest

from lab.hub.state import BOT
from tests.test_outputs_apply import EDIT, item, job  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.heavy

TITLE, BODY = "The parser crashes on empty files", "It raises IndexError.\n\nSee `parse.py`."


def propose(job, kind, title=TITLE, body=BODY, options=None, **fields):
    """In a run of its own."""
    job.environment["GITHUB_RUN_ID"] = str(int(job.environment["GITHUB_RUN_ID"]) + 1)
    return job.applies({kind.replace("_", "-"): options or {}}, item(kind, title=title, body=body, **fields))


@pytest.mark.parametrize("kind", ["create_issue", "create_discussion"])
def test_a_copy_is_not_written_while_the_first_is_open(job, kind):
    propose(job, kind)
    first, writes = job.app.threads[2], len(job.seen)
    reason = propose(job, kind, TITLE.upper(), BODY.replace("\n", "\r\n").replace(" ", "  "))
    assert reason == f"{first['html_url']}; #2 is open and has the same title and text, so nothing was written"
    assert len(job.seen) == writes
    job.app.set_state(first, "closed")
    assert propose(job, kind) == job.app.threads[3]["html_url"]
    assert propose(job, kind, options={"duplicates": "allow"}) == job.app.threads[4]["html_url"]


def test_a_likely_duplicate_is_flagged_or_skipped_and_others_are_left_alone(job):
    def flagged(title, body="Other words."):
        propose(job, "create_issue", title, body)
        job.app.set_state(new := job.app.issues[-1], "closed")
        return new["body"].startswith("> [!NOTE]\n> This may duplicate #2, ")

    job.app.issue(f"[bot] {TITLE}", BODY, BOT)
    job.app.issue("Status report for 2027-01-04", "All is well.", BOT)
    assert flagged("Parser crashing on an empty file") and flagged("Parser crashes in CI", BODY)
    assert not flagged("The linter crashes on long lines")
    assert "duplicate" not in propose(job, "create_issue", "Status report for 2027-01-05", "All is well.")
    count = len(job.app.issues)
    assert "#2 is open" in propose(job, "create_issue", "Parser crashes on empty file", "So.", {"duplicates": "skip"})
    assert len(job.app.issues) == count


def test_a_stranger_cannot_stop_a_write(job):
    job.app.issue(TITLE, BODY, "stranger")
    assert "may duplicate #2" in propose(job, "create_issue", options={"duplicates": "skip"})
    assert len(job.app.issues) == 3
    job.app.set_state(job.app.issues[-1], "closed")
    job.app.issue(TITLE, BODY, "mona")  # a collaborator
    assert "#4 is open" in propose(job, "create_issue")


def test_a_series_goes_on_and_a_runs_own_items_are_not_flagged(job):
    for _ in range(2):
        propose(job, "create_issue", options={"close-older-issues": True})
    assert [each["state"] for each in job.app.issues[1:]] == ["closed", "open"]
    siblings = (item("create_issue", title=f"Add unit tests for the {name} module", body="So.") for name in "xyy")
    job.applies({"create-issue": {"max": 3}}, *siblings)
    assert [each["body"][:3] for each in job.app.issues[3:]] == ["So."] * 2


def test_a_pull_request_is_known_by_its_change_or_by_its_issue(job):
    propose(job, "create_pull_request", "Mend it", "Fixes #1.", **job.commits(f"{EDIT}; echo a > new"))
    writes = len(job.hub.writes)
    reason = propose(job, "create_pull_request", "Other words", "So.", **job.commits("echo a > new", EDIT))
    assert "#2 is open and makes the same change" in reason and len(job.hub.writes) == writes
    reason = propose(job, "create_pull_request", "Another way", "Closes #1", **job.commits("echo b > new"))
    assert "may duplicate #2, which is also for #1" in reason and "#2" in job.app.pulls[1]["body"]
    assert "duplicate" not in propose(job, "create_pull_request", "Unrelated", "So.", **job.commits("echo c > new"))
    job.app.git.move("stable", job.app.git.branches["main"])
    backport = job.commits("echo c > new")
    assert "#4" not in propose(job, "create_pull_request", "Unrelated", "So.", {"base-branch": "stable"}, **backport)
