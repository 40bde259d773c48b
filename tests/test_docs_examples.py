"""The docs' shell examples, run by bash as they stand, with real agents, scripted models and the lab's GitHub."""

import json
import re
import shutil
import ssl
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from lab import github_mcp
from lab.collector import Collector
from lab.hub import TOKEN, Hub
from lab.internet import Reply, Site
from lab.models import ScriptedModel, Turn
from lab.places import CHECKOUT, SANDBOXD
from tests.caller import KEY, eventually
from tests.test_docs import found
from tests.test_outputs_detection import CLEAR
from tests.tools import lab_server

heavy = pytest.mark.heavy
VALUES = {"ANTHROPIC_API_KEY": KEY, "GITHUB_TOKEN": TOKEN}  # for `NAME=...`
SOCKET = Path("/run/sandboxd/sandboxd.sock")
NOT_RUN = {
    ("README.md", "make demo"): "it runs these tests, and installs under systemd",
    ("install.md", "sudo make install"): "it needs systemd; the VM installs the bundle that it builds",
    ("install.md", "tar -xf sandboxd-0"): "it needs systemd; the VM runs the same installer",
    ("install.md", "apt-get"): "it downloads",
    ("awf.md", "BASH_ENV"): "it changes a runner's own directory",
    ("fleet.md", "createuser"): "it asks for a password, of the machine's own PostgreSQL",
    ("fleet.md", "systemctl"): "it needs systemd",
    ("console.md", "ssh -t"): "it needs another machine",
    ("network.md", "docker run"): "it downloads an image",
    ("workflow-eval.md", "gh run download"): "the lab's GitHub keeps no artifacts",
    ("fuzzing.md", "make fuzz"): "it downloads, and takes half an hour",
}


def block(page, words, kinds=("sh", "console")):
    """The one block of that page that has those words."""
    [text] = (
        token.content
        for token, path, _ in found(*kinds)
        if page in (path.name, path.parent.name) and words in token.content
    )
    return text


def test_every_example_is_run_here_or_listed():
    named = re.findall(r'(?:block|follow|start)\("([\w.-]+)", "([^"]+)"\)', Path(__file__).read_text())
    accounted = {block(*each) for each in (*named, *NOT_RUN)}
    assert [place for token, _, place in found("sh", "console") if token.content not in accounted] == []


class Reader:
    """Has a clone of acme/app, the agents, and their keys."""

    def __init__(self, caller, internet, agents):
        self.caller, self.hub = caller, Hub(caller.top / "hub")
        internet.site("api.github.com", self.hub)
        internet.site("github.com", self.hub.remote)
        self.provider = internet.site("api.anthropic.com")
        self.plays()
        path = f"{Path(SANDBOXD).parent}:{agents}/.bin:{caller.environment['PATH']}"
        caller.environment |= {"PATH": path, "ANTHROPIC_API_KEY": KEY, "GITHUB_STEP_SUMMARY": "../summary"}
        caller.on_host(
            f"git clone -q {self.hub.app.git.path} .; git remote set-url origin https://github.com/acme/app.git;"
            "git config --global user.name Test; git config --global user.email test@example.test"
        )

    def plays(self, *turns):
        """The detector finds no threat."""
        agent, detector = ScriptedModel(None, *turns, Turn("All done.")), ScriptedModel(None, Turn(CLEAR))
        self.provider.respond = lambda request: (detector if b"malicious_patch" in request.body else agent)(request)

    def write(self, name, text):
        (path := self.caller.workspace / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def start(self, page, words):
        return self.type(block(page, words))

    def type(self, text):
        text = re.sub(r"(?m)^sudo make install.*", "", text)  # it needs systemd, and `awf` is on PATH already
        text = text.replace("/path/to/sandboxd", str(CHECKOUT))
        if text.startswith("$ "):
            text = "\n".join(line[2:] for line in text.splitlines() if line.startswith("$ "))
        text = re.sub(r"(\w+)=\.\.\.", lambda match: f"{match[1]}={VALUES[match[1]]}", text)
        text = re.sub(r"\bRUN\b", lambda _: self.caller.last_run()["id"], text)
        text = text.replace(str(SOCKET), self.caller.environment["SANDBOXD_SOCKET"])
        return subprocess.Popen(["bash", "-eo", "pipefail", "-c", text], **self.caller._options({}))

    def follow(self, page, words):
        with self.start(page, words) as shell:
            said, complained = shell.communicate()
        assert shell.returncode == 0, said + complained
        return said

    def write_policy(self, page, words):
        self.write("policy.yaml", block(page, words, ["yaml"]))

    def summary(self):
        return (self.caller.top / "summary").read_text()


@pytest.fixture
def reader(root, internet, operate, agents):
    operate({}, root)
    return Reader(root, internet, agents)


@heavy
def test_a_first_run_and_its_record(reader):
    reader.plays(Turn("Fixing.", "echo fixed > app.py"))
    assert "All done." in reader.follow("README.md", "--max-ai-credits")
    assert reader.caller.on_host("cat app.py") == "fixed\n"
    reader.caller.output("! curl -fs http://other.test", "--audit-dir=audit")
    assert "other.test" in reader.follow("records.md", "--follow")
    assert "other.test" in reader.follow("api.md", "history/runs")
    reader.follow("records.md", "--format markdown")
    assert "other.test" in reader.summary()
    reader.caller.on_host("cp audit/* .")
    assert reader.follow("records.md", "runner.key").count("verified: ") == 2
    with reader.start("console.md", "$ sandboxd console") as console:
        link = console.stdout.readline().strip()
        page = subprocess.run(["curl", "-sLb", "", link], capture_output=True, text=True).stdout
        console.terminate()
    assert "1 denial" in page


@heavy
def test_the_api_leases_and_lessons(reader):
    reader.write("Makefile", "test:\n\ttouch tested\n")
    assert json.loads(reader.follow("api.md", "api runs").splitlines()[-1])["reason"] == "exited"
    reader.write("nightly", "#!/bin/sh\ncat tested && echo nightly ran\n")
    assert "All done.\nnightly ran" in reader.follow("coordination.md", "--lease")
    assert "Ask for the version" in reader.follow("lessons.md", "lessons add")


@heavy
def test_hosts_credentials_and_a_local_model(reader, internet):
    internet.zone["db.corp.example"] = ["10.2.0.7"]
    reader.write("Makefile", "integration:\n\tgetent hosts db.corp.example\n")
    assert reader.follow("network.md", "--allow-addresses").count("db.corp.example") == 2

    internet.site("github.com", lambda request: Reply(request.headers["Authorization"][:5].encode()))
    reader.caller.environment["GH_TOKEN"] = TOKEN
    reader.plays(Turn("Reading.", "curl -s https://github.com/org/app.git/info/refs > fetched"))
    reader.follow("inspection.md", "--credential")
    assert reader.caller.on_host("cat fetched") == "Basic"

    with closing(Site("localhost", "127.0.0.1", ssl.create_default_context(), ScriptedModel(None))) as local:
        local.listen(11434, local.speak_http)
        assert "Hello." in reader.follow("models.md", "OPENAI_API_KEY=none")


@heavy
def test_awf_and_its_logs(reader, internet):
    internet.site("example.com")
    internet.site("api.github.com")
    reader.write("awf-config.json", '{"network": {"allowDomains": ["a.test"]}}')
    said = reader.follow("awf.md", "--dry-run")
    assert "hello from api.github.com" in said and "a.test" in said
    assert "TCP_TUNNEL" in reader.follow("awf-logs.md", "--proxy-logs-dir")
    assert "example.com" in reader.summary()


TRACKER = """
import json, server, sys
def search(request, query: str, limit: int = 1):
    return server.text(f"{limit} of {query}")
server.TOOLS = {"search": search}
for message in map(json.loads, sys.stdin):
    if "id" in message:
        server.send(server.reply(message))
"""


@heavy
def test_tools(reader):
    lab_server(reader.caller)
    reader.write("tracker.py", TRACKER)
    reader.write(
        "policy.yaml", "mcp-servers: {tracker: {command: python3, args: [-B, tracker.py]}}\ntools: {cli-proxy: true}"
    )
    reader.plays(Turn("Searching.", "(" + block("tools.md", "tracker --help") + ") > found 2>&1"))
    reader.follow("tools.md", "triage the tracker")
    assert reader.caller.on_host("cat found").endswith("5 of is:open\n1 of is:open\n")


@pytest.fixture
def job(reader):
    """Started by an issue. Its agent proposes a comment and a pull request."""
    reader.issue = reader.hub.app.issue("It crashes")
    reader.caller.environment |= reader.hub.environment(reader.issue)
    reader.write_policy("outputs.md", "add-comment")
    reader.plays(Turn("Proposing.", "echo fixed > app.py; " + block("outputs.md", "git switch")))
    return reader


def propose(reader):
    """The first command of outputs.md's three."""
    reader.caller.on_host(block("outputs.md", "--audit-dir").splitlines()[0])


@heavy
def test_proposing_detecting_applying_and_outcomes(job):
    job.follow("outputs.md", "--audit-dir")
    assert job.issue["_comments"][0]["body"].startswith("This is fixed in main.")
    assert [each["title"] for each in job.hub.app.pulls] == ["Fix the parser"]
    job.write("prompt.md", "Fix the bug.")
    job.follow("detection.md", "--task")
    assert b"Fix the bug." in job.provider.requests[-1].body
    assert "acme/app: triage" in job.follow("outcomes.md", "outcomes sync")


@heavy
def test_checks(job):
    with (job.caller.workspace / "policy.yaml").open("a") as policy:
        policy.write("  checks: {tests: {run: grep broken app.py, on-failure: flag}}\n")
    propose(job)
    job.follow("checks.md", "outputs detect")
    assert "The check `tests` failed" in job.hub.app.pulls[0]["body"]


@heavy
def test_approvals(job):
    with (job.caller.workspace / "policy.yaml").open("a") as policy:
        policy.write("  threat-detection: false\n")
    job.plays(Turn("Proposing.", "safeoutputs add_comment --body 'It is fixed.'"))
    propose(job)
    asking = f"curl -s --unix-socket {job.caller.environment['SANDBOXD_SOCKET']} http://localhost/v1/approvals"
    with job.start("approvals.md", "--ask") as applying:
        eventually(lambda: json.loads(job.caller.on_host(asking)), 60)
        assert "It is fixed." in job.follow("approvals.md", "api approvals")
        assert json.loads(applying.communicate()[0])["state"] == "rejected"
    assert job.hub.writes == [] and "Link the failing test." in job.caller.on_host("sandboxd lessons list")


@heavy
def test_a_new_workflow_and_its_replay(reader):
    reader.write("../bin/github-mcp-server", Path(github_mcp.__file__).read_text())
    reader.caller.environment["PATH"] += f":{reader.caller.top}/bin"
    reader.caller.environment["GH_TOKEN"] = TOKEN
    reader.plays(Turn("Proposing.", "safeoutputs create_issue --title Stale --body 'The docs are stale.'"))
    assert "The docs are stale." in reader.follow("workflow-prompts.md", "workflow new")
    assert len(reader.hub.app.issues) == 1
    reader.caller.on_host(
        "cd .github/workflows; mv docs.md triage.md; git add .; git commit -qm Triage; echo Be brief. >> triage.md;"
        "sandboxd workflow run triage.md"
    )
    assert reader.follow("workflow-eval.md", "--model haiku").count("CANDIDATE") == 2


@heavy
def test_workflows_on_the_default_engine(reader, internet):
    reader.provider = internet.site("api.githubcopilot.com")
    reader.caller.environment["COPILOT_GITHUB_TOKEN"] = KEY
    reader.write(".github/workflows/dedupe.md", block("workflows.md", "slash_command: dedupe", ["markdown"]))
    event = {"action": "created", "issue": {"number": 3}, "comment": {"body": "/dedupe"}}
    reader.write("event.json", json.dumps(event))
    reader.plays(Turn("Proposing.", tool=("add_comment", {"body": "It has no duplicate."})))
    assert "It has no duplicate." in reader.follow("workflows.md", "sandboxd compile")

    examples = CHECKOUT / "examples/workflows"
    reader.caller.on_host(
        f"cp {examples}/policy-check.md .github/workflows; cp {examples}/development-policy.md .github"
    )
    reader.plays(Turn("Proposing.", tool=("create_issue", {"title": "A breach", "body": "Rule 2 is broken."})))
    assert "Rule 2 is broken." in reader.follow("workflows", "policy-check.md")


@pytest.fixture
def operator(root, internet, etc, tmp_path):
    """In a built checkout, on a machine with sudo and no daemon. Its directories are the lab's alone."""
    (etc / "pam.d").mkdir()
    (etc / "pam.d/other").write_text(
        "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
    )
    (etc / "sudoers").write_text(
        f"Defaults secure_path={Path(SANDBOXD).parent}:/usr/sbin:/usr/bin\nroot ALL=(ALL) ALL\n"
    )
    (etc / "sudoers").chmod(0o440)
    root.environment |= {"USER": "root", "SANDBOXD_SOCKET": str(SOCKET)}
    reader = Reader(root, internet, tmp_path)
    root.on_host(f"ln -s {CHECKOUT}/.venv {CHECKOUT}/monitoring .")
    subprocess.run(["mount", "--bind", tmp_path, "/var/lib"], check=True)
    yield reader
    subprocess.run(["umount", "--lazy", "/var/lib"], check=True)
    shutil.rmtree(SOCKET.parent, ignore_errors=True)


@contextmanager
def until_stopped(shell):
    with shell:
        try:
            yield
        finally:
            top = psutil.Process(shell.pid)
            for command in top.children() if top.name() == "bash" else [top]:
                command.terminate()
            print(*shell.communicate())


@heavy
def test_running_with_nothing_installed(operator):
    assert "On branch main" in operator.follow("README.md", "--preserve-env")


@heavy
def test_a_daemon_by_hand(operator):
    with until_stopped(operator.start("cli.md", "groupadd")):
        eventually(SOCKET.exists, 30)
        assert operator.caller.output("echo served") == "served\n"
        assert SOCKET.group() == "sandboxd"


@heavy
def test_metrics(operator):
    serve, fetch, scrape = block("monitoring.md", "--metrics").splitlines()
    with until_stopped(operator.type(serve)), until_stopped(operator.type(scrape)):
        eventually(lambda: "sandboxd_ready 1" in operator.caller.on_host(f"{fetch} || true"), 30)
        asking = "curl -s 127.0.0.1:9090/api/v1/targets || true"
        eventually(lambda: "http://127.0.0.1:9464/metrics" in operator.caller.on_host(asking), 30)


@heavy
def test_traces(operator, internet):
    site = internet.site("collector", collector := Collector())
    site.listen(4318, site.speak_http)
    with until_stopped(operator.start("monitoring.md", "OTEL_")):
        eventually(SOCKET.exists, 30)
        operator.caller.output("true")
    assert len(collector.named("sandboxd run")) == 1
