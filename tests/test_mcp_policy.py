"""The keys for tools: their mistakes, their secrets, and what may flow from private to public."""

import re

import pytest

from sandboxd.errors import Refusal
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.file import read_policy
from sandboxd.policy.model import Policy, convert
from sandboxd.policy.toolbox import Toolbox
from tests.test_metrics import watched  # noqa: F401
from tests.tools import TOKEN, drive, lab_server, refusal
from tests.watched import get


@pytest.fixture
def toolbox(tmp_path):
    def read(text, **environment):
        (path := tmp_path / "p.yaml").write_bytes(text.encode())
        return Toolbox(convert(read_policy(str(path)), Policy), environment, Canaries(), False)

    return read


def server(*lines):
    return "mcp-servers:\n  one:\n" + "".join(f"    {line}\n" for line in lines)


def script(*lines):
    return "mcp-scripts:\n  one:\n    description: d\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (server("command: x", "alowed: [a]"), "p.yaml:4: mcp-servers.one.alowed: unknown key; the nearest is allowed"),
        (server("command: x", "url: https://a.test"), "p.yaml:2: mcp-servers.one: give exactly one of"),
        (server("url: https://a.test", "env: {A: b}"), "env is only for a command or a container, not a url"),
        (server("url: https://a.test", "network: {allowed: a.test}"), "it can have no network rules"),
        (server("url: https://me:pw@a.test"), "a password goes in `headers`"),
        (server("url: https://a.test", "headers: {Host: b}"), "none that frames"),
        (server("url: https://a.test", 'headers: {A: "b\\nC: d"}'), "one line of plain characters"),
        (
            server("command: x", "type: websocket"),
            "p.yaml:4: mcp-servers.one.type: invalid enum value 'websocket'; choose from stdio",
        ),
        (server("command: x", "env: {PYTHON: 3.10}"), "p.yaml:4: mcp-servers.one.env.PYTHON: put the value in quotes"),
        (server("command: x", "env: {A: '${UNSET}'}"), "mcp-servers.one: A: UNSET is not set"),
        (server("command: x", "env: {A: '${SHORT_TOKEN}'}"), "too few to mask"),
        (server("command: x", "env: {A: '${{ a || b }}'}"), "an expression cannot be worked out here"),
        (server("command: x", "network: {upstream-proxy: 'http://p.test'}"), "leaves by the run's proxy"),
        (server("container: x", "network: {allow-urls: 'https://a.test/*'}"), "cannot be enforced in a container"),
        (server("container: ours/../theirs"), "expected an image such as"),
        (server("container: ours/tool", "version: 1/../../theirs"), "expected an image such as"),
        ("mcp-servers:\n  ../x: {command: x}", "p.yaml:2: mcp-servers.../x: a server's name is"),
        ("mcp-servers:\n  github: {command: x}", "or use tools.github"),
        (script("run: a", "py: b"), "give exactly one of run, py, script and go"),
        (script("run: echo ${{ inputs.tag }}"), "would become its text"),
        (script("run: a", "dependencies: [x==1]"), "dependencies are not installed"),
        (
            script("run: a", "inputs:", "  n: {type: number, default: many}"),
            "p.yaml:6: mcp-scripts.one.inputs.n: 'many' is not of the type number",
        ),
        (script("run: a", "inputs: {a-b: {}, A_B: {}}"), "would share a variable"),
        (script("run: a") + "tools: {cli-proxy: [two]}", "this run has no server 'two'; it has mcpscripts"),
        ("tools: {bash: true}", "tools.bash: unknown key"),
        ("tools: {github: }", "tools.github: it needs a token"),
        ("mcp-servers: &a {b: *a}", "mcp-servers.b"),
    ],
    ids=lambda value: value[-40:] if "\n" not in value else "",
)
def test_a_mistake_is_named_with_its_place(toolbox, text, said):
    with pytest.raises(Refusal, match=re.escape(said)):
        toolbox(text, SHORT_TOKEN="abc")


def test_settings_are_filled_from_the_callers_variables_and_secrets_told_from_the_rest(toolbox):
    text = server(
        "command: x",
        "args: [--port, 80, '${{ github.repository }}', '$${KEPT}', '${OWN}', --api-key, literal-key-1]",
        "env: {OWN: plain-setting, ODD: '${ODD_NAME}', DB: , DEBUG: true}",
    )
    found = toolbox(
        text, GITHUB_REPOSITORY="acme/application", ODD_NAME=f"{TOKEN}\n", DB="postgres://me:pass%40word1@db/x"
    )
    job = found.jobs["mcp-servers.one"]
    assert job.command[:6] == ["x", "--port", "80", "acme/application", "${KEPT}", "plain-setting"]
    assert (job.env["ODD"], job.env["DEBUG"]) == (TOKEN, "true")
    assert {*found.secrets} == {TOKEN, "literal-key-1", "postgres://me:pass%40word1@db/x", "pass%40word1", "pass@word1"}


@pytest.mark.parametrize(
    ("text", "secrets"),
    [
        (server("command: x", "args: [--api-key=literal-key-1]"), {"literal-key-1"}),
        (server("command: x", "env: {DB: 'postgres://me:password1@${GITHUB_JOB}/x'}"), {"password1"}),
        (script(f"run: token=$(cat file); curl -u ghp_{'a1' * 18}"), {f"ghp_{'a1' * 18}"}),
        (server("command: x", "env: {A: '${ODD}'}") + "env: {ODD: dummy}", {TOKEN}),
        (server("command: x", "env: {A: '${ODD}'}") + "env: [ODD]", set()),
        (server("command: x", "args: ['${ROOT}', --key-file=/etc/some/key]"), set()),
        (server("command: x", "args: ['${SLASHED}']"), {"/k3Jd9sLq0Zx8Vb2Nm5Hg7Tr4Ew1"}),
    ],
)
def test_what_is_a_secret(toolbox, text, secrets):
    callers = {"GITHUB_JOB": "job", "ODD": TOKEN, "ROOT": "/home/me/project", "SLASHED": "/k3Jd9sLq0Zx8Vb2Nm5Hg7Tr4Ew1"}
    found = {*toolbox(text, **callers).secrets}
    assert found >= secrets and bool(found) == bool(secrets)


def test_a_file_saved_on_windows_gives_the_same_tools(toolbox):
    text = script("run: |", "  echo one", "", "  echo two") + server("command: x", "allowed: a")
    clean, windows = toolbox(text), toolbox("\ufeff" + text.replace("\n", "\r\n"))
    assert (windows.servers, windows.jobs) == (clean.servers, clean.jobs)
    assert clean.servers[1].scripts[0].source == "echo one\n\necho two\n"


def test_a_private_server_and_a_public_one_need_the_policys_word(alice):
    private, online = lab_server(alice, visibility="private"), lab_server(alice, network={"allowed": ["a.test"]})
    code = "show(Client('inside').text('echo', message='hi'))"
    for sink in (online, lab_server(alice, visibility="public"), {"url": "https://a.test"}):
        said = refusal(alice, {"mcp-servers": {"inside": private, "outside": sink}})
        assert "the server inside is private, and this run can write to mcp-servers.outside" in said
        assert "enclave" in said and "private-to-public-flows: [inside]" in said
    for policy in (
        {"mcp-servers": {"inside": private, "outside": lab_server(alice)}},
        {"mcp-servers": {"inside": private, "outside": online | {"visibility": "private"}}},
        {"mcp-servers": {"inside": private, "outside": online}, "private-to-public-flows": ["inside"]},
        {"mcp-servers": {"inside": private, "outside": online}, "private-to-public-flows": "allow"},
    ):
        assert drive(alice, policy, code) == ["hi"]


def test_metrics_name_a_servers_tools_but_not_what_the_agent_makes_up(root, watched):  # noqa: F811
    code = "lab = Client('lab'); [lab.text(name) for name in ('echo', 'echo', 'sh', 'made-up')]"
    drive(root, {"mcp-servers": {"lab": lab_server(root, allowed=["echo", "made-*"])}}, code)
    metrics = get(watched.address, "/metrics")[1]
    for line in (
        'mcp_calls_total{server="lab",tool="echo",verdict="answered"} 2.0',
        'mcp_calls_total{server="lab",tool="other",verdict="denied"} 1.0',
        'mcp_calls_total{server="lab",tool="other",verdict="error"} 1.0',
        'mcp_bytes_total{part="arguments"} 8.0',
        "mcp_call_duration_seconds_count 4.0",
        'mcp_server_changes_total{state="started"} 1.0',
    ):
        assert f"sandboxd_{line}\n" in metrics
    assert "made-up" not in metrics
