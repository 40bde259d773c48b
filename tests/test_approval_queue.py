"""With no terminal, `outputs apply` waits for a person's decision, which comes through the API."""

import io
import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from sandboxd.cli import queueing
from sandboxd.cli.client import Daemon, Refused
from sandboxd.console.text import diff_lines
from sandboxd.errors import NotFound, Refusal
from sandboxd.outputs.changes import Changes, Commit, FileChange
from sandboxd.outputs.item import Item
from sandboxd.records.approvals import MAX_TEXT, Decision, Proposal
from sandboxd.store import approvals
from sandboxd.store.approvals import Queue
from tests.caller import eventually

YES, NO = Decision(True), Decision(False, " Too long.\0 ")


def proposal(item=1, batch="a", seconds=600, preview="Hello.\0"):
    names = {"digest": "d", "type": "add_comment", "title": "Hi\0", "repository": "acme/app", "workflow": "Triage"}
    return Proposal(batch=batch * 32, item=item, preview=preview, seconds=seconds, **names)


@pytest.fixture
def clock(database, monkeypatch):
    monkeypatch.setattr(database, "now", lambda: now[0])
    return (now := [1_800_000_000.0])


def test_the_first_decision_is_final_and_only_the_owner_can_make_it(database):
    mine, theirs = Queue(database, 7), Queue(database, 8)
    first, second = mine.file(proposal(1)), mine.file(proposal(2))
    assert (theirs.listing(True, "", 9), theirs.attend("a" * 32, is_leaving=True)) == ([], [])
    for attempt in (lambda: theirs.detail(first.id), lambda: theirs.decide(first.id, YES)):
        with pytest.raises(NotFound):
            attempt()
    with pytest.raises(Refusal, match="already filed"):
        mine.file(proposal(1, preview="Something else."))
    assert mine.detail(first.id).preview == "Hello.\ufffd"
    assert [mine.decide(first.id, each)[1] for each in (NO, YES)] == [True, False]
    decided = [(each.state, each.reason) for each in mine.attend("a" * 32, is_leaving=False)]
    assert decided == [("rejected", "Too long.\ufffd"), ("waiting", "")]
    assert [[each.id for each in mine.listing(waiting, "", 9)] for waiting in (True, False)] == [
        [second.id],
        [first.id],
    ]


def test_nobody_can_decide_for_a_job_that_no_longer_waits(database, clock):
    queue = Queue(database, 7)
    silent, left, late = (queue.file(proposal(batch=b, seconds=s)) for b, s in (("a", 600), ("b", 600), ("c", 70)))
    patient = queue.file(proposal(batch="d"))
    queue.attend("b" * 32, is_leaving=True)
    for _ in range(2):
        clock[0] += 40
        for batch in "bcd":
            queue.attend(batch * 32, is_leaving=False)
    decisions = [queue.decide(each.id, YES) for each in (silent, left, late, patient)]
    assert [(each.state, counts) for each, counts in decisions] == [*[("expired", False)] * 3, ("approved", True)]


def test_the_queue_is_bounded_and_forgets(database, clock, monkeypatch):
    monkeypatch.setattr(approvals, "MAX_ITEMS", 2)
    monkeypatch.setattr(approvals, "MAX_CHARACTERS", 100)
    queue = Queue(database, 7)
    first = queue.file(proposal(1, preview="x" * 60))
    queue.decide(first.id, YES)
    with pytest.raises(Refusal, match="too many"):  # its job has yet to read that
        queue.file(proposal(1, "b", preview="x" * 60))
    queue.attend("a" * 32, is_leaving=True)
    kept = queue.file(proposal(1, "b", preview="x" * 60))
    queue.file(proposal(2, "b"))
    with pytest.raises(Refusal, match="too many"):
        queue.file(proposal(3, "b"))
    Queue(database, 8).file(proposal())
    assert queue.listing(False, "", 9) == []
    approvals.forget_old(database)
    assert queue.detail(kept.id)
    clock[0] += 31 * 86400
    approvals.forget_old(database)
    with database.reading() as store:
        assert store.execute(approvals.approval_texts.select()).all() == queue.listing(False, "", 9) == []


def test_a_job_does_not_wait_if_nobody_could_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOXD_SOCKET", str(tmp_path / "none"))
    with pytest.raises(Refusal, match=r"there is no terminal; list them with --approve.*no daemon answers"):
        queueing.Waiter(None, {})
    for wait in ("soon", "25h", "-1"):
        with pytest.raises(Refusal, match="give a time of up to 24h"):
            queueing.Waiter(None, {"SANDBOXD_APPROVAL_WAIT": wait})


def test_no_change_is_hidden_from_the_person_and_nobody_is_asked_about_one_that_does_not_fit(monkeypatch):
    long = b"".join(b"line %d\n" % number for number in range(30_000))
    files = [FileChange("long", long, long + b"one\n"), FileChange("nul", None, b"#\0\ntwo\n")]
    files.append(FileChange("logo", None, b"\xff" * 9))
    changes = Changes("", [Commit("Fix\n+three", files)])
    item = Item(1, SimpleNamespace(name="push"), None, {"repo": "acme/other"}, changes)
    monkeypatch.setattr(queueing, "daemon_in_passing", io.BytesIO)  # which cannot be asked
    context = SimpleNamespace(repository="acme/app", workflow_name="")
    waiter = queueing.Waiter(SimpleNamespace(digest="", context=context), {})

    shown = waiter._proposal(item)
    added = [line for tone, line in diff_lines(shown.diff) if tone == "good"]
    assert (added[:3], shown.repository) == (["+one", "+#\\x00", "+two"], "acme/other")
    assert shown.preview == "NOT TEXT, so the diff may lack parts of: 'logo'\nrepo: acme/other"

    item.fields["body"] = "\u202e" * (MAX_TEXT // 6 + 1)
    assert "too many for the console" in waiter.objections([item])[1]


@pytest.fixture
def job(tmp_path, internet, operate, root, monkeypatch):
    from tests.test_outputs_apply import Job

    socket = {"SANDBOXD_SOCKET": str(operate({}, root).socket)}
    monkeypatch.setenv(*next(iter(socket.items())))
    job = Job(tmp_path, internet.trust_variables() | socket)
    monkeypatch.setenv("SSL_CERT_FILE", job.environment["SSL_CERT_FILE"])
    internet.site("api.github.com", job.hub)
    return job


@contextmanager
def applying(job):
    with job.start(start_new_session=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.heavy
def test_only_what_a_person_approves_in_the_console_is_written(job):
    def decide(item, **decision):
        return console.call("POST", f"/v1/approvals/{filed[item]['id']}/decision", decision)

    comments = ({"type": "add_comment", "body": body} for body in ("Yes.", "No.\nFAILED CHECK none"))
    pull = {"type": "create_pull_request", "title": "Fix", "body": "It was broken."}
    pull |= job.commits(r"printf 'hidden = \342\200\256\n' >> app.py")
    job.propose({"approval": True, "add-comment": {"max": 2}, "create-pull-request": None}, *comments, pull)
    console = Daemon()
    with applying(job) as process:
        eventually(lambda: len(console.call("GET", "/v1/approvals")) == 3 or process.poll(), 90)
        filed = {each["item"]: each for each in console.call("GET", "/v1/approvals")}
        assert {(each["digest"], each["repository"]) for each in filed.values()} == {(job.vetted().digest, "acme/app")}
        shown = {item: console.call("GET", f"/v1/approvals/{each['id']}") for item, each in filed.items()}
        assert "\n+hidden = \\u202e" in shown[3]["diff"] and "body:\n    No.\n    FAILED" in shown[2]["preview"]
        decide(1, approve=True)
        decide(2, approve=False, reason="Say why, in a sentence.")
        with pytest.raises(Refused, match="already rejected"):
            decide(2, approve=True)
        assert job.hub.writes == []  # every question comes before the first write
        decide(3, approve=True)
        printed, said = process.communicate(timeout=90)
    assert [json.loads(line)["state"] for line in printed.splitlines()] == ["applied", "rejected", "applied"], said
    assert [each["body"][:4] for each in job.issue["_comments"]] == ["Yes."]
    assert [each["text"] for each in console.call("GET", "/v1/lessons")] == ["Say why, in a sentence."]

    job.propose({"approval": True, "add-comment": None}, {"type": "add_comment", "body": "Unseen."})
    job.environment["SANDBOXD_APPROVAL_WAIT"] = "1s"
    with applying(job) as process:
        assert ("nobody decided on it in 1s" in process.communicate(timeout=90)[0], process.returncode) == (True, 1)
    assert (len(job.issue["_comments"]), console.call("GET", "/v1/approvals")) == (1, [])
