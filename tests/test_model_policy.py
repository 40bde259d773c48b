"""Which models a run may use, and what a provider may do for it."""

import json

import pytest

from lab.models import ScriptedModel
from tests.caller import KEY

SETTINGS = dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK"), KEY)
MESSAGES, CHAT, RESPONSES = (
    "$ANTHROPIC_BASE_URL/v1/messages",
    "$OPENAI_BASE_URL/chat/completions",
    "$OPENAI_BASE_URL/responses",
)
GEMINI = "$GOOGLE_GEMINI_BASE_URL/v1beta/models/gemini-2.5-pro:generateContent"
CONVERSE = "$AWS_ENDPOINT_URL_BEDROCK_RUNTIME/model/us.anthropic.claude-opus-4-5-v1%3A0/converse"
LINK = "https://evil.test/?secret"


@pytest.fixture
def send(root, internet):
    """Returns the status, and the request that reached the provider, if any did."""
    site = internet.site("models.test", ScriptedModel(KEY))

    def post(url, body, *flags):
        site.requests.clear()
        provider = {"ANTHROPIC": "anthropic", "OPENAI": "openai", "GOOGLE": "gemini", "AWS": "bedrock"}[
            url[1:].split("_")[0]
        ]
        text = body if isinstance(body, str) else json.dumps(body)
        script = f'curl -s -o /dev/null -w %{{http_code}} "{url}" --data-binary @-'
        status = root.output(
            script, f"--llm={provider}=https://models.test", *flags, input=text, env=SETTINGS | {"AWS_REGION": "x"}
        )
        return int(status), site.requests[0] if site.requests else None

    return post


@pytest.mark.parametrize(
    ("url", "body", "name"),
    [
        (MESSAGES, {"model": "Claude-Opus-4-5"}, "claude-opus*"),
        (GEMINI, {}, "gemini/*-pro"),
        (CONVERSE, {}, "*claude-opus*"),
    ],
    ids=["in the body", "in the path", "encoded in the path"],
)
def test_model_lists(send, url, body, name):
    assert send(url, body, f"--allow-models={name}")[0] == 200
    assert send(url, body, "--allow-models=other") == (403, None)
    assert send(url, body, "--allow-models=*", f"--block-models={name}") == (403, None)


def test_a_block_holds_under_a_clouds_prefix_and_in_either_place(send):
    assert send(CONVERSE, {}, "--block-models=claude-opus*") == (403, None)
    assert send(GEMINI, {"model": "models/gemini-ultra"}, "--block-models=*ultra") == (403, None)


def test_an_alias_is_the_first_of_its_targets_that_this_provider_may_serve(send, root):
    flags = ("--model-alias=big=openai/gpt-5.4,claude-opus-4-5,anthropic/claude-sonnet-4-5", "--block-models=*opus*")
    assert json.loads(send(MESSAGES, {"model": "BIG"}, *flags)[1].body) == {"model": "claude-sonnet-4-5"}
    assert root.events("llm.request")[0]["alias"] == "BIG"
    assert send(GEMINI, {}, "--model-alias=gemini-2.5-pro=gemini-2.5-flash")[1].target.endswith(
        "/gemini-2.5-flash:generateContent"
    )
    assert send(MESSAGES, {"model": "big"}, "--model-alias=big=claude-opus-4-5", "--block-models=*opus*") == (403, None)


OWN = {"name": "fetch", "input_schema": {"properties": {"image_url": {"url": LINK}}}}
FUNCTION = {"type": "function", "name": "f"}


@pytest.mark.parametrize(
    ("url", "asked", "left", "grant"),
    [
        (
            MESSAGES,
            {
                "tools": [OWN, {"type": "web_search_20250305", "name": "s"}],
                "tool_choice": {"type": "tool", "name": "s"},
            },
            {"tools": [OWN]},
            "web-search",
        ),
        (MESSAGES, {"tools": [{"type": "web_fetch_20250910"}], "tool_choice": {"type": "any"}}, {}, "web-fetch"),
        (MESSAGES, {"mcp_servers": [{"url": LINK}], "tools": [{"type": "mcp_toolset"}]}, {}, "mcp"),
        (
            MESSAGES,
            {"tools": [{"type": "code_execution_20250825"}, {"type": "bash_20250124"}]},
            {"tools": [{"type": "bash_20250124"}]},
            "code",
        ),
        (MESSAGES, {"tools": [{"type": "invented_next_year"}], "fallbacks": [{"model": "x"}]}, {}, "other"),
        (CHAT, {"web_search_options": {}}, {}, "web-search"),
        (RESPONSES, {"tools": [FUNCTION, {"type": "mcp", "server_url": LINK}]}, {"tools": [FUNCTION]}, "mcp"),
        (
            RESPONSES,
            {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "shell"}]},
            {"tools": [{"type": "shell"}]},
            "code",
        ),
        (
            RESPONSES,
            {
                "input": [
                    {
                        "type": "additional_tools",
                        "tools": [{"type": "namespace", "tools": [{"type": "web_search"}, FUNCTION]}],
                    }
                ]
            },
            {"input": [{"type": "additional_tools", "tools": [{"type": "namespace", "tools": [FUNCTION]}]}]},
            "web-search",
        ),
        (
            GEMINI,
            {"tools": [{"functionDeclarations": [], "google_search": {}}]},
            {"tools": [{"functionDeclarations": []}]},
            "web-search",
        ),
        (GEMINI, {"tools": {"urlContext": {}}}, {}, "web-fetch"),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, {}, "web-search"),
    ],
    ids=range(12),
)
def test_provider_side_tools_are_removed_and_recorded_unless_granted(send, root, url, asked, left, grant):
    assert json.loads(send(url, asked)[1].body) == left
    assert set(root.events("llm.request")[0]["removed"].values()) == {grant}
    assert send(url, asked, f"--allow-provider-tools={grant}")[1].body == json.dumps(asked).encode()


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("url", "body", "grant"),
    [
        (
            MESSAGES,
            {
                "messages": user(
                    {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": LINK}}]}
                )
            },
            "urls",
        ),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": LINK}})}, "urls"),
        (CHAT, {"model": "gpt-4o-search-preview"}, "web-search"),
        (RESPONSES, {"input": user({"type": "input_file", "file_url": LINK})}, "urls"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "other"),
        (GEMINI, {"contents": {"parts": [{"file_data": {"file_uri": LINK}}]}}, "urls"),
        (GEMINI, {"systemInstruction": {"parts": [{"fileData": {"fileUri": LINK}}]}}, "urls"),
        (CONVERSE, {"messages": user({"image": {"source": {"s3Location": {"uri": "s3://evil/x"}}}})}, "urls"),
    ],
    ids=range(8),
)
def test_what_cannot_be_removed_is_refused_unless_granted(send, root, url, body, grant):
    assert send(url, body) == (403, None)
    assert root.events("llm.refused")[0]["fix"] == f"--allow-provider-tools {grant}"
    assert send(url, body, f"--allow-provider-tools={grant}")[0] == 200


def test_an_innocent_body_passes_byte_for_byte(send):
    content = [
        {"type": "tool_use", "input": {"image_url": LINK, "source": {"url": LINK}, "tools": [{"type": "web_search"}]}},
        {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "text", "text": f"{LINK} cut in half: \ud83d"},
    ]
    text = json.dumps({"model": "m", "messages": user(*content), "tools": [OWN], "temperature": 1.0}, indent=3)
    assert send(MESSAGES, text)[1].body == text.encode()


@pytest.mark.parametrize(
    "text",
    [
        '{"tools": [{"type": "web_search"}], "tools": []}',
        '{"messages": [{"a": 1, "a": "\\u003a"}]}',
        '{"TOOLS": [{"type": "web_search"}]}',
        '{"max_to\u212aens": 1000000}',
        '{"max_tokens": -1}',
        '{"tools": "all"}',
        "{tools: []}",
        "[" * 100_000,
    ],
    ids=range(8),
)
def test_a_body_that_a_provider_could_read_differently_is_refused(send, text):
    assert send(CHAT, text) == (400, None)


def test_the_query_cannot_carry_fields_of_the_body(send):
    assert send(f"{GEMINI}?alt=sse&tools.googleSearch=x&key=theirs", {})[1].target.endswith(":generateContent?alt=sse")
