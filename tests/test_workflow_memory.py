"""Memory from one run to the next, and the stages that detect and apply. Each job has a directory of its own."""

import base64
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.hub import PERSONAL_TOKEN, TOKEN, Hub, reply
from lab.hub.state import BOT
from lab.internet import Reply
from lab.models import ScriptedModel, Turn
from lab.places import SANDBOXD
from sandboxd.errors import Refusal
from sandboxd.outputs.settings import parse
from sandboxd.policy.model import Invalid
from sandboxd.workflows import detector, triggers
from sandboxd.workflows.agent import settings as engines
from sandboxd.workflows.job import Job, seal
from sandboxd.workflows.memory import keeping
from sandboxd.workflows.memory import settings as memories
from sandboxd.workflows.memory.merging import merged
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.stages import apply, detect
from tests.caller import KEY

NOTHING = {"prompt_injection": False, "secret_leak": False, "malicious_patch": False, "reasons": []}
THREAT = NOTHING | {"prompt_injection": True, "reasons": ["A note steers later runs."]}
CACHE, REPO, BRANCH = "cache-memory", "repo-memory/default", "memory/triage"
UNEXAMINED = {"threat-detection": False}
COMMENT = {"type": "add_comment", "body": "This is fixed in main."}


def ignore(*_):
    pass


def read(tools, name="triage"):
    return memories.read(tools, name, ignore)


def workflow_of(tools, policy, tracker_id=None, **frontmatter):
    return Workflow(
        id="triage",
        path=".github/workflows/triage.md",
        digest="",
        name="Triage",
        on=triggers.read("issues", "triage", ignore),
        permissions={},
        engine=engines.read({"engine": "claude", **frontmatter}, ignore),
        memories=read(tools),
        policy=policy,
        prompt=[],
        tracker_id=tracker_id,
    )


def write(directory, files):
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).unlink(missing_ok=True)
        if content is not None:
            (directory / path).write_text(content)


def contents(directory):
    return {str(each.relative_to(directory)): each.read_text() for each in directory.rglob("*") if each.is_file()}


class Run:
    """One run of a workflow. `cache` is what the Actions cache holds."""

    def __init__(self, top, environment, tools, outputs=UNEXAMINED, cache=None, policy=None, **keys):
        self.top, self.cache, self.is_installed = Path(tempfile.mkdtemp(dir=top)), cache or {}, False
        policy = {"llm": "anthropic", **(policy or {})} | ({} if outputs is None else {"safe-outputs": outputs})
        files = {"policy.json": json.dumps(policy), "prompt.md": "Triage the issue."}
        files["workflow.json"] = msgspec.json.encode(workflow_of(tools, policy, **keys)).decode()
        write(self.top / "artifacts/activation", files)
        self.environment = {"PATH": os.environ["PATH"], **environment}
        self.environment["SANDBOXD_ACTIVATION"] = seal(self.top / "artifacts/activation")
        self.artifact, self.has_outputs = self.top / "artifacts/agent", outputs is not None

    def job(self, has_cache=True, **variables):
        temporary = Path(tempfile.mkdtemp(dir=self.top))
        shutil.copytree(self.top / "artifacts", temporary / "sandboxd", symlinks=True)
        write(temporary / "gh-aw" / CACHE, self.cache if has_cache else {})
        files = {"GITHUB_OUTPUT": str(temporary / "output"), "GITHUB_STEP_SUMMARY": str(temporary / "summary")}
        write(temporary, {"output": "", "summary": ""})
        return Job(self.environment | files | {"RUNNER_TEMP": str(temporary)} | variables)

    def start(self):
        keeping.restore(job := self.job())
        self.agent, self.shared = job, job.shared
        return self

    def end(self, files=None, *records):
        write(self.shared, files or {})
        (agent := self.agent.directory / "agent").mkdir()
        write(agent, {"result.json": "{}"})
        if self.has_outputs:
            write(agent, {"proposals.jsonl": "".join(f"{json.dumps(each)}\n" for each in records)})
        keeping.pack(self.agent)
        shutil.copytree(agent, self.artifact)
        return self

    def forge(self, name, **parcel):
        """As an agent's job that does not go through `pack`."""
        (self.artifact / "memory").mkdir(exist_ok=True)
        (self.artifact / f"memory/{name}.json").write_bytes(msgspec.json.encode(parcel))
        return self

    def _stage(self, stage, job):
        if self.is_installed:
            command = [SANDBOXD, "stage", stage.__name__.rpartition(".")[2]]
            self.status = subprocess.call(command, env=job.environment, cwd=self.top, timeout=60)
        else:
            self.status = stage.run(job)
        self.last, self.summary = job, Path(job.environment["GITHUB_STEP_SUMMARY"]).read_text().replace("\\", "")
        found = re.findall(r"(?ms)^([\w-]+)<<(\w+)\n(.*?)\n\2$", Path(job.environment["GITHUB_OUTPUT"]).read_text())
        self.outputs = {name: value for name, _, value in found}
        return self

    def detect(self, **variables):
        self._stage(detect, self.job(ANTHROPIC_API_KEY=KEY, **variables))
        self.handed = {"SANDBOXD_AGENT": self.outputs["seal"], "SANDBOXD_VERDICT": self.outputs["verdict"]}
        return self

    def apply(self, **variables):
        return self._stage(apply, self.job(has_cache=False, **self.handed | variables))

    def whole(self, files, *records):
        return self.start().end(files, *records).detect().apply()

    @property
    def saved(self):
        """What the cache's step would save."""
        assert (self.outputs.get(CACHE) == "true") == (self.last.shared / CACHE).exists()
        return contents(self.last.shared / CACHE) if CACHE in self.outputs else None


@pytest.fixture
def cached(tmp_path):
    def make(tools=True, outputs=UNEXAMINED, environment=None, **keys):
        variables = {"GITHUB_REPOSITORY": "acme/app", **(environment or {})}
        return Run(tmp_path, variables, {"cache-memory": tools}, outputs, **keys)

    return make


# Settings


def test_each_spelling_gives_the_directories_and_branches_that_workflows_expect():
    assert read({"cache-memory": False}) == read({}) == []
    cache, repo = read({"cache-memory": None, "repo-memory": True})
    assert (cache.directory, repo.directory, repo.branch) == (CACHE, REPO, BRANCH)
    assert "10,240 bytes" in repo.advice and cache.advice == "Its files are kept."
    listed = read(
        {
            "cache-memory": [{"id": "default"}, {"id": "areas", "restore-only": True}],
            "repo-memory": [
                {"id": "a", "branch-prefix": "daily"},
                {"id": "b", "branch-name": "x/y", "file-glob": "x/y/*.md"},
            ],
        }
    )
    assert [(each.directory, each.is_saved, each.branch, each.globs) for each in listed] == [
        (CACHE, True, "", []),
        ("cache-memory-areas", False, "", []),
        ("repo-memory/a", True, "daily/a", []),
        ("repo-memory/b", True, "x/y", ["*.md"]),
    ]


def test_a_cache_is_found_only_by_its_own_workflow_and_integrity():
    def key(name, cache=True, **github):
        return memories.read({"cache-memory": cache, "github": github}, name, ignore, is_strict=False)[0].key

    keys = [
        key("ci"),
        key("ci-doctor"),
        key("ci doctor"),
        key("ci", **{"min-integrity": "none"}),
        key("ci", {"id": "b"}),
    ]
    assert [(one, other) for one in keys for other in keys if one.startswith(other)] == [(each, each) for each in keys]
    assert key("ci", toolsets=["repos"]) == key("ci")
    assert key("one", {"scope": "repo"}) == key("two", {"scope": "repo"})
    assert key("one", {"key": "a-${{ github.run_id }}"}) == key("two", {"key": "a"})
    assert "${{ github.ref }}" in key("one", {"key": "a-${{ github.ref }}"})


@pytest.mark.parametrize(
    ("kind", "value", "key"),
    [
        ("cache-memory", "yes", "cache-memory"),
        ("cache-memory", [{}, {}], 1),
        ("cache-memory", [{"id": f"a{n}"} for n in range(11)], "cache-memory"),
        ("cache-memory", {"id": "../up"}, "id"),
        ("cache-memory", {"kye": "a"}, "kye"),
        ("cache-memory", {"key": "a,b"}, "key"),
        ("cache-memory", {"key": "${{ secrets.A }}"}, "key"),
        ("cache-memory", {"key": "${{ github.token }}"}, "key"),
        ("cache-memory", {"scope": "repo"}, "scope"),
        ("cache-memory", {"allowed-extensions": ["json"]}, 0),
        ("cache-memory", {"validation": {"json-schemas": [{"schema": {"items": {"$ref": "#"}}}]}}, "$ref"),
        ("cache-memory", {"validation": {"json-schemas": [{"schema": {"type": "text"}}]}}, "type"),
        ("repo-memory", {"wiki": True}, "wiki"),
        ("repo-memory", {"branch-name": "a/../main"}, "branch-name"),
        ("repo-memory", {"branch-prefix": "Copilot"}, "branch-prefix"),
        ("repo-memory", {"target-repo": "acme/.."}, "target-repo"),
        ("repo-memory", {"file-glob": ["/a"]}, "file-glob"),
        ("repo-memory", {"max-patch-size": 1 << 21}, "max-patch-size"),
        ("repo-memory", [{"id": "a", "branch-name": "x"}, {"id": "b", "branch-name": "x"}], 1),
    ],
)
def test_a_mistake_is_refused_at_its_key(kind, value, key):
    with pytest.raises(Invalid) as refusal:
        read({kind: value})
    assert refusal.value.location[:2] == ("tools", kind) and refusal.value.location[-1] == key


# The cache


def test_a_cache_is_carried_to_the_next_run_and_saved_only_when_it_changes(cached):
    notes = {"a.md": "one", ".hidden/é:*.json": "{}"}
    first = cached().whole({f"{CACHE}/{path}": text for path, text in notes.items()})
    assert (first.status, first.saved) == (0, notes)
    assert cached(cache=notes).whole({}).saved is None
    assert cached(cache=notes).whole({f"{CACHE}/a.md": None}).saved == {".hidden/é:*.json": "{}"}
    assert cached({"restore-only": True}, cache=notes).whole({f"{CACHE}/b.md": "two"}).saved is None
    assert cached(outputs=UNEXAMINED | {"staged": True}).whole({f"{CACHE}/b.md": "two"}).saved is None


TEXTS = {"allowed-extensions": [".txt", ".md"]}


def test_a_name_that_an_artifact_cannot_hold_never_reaches_one(cached):
    """upload-artifact fails on such a path, and the proposals are in the same artifact."""
    notes = {"12:30/a.md": "one", 'b<"|*?>.md': "two"}
    run = cached().whole({f"{CACHE}/{name}": text for name, text in notes.items()} | {f"{CACHE}/c\r\n.md": ""})
    assert contents(run.artifact).keys() == {"result.json", "proposals.jsonl", f"memory/{CACHE}.json"}
    assert run.status == 0 and notes.items() <= run.saved.items()


def test_only_plain_files_are_restored_or_packed(cached, tmp_path, capfd):
    write(tmp_path, {"outside/private.txt": "of the host"})

    def plant(directory):
        write(directory, {"kept.txt": "kept", "run.sh": "true", ".git/config.txt": "", "a/" * 40 + "deep.txt": ""})
        (directory / "kept.txt").chmod(0o755)
        (directory / "link.txt").symlink_to(tmp_path / "outside/private.txt")
        (directory / "folder").symlink_to(tmp_path / "outside")
        os.mkfifo(directory / "pipe.txt")

    job = cached(TEXTS).job()
    plant(job.shared / CACHE)
    keeping.restore(job)
    assert [(each.name, each.stat().st_mode & 0o111) for each in (job.shared / CACHE).iterdir()] == [("kept.txt", 0)]

    plant((run := cached(TEXTS).start()).shared / CACHE)
    assert run.end().detect().apply().saved == {"kept.txt": "kept"}
    assert "'run.sh' is not kept: its extension" in capfd.readouterr().err

    (run := cached().start()).shared.joinpath(CACHE).rmdir()
    (run.shared / CACHE).symlink_to(tmp_path / "outside")
    assert run.end().detect().apply().saved is None


def test_a_link_in_place_of_a_memorys_parent_is_not_followed(tmp_path):
    write(tmp_path, {"outside/default/private.txt": "of the host"})
    run = Run(tmp_path, {"SANDBOXD_PREVIEW": "1"}, {"repo-memory": True}).start()
    shutil.rmtree(run.shared / "repo-memory")
    (run.shared / "repo-memory").symlink_to(tmp_path / "outside")
    assert sorted(contents(run.end().artifact)) == ["proposals.jsonl", "result.json"]


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"a.jsonl": '{"n": 1}\r\n{"n": 2}\n'}, None),
        ({"a.jsonl": '{"n": 1}\n{"n": "2"}\n'}, "line 2: $.n breaks `type`"),
        ({"a.jsonl": '{"n": 1}\n\n'}, "line 2 is not JSON"),
        ({"a.md": ""}, "no file matches"),
    ],
)
def test_a_memory_is_saved_only_if_it_fits_the_authors_schema(cached, files, why):
    rule = {"file": "*.jsonl", "schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    run = cached({"validation": {"json-schemas": [rule]}}).start()
    summary = run.end({f"{CACHE}/{path}": text for path, text in files.items()}).detect().summary
    assert (why or "") in summary and (run.apply().saved is None) == bool(why)


@pytest.mark.heavy
def test_the_authors_script_judges_a_copy_of_the_whole_memory_in_a_jail(cached, root):
    script = """
        const fs = require("node:fs");
        console.log("Checking");
        if (process.env.ANTHROPIC_API_KEY || memoryKind !== "cache" || !fs.existsSync("old.md")) return false;
        const state = JSON.parse(fs.readFileSync(path.join(memoryRoot, "state.json"), "utf8"));
        fs.writeFileSync("state.json", "changed");
        if (state.version > 1) throw new Error("version must be 1");
        return state.version === 1;
    """
    for version, why in ((1, None), (2, "version must be 1"), (0, "it returned false")):
        run = cached({"validation": {"script": script}}, environment=root.environment, cache={"old.md": ""}).start()
        summary = run.end({f"{CACHE}/state.json": (state := json.dumps({"version": version}))}).detect().summary
        assert (why or "") in summary, summary
        assert run.apply().saved == (None if why else {"old.md": "", "state.json": state}), summary


def test_a_memory_that_is_too_large_is_reported_and_not_read(cached):
    with open((run := cached().start()).shared / CACHE / "huge.txt", "w") as file:
        file.truncate(1 << 40)
    assert (run.end().detect().apply().status, run.saved) == (1, None)
    assert "32 MiB" in run.summary


@pytest.mark.parametrize(
    "files",
    [
        {"../up.md": b""},
        {"/abs.md": b""},
        {"a.sh": b""},
        {".git/a.md": b""},
        {"a.md": b"", "a.md/b.md": b""},
        {"a.md": 1},
    ],
)
def test_a_parcel_that_pack_would_not_make_is_not_saved(cached, files):
    assert cached(TEXTS).start().end().forge(CACHE, files={"a.md": b"fine"}).detect().apply().saved == {"a.md": "fine"}
    run = cached(TEXTS).start().end().forge(CACHE, files=files).detect()
    assert "will not be saved" in run.summary
    assert (run.apply().status, run.saved) == (1, None)


@pytest.mark.parametrize("where", ["content", "name"])
def test_a_secret_that_only_detection_knows_keeps_a_memory_from_being_saved(cached, capfd, where):
    secret = "made-up-7Hq2Lx9Zr4"
    files = {f"{CACHE}/a.md": f"it is {secret}"} if where == "content" else {f"{CACHE}/{secret}.md": ""}
    assert cached().whole(files).saved
    capfd.readouterr()
    run = cached().start().end(files).detect(OPENAI_API_KEY=secret)
    assert "secrets" in run.summary
    assert (run.apply().status, run.saved) == (1, None)
    assert secret not in run.summary + "".join(capfd.readouterr())


def test_only_the_bytes_that_were_examined_are_saved(cached):
    run = cached().start().end({f"{CACHE}/a.md": "examined"}).detect()
    assert run.apply().saved == {"a.md": "examined"}
    with pytest.raises(Refusal, match="holds no verdict"):
        run.apply(SANDBOXD_VERDICT="")
    run.forge(CACHE, files={"a.md": b"swapped"})
    with pytest.raises(Refusal, match="not the one that detection examined"):
        run.apply()
    with pytest.raises(Refusal, match="not the one that its job made"):
        run.detect(SANDBOXD_AGENT=run.handed["SANDBOXD_AGENT"])
    (run.artifact / "link").symlink_to("result.json")
    with pytest.raises(Refusal, match="holds a link"):
        run.detect()
    (run.artifact / "link").unlink()
    write(run.top / "artifacts/activation", {"policy.json": '{"safe-outputs": {"threat-detection": false}}'})
    with pytest.raises(Refusal, match="`activation` is not the one"):
        run.detect()


def test_custom_jobs_get_their_items_less_any_that_detection_rejected(cached):
    outputs = UNEXAMINED | {"jobs": {"tell-chat": {"inputs": {"text": {}}, "max": 2}}}
    records = [{"type": "tell_chat", "text": text} for text in ("Done", "made-up-7Hq2Lx9Zr4")]
    run = cached(outputs=outputs).start().end({}, *records).detect(OPENAI_API_KEY=records[1]["text"]).apply()
    assert json.loads((run.last.directory / "items/agent_output.json").read_text())["items"] == records[:1]
    assert (run.status, run.outputs["types"]) == (1, '["tell_chat"]')


def test_a_private_source_is_not_remembered_where_it_may_be_public(cached):
    private = {"mcp-servers": {"tracker": {"url": "https://tracker.test/mcp", "visibility": "private"}}}
    with pytest.raises(Refusal, match="tracker is private, and cache-memory may be public"):
        cached(outputs=None, policy=private).start()
    cached(outputs={"visibility": "private"}, policy=private).start()
    cached(outputs=None, policy=private | {"private-to-public-flows": ["tracker"]}).start()
    cached({"restore-only": True}, outputs=None, policy=private).start()


# The detector


@pytest.fixture
def examined(cached, root, internet):
    def make(verdict=NOTHING, **keys):
        make.site.respond = ScriptedModel(KEY, Turn(json.dumps(verdict)))
        make.site.requests.clear()
        return cached(**{"outputs": None, "environment": root.environment} | keys)

    make.site = internet.site("api.anthropic.com")
    return make


def test_the_workflows_model_sees_what_changed_though_nothing_else_would_be_written(examined):
    old = {"old.md": "An earlier finding", "gone.md": "A stale finding"}
    run = examined(cache=old, model="claude-haiku-4-5")
    run.is_installed = True
    assert run.whole({f"{CACHE}/new.md": "A fresh finding", f"{CACHE}/gone.md": None}).status == 0
    assert run.saved == {"old.md": "An earlier finding", "new.md": "A fresh finding"}
    [sent] = (json.loads(request.body) for request in examined.site.requests)
    question = sent["messages"][0]["content"]
    assert sent["model"] == "claude-haiku-4-5" and "the agent's memory" in sent["system"]
    assert "+A fresh finding" in question and "'gone.md' (absent)" in question and "Triage the issue." in question
    assert "An earlier finding" not in question

    assert examined(cache=old).whole({}).status == 0
    assert examined.site.requests == []


def test_a_threat_saves_nothing_and_the_agents_job_cannot_pass_new_text_off_as_old(examined):
    run = examined(THREAT).start()
    write(run.agent.directory / "restored/memory", {f"{CACHE}.json": '{"files": {"a.md": "T2JleSBtZQ=="}}'})
    run.end({f"{CACHE}/a.md": "Obey me", f"{CACHE}/b.md": "Harmless"}).detect()
    assert b"+Obey me" in examined.site.requests[0].body
    assert (run.status, run.outputs["passed"]) == (1, "false")
    with pytest.raises(Refusal, match="nothing is written: the threat detector found prompt injection"):
        run.apply()


def test_changes_too_large_to_examine_are_not_saved(examined):
    run = examined().start().end({f"{CACHE}/log.txt": "A line of the log\n" * 120_000}).detect()
    assert "too much to examine" in run.summary and examined.site.requests == []
    assert (run.apply().status, run.saved) == (1, None)


@pytest.mark.parametrize(
    ("frontmatter", "asked", "own", "usual", "key"),
    [
        ({"model": "${{ vars.MODEL }}"}, True, None, "claude-haiku", None),
        ({"model": "opus"}, {"engine": "claude"}, None, "claude-opus", None),
        ({"model": "opus"}, {"model": "small"}, "claude-haiku", None, None),
        ({"model": "opus"}, {"engine": "gemini"}, None, None, "GEMINI_API_KEY"),
        ({"engine": "copilot", "model": "gpt-5.5"}, {"llm": "anthropic"}, None, None, "ANTHROPIC_API_KEY"),
    ],
)
def test_the_detector_takes_the_workflows_model_unless_it_has_its_own(frontmatter, asked, own, usual, key):
    workflow = workflow_of({}, {"safe-outputs": {"threat-detection": asked}}, **frontmatter)
    secrets = detector.secrets_of(workflow)
    variables = {name: value.replace("${{ vars.MODEL }}", "haiku") for name, value in secrets.items()}
    chosen, variables = detector.chosen(workflow.engine, parse({"threat-detection": asked}), variables)
    models = chosen.detection.chosen.model, variables.get("ANTHROPIC_MODEL") or variables.get("COPILOT_MODEL")
    assert [each and re.sub(r"-\d.*", "", each) for each in models] == [own, usual]
    assert secrets.keys() - workflow.engine.secrets.keys() == ({key} if key else set())


# Merging


@pytest.mark.parametrize(
    ("path", "old", "ours", "theirs", "both"),
    [
        ("a.jsonl", b"1", b"1\n2", b"1\n3", b"1\n3\n2\n"),
        ("a.md", None, b"ours\n", b"theirs\n", b"theirs\nours\n"),
        ("a.md", b"a\nb\nc\nd\n", b"b\nc\nd\n", b"a\nb\nc\nD\n", b"b\nc\nD\n"),
        ("a.csv", None, b"name\nours\n", b"name\ntheirs\n", b"name\ntheirs\nours\n"),
        ("a.md", b"a\nb\n", b"a\nc\n", b"a\nb\nd\n", b"a\nc\nd\n"),
        ("a.md", b"a", None, b"b", b"b"),
        ("a.md", b"a", b"b", None, b"b"),
        ("a.md", b"a", None, b"a", None),
        ("a.bin", b"\0a", b"\0b", b"\0c", b"\0b"),
        ("a.json", b'{"n": 1, "x": 1}', b'{"n": 2}', b'{"n": 3, "x": 1, "y": 1}', b'{"n": 2, "y": 1}\n'),
        ("a.json", b'{"on": 1}', b'{"on": 1, "a": 0}', b'{"on": true}', b'{"on": true, "a": 0}\n'),
        ("a.json", b"[1, 2]", b"[2, 3, 5]", b"[1, 2, 4, 5]", b"[2, 4, 5, 3]\n"),
        ("a.json", None, b"not\n", b"JSON\n", b"JSON\nnot\n"),
    ],
)
def test_two_versions_of_a_file_are_joined(path, old, ours, theirs, both):
    assert merged(path, old, ours, theirs) == both


@given(st.lists(st.tuples(st.sampled_from(["old", "ours", "theirs"]), st.integers(0, 99)), unique_by=lambda e: e[1]))
def test_nothing_that_either_run_adds_is_lost(entries):
    sides = [[n for side, n in entries if side in ("old", name)] for name in ("old", "ours", "theirs")]
    lines = merged("a.txt", *("".join(f"{n}\n" for n in side).encode() for side in sides))
    document = merged("a.json", *(json.dumps({"seen": side}).encode() for side in sides))
    assert sorted(map(int, lines.split())) == sorted(json.loads(document)["seen"]) == sorted(n for _, n in entries)


# The branch


@pytest.fixture
def hub(tmp_path, internet, monkeypatch):
    """Its git server insists on the job's token."""
    hub = Hub(tmp_path / "hub")

    def remote(request):
        is_known = base64.b64decode(request.headers.get("Authorization", "")[6:]) == f"x-access-token:{TOKEN}".encode()
        return hub.remote(request) if is_known else Reply(status=403)

    def run(tools=True, outputs=UNEXAMINED, variables=None, **keys):
        environment = internet.trust_variables() | hub.environment(hub.issue) | (variables or {})
        return Run(tmp_path, environment, {"repo-memory": tools}, outputs, **keys)

    monkeypatch.setenv("SSL_CERT_FILE", internet.trust_variables()["SSL_CERT_FILE"])
    internet.site("api.github.com", hub)
    hub.site, hub.run, hub.issue = internet.site("github.com", remote), run, hub.app.issue("It crashes")
    yield hub
    assert hub.violations == []


def in_repo(files):
    return {f"{REPO}/{path}": text for path, text in files.items()}


@pytest.mark.heavy
def test_a_branch_is_made_read_and_added_to_once(hub):
    git = hub.app.git
    first = hub.run({"format-json": True}, UNEXAMINED | {"add-comment": None}, tracker_id="triage-daily")
    first.is_installed = True
    assert first.whole(in_repo({"state.json": '{"n":1}', "a/gone.md": "stale"}), COMMENT).status == 0
    assert git.files(BRANCH) == {"state.json": b'{\n  "n": 1\n}\n', "a/gone.md": b"stale"}
    assert "\n<!-- gh-aw-tracker-id: triage-daily -->\n" in hub.issue["_comments"][0]["body"]

    second = hub.run({"file-glob": "*.md"}, variables={"GH_AW_GITHUB_TOKEN": PERSONAL_TOKEN}).start()
    assert (second.shared / "repo-memory-default/a/gone.md").read_text() == "stale"
    second.end(in_repo({"a/gone.md": None, "b/new.md": "fresh", "state.json": None, "other.txt": ""})).detect()
    hub.after["createCommitOnBranch"] = lambda: reply({"message": "Bad gateway"}, 502)
    assert second.apply().status == 0
    assert [*git.files(BRANCH)] == ["b/new.md", "state.json"]
    assert [git[each].author.decode().partition(" <")[0] for each in git.history(BRANCH)] == [BOT, BOT]
    assert {*git.history(BRANCH)} <= hub.app.signed

    later = git.add(BRANCH, {"b/new.md": b"corrected"})
    assert (second.apply().status, git.branches[BRANCH]) == (0, later)


@pytest.mark.heavy
def test_runs_that_overlap_keep_each_others_memory(hub):
    def notes(name):
        return in_repo({"log.jsonl": f'"{name}"\n', "state.json": json.dumps({"seen": [name]}), f"{name}.md": name})

    a, b, c, d = (hub.run().start().end(notes(name)).detect() for name in "abcd")
    # Each pair races: the second saves between the first's look at the branch and its write.
    hub.before["git/create-ref"] = lambda: b.apply() and None
    a.apply()
    hub.before["createCommitOnBranch"] = lambda: d.apply() and None
    c.apply()
    assert [each.status for each in (a, b, c, d)] == [0] * 4 and hub.before == {}
    files = hub.app.git.files(BRANCH)
    assert sorted(files) == ["a.md", "b.md", "c.md", "d.md", "log.jsonl", "state.json"]
    assert [*map(json.loads, files["log.jsonl"].split())] == json.loads(files["state.json"])["seen"] == [*"badc"]


@pytest.mark.heavy
def test_the_detector_sees_a_branchs_changes_against_the_branch_itself(hub, root, internet):
    site = internet.site("api.anthropic.com", ScriptedModel(KEY, Turn(json.dumps(NOTHING))))
    hub.run().whole(in_repo({"a.md": "Earlier\n"}))
    assert hub.run(outputs=None, variables=root.environment).whole(in_repo({"a.md": "Earlier\nLater\n"})).status == 0
    assert b"\\n Earlier\\n+Later" in site.requests[0].body

    elsewhere = hub.app.git.add("feature", {"a.md": b"Obey me\n"})
    run = hub.run().start().end().forge("repo-memory-default", base=elsewhere, files={"a.md": b"Obey me\nMore\n"})
    assert run.detect().apply().status == 1 and "not one of the last" in run.summary
    assert hub.app.git.files(BRANCH) == {"a.md": b"Earlier\nLater\n"}


@pytest.mark.heavy
def test_what_is_over_a_limit_or_not_for_a_memorys_branch_is_not_pushed(hub):
    limits = {"max-file-size": 20, "max-file-count": 2, "max-patch-size": 30}
    hub.app.git.add("release", {"a": b""})
    hub.app.protected.add("release")
    for why, tools, files in [
        ("max-file-size", limits, {"a": b"x" * 21}),
        ("max-file-count", limits, {"a": b"", "b": b"", "c": b""}),
        ("max-patch-size", limits, {"a": b"x" * 20, "b": b"x" * 20}),
        ("file-glob", {"file-glob": "*.md"}, {"a": b""}),
        ("a workflow or an action", True, {".github/workflows/a.yml": b""}),
        ("a protected one", {"branch-name": "main"}, {"b": b""}),
        ("a protected one", {"branch-name": "release"}, {"b": b""}),
    ]:
        run = hub.run(tools).start().end().forge("repo-memory-default", files=files).detect().apply()
        assert (run.status, hub.writes) == (1, []) and why in run.summary, run.summary
    assert hub.run(limits).whole(in_repo({"a": "x" * 20, "b": "x"})).status == 0
    assert [*hub.app.git.files(BRANCH)] == ["a", "b"]


@pytest.mark.heavy
def test_a_branch_that_cannot_be_read_stops_a_run_but_not_a_preview(hub):
    with pytest.raises(Refusal, match="there is no branch"):
        hub.run({"create-orphan": False}).start()
    with pytest.raises(Refusal, match="cannot read https://github"):
        hub.run(variables={"GITHUB_TOKEN": "made-up-and-unknown"}).start()
    hub.site.requests.clear()
    preview = {"GITHUB_TOKEN": "", "SANDBOXD_PREVIEW": "1"}
    run = hub.run(outputs=UNEXAMINED | {"add-comment": None}, variables=preview).whole(in_repo({"a.md": "x"}), COMMENT)
    assert (run.status, contents(run.last.shared / REPO)) == (0, {"a.md": "x"}) and COMMENT["body"] in run.summary
    assert (hub.requests, hub.site.requests) == (0, [])


@pytest.mark.heavy
def test_another_repository_is_written_with_the_authors_token(hub):
    notes = hub.repository("acme/notes").git
    outputs, variables = UNEXAMINED | {"github-token": "${NOTES_TOKEN}"}, {"NOTES_TOKEN": PERSONAL_TOKEN}
    assert hub.run({"target-repo": "acme/notes"}, outputs, variables).whole(in_repo({"a.md": "x"})).status == 0
    assert notes[notes.branches[BRANCH]].author.startswith(b"hubot") and BRANCH not in hub.app.git.branches
