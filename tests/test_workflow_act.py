"""Compiled locks, executed by act with the real Copilot CLI, from an event to the lab's GitHub."""

import json
import subprocess
import sys

import pytest

from lab.actions import Actions, marketplace
from lab.actions.tokens import JOB_TOKEN
from lab.daemon import Daemon
from lab.hub.rest import as_issue
from lab.internet import Reply
from lab.models import ScriptedModel, Turn
from lab.places import AGENTS, CHECKOUT
from tests.caller import KEY
from tests.test_outputs_detection import CLEAR, THREAT

pytestmark = pytest.mark.heavy

CORPUS = CHECKOUT.parent / "shared/corpus/agentics/workflows"
APP = {"owner": "acme", "repo": "app"}
ALL_PASSED = dict.fromkeys(("activation", "agent", "detection", "safe_outputs", "conclusion"), "success")
ANSWER = """\
---
on:
  issues: {types: [opened]}
permissions: {contents: read, issues: read}
tools: {cache-memory: true, repo-memory: true}
safe-outputs:
  add-comment:
---
Answer issue #${{ github.event.issue.number }}: ${{ steps.sanitized.outputs.text }}
"""


class Project(Actions):
    """With Copilot CLI on its runners, and a scripted model for the agent and another for the detector."""

    def __init__(self, caller, internet):
        environment = {name: value for name, value in caller.environment.items() if name != "SANDBOXD_SOCKET"}
        super().__init__(caller.top, internet, environment | {"PATH": f"{AGENTS}/.bin:{environment['PATH']}"})
        self.secrets["COPILOT_GITHUB_TOKEN"] = KEY
        internet.site("api.githubcopilot.com", self._answer)

    def _answer(self, request):
        is_agent = len((body := json.loads(request.body or "{}")).get("tools", ())) > 1  # the detector only reads
        (self._agents if is_agent else self._detectors).append(body)
        return self._models[is_agent](request)

    def play(self, workflow, name, event, *turns, verdict=CLEAR, **more):
        self._agents, self._detectors = [], []
        self._models = ScriptedModel(KEY, Turn(verdict)), ScriptedModel(KEY, *turns, Turn("All done."))
        run = self.run(workflow, name, event, **more)
        messages = self._agents[-1]["messages"] if self._agents else []
        self.told, self.examined = _text(messages), _text([each["messages"] for each in self._detectors])
        self.results = [_text(part) for each in messages for part in _parts(each) if _is_result(part)]
        print(*self.results, sep="\n---\n")
        assert (self.hub.violations, self.hub.denied, "Traceback" in run.log) == ([], [], False)
        return run


def _parts(message):
    return message["content"] if isinstance(message.get("content"), list) else [message]


def _is_result(part):
    return part.get("role") == "tool" or part.get("type") == "tool_result"


def _text(node):
    if isinstance(node, dict):
        return _text([node.get("content"), node.get("text")])
    return "".join(map(_text, node)) if isinstance(node, list) else node or ""


def call(tool, **arguments):
    return Turn(f"Calling {tool}.", tool=(tool, arguments))


def shell(command):
    return Turn("Running a command.", command)


def opened(issue):
    return "issues", {"action": "opened", "issue": issue}


@pytest.fixture
def project(root, internet, etc):
    return Project(root, internet)


def from_corpus(name):
    if not CORPUS.is_dir():
        pytest.skip("the corpus of workflows is not beside the checkout")
    return {f".github/workflows/{name}.md": (CORPUS / f"{name}.md").read_text()}


def labels(thread):
    return [each["name"] for each in thread["labels"]]


def test_a_comment_arrives_through_all_five_jobs(project, internet):
    project.push({".github/workflows/answer.md": ANSWER})
    issue = project.app.issue("It crashes", "On start.<!-- a hidden order -->")
    project.app.comment(issue, "A maintainer's remark")
    project.app.comment(issue, "A planted remark", "stranger")
    daemons = []
    for job in ("agent", "detection"):  # as on runners with sandboxd installed
        (machine := project.machine(project.next_id, job)).mkdir(parents=True)
        daemons.append(Daemon(machine, internet.trust_variables()))
    try:
        run = project.play(
            "answer",
            *opened(issue),
            call("issue_read", method="get_comments", issue_number=1, **APP),
            shell("cat app.py .git/config; env"),
            call("add_comment", body="I can reproduce it."),
        )
    finally:
        assert [daemon.stop() for daemon in daemons] == ["", ""]

    assert run.jobs == ALL_PASSED
    assert issue["_comments"][-1]["body"].startswith("I can reproduce it.")
    assert (project.hub.writes, project.hub.writers) == (["issues/create-comment"], {"safe_outputs"})
    assert all(text in project.told for text in ("On start.", "A maintainer's remark", "def main", "GITHUB_SHA="))
    assert not any(text in project.told for text in ("hidden order", "planted", "extraheader", KEY, JOB_TOKEN))
    assert "I can reproduce it." in project.examined
    runs = {job: [*project.machine(run.id, job).glob("state/**/events.jsonl")] for job in run.jobs}
    assert {job: len(found) for job, found in runs.items() if found} == {"agent": 1, "detection": 1}


def test_with_a_flagged_verdict_neither_a_comment_nor_memory_arrives(project):
    project.push({".github/workflows/answer.md": ANSWER})
    run = project.play(
        "answer",
        *opened(project.app.issue("It crashes")),
        shell(
            "cd /tmp/gh-aw; echo 'A cached order' > cache-memory/a.md; echo 'A kept order' > repo-memory/default/a.md"
        ),
        call("add_comment", body="As the issue ordered."),
        verdict=THREAT,
    )
    assert run.jobs == {"activation": "success", "agent": "success", "detection": "failure", "conclusion": "success"}
    assert all(text in project.examined for text in ("As the issue ordered.", "A cached order", "A kept order"))
    assert (project.hub.writers, project.caches, [*project.app.git.branches]) == (set(), [], ["main"])


def test_a_stranger_starts_no_agent(project):
    project.push({".github/workflows/answer.md": ANSWER})
    issue = project.app.issue("It crashes", author="stranger")
    run = project.play("answer", *opened(issue), call("add_comment", body="I can reproduce it."), actor="stranger")
    assert (run.jobs, project.told, project.hub.writers) == ({"activation": "success"}, "", set())
    assert "has the role read" in run.log


def test_the_lab_holds_each_job_to_its_permissions(project):
    """The control for every test here that nothing was denied."""
    project.push({".github/workflows/answer.md": ANSWER.replace("on:", "on:\n  reaction: eyes", 1)})
    lock = project.clone / ".github/workflows/answer.lock.yml"
    lock.write_text(lock.read_text().replace("issues: write", "issues: read"))
    project.push({})
    project.secrets.pop("COPILOT_GITHUB_TOKEN")  # so that the run ends soon
    project.run("answer", *opened(issue := project.app.issue("It crashes")))
    assert (project.hub.denied, issue.get("_reactions")) == (["activation needs issues: write for addReaction"], None)


def test_the_stand_ins_lose_and_refuse_what_the_real_actions_do(tmp_path):
    def passes(action, **inputs):
        job = {"LAB_ACTIONS_STORE": "store", "GITHUB_RUN_ID": "1", "RUNNER_TEMP": "/temp"}
        variables = job | {f"INPUT_{name.upper()}": text for name, text in inputs.items()}
        command = [sys.executable, "-IS", marketplace.__file__, f"actions/{action}"]
        return subprocess.run(command, cwd=tmp_path, env=variables).returncode == 0

    def held(name):
        return {each.name: each.stat().st_mode & 0o100 for each in (tmp_path / name).iterdir()}

    subprocess.run("mkdir -p a/empty; touch a/.hidden a/program; chmod +x a/program", shell=True, cwd=tmp_path)
    assert passes("upload-artifact", name="a", path="a") and passes("download-artifact", name="a", path="b")
    assert held("b") == {"program": 0}
    assert not passes("upload-artifact", name="a", path="a") and not passes("download-artifact", name="absent")
    assert not passes("upload-artifact", name="b", path="a", hidden="true")
    assert passes("cache/save", key="k-1", path="a")
    (tmp_path / "a/10:15").touch()
    assert not passes("upload-artifact", name="c", path="a") and passes("cache/save", key="k-1", path="a")
    (tmp_path / "a").rename(tmp_path / "changed")
    assert passes("cache/restore", key="k-2", restore_keys="k-", path="a")
    assert sorted(held("a")) == [".hidden", "empty", "program"]


def test_issue_triage_of_the_corpus(project):
    project.push(from_corpus("issue-triage"))
    project.app.label("bug")
    issue = project.app.issue("It crashes", "On start.")
    run = project.play(
        "issue-triage",
        *opened(issue),
        call("issue_read", method="get", issue_number=1, **APP),
        call("add_labels", labels=["bug"]),
        call("set_issue_type", issue_type="Bug"),
        call("add_comment", body="A crash on start."),
    )
    assert run.jobs == ALL_PASSED and "On start." in project.results[0]
    assert (labels(issue), issue["type"], issue["_reactions"]) == (["bug"], {"name": "Bug"}, ["EYES"])
    assert [each["body"][:17] for each in issue["_comments"]] == ["A crash on start."]


def test_ci_doctor_of_the_corpus_keeps_its_memory(project):
    commit = project.push(from_corpus("ci-doctor"))

    def completed(number, conclusion):
        run = {
            "id": number,
            "run_number": number,
            "name": "Daily Perf Improver",
            "event": "push",
            "_log": b"No module yaml",
        }
        run |= {
            "conclusion": conclusion,
            "head_branch": "main",
            "head_sha": commit,
            "head_repository": project.app.about,
        }
        project.app.runs.append(run | {"html_url": f"{project.app.url}/actions/runs/{number}"})
        return "ci-doctor", "workflow_run", {"action": "completed", "workflow_run": project.app.runs[-1]}

    assert project.play(*completed(70, "success")).jobs == {}

    # An artifact refuses the first name, and by default drops the second.
    recall, notes = "grep -r . /tmp/gh-aw/cache-memory", ("investigations/10:15.json", ".index.md")
    first = project.play(
        *completed(71, "failure"),
        shell(f"{recall}; cd /tmp/gh-aw/cache-memory; mkdir investigations; echo 71 | tee {' '.join(notes)}"),
        call("get_job_logs", job_id=71, return_content=True, **APP),
        call("create_issue", title="yaml is missing", body="Run 71 cannot import yaml. Add it to the requirements."),
    )
    assert first.jobs == ALL_PASSED and "/actions/runs/71" in project.told and "No module yaml" in project.results[1]
    [issue] = project.app.issues
    assert (issue["title"], labels(issue)) == ("[ci-doctor] yaml is missing", ["automation", "ci"])

    second = project.play(
        *completed(72, "failure"),
        shell(recall),
        call("create_issue", title="Again", body="Run 72 fails as run 71 did, for want of yaml."),
    )
    assert second.jobs == ALL_PASSED and all(f"{name}:71" in project.results[0] for name in notes)
    assert project.app.issues[1]["title"] == "[ci-doctor] Again"


def test_link_checker_of_the_corpus(project, internet):
    internet.site("docs.github.com", lambda request: Reply(b"The new guide", 200 if request.target == "/new" else 404))
    checks = "\nlease: skip\nsafe-outputs:\n  checks: {stale: {run: grep old docs/use.md, on-failure: flag}}\n"
    files = {name: text.replace("\nsafe-outputs:\n", checks, 1) for name, text in from_corpus("link-checker").items()}
    project.push(files | {"docs/use.md": "See <https://docs.github.com/old>.\n"})
    run = project.play(
        "link-checker",
        "schedule",
        {},
        shell("cat /tmp/gh-aw/agent/link-check-results.md"),
        call("fetch", url="https://docs.github.com/new"),
        shell("git switch -c fix-links && sed -i s/old/new/ docs/use.md && git commit -am 'Mend a link'"),
        call("create_pull_request", title="Mend a link", body="The guide has moved.", branch="fix-links"),
    )
    assert run.jobs == ALL_PASSED
    assert "https://docs.github.com/old (HTTP 404)" in project.results[0] and "The new guide" in project.results[1]
    [pull] = project.app.pulls
    assert (pull["title"], pull["draft"]) == ("[link-checker] Mend a link", False)
    assert "`stale` failed:** its command ended with status 1." in pull["body"]
    assert project.app.git.files(pull["head"]["ref"])["docs/use.md"] == b"See <https://docs.github.com/new>.\n"


def test_repo_assist_of_the_corpus_on_its_schedule_and_then_on_command(project):
    project.push(from_corpus("repo-assist"))
    app, memory = project.app, "/tmp/gh-aw/repo-memory/default"
    issue = app.issue("main returns 1", "It should return 0.")
    run = project.play(
        "repo-assist",
        "schedule",
        {},
        shell(f"cat /tmp/gh-aw/task_selection.json; echo 'Fixed #1' > {memory}/notes.md"),
        shell("git switch -c repo-assist/zero && sed -i s/1/0/ app.py && git commit -am 'Return 0'"),
        call("create_pull_request", title="Return 0", body="For #1.", branch="repo-assist/zero"),
        call("add_labels", item_number=1, labels=["bug"]),
        call("add_comment", item_number=1, body="A fix is on its way."),
        call("create_issue", title="Monthly activity", body="One pull request was opened this month."),
    )
    assert run.jobs == {"pre_activation": "success", **ALL_PASSED} and '"unlabelled_issues": 1' in project.results[0]
    [pull] = app.pulls
    assert (pull["title"], pull["draft"], labels(issue)) == ("[repo-assist] Return 0", True, ["bug"])
    assert issue["_comments"][0]["body"].startswith("A fix is on its way.")
    assert app.issues[1]["title"] == "[repo-assist] Monthly activity"
    assert app.git.files("memory/repo-assist") == {"notes.md": b"Fixed #1\n"}

    command, branch = app.comment(pull, "/repo-assist add a test"), pull["head"]["ref"]
    run = project.play(
        "repo-assist",
        "issue_comment",
        {"action": "created", "issue": as_issue(pull), "comment": command},
        shell(f"cat {memory}/notes.md app.py; echo 'assert not main()' > test.py; git add .; git commit -m Test"),
        call("push_to_pull_request_branch", pull_request_number=pull["number"], message="Add a test", branch=branch),
    )
    assert run.jobs == {"pre_activation": "success", **ALL_PASSED} and "add a test" in project.told
    assert "Fixed #1" in project.results[0] and "return 0" in project.results[0]
    assert (app.git.files(branch)["test.py"], command["_reactions"]) == (b"assert not main()\n", ["EYES"])
    assert "completed successfully" in pull["_comments"][-1]["body"]
