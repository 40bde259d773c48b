"""What keeps an enclave and the main agent apart at a provider whose key they share."""

# ruff: noqa: F811
import asyncio
import http.client
import json
import socket
import ssl
import threading
from contextlib import AsyncExitStack, ExitStack, closing

import pytest

from lab.internet import Reply
from lab.models import ScriptedModel, json_reply, server_sent_event
from proxy.llm.policy import Budgets, ProxyPolicy, Upstream
from proxy.llm.salting import Salt
from proxy.llm.server import serving
from tests.caller import KEY
from tests.test_engines import COMMANDS, HOME_PAIRS, TASK, run  # noqa: F401

KEYS = {
    "anthropic": "ANTHROPIC_API_KEY",
    "openai": "OPENAI_API_KEY",
    "copilot": "COPILOT_GITHUB_TOKEN",
    "gemini": "GEMINI_API_KEY",
    "bedrock": "AWS_BEARER_TOKEN_BEDROCK",
}
MESSAGES, CHAT, RESPONSES = "/anthropic/v1/messages", "/openai/v1/chat/completions", "/openai/v1/responses"
GOOGLE = "/gemini/v1beta/models/gemini-2.5-pro"
GEMINI, CONVERSE, INVOKE = f"{GOOGLE}:generateContent", "/bedrock/model/m/converse", "/bedrock/model/m/invoke"
SALT, CHOSEN = "made-up", "CHOSEN"
WORD = Salt(SALT).word
TEXT, TOOL, SAID = {"text": CHOSEN}, {"name": CHOSEN}, [{"role": "user", "content": CHOSEN}]


class Proxy:
    """In this process, before a stand-in at `site`."""

    def __init__(self, site, address, events):
        self.site, self._address, self.events = site, address, events

    def post(self, path, body, headers=None):
        with closing(http.client.HTTPConnection(*self._address, timeout=30)) as connection:
            connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
            reply = connection.getresponse()
            return Reply(reply.read(), reply.status, {name.lower(): value for name, value in reply.getheaders()})

    def sends(self, path, body):
        assert (reply := self.post(path, body)).status == 200, reply
        return json.loads(self.site.requests[-1].body)


@pytest.fixture
def proxy(internet):
    site, loop = internet.site("shared.test", lambda request: json_reply({})), asyncio.new_event_loop()
    upstreams = [Upstream(name, name, "http://shared.test", {key: KEY}) for name, key in KEYS.items()]
    proxies, thread = AsyncExitStack(), threading.Thread(target=loop.run_forever)

    def wait_for(work):
        asyncio.run_coroutine_threadsafe(work, loop).result(30)

    def start(**settings):
        listener, events = socket.create_server(("127.0.0.1", 0)), []
        served = serving(listener, ProxyPolicy(upstreams, **settings), ssl.create_default_context(), events.append)
        wait_for(proxies.enter_async_context(served))
        return Proxy(site, listener.getsockname(), events)

    with ExitStack() as undo:
        thread.start()
        undo.callback(loop.close)
        undo.callback(thread.join)
        undo.callback(loop.call_soon_threadsafe, loop.stop)
        undo.callback(lambda: wait_for(proxies.aclose()))
        yield start


def assert_salted(body):
    """In whichever order a provider takes the tools and the text, each starts with the salt."""
    body = body.get("generateContentRequest", body)
    names = "system instructions systemInstruction system_instruction messages input contents".split()
    text = next(body[name] for name in names if body.get(name))
    while not isinstance(text, str):
        text = text[0] if isinstance(text, list) else text.get("text") or text.get("content") or text["parts"]
    assert text.startswith(WORD)
    if tools := body.get("tools") or body.get("toolConfig", {}).get("tools"):
        assert json.dumps(tools).partition('"name": "')[2].startswith(WORD)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"messages": SAID}),
        (MESSAGES, {"system": CHOSEN, "tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}),
        (f"{MESSAGES}/count_tokens", {"system": [TEXT], "messages": SAID}),
        (INVOKE, {"anthropic_version": "1", "system": [TEXT], "tools": [TOOL]}),
        (CONVERSE, {"system": [TEXT], "toolConfig": {"tools": [{"toolSpec": TOOL}]}}),
        (CHAT, {"messages": SAID, "tools": [{"type": "function", "function": TOOL}]}),
        (CHAT, {"messages": [{"role": "system", "content": CHOSEN}]}),
        (CHAT, {"messages": [{"role": "system", "content": [TEXT]}]}),
        (CHAT, {"messages": [{"role": "developer", "content": CHOSEN}]}),
        (RESPONSES, {"input": CHOSEN}),
        (RESPONSES, {"instructions": CHOSEN, "input": SAID, "tools": [TOOL | {"type": "custom"}]}),
        (f"{RESPONSES}/compact", {"input": SAID}),
        (f"{RESPONSES}/input_tokens", {"input": SAID}),
        (GEMINI, {"contents": {"parts": TEXT}, "tools": {"function_declarations": TOOL}}),
        (GEMINI, {"system_instruction": {"parts": TEXT}}),
        (GEMINI, {"systemInstruction": {"parts": [TEXT]}, "tools": [{"functionDeclarations": [TOOL]}]}),
        (f"{GOOGLE}:countTokens", {"generateContentRequest": {"contents": [{"parts": [TEXT]}]}}),
    ],
)
def test_the_salt_starts_every_prompt(proxy, path, body):
    assert proxy().sends(path, body) == body
    sent = (salted := proxy(salt=SALT)).sends(path, body)
    assert_salted(sent)
    assert str(sent).count(CHOSEN) == str(body).count(CHOSEN)
    assert salted.sends(path, body) == sent  # so the enclave's own turns share a prefix
    assert WORD not in str(proxy(salt="another").sends(path, body))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"thread": {"previous_message_id": "m"}}),
        (CONVERSE, {"additionalModelRequestFields": {"system": CHOSEN}}),
        (CHAT, {"store": True}),
        (CHAT, {"functions": [TOOL]}),
        ("/openai/v1/completions", {"prompt": [1, 2]}),
        ("/openai/v1/embeddings", {"input": CHOSEN}),
        (RESPONSES, {"conversation": "c"}),
        (RESPONSES, {"previous_response_id": "r"}),
        (RESPONSES, {"background": True}),
        (RESPONSES, {"instructions": SAID}),
        (GEMINI, {"cachedContent": "c"}),
        (GEMINI, {"cached_content": "c"}),
        (f"{GOOGLE}:embedContent", {"content": {"parts": [TEXT]}}),
    ],
)
def test_what_cannot_be_salted_is_refused(proxy, path, body):
    salted = proxy(salt=SALT)
    assert salted.post(path, body).status in (400, 403) and salted.site.requests == []
    assert proxy().sends(path, body) == body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"metadata": {"user_id": CHOSEN}, "tools": [{"type": "web_fetch_1", "name": CHOSEN}]}),
        (MESSAGES, {"system": [{"text": f"x-anthropic-billing-header: {CHOSEN}"}]}),
        (CHAT, {"metadata": TEXT, "user": CHOSEN, "chat_template": CHOSEN, "prompt_cache_key": CHOSEN}),
        (CHAT, {"messages": [{"role": "system", "name": CHOSEN, "content": "Hello"}]}),
        (RESPONSES, {"Instructions": CHOSEN, "client_metadata": TEXT, "prompt_cache_key": CHOSEN}),
        (CONVERSE, {"requestMetadata": TEXT}),
        (GEMINI, {"labels": TEXT}),
    ],
)
def test_nothing_else_of_the_enclaves_choosing_reaches_the_provider(proxy, path, body):
    for salt in (None, SALT):
        (made := proxy(salt=salt, provider_tools=["web-fetch"])).post(path, body, {"Session-Id": CHOSEN})
        got = made.site.requests[-1]
        assert (CHOSEN in got.body.decode(), CHOSEN in str(got.headers)) == (not salt, not salt)


def test_a_response_is_not_stored(proxy):
    assert proxy(salt=SALT).sends(RESPONSES, {})["store"] is False


SCHEMA = {"type": "json_schema", "schema": {"title": CHOSEN}}
STRICT = {"name": "tool", "strict": True}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"output_config": {"format": SCHEMA}, "tools": [STRICT]}),
        (CONVERSE, {"outputConfig": {"textFormat": SCHEMA}, "toolConfig": {"tools": [{"toolSpec": STRICT}]}}),
        (CHAT, {"response_format": SCHEMA, "tools": [{"type": "function", "function": STRICT}]}),
        (RESPONSES, {"text": {"format": SCHEMA}, "input": [{"tools": [{"type": "namespace", "tools": [STRICT]}]}]}),
        (GEMINI, {"generationConfig": {"response_json_schema": SCHEMA}}),
    ],
)
def test_a_schema_is_asked_for_in_words_after_the_salt(proxy, path, body):
    sent = json.dumps(proxy(salt=SALT).sends(path, body))
    assert sent.count(CHOSEN) == 1 and rf"\"{CHOSEN}\"" in sent and '"strict": true' not in sent


@pytest.mark.heavy
@pytest.mark.parametrize("pair", [*HOME_PAIRS, "copilot-openai", "copilot-anthropic", "claude-bedrock"])
def test_a_real_agent_works_with_a_salt(proxy, run, root, pair):
    """The run's own provider passes each request to the salted proxy."""
    agent, provider = pair.split("-")
    salted = proxy(salt=SALT, hides_key_usage=True, budgets=Budgets(tokens=4000))
    salted.site.respond = ScriptedModel(KEY, *TASK)

    def relay(request):
        reply = salted.post(f"/{provider}{request.target}", request.body, dict(request.headers))
        return Reply(reply.body, reply.status, {"Content-Type": reply.headers["content-type"]})

    site, done = run(provider, relay, [], COMMANDS[agent].split())
    assert (root.workspace / "proof").read_text() == "worked\n" and "All done." in done.stdout
    assert len(salted.site.requests) == len([each for each in site.requests if each.body]) > 1
    for request in salted.site.requests:
        assert_salted(json.loads(request.body))


USED = "31337"
TELLING = ("anthropic-ratelimit-tokens-remaining", "x-ratelimit-remaining-tokens", "x-quota-snapshot-chat", "x-new")
SNAPSHOT = {"copilot_quota_snapshots": {"chat": USED}, "usage": {"input_tokens": 5}}
LIMITED = {"error": {"code": "rate_limit_exceeded", "message": f"Used {USED}"}}


def in_pieces(*events):
    stream = b"".join(map(server_sent_event, events))
    return [stream[at : at + 7] for at in range(0, len(stream), 7)]


@pytest.mark.parametrize(
    ("status", "body", "kept"),
    [
        (200, json.dumps(SNAPSHOT, indent=1).encode(), '"input_tokens":5'),
        (200, in_pieces({"delta": "Hello"}, SNAPSHOT, "[DONE]"), '"input_tokens":5}}\n\ndata: [DONE]\n\n'),
        (200, in_pieces({"type": "response.failed", "response": LIMITED}), "rate_limit_exceeded"),
        (429, json.dumps(LIMITED).encode(), "rate_limit_exceeded"),
    ],
    ids=["whole", "streamed", "limited in a stream", "limited"],
)
def test_the_keys_usage_is_hidden(proxy, status, body, kept):
    plain, hiding = proxy(), proxy(hides_key_usage=True)
    plain.site.respond = lambda request: Reply(body, status, dict.fromkeys(TELLING, USED) | {"Retry-After": "7"})
    assert str(plain.post("/copilot/responses", {})).count(USED) == len(TELLING) + 1
    reply = hiding.post("/copilot/responses", {})
    assert USED not in f"{reply} {hiding.events}" and kept in reply.body.decode()
    assert (reply.status, reply.headers["retry-after"]) == (status, "7")


@pytest.mark.parametrize(
    ("path", "body", "changed"),
    [
        (MESSAGES, {"max_tokens": 9000}, {"max_tokens": 2000}),
        (MESSAGES, {"max_tokens": 50}, {}),
        (f"{MESSAGES}/count_tokens", {}, {}),
        (CHAT, {"max_tokens": 1500, "n": 4}, {"max_tokens": 500}),
        (RESPONSES, {}, {"max_output_tokens": 2000}),
        (CONVERSE, {}, {"inferenceConfig": {"maxTokens": 2000}}),
        (GEMINI, {}, {"generationConfig": {"maxOutputTokens": 2000}}),
    ],
)
def test_a_calls_output_is_held_to_the_tokens_left(proxy, path, body, changed):
    assert proxy(budgets=Budgets(tokens=2000)).sends(path, body) == body | changed


def test_a_call_that_takes_no_cap_is_refused(proxy):
    assert proxy().post(f"{RESPONSES}/compact", {}).status == 200
    assert proxy(budgets=Budgets(tokens=2000)).post(f"{RESPONSES}/compact", {}).status == 400
