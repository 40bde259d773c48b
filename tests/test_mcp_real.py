"""The protocol's own reference server, clients and conformance suite, and each real agent, through the gateway."""

import json
import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import pytest

from lab.models import ScriptedModel, Turn
from lab.places import CHECKOUT
from tests.caller import KEY, eventually
from tests.test_engines import COMMANDS, run  # noqa: F401
from tests.test_real_clients import python  # noqa: F401
from tests.tools import TOKEN, drive, lab_server, policy_file

pytestmark = pytest.mark.heavy

MODULES = CHECKOUT / ".tools/mcp/node_modules"
EVERYTHING = f"{MODULES}/.bin/mcp-server-everything"
ON_STDIO = {"command": EVERYTHING, "mounts": [str(MODULES)]}
# The suite imports one function that Node 20 lacks, and uses it only to rank SDKs.
_STUB = "data:text/javascript,export * from 'node:fs'; export const globSync = null"
_HOOK = f'export const resolve = (name, from, next) => name == "fs" && from.parentURL.includes("/conformance/") ? {{url: "{_STUB}", shortCircuit: true}} : next(name, from)'
_REGISTER = f'import {{register}} from "node:module"; register("data:text/javascript," + encodeURIComponent({json.dumps(_HOOK)}))'


@contextmanager
def everything_on_a_port(transport):
    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", 3001)):
            return True
        return False

    quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen([EVERYTHING, transport], env=os.environ | {"PORT": "3001"}, **quiet) as server:
        try:
            eventually(is_listening)
            yield f"http://127.0.0.1:3001/{'sse' if transport == 'sse' else 'mcp'}"
        finally:
            server.kill()


def conformance(caller, url, server=None):
    """The checks that pass, with the suite in a jail if there is a server."""
    (caller.workspace / "hook.mjs").write_text(_REGISTER)
    command = f"node --import ./hook.mjs {MODULES}/.bin/conformance server --suite all --url {url} -o results"
    if server:
        caller.run(command, "--policy", policy_file(caller, {"mcp-servers": {"it": server}}), "--mount", MODULES)
    else:
        caller.on_host(f"{command} || true")
    passed = {
        (re.sub(r"^server-|-\d{4}-\d\d-\d\dT.*", "", path.parent.name), check["id"])
        for path in caller.workspace.glob("results/*/checks.json")
        for check in json.loads(path.read_text())
        if check["status"] == "SUCCESS"
    }
    shutil.rmtree(caller.workspace / "results")
    return passed


@pytest.mark.timeout(300)
def test_whatever_conforms_directly_conforms_through_the_gateway(root):
    gateway = "http://127.0.0.1:61004/mcp/it"
    with everything_on_a_port("streamableHttp") as url:
        direct = conformance(root, url)
        assert len(direct) >= 10
        assert direct - conformance(root, gateway, {"url": url}) == set()
    assert direct - conformance(root, gateway, ON_STDIO) == set()


def test_logs_progress_sampling_and_elicitation_conform(root):
    shutil.copy(CHECKOUT / "lab/mcp_talkback.mjs", root.workspace)
    server = {"command": "node", "args": ["mcp_talkback.mjs"], "mounts": [f"{MODULES}:{root.workspace}/node_modules"]}
    passed = {scenario for scenario, _ in conformance(root, "http://127.0.0.1:61004/mcp/it", server)}
    wanted = {f"tools-call-{each}" for each in ("with-logging", "with-progress", "sampling", "elicitation")}
    assert wanted | {"dns-rebinding-protection"} <= passed


def test_the_official_python_client(root, python):  # noqa: F811
    code = """
import anyio, json, os
from mcp import Client
async def main():
    url = json.load(open(os.environ["SANDBOXD_MCP_CONFIG"]))["mcpServers"]["everything"]["url"]
    async with Client(url) as client:
        steps = []
        async def note(progress, total, message): steps.append(progress)
        print("echo" in [tool.name for tool in (await client.list_tools()).tools])
        print((await client.call_tool("get-sum", {"a": 2, "b": 3})).content[0].text)
        await client.call_tool("trigger-long-running-operation", {"duration": 0.3, "steps": 3}, progress_callback=note)
        print(steps[:2], sorted((await client.call_tool("get-structured-content", {"location": "Chicago"})).structured_content))
        print([block.type for block in (await client.call_tool("get-tiny-image", {})).content])
        first = (await client.list_resources()).resources[0]
        print(bool((await client.read_resource(first.uri)).contents[0].text), len((await client.get_prompt("simple-prompt")).messages))
        print(json.loads((await client.call_tool("get-env", {})).content[0].text)["API_TOKEN"])
anyio.run(main)
"""
    flags, interpreter = python
    policy = policy_file(root, {"mcp-servers": {"everything": ON_STDIO | {"env": {"API_TOKEN": None}}}})
    said = root.output(f"{interpreter} -", "--policy", policy, *flags, input=code, env={"API_TOKEN": TOKEN})
    assert said.splitlines() == [
        *("True", "The sum of 2 and 3 is 5.", "[1.0, 2.0] ['conditions', 'humidity', 'temperature']"),
        *("['text', 'image', 'text']", "True 1", "[masked]"),
    ]


@pytest.mark.parametrize(
    "imports",
    [
        'import {Client, StreamableHTTPClientTransport} from "@modelcontextprotocol/client"',
        'import {Client} from "@modelcontextprotocol/sdk/client/index.js";'
        'import {StreamableHTTPClientTransport} from "@modelcontextprotocol/sdk/client/streamableHttp.js"',
    ],
    ids=["2", "1"],
)
def test_the_official_typescript_clients(root, imports):
    (root.workspace / "main.mjs").write_text(f"""{imports}
        import fs from "node:fs";
        const client = new Client({{name: "test", version: "1"}});
        const url = JSON.parse(fs.readFileSync(process.env.SANDBOXD_MCP_CONFIG)).mcpServers.everything.url;
        await client.connect(new StreamableHTTPClientTransport(new URL(url)));
        console.log((await client.listTools()).tools.map(tool => tool.name).join());
        console.log((await client.callTool({{name: "echo", arguments: {{message: "hi"}}}})).content[0].text);
        const large = await client.callTool({{name: "get-structured-content", arguments: {{location: "Chicago"}}}});
        console.log(Object.keys(JSON.parse(fs.readFileSync(JSON.parse(large.content[0].text).payloadPath))).join());
        await client.close();
    """)
    server = ON_STDIO | {"allowed": ["echo", "get-structured-content"]}
    policy = policy_file(root, {"mcp-servers": {"everything": server}, "tools": {"large-result": 100}})
    said = root.output("node main.mjs", "--policy", policy, "--mount", f"{MODULES}:{root.workspace}/node_modules")
    assert said == "echo,get-structured-content\nEcho: hi\ncontent,structuredContent\n"


@pytest.mark.parametrize(("transport", "keys"), [("sse", {"type": "sse"}), ("sse", {}), ("streamableHttp", {})])
def test_the_reference_server_at_a_url(alice, transport, keys):
    with everything_on_a_port(transport) as url:
        code = "it = Client('it'); show(*(it.text('echo', message=str(n)) for n in range(2)))"
        assert drive(alice, {"mcp-servers": {"it": {"url": url, **keys}}}, code) == ["Echo: 0", "Echo: 1"]


@pytest.mark.parametrize(
    ("engine", "provider"), [("claude", "anthropic"), ("codex", "openai"), ("copilot", "copilot"), ("gemini", "gemini")]
)
def test_each_agent_finds_the_servers_unasked_and_calls_a_tool(root, run, engine, provider):  # noqa: F811
    # Claude Code names a tool to its model, and describes it only when asked.
    search = [Turn("Looking.", tool=("ToolSearch", {"query": "shout"}))] * (engine == "claude")
    model = ScriptedModel(KEY, *search, Turn("Calling.", tool=("shout", {"words": "from the tool"})), Turn("All done."))
    script = {
        "description": "Shouts.",
        "inputs": {"words": {}, "more": {"type": "array"}},
        "run": 'echo "${INPUT_WORDS^^}"',
    }
    policy = policy_file(root, {"mcp-scripts": {"shout": script}, "mcp-servers": {"lab": lab_server(root)}})
    # Only Copilot has no setting by which a tool is approved ahead.
    command = [word for word in COMMANDS[engine].split() if word not in ("--dangerously-skip-permissions", "--yolo")]
    site, done = run(provider, model, ["--policy", policy], command)

    assert done.returncode == 0 and "All done." in done.stdout, done.stdout + done.stderr
    assert b"FROM THE TOOL" in site.requests[-1].body, site.requests[-1].body[-3000:]
    assert [(each["tool"], each["verdict"]) for each in root.events("mcp.call") if each["server"] == "mcpscripts"] == [
        ("shout", "answered")
    ]
    assert root.last_run()["llm"]["removed_tools"] == []
