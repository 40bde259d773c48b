"""Each real agent CLI with each provider that it is set up for, and the SDKs of the clouds, given only a key."""

import json
import os
from datetime import datetime
from urllib.parse import urlsplit

import pytest

from lab.models import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, ScriptedModel, Turn
from tests.caller import KEY
from tests.test_real_clients import AGENTS, python  # noqa: F401

pytestmark = pytest.mark.heavy

COMMANDS = {
    "claude": "claude -p work --dangerously-skip-permissions",
    "codex": "codex exec --skip-git-repo-check work",
    "copilot": "copilot -p work --allow-all",
    "gemini": "gemini -p work --yolo",
}
AZURE, OWN = "lab.openai.azure.com", "models.test"
OWN_KEY = {"COPILOT_PROVIDER_API_KEY": KEY, "COPILOT_PROVIDER_BASE_URL": f"https://{OWN}"}
# The value of --llm, the provider's host, and the caller's variables.
PROVIDERS = {
    "anthropic": ("anthropic", "api.anthropic.com", {"ANTHROPIC_API_KEY": KEY}),
    "openai": ("openai", "api.openai.com", {"OPENAI_API_KEY": KEY}),
    "copilot": ("copilot", "api.githubcopilot.com", {"COPILOT_GITHUB_TOKEN": KEY}),
    "gemini": ("gemini", "generativelanguage.googleapis.com", {"GEMINI_API_KEY": KEY}),
    "vertex": ("vertex", "aiplatform.googleapis.com", {"GOOGLE_API_KEY": KEY}),
    "vertex_oauth": (
        "vertex",
        "aiplatform.googleapis.com",
        {"GOOGLE_OAUTH_ACCESS_TOKEN": KEY, "GOOGLE_CLOUD_PROJECT": "lab"},
    ),
    "azure": ("azure", AZURE, {"AZURE_OPENAI_API_KEY": KEY, "AZURE_OPENAI_ENDPOINT": f"https://{AZURE}"}),
    "bedrock": (
        "bedrock",
        "bedrock-runtime.us-east-1.amazonaws.com",
        {"AWS_BEARER_TOKEN_BEDROCK": KEY, "AWS_REGION": "us-east-1"},
    ),
    "own_openai": ("copilot", OWN, OWN_KEY),
    "own_azure": ("copilot", OWN, OWN_KEY | {"COPILOT_PROVIDER_TYPE": "azure"}),
    "own_anthropic": ("copilot", OWN, OWN_KEY | {"COPILOT_PROVIDER_TYPE": "anthropic"}),
}
HOME_PAIRS = ["claude-anthropic", "codex-openai", "copilot-copilot", "gemini-gemini"]
OTHER_PAIRS = (
    "claude-bedrock claude-vertex_oauth claude-copilot codex-azure codex-copilot copilot-anthropic copilot-openai"
    " copilot-azure copilot-own_openai copilot-own_azure copilot-own_anthropic gemini-vertex"
).split()
# Claude asks Bedrock's control plane for the account's profiles, and does as well without.
LISTING = "GET /inference-profiles"
TASK = (Turn("Working.", "echo worked > proof"), Turn("All done."))

# Runs a command in the jail with a relay before the proxy, which notes each request as the client sent it.
TAP = """
import http.client, http.server, json, os, pathlib, re, subprocess, sys, threading
proxy = re.search(r"http://([\\d.:]+)/(anthropic|openai|copilot|gemini|vertex|azure|bedrock)", str(os.environ))[1]
class Tap(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with open("sent", "a") as sent:
            print(json.dumps([self.path, dict(self.headers), body.decode()]), file=sent)
        (onward := http.client.HTTPConnection(proxy)).request(self.command, self.path, body, dict(self.headers))
        self.send_response((reply := onward.getresponse()).status)
        self.send_header("Content-Type", reply.headers["Content-Type"])
        self.end_headers()
        self.wfile.write(reply.read())
    do_GET = do_HEAD = do_POST
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Tap)
threading.Thread(target=server.serve_forever, daemon=True).start()
divert = lambda text: text.replace(proxy, f"127.0.0.1:{server.server_port}")
for settings in pathlib.Path.home().glob(".codex/config.toml"):
    settings.write_text(divert(settings.read_text()))
sys.exit(subprocess.call(sys.argv[1:], env={name: divert(value) for name, value in os.environ.items()}))
"""
TAPPED = ("python3", "-c", TAP)
REPLACED_HEADERS = "accept-encoding api-key authorization connection host x-amz-date x-api-key x-goog-api-key".split()


@pytest.fixture
def run(root, internet):
    def run(provider, model, flags, command, **options):
        name, host, variables = PROVIDERS[provider]
        site = internet.site(host, model)
        environment = variables | {"PATH": f"{AGENTS}/.bin:{os.environ['PATH']}"}
        arguments = ("run", "--llm", name, "--mount", AGENTS, *flags, "--", *command)
        return site, root.sandboxd(*arguments, env=environment, **options)

    return run


def assert_all_metered_and_nothing_refused(caller, site):
    result, calls = caller.last_run(), len(site.respond.billed)
    llm, usage = result["llm"], result["llm"]["usage"]
    refusals = [each for each in llm["refusals"] if each["what"] != LISTING]
    assert (result["network"]["refusals"], refusals, llm["failures"], llm["removed_tools"]) == ([], [], [], [])
    assert (llm["estimated_calls"], llm["unpriced_models"]) == (0, [])
    each = (INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS)
    assert [usage["input"], usage["cache_read"], usage["output"]] == [calls * tokens for tokens in each]


def assert_passed_unchanged(caller, site):
    sent = [
        json.loads(line)
        for line in (caller.workspace / "sent").read_text().splitlines()
        if "/inference-profiles?" not in line
    ]
    for (target, headers, body), got in zip(sent, site.requests, strict=True):
        assert urlsplit(got.target).query == urlsplit(target).query
        if got.body != body.encode():
            assert json.loads(got.body) == json.loads(body) | {"stream_options": {"include_usage": True}}
            del headers["Content-Length"]
        changed = {name.lower() for name, value in headers.items() if got.headers[name] != value}
        assert not changed.difference(REPLACED_HEADERS)


@pytest.mark.parametrize(
    ("pair", "tap"),
    [pytest.param(pair, (), id=pair) for pair in HOME_PAIRS]
    + [pytest.param(pair, TAPPED, id=f"{pair}-tapped") for pair in HOME_PAIRS + OTHER_PAIRS],
)
def test_an_engine_completes_a_tool_call(root, run, pair, tap):
    engine, provider = pair.split("-")
    site, done = run(provider, ScriptedModel(KEY, *TASK), (), (*tap, *COMMANDS[engine].split()))
    assert done.returncode == 0 and "All done." in done.stdout, done.stdout + done.stderr
    assert (root.workspace / "proof").read_text() == "worked\n"
    assert_all_metered_and_nothing_refused(root, site)
    if tap:
        assert_passed_unchanged(root, site)


# The flag, and whether it leaves room for the first turn. That turn writes all it may, so it uses up any credits.
ENDINGS = {
    "turns": ("--max-turns", True),
    "credits": ("--max-ai-credits 5", True),
    "start": ("--max-ai-credits 0.0001", False),
}


@pytest.mark.parametrize(
    ("pair", "ending"),
    [(pair, ending) for pair in HOME_PAIRS for ending in ENDINGS]
    + [(pair, ending) for pair in OTHER_PAIRS for ending in ("turns", "credits")],
)
def test_an_engine_stops_soon_with_our_message_when_the_budget_ends(root, run, pair, ending):
    (engine, provider), (flag, has_room) = pair.split("-"), ENDINGS[ending]
    if ending == "turns":
        flag += " 2" if engine == "gemini" else " 1"  # Gemini first asks a small model which model to use
    model = ScriptedModel(KEY, *TASK)

    def respond(request):
        model.wants = 10**6 if ending == "credits" and b'"tools"' in request.body else OUTPUT_TOKENS
        return model(request)

    # With the agent's output apart from the closing summary, which has the message too.
    _, done = run(provider, respond, flag.split(), ("sh", "-c", f"{COMMANDS[engine]} 2>&1"))
    result = root.last_run()
    first_refusal = next(event for event in root.events("llm.refused") if event["status"] == 402)
    seconds = (datetime.fromisoformat(result["ended"]) - datetime.fromisoformat(first_refusal["time"])).total_seconds()
    assert done.returncode != 0 and f"sandboxd: the budget is used up: {flag}" in done.stdout, done.stdout + done.stderr
    assert seconds < 10
    assert (result["llm"]["exhausted"], result["network"]["refused"]) == (flag.split()[0].removeprefix("--"), 0)
    assert (root.workspace / "proof").exists() == has_room


GOOGLE_SDK = """
from google import genai
client, ask = genai.Client(), {"model": "gemini-2.5-flash", "contents": "hi"}
print(client.models.generate_content(**ask).text)
print("".join(chunk.text for chunk in client.models.generate_content_stream(**ask)))
"""
AZURE_SDK = """
import openai
client, messages = openai.AzureOpenAI(api_version="2025-04-01-preview"), [{"role": "user", "content": "hi"}]
print(client.chat.completions.create(model="gpt-5.4", messages=messages).choices[0].message.content)
chunks = client.chat.completions.create(model="gpt-5.4", messages=messages, stream=True)
print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
print(client.responses.create(model="gpt-5.4", input="hi").output_text)
"""
BEDROCK_SDK = """
import botocore.session, json
client = botocore.session.Session().create_client("bedrock-runtime")
model = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
ask = {"modelId": model, "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
print(client.converse(**ask)["output"]["message"]["content"][0]["text"])
print([*client.converse_stream(**ask)["stream"]][1]["contentBlockDelta"]["delta"]["text"])
body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
ask = {"modelId": model, "body": json.dumps(body), "contentType": "application/json"}
print(json.load(client.invoke_model(**ask)["body"])["content"][0]["text"])
print(json.loads([*client.invoke_model_with_response_stream(**ask)["body"]][2]["chunk"]["bytes"])["delta"]["text"])
"""
SDKS = {
    "gemini": GOOGLE_SDK,
    "vertex": GOOGLE_SDK,
    "vertex_oauth": GOOGLE_SDK,
    "azure": AZURE_SDK,
    "bedrock": BEDROCK_SDK,
}


@pytest.mark.parametrize("provider", SDKS)
def test_a_clouds_sdk_works_streamed_and_not(root, run, python, provider):  # noqa: F811
    (flags, program), code = python, SDKS[provider]
    site, done = run(provider, ScriptedModel(KEY), flags, (*TAPPED, program, "-"), input=code)
    assert done.stdout.split() == ["Hello."] * code.count("print("), done.stderr
    assert_all_metered_and_nothing_refused(root, site)
    assert_passed_unchanged(root, site)
