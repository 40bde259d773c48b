"""A compiled gh-aw workflow's steps, with real agents and a Docker engine, for a user who has no sudo."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from lab.docker import engine, make_image
from lab.models import ScriptedModel, Turn, json_reply
from lab.places import CHECKOUT, SANDBOXD, scratch
from tests.caller import KEY

pytestmark = pytest.mark.heavy

DOCKER_GROUP, GATEWAY_KEY = 41900, "made0up0for0the0gateway"
PYTHON = os.path.realpath("/usr/bin/python3")
LIBRARY = f"/usr/lib/{os.path.basename(PYTHON)}"  # mounted, since an image of it takes seconds to make
GH_AW = scratch() / "tmp/gh-aw"  # in place of /tmp/gh-aw, since the lab's /tmp is the machine's
CONFIG = {
    "$schema": "https://github.com/github/gh-aw-firewall/releases/download/v0.27.11/awf-config.schema.json",
    "network": {
        "allowDomains": ["docs.test", "api.anthropic.com", "host.docker.internal"],
        "isolation": True,
        "topologyAttach": ["awmg-mcpg"],
    },
    "apiProxy": {
        "enabled": True,
        "enableTokenSteering": True,
        "maxRuns": 50,
        "maxAiCredits": 1000,
        "maxCacheMisses": 5,
        "models": {"big": ["anthropic/*opus*", "copilot/*opus*"], "gpt-6-sol": ["openai/gpt-6-sol*"]},
    },
    "container": {"imageTag": "1.0"},
    "logging": {"proxyLogsDir": f"{GH_AW}/sandbox/firewall/logs", "auditDir": f"{GH_AW}/sandbox/firewall/audit"},
}
STEP = """set -o pipefail
awf --config "$RUNNER_TEMP/gh-aw/awf-config.json" --container-workdir "$GITHUB_WORKSPACE" \\
  --mount "$RUNNER_TEMP/gh-aw:$RUNNER_TEMP/gh-aw:ro" --mount "$RUNNER_TEMP/gh-aw:/host$RUNNER_TEMP/gh-aw:ro" \\
  --mount "$GH_AW:$GH_AW:rw" --env-all --exclude-env {key} --exclude-env MCP_GATEWAY_API_KEY \\
  --log-level info --skip-pull \\
  -- /bin/bash -c 'curl -sf http://api-proxy:10000/reflect > $GH_AW/reflect.json && {agent}' \\
  2>&1 | tee -a $GH_AW/agent-stdio.log
"""
PROMPT = '"$(cat $GH_AW_PROMPT)"'
# Each one's key, its provider's host, the model that the alias stands for there, and its command.
ENGINES = {
    "claude": (
        "ANTHROPIC_API_KEY",
        "api.anthropic.com",
        "claude-opus-4-5",
        f"ENABLE_TOOL_SEARCH=false claude --print {PROMPT} --model big --allowed-tools Bash,mcp__lab "
        '--mcp-config "$RUNNER_TEMP/gh-aw/mcp-servers.json"',
    ),
    "copilot": (
        "COPILOT_GITHUB_TOKEN",
        "api.githubcopilot.com",
        "claude-opus-4.6",
        f"COPILOT_MODEL=big copilot --disable-builtin-mcps --allow-all --prompt {PROMPT}",
    ),
    "codex": (
        "CODEX_API_KEY",
        "api.openai.com",
        "gpt-6-sol-2026-09-01",
        f"CODEX_HOME=$GH_AW/codex codex exec -m gpt-6-sol {PROMPT}",
    ),
}
SERVER = {"type": "http", "url": "http://awmg-mcpg:8080/mcp/lab", "headers": {"Authorization": GATEWAY_KEY}}
CODEX_SETTINGS = f"""
model_provider = "proxy"
sandbox_mode = "danger-full-access"
features.plugins = false
[model_providers.proxy]
name = "AWF"
base_url = "http://172.30.0.30:10000"
env_key = "CODEX_API_KEY"
[mcp_servers.lab]
url = "{SERVER["url"]}"
http_headers = {{ Authorization = "{GATEWAY_KEY}" }}
default_tools_approval_mode = "approve"
required = true
"""


@contextmanager
def container(name, *options):
    command = ["docker", "run", "--rm", f"--name={name}", f"--hostname=in-{name}", *options]
    command += [f"--volume={LIBRARY}:{LIBRARY}:ro", f"--env=MCP_GATEWAY_API_KEY={GATEWAY_KEY}", "lab/gateway"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        try:
            assert client.stdout.readline()
            address = "--format={{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
            yield subprocess.check_output(["docker", "inspect", address, name], text=True).strip()
        finally:
            subprocess.run(["docker", "kill", name], capture_output=True, check=False)


@pytest.fixture(scope="module", autouse=True)
def _gateway():
    with engine(scratch() / "docker-for-awf"):
        os.chown("/run/docker.sock", 0, DOCKER_GROUP)
        files = {f"/{name}": CHECKOUT / "lab" / name for name in ("mcp_server.py", "mcp_gateway.py")}
        make_image("lab/gateway", [PYTHON], files, f'ENTRYPOINT ["{PYTHON}", "/mcp_gateway.py"]')
        with container("awmg-mcpg"):
            yield


@pytest.fixture
def runner(alice, agents):
    """As the steps before the agent's leave things."""
    alice.groups = [DOCKER_GROUP]
    alice.make_repository()
    GH_AW.mkdir()
    os.chown(GH_AW, alice.uid, alice.uid)
    temporary = alice.top / "temp"
    alice.environment |= {
        "PATH": f"{os.path.dirname(SANDBOXD)}:{agents}/.bin:{os.environ['PATH']}",
        "GITHUB_WORKSPACE": str(alice.workspace),
        "GITHUB_STEP_SUMMARY": f"{GH_AW}/agent-step-summary.md",
        "GH_AW": str(GH_AW),
        "GH_AW_PROMPT": f"{GH_AW}/prompt.txt",
        "RUNNER_TEMP": str(temporary),
        "MCP_GATEWAY_API_KEY": GATEWAY_KEY,
    }
    alice.on_host(f"mkdir -p {temporary}/gh-aw {GH_AW}/codex ~/.copilot; cd {GH_AW}; touch $GITHUB_STEP_SUMMARY")
    for path, text in {
        GH_AW / "prompt.txt": "Do the work.",
        GH_AW / "codex/config.toml": CODEX_SETTINGS,
        temporary / "gh-aw/awf-config.json": json.dumps(CONFIG),
        temporary / "gh-aw/mcp-servers.json": json.dumps({"mcpServers": {"lab": SERVER}}),
        alice.home / ".copilot/mcp-config.json": json.dumps({"mcpServers": {"lab": SERVER | {"tools": ["*"]}}}),
    }.items():
        path.write_text(text)
        os.chown(path, alice.uid, alice.uid)
    yield alice
    shutil.rmtree(GH_AW)


@pytest.mark.parametrize("name", ENGINES)
def test_a_compiled_step_runs_its_agent_and_the_next_step_reports_it(runner, internet, name):
    variable, host, aliased, agent = ENGINES[name]
    work = "curl -s https://docs.test > fetched; curl -s https://other.test; echo done >> $GITHUB_STEP_SUMMARY; env"
    asking = Turn("Asking.", tool=("large", {"size": 77}))
    model = ScriptedModel(KEY, asking, Turn("Working.", work), Turn("All done."))
    listed = json_reply({"data": [{"id": aliased}, {"id": "claude-haiku-4-5"}]})
    provider = internet.site(host, lambda request: listed if request.method == "GET" else model(request))
    internet.site("docs.test")
    other = internet.site("other.test")
    (script := runner.top / "step.sh").write_text(STEP.format(key=variable, agent=agent))

    shown = runner.on_host(f"{variable}={KEY} bash -e {script} >&2 && cat {GH_AW}/agent-stdio.log")

    assert "All done." in shown and shown.endswith("Process exiting with code: 0\n")
    calls = [request.body.decode() for request in provider.requests if request.method == "POST"]
    assert {json.loads(call)["model"] for call in calls} == {aliased}
    assert "x" * 77 in calls[-1] and "SQUID_PROXY_HOST" in calls[-1] and KEY not in calls[-1]
    assert "hello from docs.test" in (runner.workspace / "fetched").read_text() and not other.requests
    assert (GH_AW / "agent-step-summary.md").read_text() == "done\n"
    endpoints = json.loads((GH_AW / "reflect.json").read_text())["endpoints"]
    assert [aliased in each["models"] for each in endpoints if each["configured"]] == [True]

    logs = Path(CONFIG["logging"]["proxyLogsDir"])
    summary = runner.on_host(f"AWF_LOGS_DIR={logs} awf logs summary")
    rows = {cells[1]: cells[2:4] for line in summary.splitlines() if len(cells := line.replace(" ", "").split("|")) > 3}
    assert "Firewall Activity" in summary
    assert (rows["docs.test"], rows["other.test"]) == (["1", "0"], ["0", "1"])
    assert rows[host] == [str(len(provider.requests)), "0"]
    usage = (logs / "api-proxy-logs/token-usage.jsonl").read_text().splitlines()
    assert [json.loads(line)["model"] for line in usage] == [aliased] * len(calls)


def test_only_the_named_container_is_reached_and_not_one_that_takes_its_address(alice):
    alice.groups = [DOCKER_GROUP]
    health = "curl -s --noproxy '*' %s:8080/health"
    script = (
        f"{health % 'first'}; echo; read address; for host in first $address awmg-mcpg; do {health % '$host'}; done"
    )
    with ExitStack() as later:
        with container("first") as address:
            client = later.enter_context(alice.running(script, "--allow-containers=first"))
        assert later.enter_context(container("second")) == address and "in-second" in alice.on_host(health % address)
        assert client.communicate(f"{address}\n")[0] == ""
    first, second = alice.events("network.closed")
    assert first["received"] and "the container first has stopped" in second["error"]


def test_a_container_is_refused_if_it_is_absent_or_shares_the_hosts_network(alice):
    assert "you may not use" in alice.run("true", "--allow-containers=awmg-mcpg").stderr
    alice.groups = [DOCKER_GROUP]
    assert "no container named gone is running" in alice.run("true", "--allow-containers=gone").stderr
    with container("shared", "--network=host"):
        done = alice.run("echo ran", "--allow-containers=shared")
    assert (done.returncode, done.stdout) == (125, "") and "has no address of its own" in done.stderr
