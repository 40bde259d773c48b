"""What the proxy makes of a request, in each dialect, before anything is sent."""

import asyncio
import json
import re

import pytest

from proxy.llm.budget import Budget, Need
from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.base import Report
from proxy.llm.dialects.bedrock import CONVERSE, INVOKE
from proxy.llm.dialects.google import GENERATE_CONTENT
from proxy.llm.dialects.openai import CHAT, COMPACTION, EMBEDDINGS, RESPONSES
from proxy.llm.models import Models
from proxy.llm.money import NANO
from proxy.llm.policy import Budgets, ModelRules
from proxy.llm.question import ACCEPTED_LIMIT, LONGEST_ANSWER, Question
from proxy.llm.rates import RateLimits
from proxy.llm.refusal import Refused

LINK = "https://evil.test/?secret"
PICTURE = {"type": "image_url", "image_url": LINK}
WINDOW = 10**6


def ask(dialect, body, granted=(), blocked=()):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Question("p", re.match(".*", "POST /"), raw, dialect, Models(ModelRules(blocked=list(blocked)), []), granted)


def nested(depth):
    return {"type": "namespace", "tools": [nested(depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("dialect", "body", "status"),
    [
        (MESSAGES, {"messages": [{"content": [{"tool": {"type": "web_fetch_20250910"}}]}]}, 403),
        (MESSAGES, {"prefill": [{"source": {"url": LINK}}]}, 403),
        (MESSAGES, {"model": "x/y:online"}, 403),
        (CHAT, {"messages": [{"content": [{"document_url": LINK}]}]}, 403),
        (CHAT, {"messages": [{"content": [{"file": {"file_id": LINK}}]}]}, 403),
        (RESPONSES, {"instructions": [PICTURE]}, 403),
        (EMBEDDINGS, {"input": [PICTURE]}, 403),
        (INVOKE, {"prompt": "x"}, 403),
        (CONVERSE, {"additionalModelRequestFields": {"inferenceConfig": {"max_new_tokens": 9}}}, 403),
        (GENERATE_CONTENT, {"generationConfig": {}, "generation_config": {}}, 400),
        (RESPONSES, {"tools": [nested(20)]}, 400),
        (CHAT, {"model": "a\nb"}, 400),
        (CHAT, b'{"a": [' + b"[]," * 1_000_001 + b"[]]}", 400),
    ],
    ids=range(13),
)
def test_refusals(dialect, body, status):
    with pytest.raises(Refused) as refusal:
        ask(dialect, body)
    assert refusal.value.status == status


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (CHAT, {"tools": [{"googleSearch": {}}], "plugins": [{"id": "web"}], "data_sources": [{}], "api_base": LINK}),
        (MESSAGES, {"container": "c", "plugins": [{"id": "web"}]}),
    ],
)
def test_gateways_switches_are_removed(dialect, body):
    assert ask(dialect, body).body() == b"{}"


def test_what_only_looks_like_one_is_not():
    assert not ask(CHAT, {"model": "nousresearch/hermes-3", "tools": [{"function": {}}]}).vetting.removed
    assert not ask(CONVERSE, {"additionalModelRequestFields": {"inferenceConfig": {"topK": 20}}}).vetting.removed


def test_a_model_that_a_granted_tool_would_call_meets_the_lists():
    body = {"tools": [{"type": "advisor_20260301", "model": "claude-opus-4-5"}]}
    assert ask(MESSAGES, body, ["other"]).vetting.is_open_ended
    with pytest.raises(Refused):
        ask(MESSAGES, body, ["other"], ["*opus*"])


@pytest.mark.parametrize(
    ("dialect", "body", "most"),
    [
        (CHAT, {"max_tokens": 10, "best_of": 3, "prompt": ["a", "b"]}, 60),
        (CHAT, {"model": "gpt-5.4", "messages": [], "max_completion_tokens": 10}, 10),
        (CHAT, {"model": "llama", "messages": [], "max_completion_tokens": 10}, LONGEST_ANSWER),
        (RESPONSES, {"model": "gpt-5-pro"}, 272_000),
        (GENERATE_CONTENT, {"generationConfig": {"maxOutputTokens": 10, "candidate_count": 4}}, 40),
        (EMBEDDINGS, {}, 0),
    ],
)
def test_the_most_that_a_request_can_write(dialect, body, most):
    question = ask(dialect, body)
    assert question.output_limit * question.answers == most


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (MESSAGES, {"messages": [{"content": [{"source": {"type": "base64"}}]}]}),
        (MESSAGES, {"thread": {"previous_message_id": "m"}}),
        (RESPONSES, {"previous_response_id": "r"}),
        (RESPONSES, {"input": [{"type": "reasoning", "id": "r", "summary": []}]}),
        (GENERATE_CONTENT, {"cached_content": "c"}),
    ],
)
def test_input_that_the_body_does_not_show_is_reserved_as_a_full_context(dialect, body):
    assert ask(dialect, body).most_input_tokens(WINDOW) == WINDOW
    assert 50_000 < ask(dialect, {"text": "x" * 50_000}).most_input_tokens(WINDOW) < 60_000


@pytest.mark.parametrize(
    ("dialect", "body", "tokens", "sent"),
    [
        (CONVERSE, {}, 100, {"inferenceConfig": {"maxTokens": 100}}),
        (RESPONSES, {}, 100_000, {"max_output_tokens": ACCEPTED_LIMIT}),
        (
            CHAT,
            {"model": "m", "max_completion_tokens": 50},
            100,
            {"model": "m", "max_completion_tokens": 50, "max_tokens": 50},
        ),
        (COMPACTION, {}, 100, None),
        (MESSAGES, {"thinking": {"budget_tokens": 5000}}, 1000, None),
        (MESSAGES, {}, 3, None),
    ],
)
def test_lowering(dialect, body, tokens, sent):
    question = ask(dialect, body)
    assert (json.loads(question.body()) if question.lower_output(tokens) else None) == sent


def test_a_closing_chunk_with_an_empty_delta_is_final_and_searches_are_counted():
    def read(dialect, document):
        dialect.read(document, report := Report())
        return report.is_final, dialect.usage(report.counts)[1]["web_searches"]

    usage = {"usage": {"prompt_tokens": 1}}
    assert read(CHAT, usage | {"choices": [{"delta": {"role": "assistant", "content": ""}}]}) == (True, 0)
    assert read(CHAT, usage | {"choices": [{"delta": {"content": "more"}}]}) == (False, 0)
    assert read(RESPONSES, usage | {"output": [{"type": "web_search_call"}] * 2}) == (True, 2)
    grounded = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a"]}}
    assert read(GENERATE_CONTENT, {"usageMetadata": {"promptTokenCount": 1}, "candidates": [grounded]}) == (True, 1)


def test_small_calls_do_not_overtake_a_large_one():
    async def order():
        budget, served = Budget(Budgets(credits=10), None), []

        async def call(number, credits):
            grant = await budget.reserve(number, Need(0, credits * NANO, True))
            served.append(number)
            await asyncio.sleep(0.01)
            budget.settle(grant, 0, True)

        await asyncio.gather(call(1, 1), call(2, 10), call(3, 1))
        return served

    assert asyncio.run(order()) == [1, 2, 3]


def test_rate_windows_slide():
    limits = RateLimits(Budgets(requests_an_hour=2, bytes_a_minute=100))

    def answer(now, size):
        try:
            return limits.admit(now, size)
        except Refused as refusal:
            return refusal.status, refusal.retry_after

    asked = [(0, 101), (0, 1), (100, 1), (200, 1), (3600, 1)]
    assert [answer(*each) for each in asked] == [(413, None), None, None, (429, 3400), None]
