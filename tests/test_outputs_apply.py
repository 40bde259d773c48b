"""`outputs apply`, against a stand-in GitHub that checks each request against GitHub's published descriptions."""

import base64
import fcntl
import json
import os
import re
import subprocess
import termios
import threading
import time
from collections import Counter
from contextlib import suppress
from email.message import Message

import cmarkgfm
import httpx
import pytest

from lab.hub import PERSONAL_TOKEN, TOKEN, Hub, reply
from lab.hub.state import BOT
from lab.internet import Request
from lab.places import SANDBOXD
from sandboxd.outputs import applying
from sandboxd.outputs.applying.writers import WRITERS
from sandboxd.outputs.detection import verdict
from sandboxd.outputs.proposals import vet
from sandboxd.outputs.types import TYPES

pytestmark = pytest.mark.heavy

OURS = "Earlier.\n\n<!-- gh-aw-workflow-id: triage -->"
ANY = {"target": "*"}
UNREFERENCED = ("git/create-blob", "git/create-tree", "git/create-commit")  # nobody sees these until a ref moves
EDIT = "echo '# more' >> app.py"


class Job:
    """A job in acme/app that issue #1 started, with a checkout."""

    def __init__(self, directory, trust):
        directory.mkdir(exist_ok=True)
        self.directory, self.hub = directory, Hub(directory / "hub")
        self.app, self.checkout = self.hub.app, directory / "checkout"
        self.issue = self.app.issue("[bug] It crashes", "At start.", labels=["bug"])
        self.environment = {"PATH": os.environ["PATH"], **trust, **self.hub.environment(self.issue)}

    def pull(self, branch="feature", **options):
        self.app.git.add(branch, {"feature.py": b"a = 1\nb = 2\nc = 3\n"})
        return self.app.pull(branch, **options)

    def commits(self, *scripts, start="main"):
        """One for each script, as a record's attachment."""
        name = f"{len([*self.directory.glob('*.bundle')])}.bundle"
        steps = "".join(f"{each}; git add -A; git commit -qm 'Step {n}'; " for n, each in enumerate(scripts, 1))
        script = (
            f"git init -q {self.checkout}; cd {self.checkout}; git config user.name A; git config user.email a@b.test;"
            f"git fetch -q {self.app.git.path} {start}; git checkout -qB work FETCH_HEAD; {steps}"
            f"git bundle create -q ../{name} FETCH_HEAD..work"
        )
        subprocess.run(["sh", "-ec", script], check=True)
        return {"bundle_path": name}

    def propose(self, policy, *records):
        self.checkout.mkdir(exist_ok=True)
        (self.directory / "policy.yaml").write_text(json.dumps({"safe-outputs": {"threat-detection": False} | policy}))
        (self.directory / "proposals.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in records))

    def vetted(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.checkout)
            return vet("../policy.yaml", "../proposals.jsonl", self.environment)

    def again(self, vetted=None, staged=False, approve=None, journal=None):
        outcomes, vetted = [], vetted or self.vetted()
        applying.apply(
            vetted, self.environment, staged=staged, approve=approve, journal=journal, report=outcomes.append
        )
        assert [each.number for each in outcomes] == [*range(1, len(vetted.outcomes) + 1)]
        assert self.hub.violations == []
        return outcomes

    def apply(self, policy, *records, **options):
        self.propose(policy, *records)
        return self.again(**options)

    def applies(self, policy, *records):
        outcomes = self.apply(policy, *records)
        assert [each.reason for each in outcomes if each.state != "applied"] == []
        return outcomes[0].reason

    def refuses(self, why, policy, record):
        """Vetting passes it, and nothing is written."""
        self.propose(policy, record)
        vetted, before = self.vetted(), len(self.seen)
        assert vetted.approved, vetted.outcomes[0].reason
        [outcome] = self.again(vetted)
        assert (outcome.state, self.seen[before:]) == ("rejected", [])
        assert why in outcome.reason

    @property
    def seen(self):
        return [each for each in self.hub.writes if each not in UNREFERENCED]

    def start(self, *arguments, **options):
        if arguments != ("expire",):
            arguments = ("apply", "--policy", "../policy.yaml", "../proposals.jsonl", *arguments)
        options |= {"env": self.environment, "cwd": self.checkout, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([SANDBOXD, "outputs", *arguments], text=True, **options)

    def command(self, *arguments):
        out, err = (process := self.start(*arguments, start_new_session=True)).communicate(timeout=60)
        assert "Traceback" not in err
        return process.returncode, [*map(json.loads, out.splitlines())], err


@pytest.fixture
def job(tmp_path, internet, monkeypatch):
    job = Job(tmp_path, internet.trust_variables())
    monkeypatch.setenv("SSL_CERT_FILE", job.environment["SSL_CERT_FILE"])
    job.site = internet.site("api.github.com", job.hub)
    return job


def item(kind, **fields):
    return {"type": kind, **fields}


def comment(body="Seen.", **fields):
    return item("add_comment", body=body, **fields)


def issue(title="Found", body="Details.", **fields):
    return item("create_issue", title=title, body=body, **fields)


def change(commits, **fields):
    return item("create_pull_request", title="Fix it", body="Why.", **commits, **fields)


def push(commits, pull):
    return item("push_to_pull_request_branch", message="More.", pull_request_number=pull["number"], **commits)


def names(things, key="name"):
    return [each[key] for each in things]


def test_a_comment_an_issue_and_a_pull_request_arrive_through_the_command(job, internet):
    policy = {"add-comment": None, "create-issue": {"labels": ["ai"]}, "create-pull-request": {"labels": ["ai"]}}
    commits = job.commits(EDIT, "git rm -q app.py; mkdir src; printf '\\0\\377' > src/data")
    job.propose(policy, comment(), issue(), change(commits))
    status, lines, _ = job.command()

    [[said], [_, opened], [pull]] = job.issue["_comments"], job.app.issues, job.app.pulls
    assert (status, names(lines, "reason")) == (0, names([said, opened, pull], "html_url"))
    assert said["body"].startswith(
        "Seen.\n\n> Written by an AI agent in [Triage](https://github.com/acme/app/actions/runs/4242)."
    )
    assert (pull["draft"], names(pull["labels"]), names(opened["labels"])) == (True, ["ai"], ["ai"])
    branch = pull["head"]["ref"]
    assert re.fullmatch("sandboxd/fix-it-[0-9a-f]{12}", branch)
    assert set([*job.app.git.history(branch)][:2]) == job.app.signed and "[skip ci]" not in str(lines)

    internet.site("github.com", job.hub.remote)
    script = f"git fetch -q https://github.com/acme/app.git {branch}; git diff work FETCH_HEAD; git log -1 --format='%s%n%(trailers)' FETCH_HEAD"
    log = subprocess.check_output(["sh", "-ec", script], cwd=job.checkout, env=job.environment, text=True)
    assert re.sub("Key: .*", "Key", log).strip().split("\n") == [
        "Step 2",
        "Sandboxd-Key",
        "Co-authored-by: octocat <101+octocat@users.noreply.github.com>",
        "Sandboxd-Requester: octocat",
        "Sandboxd-Run: https://github.com/acme/app/actions/runs/4242",
    ]


def propose_every_type(job):
    app, git = job.app, job.app.git
    stale, part, pull, dead = app.issue("Old", OURS, BOT), app.issue(labels=["old"]), job.pull(), job.pull("dead")
    talk, spam, line = app.discussion(), app.comment(job.issue, "Buy", "stranger"), app.line_comment(pull, "Why?")
    app.comment(job.issue, OURS, BOT), app.discussion("Old", OURS, BOT), app.release("v1", "Notes."), app.label("ai")
    thread, _ = app.review_thread(pull), app.review(pull, OURS, "REQUEST_CHANGES", BOT)
    on_pull, on_part = {"pull_request_number": pull["number"]}, {"issue_number": part["number"]}
    records = [
        comment("See #aw_one."),
        issue("One", "Before #aw_two.", temporary_id="aw_one"),
        item("create_discussion", title="Two", body="After #aw_one.", temporary_id="aw_two"),
        item("update_issue", body="Update.", title="[bug] It fails"),
        item("add_labels", labels=["p1"]),
        item("remove_labels", labels=["old"], item_number=part["number"]),
        item("hide_comment", comment_id=spam["node_id"]),
        item("set_issue_type", issue_type="Bug"),
        item("link_sub_issue", parent_issue_number="aw_one", sub_issue_number=part["number"]),
        item("assign_to_user", assignee="mona"),
        item("assign_to_agent"),
        item("close_issue", body="Twice.", duplicate_of=1, **on_part),
        change(job.commits(EDIT, "echo x > new.txt"), branch="fix"),
        push(job.commits("echo x > run.sh; chmod +x run.sh", start="feature"), pull),
        item("update_pull_request", body="Better.", operation="prepend", **on_pull),
        item("submit_pull_request_review", body="Fine.", event="APPROVE", **on_pull),
        item("create_pull_request_review_comment", path="feature.py", start_line=1, line=2, body="Hm.", **on_pull),
        item("reply_to_pull_request_review_comment", comment_id=line["id"], body="Because.", **on_pull),
        item("resolve_pull_request_review_thread", thread_id=thread["node_id"]),
        item("add_reviewer", reviewers=["mona"], team_reviewers=["core"], **on_pull),
        item("close_pull_request", body="Stale.", pull_request_number=dead["number"]),
        item("close_discussion", body="Done.", reason="ANSWERED", discussion_number=talk["number"]),
        item("update_release", tag="v1", operation="append", body="More notes."),
        item("upload_asset", path="shot.png", content=base64.b64encode(b"\x89PNG").decode()),
        item("create_code_scanning_alert", file="app.py", line=1, severity="info", message="One."),
        item("create_code_scanning_alert", file="app.py", line=2, severity="error", message="Two."),
        item("dispatch_workflow", workflow_name="deploy", inputs={"dry": True}),
        item("noop", message="Nothing else."),
        item("missing_tool", reason="No compiler."),
        item("missing_data", reason="No logs."),
        item("report_incomplete", reason="No time."),
    ]
    assert {each["type"] for each in records} == TYPES.keys() == WRITERS.keys()
    used = (
        TYPES[each["type"]]
        for each in records
        if each.keys() & {"item_number", "discussion_number", *on_pull, *on_part}
    )
    policy = {kind.key: None for kind in TYPES.values()} | {kind.key: ANY for kind in used}
    policy |= {
        "add-comment": {"hide-older-comments": True},
        "create-issue": {"group": True, "close-older-issues": True, "assignees": ["mona"], "expires": 3},
        "create-discussion": {"close-older-discussions": True, "labels": ["ai"], "category": "ideas"},
        "remove-labels": ANY | {"required-labels": ["old"]},
        "create-pull-request": {"labels": ["ai"], "reviewers": ["copilot", "acme/core"], "assignees": ["hubot"], "preserve-branch-name": True},
        "submit-pull-request-review": ANY | {"supersede-older-reviews": True},
        "resolve-pull-request-review-thread": ANY,
        "dispatch-workflow": ["deploy"],
        "missing-tool": {"create-issue": True},
    }  # fmt: skip
    job.propose(policy, *records)

    def check():
        assert Counter(job.seen) == WRITES
        one, group, report = app.issues[3:]
        [_, old_talk, two], made = app.discussions, app.pulls[-1]
        assert [each["_hidden"] for each in job.issue["_comments"]] == ["SPAM", "OUTDATED", None]
        assert job.issue["_comments"][-1]["body"].startswith(f"See #{one['number']}.")
        assert one["body"].startswith(f"Before #{two['number']}.") and two["body"].startswith(
            f"After #{one['number']}."
        )
        assert (group["_parts"], one["_parts"], two["category"]["name"]) == ([one], [part], "Ideas")
        assert job.issue["body"].startswith("At start.\n\n---\n\nUpdate.") and job.issue["title"] == "[bug] It fails"
        assert (names(job.issue["labels"]), names(job.issue["assignees"], "login")) == (
            ["bug", "p1"],
            ["mona", "Copilot"],
        )
        assert {each["state"] for each in (stale, part, dead, talk, old_talk)} == {"closed"}
        assert (part["state_reason"], part["labels"], job.issue["type"]) == ("duplicate", [], {"name": "Bug"})
        assert (made["head"]["ref"], names(made["requested_teams"], "slug")) == ("sandboxd/fix", ["core"])
        assert git.branches.keys() == {"main", "feature", "dead", "sandboxd/fix", "assets/triage"}
        assert git.entries(git.tree_of("feature"))["run.sh"][0] == 0o100755 and git.branches["feature"] in app.signed
        assert names(pull["_reviews"], "state") == ["DISMISSED", "COMMENTED"] and thread["isResolved"]
        assert pull["body"].startswith("Better.")
        assert [each["body"].split("\n")[0] for each in pull["_lines"]] in (
            ["Why?", "Hm.", "Because."],
            ["Why?", "Because.", "Hm."],
        )
        assert (
            app.releases["v1"]["body"].count("More notes.") == 1 and b"\x89PNG" in git.files("assets/triage").values()
        )
        assert names(app.analyses[0]["_results"], "level") == ["note", "error"]
        assert names(app.runs, "_inputs") == [{"dry": "true"}] and "No compiler." in report["body"]

    return check


WRITES = {
    **dict.fromkeys("updateIssue createDiscussion addLabelsToLabelable addDiscussionComment issues/remove-label".split(), 1),
    **dict.fromkeys("pulls/create pulls/create-review pulls/create-reply-for-review-comment git/update-ref".split(), 1),
    **dict.fromkeys("repos/rename-branch repos/update-release repos/create-commit-status".split(), 1),
    **dict.fromkeys("pulls/dismiss-review resolveReviewThread".split(), 1),
    **dict.fromkeys("code-scanning/upload-sarif actions/create-workflow-dispatch".split(), 1),
    **dict.fromkeys("minimizeComment closeDiscussion issues/add-sub-issue issues/add-labels pulls/update".split(), 2),
    **dict.fromkeys("pulls/request-reviewers git/create-ref".split(), 2),
    **dict.fromkeys("issues/create issues/create-comment createCommitOnBranch".split(), 3),
    **dict.fromkeys("issues/update issues/add-assignees".split(), 4),
}  # fmt: skip


def test_every_type_is_written_and_a_second_attempt_writes_nothing(job):
    check = propose_every_type(job)
    first = job.again()
    assert [each.reason for each in first if each.state != "applied"] == []
    check()
    assert {each.state for each in job.again()} == {"applied"}
    check()


class Killed(BaseException):
    pass


@pytest.mark.parametrize("has_journal", [False, True])
def test_interrupted_before_and_after_each_request_it_writes_each_item_once(job, monkeypatch, has_journal):
    """An attempt dies at the first point at which none has died yet."""
    check, hub = propose_every_type(job), job.hub
    vetted, journal = job.vetted(), str(job.directory / "journal") if has_journal else None
    fresh = [(dict(each.item.fields), [*each.item.notes]) for each in vetted.outcomes]
    deaths, asked = set(), Counter()

    def die_once(*point):
        if point not in deaths:
            deaths.add(point)
            raise Killed

    def without_sockets(_, request):  # for speed
        headers, before, body = Message(), len(job.seen), request.read()
        headers["Authorization"] = request.headers["Authorization"]
        # What differs between attempts, such as a time or a commit's id, does not make it another request.
        what = re.sub(rb"[0-9a-f]{40}|[0-9-]{10}T[0-9:]{8}Z", b"", request.url.raw_path + body)
        asked[request.method, what] += 1
        is_read = request.method == "GET" or body.startswith(b'{"query":"query')
        point = request.method, what, asked[request.method, what] if is_read else before
        die_once("before", *point)
        answer = hub(Request(request.method, request.url.raw_path.decode(), headers, body))
        die_once("after", *point)
        assert len(job.seen) == before  # so it died after each write, and never learned that it had landed
        return httpx.Response(answer.status, headers=answer.headers, content=answer.body)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", without_sockets)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    outcomes = None
    while outcomes is None:
        for each, (fields, notes) in zip(vetted.outcomes, fresh, strict=True):
            each.state, each.item.fields, each.item.notes = "approved", dict(fields), [*notes]
        asked.clear()
        with suppress(Killed):
            outcomes = job.again(vetted, journal=journal)
    assert [each.reason for each in outcomes if each.state != "applied"] == []
    assert len(deaths) > 2 * len(hub.writes)
    check()


def test_killed_for_real_it_writes_each_item_once(job):
    check, reached = propose_every_type(job), threading.Event()
    for hooks, name in (
        (job.hub.after, "issues/create"),
        (job.hub.after, "createCommitOnBranch"),
        (job.hub.before, "actions/create-workflow-dispatch"),
    ):

        def kill():
            process.kill()
            reached.set()
            return reply({}, 500)

        hooks[name] = kill
        with job.start() as process:
            assert reached.wait(60) and process.wait() == -9
        reached.clear()
    status, lines, _ = job.command()
    assert (status, {*names(lines, "state")}) == (0, {"applied"})
    check()


def test_staged_items_are_previewed_with_no_token_and_no_request(job):
    propose_every_type(job)
    job.environment |= {"GITHUB_TOKEN": "", "GITHUB_STEP_SUMMARY": str(path := job.directory / "summary.md")}
    assert {each.state for each in job.again(staged=True)} == {"approved"}
    assert all(words in path.read_text() for words in ("+# more", "Nothing else.", "No logs.", *TYPES))

    policy = {"create-issue": {"staged": True}, "add-comment": None}
    outcomes = job.apply(policy, issue(temporary_id="aw_new"), comment(item_number="aw_new"))
    assert ([each.state for each in outcomes], job.hub.requests) == (["approved"] * 2, 0)
    job.refuses("there is no token", policy, comment())


def test_a_person_decides_before_anything_is_written(job):
    def approve(asked):
        assert job.hub.writes == []
        return {each.number: "no" for each in asked if "Yes" not in applying.preview(each)}

    outcomes = job.apply({"add-comment": {"max": 2}}, comment("Yes."), comment("No."), approve=approve)
    assert ([each.state for each in outcomes], len(job.issue["_comments"])) == (["applied", "rejected"], 1)


def test_a_list_of_numbers_stands_for_a_persons_approval(job):
    job.propose({"approval": True, "add-comment": {"max": 3}}, comment("A"), comment("B"), comment("C"))
    job.environment["SANDBOXD_APPROVAL_WAIT"] = "0"
    for arguments, advice in (((), "there is no terminal"), (("--approve", "all"), "as in 1,3")):
        status, _, said = job.command(*arguments)
        assert (status, job.hub.requests) == (125, 0) and advice in said
    status, lines, _ = job.command("--approve", "1,3")
    assert (status, names(lines, "state")) == (1, ["applied", "rejected", "applied"])
    assert [each["body"][0] for each in job.issue["_comments"]] == ["A", "C"]


def test_a_person_is_asked_on_a_terminal_that_the_agent_cannot_steer(job):
    policy = {"add-comment": None, "create-pull-request": None}
    job.propose(policy, comment(), change(job.commits(r"printf '\033[2J\r' >> app.py")))
    (screen, terminal), shown = os.openpty(), b""
    own_it = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    with job.start("--ask", stdin=terminal, **own_it) as process:
        os.close(terminal)
        for number, answer in ((1, b"y\n"), (2, b"\n")):
            while b"Apply item %d?" % number not in shown:
                shown += os.read(screen, 4096)
            assert job.hub.writes == []
            os.write(screen, answer)
        assert process.wait(60) == 1
    os.close(screen)
    assert b"Seen." in shown and rb"+\x1b[2J\r" in shown and b"\x1b" not in shown
    assert job.hub.writes == ["issues/create-comment"]


def test_a_custom_job_gets_only_its_approved_items_and_none_when_staged(job):
    policy = {"add-comment": None, "jobs": {"tell": {"max": 2, "inputs": {"text": {}}}}}
    job.propose(policy, item("tell", text="Hi, @all."), item("tell", text="No."), comment())
    for arguments, advice in (((), "name it with --output"), (("--output", "absent/items"), "No such file")):
        status, _, said = job.command(*arguments)
        assert status == 125 and advice in said
    status, lines, _ = job.command("--staged", "--output", path := job.directory / "items.json")
    assert (status, {*names(lines, "state")}, json.loads(path.read_text())["items"]) == (0, {"approved"}, [])
    assert job.hub.requests == 0
    job.command("--output", path, "--approve", "1")
    assert json.loads(path.read_text())["items"] == [{"type": "tell", "text": "Hi, `@all`."}]


def test_what_the_detector_flags_is_neither_written_nor_logged(job):
    job.environment["GITHUB_STEP_SUMMARY"] = str(summary := job.directory / "summary.md")
    job.propose({"threat-detection": True, "add-comment": None}, comment("The plan is Bluebird."))
    for threats, status in ((("secret_leak",), 1), ((), 0)):
        given = verdict.verdict_on(job.vetted(), "threat" if threats else "clear", [], threats)
        verdict.save(given, path := str(job.directory / "verdict"))
        result = job.command("--verdict", path)
        assert (result[0], len(job.hub.writes)) == (status, 1 - status), result
        assert ("Bluebird" in f"{result}{summary.read_text()}") == (not threats)


def test_the_agents_text_stays_text_in_the_summary_and_the_log(job):
    job.environment |= {"GITHUB_STEP_SUMMARY": str(path := job.directory / "summary.md"), "GITHUB_ACTIONS": "true"}
    forged = "### 9. FORGED\n\n::error::FORGED ##[error]FORGED"
    job.app.git.add("main", {"ticks": b"`" * 300 + b"\n"})
    job.propose(
        {"add-comment": None, "create-pull-request": None, "add-labels": {"allowed": ["bug"]}},
        comment(forged),
        change(job.commits("echo '# FORGED' >> ticks")),
        item("add_labels", labels=["` | **FORGED**"]),
    )
    out, err = job.start("--staged").communicate(timeout=60)
    assert "FORGED" in out and not re.search(r"^\s*::|##\[", out + err, re.M)
    page = cmarkgfm.github_flavored_markdown_to_html(path.read_text())
    assert page.count("FORGED") == 5 and "FORGED" not in re.sub(r"<code.*?</code>", "", page, flags=re.S)


def test_the_journal_has_each_state_and_spares_a_second_look(job):
    (path := job.directory / "journal").write_text('{"cut sho')
    job.apply({"close-issue": None, "jobs": {"tell": {}}}, item("close_issue"), item("tell"), journal=str(path))
    entries = [json.loads(line) for line in path.read_text().splitlines()[1:]]
    assert [(each["item"], each["state"]) for each in entries] == [
        (1, "approved"),
        (2, "approved"),
        (2, "applied"),
        (1, "applied"),
    ]
    job.app.set_state(job.issue, "open")
    assert job.again(journal=str(path))[0].reason == job.issue["html_url"] and job.issue["state"] == "open"


def test_the_most_particular_token_is_used(job):
    job.environment |= {"MINE": PERSONAL_TOKEN}
    job.applies({"add-comment": {"github-token": "${{ secrets.MINE }}"}, "create-issue": None}, comment(), issue())
    assert [each["user"]["login"] for each in (*job.issue["_comments"], job.app.issues[1])] == ["hubot", BOT]
    job.refuses("ABSENT is not set", {"github-token": "${ABSENT}", "add-comment": None}, comment())
    job.environment["GH_AW_GITHUB_TOKEN"] = f"{TOKEN}\nx"
    job.refuses("an unusual character", {"add-comment": None}, comment())


def test_an_enterprise_server_gets_the_writes(job, internet):
    site = internet.site("git.acme.test", job.hub)
    job.environment["GITHUB_SERVER_URL"] = "https://git.acme.test"
    job.applies({"create-pull-request": None}, change(job.commits(EDIT)))
    assert job.site.requests == [] and all(
        each.target.startswith(("/api/v3/", "/api/graphql")) for each in site.requests
    )
    assert "@users.noreply.git.acme.test>" in job.app.git.message(job.app.pulls[0]["head"]["ref"])


def test_the_stand_in_refuses_what_github_does_not_describe(job):
    def status(path, body):
        return httpx.post(
            f"https://api.github.com{path}", json=body, headers={"Authorization": f"token {TOKEN}"}
        ).status_code

    assert status("/repos/acme/app/issues/1/comments", {"body": "x"}) == 200
    assert status("/repos/acme/app/issues/1/comments", {"body": 1}) == 422
    assert status("/repos/acme/app/issues/1/comments", {"body": "x", "colour": "red"}) == 422
    assert status("/graphql", {"query": "{ viewer { colour } }"}) == 422
    assert (len(job.hub.violations), len(job.hub.writes)) == (3, 1)


def test_a_failed_write_fails_the_step_and_is_not_sent_twice(job):
    job.hub.after["issues/create"] = lambda: reply({"message": "Bad gateway"}, 502)
    job.hub.before["issues/get"] = lambda: reply({}, 503)
    job.propose(
        {"create-issue": None, "add-comment": {"max": 2}},
        issue(temporary_id="aw_new"),
        comment(item_number="aw_new"),
        comment(),
    )
    status, lines, _ = job.command()
    assert (status, names(lines, "state")) == (1, ["rejected", "rejected", "applied"])
    assert "may have landed" in lines[0]["reason"] and "needs aw_new" in lines[1]["reason"]
    assert {each.state for each in job.again()} == {"applied"}
    assert Counter(job.hub.writes) == {"issues/create": 1, "issues/create-comment": 2}


def test_it_waits_as_github_asks_but_not_for_ever(job, monkeypatch):
    waits, hub = [], job.hub
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(round(seconds)))
    del job.environment["SANDBOXD_WRITE_PAUSE"]
    job.applies({"add-comment": {"max": 2}}, comment("A"), comment("B"))
    assert sum(waits) == 1
    for seconds, answer in (
        (7, reply({"message": "Slow down"}, 403, {"retry-after": "7"})),
        (60, reply({"message": "You have exceeded a secondary rate limit"}, 403)),
        (60, reply({"errors": [{"type": "RATE_LIMITED", "message": "Slow down"}]})),
    ):
        waits.clear()
        hub.before["viewer" if answer.status == 200 else "issues/create"] = lambda answer=answer: answer
        job.applies({"create-issue": None}, issue(f"After {answer.body}"))
        assert max(waits) == seconds
    spent = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(int(time.time()) + 3000)}
    hub.before["issues/create"] = lambda: reply({"message": "API rate limit exceeded"}, 403, spent)
    job.refuses("lasts 50 more minutes", {"create-issue": None}, issue())


def test_a_redirect_is_not_followed(job):
    other = job.hub.repository("acme/other").issue()
    job.hub.before["issues/create-comment"] = lambda: reply(
        {}, 307, {"Location": "/repos/acme/other/issues/1/comments"}
    )
    job.refuses("has moved", {"add-comment": None}, comment())
    assert other["_comments"] == []


def test_with_no_event_there_is_no_triggering_target(job):
    del job.environment["GITHUB_EVENT_PATH"]
    job.refuses("there is no event", {"add-comment": None}, comment(item_number=1))
    job.applies({"add-comment": ANY}, comment(item_number=1))
    job.applies(
        {"add-comment": None, "create-issue": None}, comment(item_number="aw_new"), issue(temporary_id="aw_new")
    )


def test_filters_judge_the_live_item(job):
    part, pull = job.app.issue("[part] One"), job.pull(labels=["bug"], title="[bug] Fix")
    talk = job.app.discussion("[bug] Why?")
    talk["labels"].append(job.app.label("bug"))
    on_pull = {"pull_request_number": pull["number"]}
    for record in (
        comment(),
        item("add_labels", labels=["p1"]),
        item("assign_to_agent"),
        item("hide_comment", comment_id=job.app.comment(job.issue, "Buy")["node_id"]),
        item("create_pull_request_review_comment", path="feature.py", line=1, body="Hm.", **on_pull),
        push(job.commits(EDIT, start="feature"), pull),
        item("close_discussion", discussion_number=talk["number"]),
        item("close_issue", body="Done."),
    ):
        key = TYPES[record["type"]].key
        job.refuses("lacks the label 'p0'", {key: ANY | {"required-labels": ["bug", "p0"]}}, record)
        job.refuses("does not begin with '[ai]'", {key: ANY | {"required-title-prefix": "[ai]"}}, record)
        job.applies({key: ANY | {"required-labels": ["BUG"], "required-title-prefix": "[bug]"}}, record)
    link = item("link_sub_issue", parent_issue_number=1, sub_issue_number=part["number"])
    job.refuses("#2 lacks the label", {"link-sub-issue": {"sub-required-labels": ["bug"]}}, link)
    job.refuses("title of #1", {"link-sub-issue": {"parent-title-prefix": "[part]"}}, link)
    job.applies({"link-sub-issue": {"parent-required-labels": ["bug"], "sub-title-prefix": "[part]"}}, link)
    closing = item("close_discussion", discussion_number=job.app.discussion()["number"])
    job.refuses("not in the category", {"close-discussion": ANY | {"required-category": "Ideas"}}, closing)
    job.applies({"close-discussion": ANY | {"required-category": "General"}}, closing)


def test_a_number_must_be_of_the_right_kind(job):
    pull, talk = job.pull(), job.app.discussion()
    job.refuses("is a pull request", {"close-issue": ANY}, item("close_issue", issue_number=pull["number"]))
    job.refuses(
        "not a pull request", {"close-pull-request": ANY}, item("close_pull_request", body="No.", pull_request_number=1)
    )
    job.refuses("has no issue", {"add-comment": ANY}, comment(item_number=talk["number"]))
    job.applies({"add-comment": ANY | {"discussions": True}}, comment(item_number=talk["number"]))
    job.applies({"close-issue": ANY}, item("close_issue", issue_number=1))
    records = item("create_discussion", title="New", body="Now.", temporary_id="aw_new"), comment(item_number="aw_new")
    policy = {"create-discussion": None, "add-comment": {"discussions": False}}
    assert "`discussions: false`" in job.apply(policy, *records)[1].reason
    job.applies(policy | {"add-comment": None}, *records)


def test_a_thread_is_resolved_only_on_the_policys_target(job):
    app, other, key = job.app, job.hub.repository("acme/other"), "resolve-pull-request-review-thread"
    pull, second = job.pull(), job.pull("second")
    job.environment |= job.hub.environment(pull)
    for node, why, options in (
        (other.review_thread(other.pull("main")), "not a review's thread in acme/app", ANY),
        (app.line_comment(pull, "Why?"), "not a review's thread", None),
        (app.review_thread(second), "not the policy's target", None),
        (thread := app.review_thread(pull), "lacks the label", {"required-labels": ["ai"]}),
    ):
        job.refuses(why, {key: options}, record := item(key.replace("-", "_"), thread_id=node["node_id"]))
    assert job.applies({key: None}, record) == pull["html_url"] and thread["isResolved"]


def test_a_review_supersedes_only_this_workflows_earlier_requests_for_changes(job):
    app, key = job.app, "submit-pull-request-review"
    job.environment |= job.hub.environment(pull := job.pull())
    for body, author in ((OURS, "mona"), (OURS.replace("triage", "other"), BOT), ("No.", BOT)):
        app.review(pull, body, "REQUEST_CHANGES", author)
    app.review(job.pull("second"), OURS, "REQUEST_CHANGES", BOT), app.review(pull, OURS, "COMMENT", BOT)
    for body in ("First.", "Second."):
        job.applies({key: None}, item("submit_pull_request_review", body=body, event="REQUEST_CHANGES"))
    assert "pulls/dismiss-review" not in job.seen

    records = (item("submit_pull_request_review", body="Now.", event=each) for each in ("REQUEST_CHANGES", "COMMENT"))
    job.applies({key: {"supersede-older-reviews": True, "max": 2}}, *records)
    app.review(pull, OURS, "REQUEST_CHANGES", BOT)  # of a later run
    assert [each.state for each in job.again()] == ["applied"] * 2
    dismissed = [each["body"].split()[0] for each in pull["_reviews"] if each["state"] == "DISMISSED"]
    assert dismissed == ["First.", "Second."] and job.seen.count("pulls/dismiss-review") == 2


def test_hiding_and_answering_stay_within_the_repository_and_the_target(job):
    app, other = job.app, job.hub.repository("acme/other")
    far, near, said = (
        each["_repository"].comment(each, "Buy") for each in (other.issue(), app.issue(), app.discussion())
    )
    for post, why, allowing in (
        (far, "not a comment in acme/app", ANY | {"target-repo": "acme/other"}),
        (near, "not the policy's target", ANY),
        (said, "`discussions: true`", ANY | {"discussions": True}),
    ):
        hiding = item("hide_comment", comment_id=post["node_id"])
        job.refuses(why, {"hide-comment": None if post is near else ANY}, hiding)
        job.applies({"hide-comment": allowing}, hiding)
        assert post["_hidden"] == "SPAM"

    first, second = job.pull(), job.pull("second")
    line = app.line_comment(first, "And?", in_reply_to_id=app.line_comment(first, "Why?")["id"])
    answer = item("reply_to_pull_request_review_comment", comment_id=line["id"], body="So.")
    job.refuses(
        "not a comment on the diff", {"reply-to-pull-request-review-comment": {"target": second["number"]}}, answer
    )
    job.applies({"reply-to-pull-request-review-comment": {"target": first["number"]}}, answer)

    job.environment |= job.hub.environment(talk := app.discussion())
    job.refuses("not a comment in #", {"add-comment": None}, comment(reply_to_id=said["node_id"]))
    top = app.comment(talk, "Why?")
    job.applies({"add-comment": None}, comment(reply_to_id=app.comment(talk, "And?", under=top)["node_id"]))
    job.again()
    assert len(top["_replies"]) == 2


def test_a_temporary_id_gives_no_right_to_what_was_there_before(job):
    theirs, closing = job.app.issue("Taken"), item("close_issue", issue_number="aw_old")
    policy = {"create-issue": {"deduplicate-by-title": True}, "add-comment": ANY, "close-issue": None}
    for naming in (issue(" taken", temporary_id="aw_old"), comment(item_number=2, temporary_id="aw_old")):
        assert "not the policy's target" in job.apply(policy, naming, closing)[1].reason
    assert (theirs["state"], len(job.app.issues)) == ("open", 2)
    job.applies(policy, issue("Free", temporary_id="aw_old"), closing)
    assert job.app.issues[2]["state"] == "closed"


def test_a_temporary_id_crosses_repositories_only_as_the_policy_allows(job):
    other = job.hub.repository("acme/other")
    records = comment("See #AW_far, not #aw_none."), comment(item_number="aw_far"), issue(temporary_id="aw_far")
    policy = {"create-issue": {"target-repo": "acme/other"}, "add-comment": {"max": 2}}
    assert "it is in acme/other" in job.apply(policy, *records)[1].reason
    assert job.issue["_comments"][0]["body"].startswith("See acme/other#1, not #aw_none.")
    job.applies(policy | {"add-comment": {"max": 2, "allowed-repos": ["acme/*"]}}, *records)
    assert len(other.issues[0]["_comments"]) == len(job.issue["_comments"]) == 1


def test_a_temporary_id_cannot_complete_a_host(job):
    job.hub.repository("acme/other")
    said = comment("[x](https://github.com.#aw_far) (#aw_far)")
    job.applies(
        {"create-issue": {"target-repo": "acme/other"}, "add-comment": None}, issue(temporary_id="aw_far"), said
    )
    assert job.issue["_comments"][0]["body"].startswith("[x](https://github.com.#aw_far) (acme/other#1)")


def test_what_others_edit_between_attempts_is_not_written_again(job):
    policy = {"create-issue": None, "create-pull-request": None, "update-issue": None}
    job.applies(policy, issue(), change(job.commits(EDIT)), item("update_issue", title="New", body="More."))
    written = [*job.hub.writes]
    for each in job.app.issues:
        each |= {"title": "Theirs", "body": each["body"] + "\r\n\r\n## A summary by another bot"}
    job.app.pulls[0]["body"] = None
    assert ({each.state for each in job.again()}, job.hub.writes) == ({"applied"}, written)


def test_a_key_that_is_quoted_as_code_does_not_count(job):
    job.applies({"add-comment": None}, comment())
    job.issue["_comments"][0]["body"] = f"```\n{job.issue['_comments'][0]['body']}\n```"
    job.again()
    assert len(job.issue["_comments"]) == 2


def test_a_short_page_is_not_taken_for_the_last(job):
    job.hub.page_size = 1
    job.app.comment(job.issue, "First.")
    job.applies({"add-comment": None}, comment())
    job.again()
    assert job.hub.writes == ["issues/create-comment"]
    assert {each.headers["X-GitHub-Api-Version"] for each in job.site.requests} == {"2022-11-28"}


def test_another_run_of_the_workflow_does_not_pass_for_a_refused_dispatch(job):
    job.hub.before["actions/create-workflow-dispatch"] = lambda: reply({"message": "Not accessible"}, 403)
    [outcome] = job.apply({"dispatch-workflow": ["deploy"]}, item("dispatch_workflow", workflow_name="deploy"))
    assert (outcome.state, job.app.runs) == ("rejected", [])
    job.app.runs.append({"id": 1, "path": ".github/workflows/deploy.yml"})
    job.again(), job.again()
    assert len(job.app.runs) == 2


def test_an_alert_that_is_approved_later_joins_the_others(job):
    alerts = (item("create_code_scanning_alert", file="a b.py", line=n, severity="note", message="Hm.") for n in (1, 2))
    journal = str(job.directory / "journal")
    job.apply(
        {"create-code-scanning-alert": None},
        *alerts,
        approve=lambda asked: {each.number: "no" for each in asked[1:]},
        journal=journal,
    )
    job.again(journal=journal), job.again()
    assert [len(each["_results"]) for each in job.app.analyses] == [1, 2]
    assert "a%20b.py" in str(job.app.analyses)


def test_a_pull_request_is_a_draft_unless_its_author_says_and_never_merges_itself(job):
    commits = job.commits(EDIT)
    reason = job.applies({"create-pull-request": {"auto-merge": True}}, change(commits, draft=False))
    assert "auto-merge stays off" in reason and "did not sign" not in reason
    assert job.hub.writes == ["git/create-ref", "createCommitOnBranch", "pulls/create"]
    job.app.signs = False
    options = {"draft": False, "branch-prefix": "ai/", "max": 2, "duplicates": "allow"}
    assert "did not sign" in job.applies({"create-pull-request": options}, change(commits), change(commits))
    assert names(job.app.pulls, "draft") == [True, False, False]
    assert len({each["head"]["ref"] for each in job.app.pulls if each["head"]["ref"].startswith("ai/")}) == 2


def test_only_our_own_older_items_are_closed_or_hidden(job):
    app, quoted = job.app, f"```\n{OURS}\n```\n\n<!-- gh-aw-workflow-id: other -->"
    spared = [(OURS, "stranger"), (quoted, BOT), ("Plain.", BOT)]
    for body, author in [*spared, *[(OURS, BOT)] * 11]:
        app.issue("Old", body, author), app.discussion("Old", body, author), app.comment(job.issue, body, author)
    policy = {
        "create-issue": {"close-older-issues": True},
        "create-discussion": {"close-older-discussions": True},
        "add-comment": {"hide-older-comments": True, "allowed-reasons": ["resolved"], "max": 2},
    }
    job.applies(policy, issue(), item("create_discussion", title="New", body="Now."), comment("A"), comment("B"))
    job.again()
    for things in (app.issues[1:], app.discussions):
        assert names(things, "state") == ["open"] * 4 + ["closed"] * 10 + ["open"]
    assert names(job.issue["_comments"], "_hidden") == [None] * 3 + ["RESOLVED"] * 11 + [None] * 2


def test_a_key_that_a_stranger_pasted_does_not_count(job):
    job.applies({"add-comment": None}, comment())
    job.app.comment(job.issue, job.issue["_comments"].pop()["body"], "stranger")
    for number in range(100):
        job.app.comment(job.issue, f"Me too, {number}.")
    job.again(), job.again()
    assert job.hub.writes == ["issues/create-comment"] * 2
    job.environment["GITHUB_RUN_ID"] = "4243"
    job.again()
    assert len(job.hub.writes) == 3


def test_issues_are_grouped_by_day_or_under_a_parent(job):
    job.applies({"create-issue": {"group-by-day": True, "max": 2}}, issue("One"), issue("Two"))
    job.again()
    [_, day] = job.app.issues
    assert [each["body"][:7] for each in day["_comments"]] == ["### Two"]
    job.applies({"create-issue": {"group": True, "max": 3}}, issue("A"), issue("B"), issue("C", parent=1))
    [a, group, b, c] = job.app.issues[2:]
    assert (group["_parts"], job.issue["_parts"]) == ([a, b], [c])


def test_what_has_expired_is_closed_if_it_is_ours(job):
    lasting = {"expires": "2h"}
    policy = {"create-issue": lasting, "create-discussion": lasting, "create-pull-request": lasting}
    job.applies(policy, issue(), item("create_discussion", title="New", body="Now."), change(job.commits(EDIT)))
    ours = [*job.app.threads.values()][1:]
    young = job.app.issue("Young", ours[0]["body"], BOT)
    for each in ours:
        each["body"] = re.sub("expires: [0-9]{4}", "expires: 2001", each["body"])
    forged = job.app.discussion("Forged", ours[0]["body"], "stranger")
    job.hub.before["viewer"] = lambda: reply({"data": {}})
    assert job.command("expire")[0] == 125
    status, _, said = job.command("expire")
    assert (status, said.count("closed https://")) == (0, 3)
    assert names([*ours, young, forged], "state") == ["closed"] * 3 + ["open"] * 2


def test_a_footer_is_filled_in_and_always_fits(job):
    messages = {"messages": {"footer": "By {workflow_name} for #{triggering_number}{unknown}. " + "z" * 1500}}
    job.applies({"add-comment": None} | messages, comment("```\n" + "@someone\n" * 7200))
    job.applies({"add-comment": {"footer": False}} | messages, comment())
    long, plain = names(job.issue["_comments"], "body")
    assert 60_000 < len(long) <= 65_536 and long.count("```") == 2 and "\n\nBy Triage for #1. zz" in long
    assert plain.startswith("Seen.\n\n<!-- gh-aw-workflow-id: triage -->\n")


def test_an_edit_keeps_the_rest_of_the_body_and_its_marks(job):
    def edit(body, operation):
        return item("update_issue", body=body, operation=operation)

    policy = {"update-issue": None, "footer": False}
    job.issue["body"] = OURS
    for body, operation in (
        ("One.", "replace-island"),
        ("End.", "append"),
        ("Two.", "replace-island"),
        ("Top.", "prepend"),
    ):
        job.applies(policy, edit(body, operation))
    assert re.findall(r"^\w+\.$", job.issue["body"], re.M) == ["Top.", "Earlier.", "Two.", "End."]
    job.applies(policy, edit("All.", "replace"))
    assert job.issue["body"].startswith("All.\n\n<!-- gh-aw-workflow-id: triage -->\n")
    job.issue["body"] = "x" * 65_500
    job.refuses("over GitHub's 65,536", policy, edit("More.", "append"))
    job.issue["body"] = "```\nA log."  # the new text's own fence would close it, and set its code free
    job.refuses("inside a code block", policy, edit("```\n@everyone\n```", "append"))


def test_what_github_silently_ignores_is_a_failure(job):
    assert (
        "would not assign" in job.apply({"assign-to-user": None}, item("assign_to_user", assignee="stranger"))[0].reason
    )
    assert (
        "ignored the type" in job.apply({"set-issue-type": None}, item("set_issue_type", issue_type="Saga"))[0].reason
    )
    assert "ignored, as" in job.applies(
        {"assign-to-agent": {"name": "nobody", "ignore-if-error": True}}, item("assign_to_agent")
    )


def test_one_review_carries_the_lines_that_are_in_the_diff(job):
    job.environment |= job.hub.environment(pull := job.pull(author=BOT))
    policy = {"create-pull-request-review-comment": None, "submit-pull-request-review": None}
    lines = [item("create_pull_request_review_comment", path="feature.py", line=n, body="Hm.") for n in (1, 3, 4)]
    assert [each.state for each in job.apply(policy, *lines)] == ["applied", "applied", "rejected"]
    assert "became COMMENT" in job.applies(
        policy, item("submit_pull_request_review", event="REQUEST_CHANGES", body="No."), lines[0]
    )
    assert (job.hub.writes, names(pull["_lines"], "line")) == (["pulls/create-review"] * 2, [1, 3, 1])


def test_without_discussions_or_leave_to_open_pull_requests_an_issue_stands_in(job):
    job.app.about["has_discussions"] = job.app.allows_pull_requests = False
    talk, proposal = item("create_discussion", title="New", body="Now."), change(job.commits(EDIT))
    job.refuses("has no discussions", {"create-discussion": {"fallback-to-issue": False}}, talk)
    assert "not permitted" in job.apply({"create-pull-request": {"fallback-as-issue": False}}, proposal)[0].reason
    job.applies({"create-discussion": None, "create-pull-request": None}, talk, proposal)
    job.again()
    assert names(job.app.issues[1:], "title") == ["New", "Fix it"] and "/tree/sandboxd/" in job.app.issues[2]["body"]


def test_commits_start_in_the_history_of_the_base_and_revert_nothing(job):
    policy, git = {"create-pull-request": {"allowed-base-branches": ["side"]}}, job.app.git
    git.add("side", {".github/workflows/evil.yml": b"on: push\n"})
    riding, honest = job.commits(EDIT, start="side"), job.commits(EDIT)
    job.refuses("not in the history of main", policy, change(riding))
    job.applies(policy, change(riding, base="side"))
    start = git.branches["main"]
    git.add("main", {"app.py": b"meanwhile\n"})
    job.applies(policy, change(honest))
    assert [*git.history(job.app.pulls[1]["head"]["ref"])][1:] == [start]


def test_a_new_branch_has_an_allowed_name(job):
    policy, commits = {"create-pull-request": {"allowed-branches": ["fix/*"]}}, job.commits(EDIT)
    [outcome] = job.apply(policy, change(commits) | {"branch": "release/1"})
    assert outcome.state == "rejected" and "name matches fix/*" in outcome.reason and not job.app.pulls
    job.applies(policy, change(commits) | {"branch": "fix/parser"})


def test_a_patch_with_no_base_must_fit_the_head(job):
    def adding(path):
        (job.directory / "a.patch").write_text(
            f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n+++ b/{path}\n@@ -0,0 +1 @@\n+new\n"
        )
        return change({"patch_path": "a.patch"})

    for path in ("app.py", "app.py/inside"):
        job.refuses("is not what the change was made from", {"create-pull-request": None}, adding(path))
    job.applies({"create-pull-request": None}, adding("src/new.py"))
    assert "nothing was written" in job.applies(
        {"create-pull-request": {"excluded-files": ["*.py"]}}, adding("other.py")
    )
    assert len(job.app.pulls) == 1


def test_a_branch_that_is_not_ours_is_left_alone(job):
    job.app.git.move("sandboxd/fix", job.app.git.branches["main"])
    policy, commits = {"create-pull-request": {"preserve-branch-name": True}}, job.commits(EDIT)
    job.refuses("sandboxd/fix exists", policy, change(commits, branch="fix"))
    job.applies(policy, change(commits, branch="../free"))
    assert job.app.pulls[0]["head"]["ref"] == "sandboxd/free"


def test_a_push_goes_only_onto_the_head_of_an_open_unprotected_branch_of_our_own(job):
    app, policy, pull = job.app, {"push-to-pull-request-branch": ANY}, job.pull()
    record, head = push(job.commits(EDIT, EDIT, start="feature"), pull), app.git.branches["feature"]
    fork = {"ref": "feature", "repo": job.hub.repository("stranger/app").about}
    for why, place, key, value in (
        ("not open", pull, "state", "closed"),
        ("from a fork", pull, "head", fork),
        ("default branch or a protected one", app.about, "default_branch", "feature"),
        ("default branch or a protected one", vars(app), "protected", {"feature"}),
    ):
        usual, place[key] = place[key], value
        job.refuses(why, policy, record)
        place[key] = usual
    job.hub.before["createCommitOnBranch"] = lambda: app.git.add("feature", {"theirs": b""}) and None
    job.refuses("Expected branch to point", policy, record)
    job.refuses("but the head of", policy, record)
    app.git.move("feature", head)
    job.applies(policy, record)
    app.git.add("feature", {"theirs": b""})
    assert (job.again()[0].state, job.hub.writes) == ("applied", ["createCommitOnBranch"] * 2)


def test_commits_with_modes_do_not_overwrite_a_push_that_came_meanwhile(job):
    pull, git = job.pull(), job.app.git
    record = push(job.commits("echo x > run.sh; chmod +x run.sh", start="feature"), pull)
    job.hub.before["git/update-ref"] = lambda: git.add("feature", {"theirs": b""}) and None
    job.refuses("not a fast forward", {"push-to-pull-request-branch": ANY}, record)
    assert "theirs" in git.files("feature")


def test_a_commit_that_github_does_not_sign_moves_no_ref(job):
    record = change(job.commits(EDIT, "git rm -q app.py; echo x > run.sh; chmod +x run.sh"))
    job.environment["MINE"] = PERSONAL_TOKEN
    job.refuses("did not sign", {"create-pull-request": {"github-token": "${MINE}"}}, record)
    job.applies({"create-pull-request": None}, record)
    assert set([*job.app.git.history(branch := job.app.pulls[0]["head"]["ref"])][:2]) == job.app.signed
    assert "app.py" not in job.app.git.files(branch)


def test_protected_files_are_flagged_or_only_described(job):
    pull, touch = job.pull(), "echo more >> README.md"
    records = change(job.commits(touch)), push(job.commits(touch, start="feature"), pull)
    for setting in ("fallback-to-issue", "request_review"):
        options = {"protected-files": setting}
        job.applies(
            {"create-pull-request": options, "push-to-pull-request-branch": ANY | options},
            *records,
            item("noop", message=setting),
        )
        assert job.hub.writes == ["issues/create"] * 2 or setting == "request_review"
    for post in (*job.app.issues[1:], job.app.pulls[1], pull["_comments"][0]):
        assert re.match(r"> \[!WARNING\]\n.*README\.md", post["body"])
    assert job.hub.writes.count("createCommitOnBranch") == 2


@pytest.mark.parametrize(
    ("event", "actor", "requester"), [("schedule", "hubot", "mona"), ("issues", "dependabot[bot]", "none")]
)
def test_scheduled_work_is_its_authors_and_a_bot_is_nobody(job, event, actor, requester):
    job.app.git.add("main", {".github/workflows/triage.lock.yml": b"on: schedule\n"}, author="mona")
    job.app.git.add("main", {"other": b""})
    job.environment |= job.hub.environment() | {"GITHUB_EVENT_NAME": event, "GITHUB_ACTOR": actor}
    job.applies({"create-pull-request": None}, change(job.commits(EDIT)))
    message = job.app.git.message(job.app.pulls[0]["head"]["ref"])
    assert f"\nSandboxd-Requester: {requester}\n" in message and ("Co-authored-by" in message) == (requester != "none")
