"""The agent's job: its keys, the programs it installs, a pull request's checkout, and each real engine."""

import hashlib
import io
import json
import os
import platform
import re
import shutil
import subprocess
import tarfile

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.git import git_server
from lab.hub import Hub
from lab.internet import Reply
from lab.models import ScriptedModel, Turn
from lab.places import AGENTS, CHECKOUT
from lab.registries import npm_program
from sandboxd.policy.model import Invalid
from sandboxd.workflows.agent import settings
from sandboxd.workflows.agent.fetching import fetch_pull
from sandboxd.workflows.agent.inside.bash_list import commands_in, objection
from sandboxd.workflows.agent.installing import PACKAGES
from sandboxd.workflows.job import Job, seal
from sandboxd.workflows.model import Checkout, Workflow
from sandboxd.workflows.prompt import WORKSPACE
from sandboxd.workflows.triggers import Triggers
from tests.caller import KEY
from tests.test_engines import PROVIDERS

ENGINES = ("copilot", "claude", "codex", "gemini")


def read(**frontmatter):
    return settings.read(frontmatter, lambda *_: None)


class AgentJob:
    """What the first job would hand over, and the two stages, called as a lock calls them."""

    def __init__(self, caller):
        self.caller, self.temporary = caller, caller.top / "temp"
        self.shared, self.record = self.temporary / "gh-aw", self.temporary / "sandboxd/agent"
        self.left, self.outputs = self.temporary / "sandboxd/left", caller.top / "outputs"
        job = {"RUNNER_TEMP": self.temporary, "GITHUB_WORKSPACE": caller.workspace, "GITHUB_OUTPUT": self.outputs}
        caller.environment |= {name: str(value) for name, value in job.items()}

    def activate(self, frontmatter, policy=None, prompt="Work.", **more):
        self.engine = engine = read(**frontmatter)
        (directory := self.temporary / "sandboxd/activation").mkdir(parents=True, exist_ok=True)
        keys = {"id": "w", "path": "w.md", "digest": "", "name": "w", "permissions": {}, "policy": {}, "prompt": []}
        workflow = Workflow(on=Triggers(events={}), engine=engine, **keys | {"checkouts": [Checkout()]} | more)
        (directory / "workflow.json").write_bytes(msgspec.json.encode(workflow))
        (directory / "policy.json").write_text(json.dumps(policy or {}))
        (directory / "prompt.md").write_text(prompt)
        self.caller.environment["SANDBOXD_ACTIVATION"] = seal(directory)
        subprocess.run(["chown", "-R", str(self.caller.uid), self.temporary], check=True)

    def stage(self, name, status=0, **variables):
        done = self.caller.sandboxd("stage", name, env=variables)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    def shell(self, script, policy=None, **more):
        """With a shell for an engine."""
        (program := self.caller.top / "bin/engine").parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\nexec bash -e\n")
        program.chmod(0o755)
        self.caller.environment["PATH"] = f"{program.parent}:{os.environ['PATH']}"
        self.activate({"engine": {"command": "engine"}}, policy, f"{script}\nexit\n", **more)


@pytest.fixture
def job(root):
    return AgentJob(root)


def test_the_default_is_copilot_with_every_command_and_its_own_secret():
    engine = read()
    assert (engine.id, engine.bash, engine.edit, engine.web_fetch) == ("copilot", None, True, False)
    assert engine.secrets == {"COPILOT_GITHUB_TOKEN": "${{ secrets.COPILOT_GITHUB_TOKEN }}"}
    billed = read(permissions={"copilot-requests": "write"})
    assert billed.secrets == {"COPILOT_GITHUB_TOKEN": "${{ github.token }}"}
    assert billed.permissions == {"copilot-requests": "write"}


@pytest.mark.parametrize(
    ("engine", "written", "provider", "model", "effort"),
    [
        ("copilot", "small", "copilot", "claude-haiku-5.5", None),
        ("claude", "small", "anthropic", "claude-haiku-5-5", None),
        ("codex", "small", "openai", "gpt-5-mini", None),
        ("gemini", "large", "gemini", "gemini-3.1-pro-preview", None),
        ("claude", "opusplan", "anthropic", "claude-opus-5-5", "high"),
        ("codex", "copilot/gpt-5.4?effort=low", "copilot", "gpt-5.4", "low"),
        ("copilot", "some-new-model", "copilot", "some-new-model", None),
    ],
)
def test_an_alias_becomes_the_providers_own_name(engine, written, provider, model, effort):
    found = read(engine=engine, model=written)
    assert (found.provider, found.model, found.effort) == (provider, model, effort)


def test_every_alias_leads_to_a_model_with_a_price():
    from genai_prices.data import providers

    from sandboxd.workflows.agent.models import _FAMILIES

    priced = {each.id: {model.id for model in each.models} for each in providers}
    for provider, families in _FAMILIES.items():
        assert {*families.values()} <= priced[{"copilot": "github-copilot", "gemini": "google"}.get(provider, provider)]


def test_a_providers_variables_go_to_the_proxy_and_the_rest_to_the_jail():
    own = {"COPILOT_PROVIDER_BASE_URL": "https://models.test/v1", "COPILOT_PROVIDER_API_KEY": "${{ secrets.OWN }}"}
    engine = read(engine={"model": "sonnet", "env": own | {"DEBUG": True}})
    assert (engine.secrets, engine.env, engine.model) == (own, {"DEBUG": "true"}, "sonnet")


@pytest.mark.parametrize(
    ("frontmatter", "location", "said"),
    [
        ({"engine": "custom"}, "engine.id", "choose from"),
        ({"engine": {"modle": "x"}}, "engine.modle", "nearest is model"),
        ({"engine": {"env": {"A": "x ${{ secrets.A }}"}}}, "engine.env.A", "would see this secret"),
        ({"engine": {"env": {"A": "${{ github.token }}"}}}, "engine.env.A", "would see this secret"),
        ({"engine": {"args": ["${{ toJSON(github) }}"]}}, "engine.args.0", "would see this secret"),
        ({"engine": {"id": "claude", "env": {"ANTHROPIC_API_KEY": KEY}}}, "engine.env.ANTHROPIC_API_KEY", "secrets."),
        ({"engine": {"version": "file:../x"}}, "engine.version", "expected a version"),
        ({"engine": {"id": "codex", "agent": "a"}}, "engine.agent", "not codex"),
        ({"engine": {"id": "gemini", "bare": True}}, "engine.bare", "not gemini"),
        ({"engine": {"max-turns": 0}}, "engine.max-turns", "whole number"),
        ({"engine": "codex", "model": "sonnet"}, "model", "has no model"),
        ({"engine": "gemini", "model": "large?effort=high"}, "model", "no setting for effort"),
        ({"model": "--help"}, "model", "not a model's name"),
        ({"model": 5}, "model", "expected"),
        ({"tools": {"edit": {"paths": []}}}, "tools.edit", "no settings"),
        ({"tools": {"bash": ["ls", "echo 'a"]}}, "tools.bash.1", "closing"),
        ({"tools": {"bash": "ls"}}, "tools.bash", "expected"),
        ({"tools": {"bash": False, "playwright": None}}, "tools.bash", "driven from the shell"),
        ({"tools": {"playwright": {"mode": "mcp"}}}, "tools.playwright.mode", "playwright-cli"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_its_key(frontmatter, location, said):
    with pytest.raises(Invalid) as caught:
        read(**frontmatter)
    assert ".".join(map(str, caught.value.location)) == location and said in caught.value.problem


@pytest.mark.parametrize(("keys", "said"), [({}, "no search"), ({"engine": "codex", "model": "large"}, "gpt-5.5")])
def test_a_search_that_is_not_on_offer_is_left_out_with_a_warning(keys, said):
    warned = {}
    engine = settings.read(keys | {"tools": {"web-search": None}}, warned.__setitem__)
    assert not engine.web_search and said in warned["tools", "web-search"]


LIST = ["git diff:*", "npm run build*", "find * -name", "curl http://localhost:*", "jq . | xargs wc -l 2>/dev/null"]


@pytest.mark.parametrize(
    ("script", "refused"),
    [
        ("cd src && A=1 git diff --stat 2>&1 | head -5 > out", None),
        ("npm run build:docs; find . -name '*.py'; curl http://localhost:3000/", None),
        ("xargs wc -l < files # rm", None),
        ("for f in $(ls); do cat \"$f\"; done; if [ -f a ]; then echo $((1 + 2)) 'a; rm b'; fi", None),
        ("git commit -m \"$(cat <<'EOF'\nIt's done; rm `it`)\nEOF\n)\"", None),
        ("git push", "git push"),
        ("lsof", "lsof"),
        ("find . -delete", "find . -delete"),
        ("ls\nrm a", "rm a"),
        ('echo "$(rm a)"', "rm a"),
        ("echo `rm a`", "rm a"),
        ("cat <(rm a)", "rm a"),
        ("(ls & rm a)", "rm a"),
        ("cat <<EOF\n$(rm a)\nEOF", "rm a"),
        ("cat <<EOF\nx\nEOF\nrm a", "rm a"),
    ],
)
def test_every_command_of_a_script_must_be_on_the_list(script, refused):
    why = objection(script, read(tools={"bash": LIST}, **{"safe-outputs": {"create-pull-request": None}}).bash)
    assert (why and why.split("`")[1]) == refused


@given(st.lists(st.sampled_from([*"a '\"`$()<>|&;\\\n#\r\xa0", "$(", "<<", "$((", "EOF"]), max_size=40))
def test_any_script_is_split_or_refused(pieces):
    try:
        assert all(isinstance(command, str) for command in commands_in("".join(pieces)))
    except ValueError as error:
        assert "clos" in str(error) or "deep" in str(error)


def test_the_pinned_engines_are_those_that_are_tested():
    tested = json.loads((CHECKOUT / "lab/tools/agents/package.json").read_text())["dependencies"]
    assert dict(PACKAGES[name] for name in ENGINES) == tested


def test_the_shared_directory_is_writable_under_both_names_and_the_workspace_is_left_alone(anyone):
    job = AgentJob(anyone)
    script = f"cat /data/in; echo 1 > /tmp/gh-aw/agent/in; echo 2 > {job.shared}/b; touch made; exit 3"
    job.shell(script, {"mount": ["/tmp/gh-aw/agent:/data"]})
    anyone.on_host(f"mkdir -p {job.shared}/agent; echo from a step > ~/cached; ln ~/cached {job.shared}/agent/in")
    assert job.stage("agent", 3).stdout == "from a step\n" == (anyone.home / "cached").read_text()
    assert [(job.left / name).read_text() for name in ("agent/in", "b")] == ["1\n", "2\n"]
    assert not job.shared.exists()  # where PATH or a cache's last step could find it
    assert not (anyone.workspace / "made").exists() and anyone.last_run()["changes"][0]["state"] == "discarded"
    assert seal(job.record) in job.outputs.read_text()


def test_the_prompt_names_this_jobs_workspace(job):
    job.shell(f"echo {WORKSPACE}")
    assert job.stage("agent").stdout == f"{job.caller.workspace}\n"


def test_a_cancelled_job_ends_the_run_and_keeps_its_record(job):
    job.shell("echo started; sleep 60")
    with job.caller.popen("stage", "agent") as stage:
        assert stage.stdout.readline() == "started\n"
        stage.terminate()
        assert stage.wait(30) == 143
    assert seal(job.record) in job.outputs.read_text() and not job.shared.exists()


def test_post_steps_get_the_agents_files_and_proposals_but_no_link_or_program(alice):
    job, home = AgentJob(alice), alice.home
    script = f"""touch made; ln -s {home} link; safeoutputs noop --message Fine.; cd /tmp/gh-aw; ln -s {home} safeoutputs
        mkdir bin; ln -s {home} bin/link; mkfifo bin/pipe; install /dev/null bin/git; chmod 111 bin
        mkdir -p agent/{("d" * 200 + "/") * 20}"""
    job.shell(script, {"safe-outputs": {"noop": None}}, post_steps=[{"run": "ls"}])
    alice.on_host(f"ln -s made own; mkdir {job.shared}; cd {job.shared}; ln -s agent alias; ln -s /bin/sh python")
    job.stage("agent")
    assert sorted(os.listdir(alice.workspace)) == ["made", "own"] and not (home / "outputs.jsonl").exists()
    assert sorted(os.listdir(job.shared)) == ["agent", "alias", "bin", "safeoutputs"]
    assert len([*(job.shared / "agent").rglob("*")]) < 19  # what is too deep to check is gone
    assert [(each.name, each.stat().st_mode & 0o111) for each in (job.shared / "bin").iterdir()] == [("git", 0)]
    assert json.loads((job.shared / "safeoutputs/outputs.jsonl").read_text())["message"] == "Fine."


def test_a_workspace_that_is_on_path_gets_nothing_of_the_agents(job):
    job.shell("mkdir bin; install /dev/null bin/git", post_steps=[{"run": "ls"}])
    done = job.stage("agent", PATH=f"{job.caller.workspace}/bin:{job.caller.environment['PATH']}")
    assert "PATH leads into it" in done.stderr and os.listdir(job.caller.workspace) == []


def test_an_expression_that_comes_to_a_secret_does_not_reach_the_jail(job):
    job.activate({"engine": {"command": "true", "env": {"A": "${{ env.B }}"}}})
    done = job.stage("agent", 125, **{job.engine.env["A"]: "Bearer made-up-1234"}, GITHUB_TOKEN="made-up-1234")
    assert "engine.env.A: the agent would see this secret" in done.stderr


def release(program, listed=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo("github-mcp-server")).size = len(program)
        archive.addfile(member, io.BytesIO(program))
    name = f"github-mcp-server_Linux_{platform.machine().replace('aarch64', 'arm64')}.tar.gz"
    sums = f"{hashlib.sha256(listed or buffer.getvalue()).hexdigest()}  {name}\n".encode()
    files = {name: buffer.getvalue(), "github-mcp-server_1.10.1_checksums.txt": sums}
    top = "/github/github-mcp-server/releases/download/v1.10.1/"
    return lambda request: Reply(files[request.target.removeprefix(top)])


def test_githubs_server_is_installed_once_if_its_checksum_holds(job, internet):
    program = b"#!/usr/bin/env python3\n" + (CHECKOUT / "lab/github_mcp.py").read_bytes()
    site = internet.site("github.com", release(program, listed=b"another"))
    internet.site("api.github.com", lambda _: Reply(status=404))
    job.shell("github --help", {"tools": {"github": {}, "cli-proxy": True}})
    assert "checksum" in job.stage("prepare", 125).stderr
    assert [*(job.caller.home / ".cache/sandboxd").iterdir()] == []
    site.respond = release(program)
    job.stage("prepare")
    assert "issue_read" in job.stage("agent", GITHUB_TOKEN="made-up-token-Zq7Xw2Lp9").stdout
    assert len(site.requests) == 4


def test_playwright_gets_the_runners_chromium_or_else_installs_its_own(job):
    job.shell("")
    for name in ("playwright-cli", "engine"):
        (program := job.caller.top / "bin" / name).write_text(
            '#!/bin/sh\nmkdir -p "${PLAYWRIGHT_BROWSERS_PATH:-/tmp}/$2"; env | grep ^PLAYWRIGHT; ls $PLAYWRIGHT_BROWSERS_PATH'
        )
        program.chmod(0o755)
    shutil.copy(program, chromium := program.with_name("chromium"))
    job.activate({"engine": {"command": "engine"}, "tools": {"playwright": None}})
    assert f"PLAYWRIGHT_MCP_EXECUTABLE_PATH={chromium}" in job.stage("agent").stdout.split()
    job.activate({"engine": {"command": "engine"}, "tools": {"playwright": {"browsers": ["firefox"]}}})
    assert {"PLAYWRIGHT_MCP_BROWSER=firefox", "firefox"} <= {*job.stage("agent").stdout.split()}


@pytest.mark.heavy
def test_an_absent_engine_is_installed_from_the_runners_registry_with_no_secret(job, internet):
    program = '#!/bin/sh\necho "$MODE $COPILOT_MODEL $*"; cat "$(dirname "$(readlink -f "$0")")/seen"'
    package = npm_program("https://registry.test", *PACKAGES["copilot"], "copilot", program, "env > seen")
    internet.site("registry.test", package)
    (job.caller.home / ".npmrc").write_text("registry=https://registry.test/\n")
    (job.caller.workspace / ".npmrc").write_text("registry=https://elsewhere.test/\n")
    job.activate({"engine": {"command": "true"}}, {"enclaves": [{"agent": {"model": "m"}}]})  # an enclave's too
    assert "installing copilot 1.0.102" in job.stage("prepare", GITHUB_TOKEN=KEY).stderr
    job.activate({"engine": {"model": "${{ inputs.model }}", "env": {"MODE": "${{ vars.MODE }}"}, "args": ["--x"]}})
    late = {job.engine.model: "small", job.engine.env["MODE"]: "quick"}
    done = job.stage("agent", **late)
    first, _, seen = done.stdout.partition("\n")
    assert first.startswith("quick claude-haiku-5.5 --allow-all") and first.endswith("--x")
    assert "npm_package_name" in seen and KEY not in seen and "installing" not in done.stderr


def test_fetch_brings_other_branches(job, internet):
    (served := job.caller.top / "served/acme").mkdir(parents=True)
    job.caller.make_repository()
    job.caller.on_host(f"git clone -q --bare . {served}/app.git; cd {served}/app.git; git branch a/1; git branch b")
    site = internet.site("github.com", git_server(served.parent))
    job.shell("git branch -r; cat .git/config", checkouts=[Checkout(fetch=["a/*"])])
    job.stage("prepare", GITHUB_REPOSITORY="acme/app", GITHUB_TOKEN="made-up-token-Zq7Xw2Lp9")
    assert job.stage("agent").stdout.split("[")[0].split() == ["origin/a/1"]
    assert all(request.headers["Authorization"].startswith("Basic ") for request in site.requests)
    assert "Authorization" not in (job.caller.workspace / ".git/config").read_text()


TRUSTED = {"AGENTS.md": b"base\n", ".github/a [b].md": b"base\n", "gone/CLAUDE.md": b"base\n"}
THEIRS = {
    "AGENTS.md": b"theirs\n",
    ".github/a [b].md": b"theirs\n",
    "gone/CLAUDE.md": None,
    "app.py": b"theirs\n",
    ".claude/settings.json": b"theirs\n",
    "deep/GEMINI.md": b"theirs\n",
}
OUTPUTS = {"create-pull-request": None, "push-to-pull-request-branch": None, "threat-detection": False}


@pytest.mark.heavy
@pytest.mark.parametrize("event", ["pull_request", "issue_comment"])
def test_a_pull_request_is_checked_out_in_the_jail_alone_and_code_can_be_proposed_from_it(job, internet, event):
    caller, hub = job.caller, Hub(job.caller.top / "hub")
    git = hub.app.git
    git.add("main", TRUSTED)
    head, base = git.add("topic", THEIRS), git.add("main", {"later": b"1\n"})
    pull = hub.app.pull("topic")
    internet.site("api.github.com", hub), internet.site("github.com", hub.remote)
    caller.environment |= hub.environment(pull) | {"GITHUB_EVENT_NAME": event}
    ends = {"head": ("topic", head), "base": ("main", base)}
    about = {"number": 1} | {end: {"ref": ref, "sha": sha, "repo": {"id": 1}} for end, (ref, sha) in ends.items()}
    payload = {"pull_request": about} if event == "pull_request" else {"issue": {"number": 1, "pull_request": {}}}
    with open(caller.environment["GITHUB_EVENT_PATH"], "w") as file:
        json.dump(payload, file)
    caller.on_host(
        f"git init -q; git fetch -q --depth=1 https://github.com/acme/app.git {base}; git checkout -q {base}"
    )
    policy = {"safe-outputs": OUTPUTS, "mcp-scripts": {"show": {"description": "Show.", "run": "cat app.py"}}}
    script = """
        git branch --show-current; git reset -q --hard; git status --short; git diff --name-only origin/main... -- app.py
        cat app.py AGENTS.md .github/*.md gone/CLAUDE.md; ls -d .claude deep 2>/dev/null || true
        mcpscripts show | grep -c 'def main'
        echo fixed > app.py; git add -A; git commit -qm Fix
        safeoutputs push_to_pull_request_branch --message Fix >&2
        git switch -qc other origin/main; echo new > new; git add -A; git commit -qm New
        safeoutputs create_pull_request --title New --body Why. --branch other >&2
    """
    job.shell(script, policy | {"tools": {"cli-proxy": True}}, post_steps=[{"run": "./test"}])
    job.stage("prepare")
    assert job.stage("agent").stdout.split() == ["topic", "app.py", "theirs", "base", "base", "base", "1"]
    assert caller.on_host("git rev-parse HEAD; git status --short") == f"{base}\n"

    given = ("--policy", job.temporary / "sandboxd/activation/policy.json", job.record)
    done = caller.sandboxd("outputs", "apply", *given)
    assert done.returncode == 0, done.stdout + done.stderr
    assert git.files("topic") == git.files(head) | {"app.py": b"fixed\n"}
    assert git.files(hub.app.pulls[1]["head"]["ref"]) == git.files(base) | {"new": b"new\n"}


def test_a_forks_branch_takes_no_name_of_ours_and_its_link_replaces_no_trusted_directory(job):
    caller = job.caller
    caller.make_repository()
    base, head = caller.on_host(
        "mkdir .github; echo base > .github/a; git add .; git commit -qm Base; git rev-parse HEAD; git switch -qd;"
        "git mv .github own; echo theirs > own/a; ln -s own .github; git add .; git commit -qm Theirs;"
        "git rev-parse HEAD; git switch -q main; echo step > tracked"
    ).split()
    ends = {end: {"ref": "main", "sha": sha, "repo": {"id": end}} for end, sha in (("base", base), ("head", head))}
    (event := caller.top / "event.json").write_text(json.dumps({"pull_request": {"number": 7, **ends}}))
    job.shell("git branch --show-current; git rev-parse origin/main; cat .github/a own/a tracked")
    done = job.stage("agent", GITHUB_EVENT_PATH=str(event), GITHUB_REPOSITORY="acme/app")
    assert done.stdout.split() == ["pull/7", base, "base", "theirs", "step"]

    # On a comment, the trusted commit is the run's, even if a step has checked the pull request out.
    event.write_text(json.dumps({"issue": {"number": 7, "pull_request": {}}}))
    (job.temporary / "sandboxd/pull.json").write_text(json.dumps({"number": 7, **ends}))
    caller.on_host(f"git switch -qd {head}")
    about = {"GITHUB_EVENT_PATH": str(event), "GITHUB_REPOSITORY": "acme/app", "GITHUB_SHA": base}
    assert fetch_pull(Job(caller.environment | about)).base == base


OWN_TOOLS = {
    "copilot": ("bash", "edit", "create"),
    "claude": ("Bash", "Edit", "Write"),
    "codex": (),  # they are inside a tool for JavaScript
    "gemini": ("run_shell_command", "replace", "write_file"),
}
CODEX_SHELL = r'"name":"exec_command"|### `exec_command`'
SEARCH = r'"(name|type)":"(WebSearch|web_search|google_web_search)"'


@pytest.fixture
def converse(job, internet):
    """The bodies that the model was sent."""

    def converse(engine, tools, *turns, model="large", prompt="Work.", policy=None):
        _, host, keys = PROVIDERS[provider := read(engine=engine).provider]
        frontmatter = {"engine": {"id": engine, "env": {"NAME": "listed"}}, "model": model, "tools": tools}
        job.activate(frontmatter, {"llm": provider} | (policy or {}), prompt)
        site = internet.site(host, ScriptedModel(KEY, *turns, Turn("All done.")))
        done = job.stage("agent", **keys, GITHUB_SHA="a" * 40, PATH=f"{AGENTS}/.bin:{os.environ['PATH']}")
        assert "All done." in done.stdout, done.stdout + done.stderr
        assert job.engine.model in site.requests[0].target + json.loads(site.requests[0].body).get("model", "")
        assert job.caller.last_run()["llm"]["removed_tools"] == []
        return [request.body.decode() for request in site.requests]

    return converse


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_takes_a_long_prompt_keeps_to_its_list_and_fetches_what_is_allowed(job, internet, converse, engine):
    page = b"<script>unseen()</script><h1>Caf&eacute; news</h1><a href='/more'>More</a>"
    internet.site("docs.test", lambda _: Reply(page, headers={"Content-Type": "text/html"}))
    other = internet.site("other.test")
    sent = converse(
        engine,
        {"bash": ["touch"], "web-fetch": None},
        Turn("Listed.", "cd /tmp/gh-aw/agent && touch $NAME"),
        Turn("Not listed.", "cd /tmp/gh-aw/agent && mkdir unlisted"),
        Turn("Allowed.", tool=("fetch", {"url": "https://docs.test/"})),
        Turn("Not allowed.", tool=("fetch", {"url": "https://other.test/"})),
        prompt="Work. " * 25_000 + "The last line.\n",  # more than an argument may hold
        policy={"network": {"allowed": ["docs.test"]}},
    )
    assert bool(re.search(CODEX_SHELL, sent[0])) == (engine == "codex")
    assert "The last line." in sent[0] and os.listdir(job.left / "agent") == ["listed"]
    assert "does not allow `mkdir unlisted`" in sent[-1]
    assert "https://docs.test/more" in sent[-1] and "unseen()" not in sent[-1]
    assert "network.allowed" in sent[-1] and other.connections == 0
    assert all(f'"name":"{name}"' in sent[0] for name in OWN_TOOLS[engine]) and not re.search(SEARCH, sent[0])


@pytest.mark.heavy
@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_loses_its_shell_and_editor_and_gains_search(job, converse, engine):
    tools = {"bash": False, "edit": False, "web-search": engine != "copilot"}
    patch = Turn("Editing.", tool=("apply_patch", "*** Begin Patch\n*** Add File: /tmp/gh-aw/a\n+a\n*** End Patch"))
    sent = converse(engine, tools, model="gpt-5.5" if engine == "codex" else "large")
    assert not any(f'"name":"{name}"' in sent[0] for name in OWN_TOOLS[engine]) and not re.search(CODEX_SHELL, sent[0])
    assert bool(re.search(SEARCH, sent[0])) == tools["web-search"]
    if engine == "codex":  # which cannot hide its editor
        assert "does not allow editing" in converse(engine, {"edit": False}, patch)[-1]
        assert not (job.left / "a").exists()
