"""Checks and leases in a workflow, stored events, and `sandboxd workflow eval`."""

import json

import pytest

from lab.models import ScriptedModel
from sandboxd.errors import Refusal
from sandboxd.outputs.checks.finding import Finding
from sandboxd.outputs.checks.settings import Check
from sandboxd.workflows import events, lease, lock, reading
from sandboxd.workflows.local.comparing import Pair, Replay, compare, is_void, lines, score
from tests.caller import KEY
from tests.test_checks import grader
from tests.test_workflow_local import FILE, SCRIPTED, author  # noqa: F401

# ruff: noqa: F811
EVENT = {"action": "opened", "issue": {"number": 3, "title": "A crash"}}
KEYS = f"""\
on: {{issues: {{types: [opened]}}}}
{SCRIPTED}post-steps: [{{run: echo >> ~/after}}]
safe-outputs:
  threat-detection: false
  create-pull-request:
  checks:
    tests: {{run: 'cat answer; grep -q careful answer', on-failure: flag}}
    clear: {{rubric: It explains itself., min-score: 3}}"""
# It calls its model once, and commits the prompt's last line.
AGENT = """tail -1 > answer
curl -sf -o /dev/null $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "'$ANTHROPIC_MODEL'", "max_tokens": 9, "system": "agent", "messages": []}'
git switch -qc fix; git add answer; git commit -qm Fix; safeoutputs create_pull_request --title Fix --body 'It fixes it.'"""


@pytest.mark.heavy
def test_a_run_is_checked_and_its_event_is_replayed_against_a_new_prompt_and_model(author, internet):
    grade = grader(lambda question: 8 if "+Be careful" in question else 4)
    site = internet.site(
        "api.anthropic.com", lambda request: (ScriptedModel(KEY) if b'"agent"' in request.body else grade)(request)
    )
    github = [internet.site(name) for name in ("github.com", "api.github.com")]
    author.workflow(f"{KEYS}\nmodel: claude-opus-4-6", AGENT, "Be quick on #${{ github.event.issue.number }}.")
    author.caller.on_host("git add -A; git commit -qm workflow; git remote add origin git@github.com:acme/app.git")
    assert "there is no event to replay" in author.caller.sandboxd("workflow", "eval", FILE).stderr

    done = author.run(event=EVENT)

    assert done.returncode == 0, done.stderr
    assert (
        "> **The check `tests` failed:** its command ended with status 1.\n>\n> ```text\n> Be quick on #3."
        in done.stdout
    )

    author.workflow(f"{KEYS}\nmodel: claude-opus-4-6", AGENT, "Be careful on #${{ github.event.issue.number }}.")
    site.requests.clear()
    done = author.caller.sandboxd("workflow", "eval", FILE, "--against=HEAD", "--model=claude-sonnet-4-6", "--json")

    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    old, new = report["baseline"], report["candidate"]
    assert (old["score"], new["score"], report["better"]) == (2, 9, 1)
    assert (old["checks"], new["checks"]) == ({"tests": [0, 1], "clear": [1, 1]}, {"tests": [1, 1], "clear": [1, 1]})
    assert old["credits_per_run"] > new["credits_per_run"] > 0 and report["check_credits"] > 0
    models = [json.loads(each.body)["model"].split("-")[1] for each in site.requests]
    assert models == ["opus", "haiku", "sonnet", "haiku"]
    assert [each.requests for each in github] == [[], []] and (author.caller.home / "after").read_text() == "\n"


def test_a_replay_lends_no_secret_to_the_authors_steps_or_tools_unasked(author):
    keys = """on: issues
engine: {id: claude, command: ./agent}
steps: [{run: gh issue list}, {run: touch ~/ran, env: {A: '${{ secrets.STEP }} ${{ secrets.UNSET }}'}}]
post-steps: [{run: echo, env: {A: '${{ secrets.LATER }}'}}]
mcp-servers: {chat: {url: 'https://chat.test', headers: {Authorization: 'Bearer ${{ secrets.CHAT }}'}}}
mcp-scripts: {ask: {description: Ask., run: echo, env: {A: '${{ secrets.READS }}'}}}"""
    author.workflow(keys)
    (event := author.caller.top / "event.json").write_text(json.dumps(EVENT))
    flags = "--model=haiku", f"--events={event}", "--allow-secret=READS"

    done = author.caller.sandboxd(
        "workflow", "eval", FILE, *flags, env=dict.fromkeys(("STEP", "LATER", "CHAT", "READS"), "made-up")
    )

    assert done.returncode == 125 and "could write with CHAT, GITHUB_TOKEN, STEP; " in done.stderr, done.stderr
    assert not (author.caller.home / "ran").exists()


def test_only_a_consistent_difference_is_called_one():
    def report(*scores):
        pairs = [Pair("e", [Replay("ran", old, 2)], [Replay("ran", new, 1)]) for old, new in scores]
        pairs += [Pair("f", [Replay("ran", 0)], [Replay(state)]) for state in ("not started", "not scored")]
        return compare(pairs, ["old", "new"])

    assert lines(report(*[(4, 9)] * 5, (5, 5)))[-2].endswith("same on 1: that could be chance (p = 0.062).")
    assert lines(report(*[(9, 4)] * 6))[-2].endswith("it is worse (p = 0.031).")
    assert (report((4, 9)).baseline.score, report((4, 9)).compared) == (4, 1)
    findings = [Finding(1, "a", True), Finding(1, "b", False, score=4), Finding(2, "b", True, score=8)]
    assert (score(findings, 0), score(findings, 1), score([], 0)) == (7.5, 5, 0)
    late = Finding(1, "a", False, "it met its timeout")
    assert is_void(late, Check(rubric="Good.")) and not is_void(late, Check(run="make"))


def test_stored_events_are_bounded_and_no_private_one_is_in_a_public_artifact(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MAX_KEPT", 3)
    for number in [*range(5), 4]:
        events.keep(tmp_path / "kept", "issues", {"number": number})
    events.keep(tmp_path / "big", "issues", {"body": "x" * events.MAX_BYTES})
    assert len([*events.files_in(tmp_path / "kept")]) == 3 and not (tmp_path / "big").exists()

    payload = {"client_payload": {"a": 1}}
    for name, event in {
        "public": payload,
        "private": payload | {"repository": {"private": True}},
        "issue": EVENT | {"changes": {"body": {"from": "A password, since edited out"}}},
    }.items():
        (path := tmp_path / "event").write_text(json.dumps(event))
        (artifact := tmp_path / "downloads" / name).mkdir(parents=True)
        events.add_to_artifact(artifact, {"GITHUB_EVENT_PATH": str(path), "GITHUB_EVENT_NAME": "issues"})
    assert {each.parent.name for each in events.files_in(tmp_path / "downloads")} == {"private", "issue"}
    assert events.load(str(artifact / events.FILE)) == ("issues", EVENT)


def read(tmp_path, keys):
    (path := tmp_path / "w.md").write_text(f"---\non: issues\n{keys}\n---\nGo.\n")
    return reading.read(str(path))


PUSHES = "safe-outputs: {push-to-pull-request-branch: {target: %s}}"


@pytest.mark.parametrize(
    ("keys", "event", "taken"),
    [
        ("", EVENT, {"name": "acme/app#3"}),
        ("lease: skip", EVENT, {"name": "acme/app#3", "if-held": "skip"}),
        ("lease: {name: docs, max-wait: 5m}", EVENT, {"name": "acme/app:docs", "max-wait": "5m"}),
        (PUSHES % 7, {}, {"name": "acme/app#7"}),
        (PUSHES % "'*'", {}, {"name": "acme/app@fix"}),
        ("", {}, None),
    ],
)
def test_a_runs_lease(tmp_path, keys, event, taken):
    (path := tmp_path / "event").write_text(json.dumps(event))
    environment = {"GITHUB_EVENT_PATH": str(path), "GITHUB_REPOSITORY": "Acme/App", "GITHUB_REF": "refs/heads/fix"}
    assert lease.of_run(read(tmp_path, keys).policy, environment) == taken


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("lease: sometimes", "w.md:3: lease: expected wait, skip or false"),
        ("lease: {if-held: never}", "w.md:3: lease.if-held"),
        ("safe-outputs: {create-pull-request: , checks: {a: {run: x, allowed-domains: pyton}}}", "a.allowed-domains"),
        ("safe-outputs: {add-comment: , checks: {a: {rubric: '${{ github.actor }}'}}}", "takes no expression"),
    ],
)
def test_mistakes_are_located(tmp_path, keys, words):
    with pytest.raises(Refusal, match=words):
        read(tmp_path, keys)


def test_checks_run_in_the_job_that_cannot_write(tmp_path):
    checks = "{a: {run: make}, b: {rubric: Good., llm: openai}}"
    keys = f"runtimes: {{go: {{version: '1.22'}}}}\nsafe-outputs: {{create-pull-request: , checks: {checks}}}"
    jobs = lock.build(read(tmp_path, keys))["jobs"]
    assert jobs["detection"]["permissions"] == {"contents": "read"}
    for words in ("actions/checkout", "actions/setup-go", "secrets.OPENAI_API_KEY"):
        assert words in str(jobs["detection"]) and words not in str(jobs["safe_outputs"])


@pytest.mark.heavy
def test_a_run_whose_issue_is_taken_is_skipped(author, internet):
    internet.site("api.github.com")
    author.workflow(f"on: issues\n{SCRIPTED}lease: skip\ntools: {{github: false}}", "echo the agent ran")
    (policy := author.caller.top / "policy.yaml").write_text("lease: {name: 'acme/leased#3'}")
    with author.caller.running("echo held; cat", "--policy", policy):
        done = author.run("--apply", event=EVENT, GITHUB_TOKEN="made-up", GITHUB_REPOSITORY="acme/leased")
    assert done.returncode == 0 and "the agent ran" not in done.stderr, done.stderr
    assert "agent: success, detection: skipped, safe_outputs: skipped" in done.stderr and "Skipped: " in done.stdout
