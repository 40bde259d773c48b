"""Token totals equal the provider's, in every dialect and however the bytes are cut; and what they cost."""

import json

import genai_prices
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import dialects as spoken
from lab.models import aws_event, server_sent_event
from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.bedrock import CONVERSE, INVOKE
from proxy.llm.dialects.google import GENERATE_CONTENT
from proxy.llm.dialects.openai import CHAT, RESPONSES
from proxy.llm.events import Usage
from proxy.llm.meter import AWS_EVENTS, Meter
from proxy.llm.money import to_credits
from proxy.llm.policy import Price
from proxy.llm.prices import PriceBook
from tests.test_pure_parts import cut, cuts

PAIRS = {
    "anthropic": (spoken.anthropic, MESSAGES),
    "chat": (spoken.chat, CHAT),
    "responses": (spoken.responses, RESPONSES),
    "gemini": (spoken.gemini, GENERATE_CONTENT),
    "invoke": (spoken.anthropic, INVOKE),
    "converse": (spoken.converse, CONVERSE),
}
LIE = '"usage": {"input_tokens": 0, "output_tokens": 0}, "usageMetadata": {"promptTokenCount": 0}, "choices": []'
sizes = st.integers(1, 1_000_000)


def forms(name, tokens, text="Hello"):
    """The reply whole, and streamed, each with its content type."""
    whole, events = PAIRS[name][0]({"stream_options": {"include_usage": True}}, spoken.Said(0, text, text, tokens))
    yield "application/json", json.dumps(whole, indent=1).encode()
    if name in ("invoke", "converse"):
        yield AWS_EVENTS, b"".join(map(aws_event, events))
        return
    stream = b"".join(map(server_sent_event, events))
    yield "text/event-stream", stream
    yield "text/plain", b": comment\r\n\r\n" + stream.replace(b"\n", b"\r\n").rstrip()
    if name == "gemini":
        yield "application/json", json.dumps(events, indent=1).encode()


@pytest.mark.parametrize("name", PAIRS)
@given(fresh=sizes, cached=sizes, said=sizes, thought=sizes, points=cuts, text=st.text() | st.just(LIE))
def test_totals_equal_the_providers(name, fresh, cached, said, thought, points, text):
    dialect, reasoning = PAIRS[name][1], 0 if name == "converse" else thought
    for content_type, reply in forms(name, spoken.Tokens(fresh, cached, said + thought, reasoning), text):
        meter = Meter(dialect, content_type == AWS_EVENTS)
        assert b"".join(map(meter.feed, cut(reply, points))) + meter.finish() == reply
        assert meter.report.is_final
        assert dialect.usage(meter.report.counts)[0] == Usage(fresh, cached, 0, said + thought, reasoning)


@pytest.mark.parametrize("name", PAIRS)
def test_a_stream_may_come_a_byte_at_a_time_and_is_not_final_until_it_says_so(name):
    content_type, reply = [*forms(name, spoken.Tokens(5, 0, 9))][1]
    meter, outputs = Meter(PAIRS[name][1], content_type == AWS_EVENTS), set()
    for at in range(len(reply)):
        meter.feed(reply[at : at + 1])
        if meter.report.is_final:
            outputs.add(PAIRS[name][1].usage(meter.report.counts)[0].output)
    assert outputs == {9}


@given(points=cuts)
def test_the_usage_event_that_the_proxy_asked_for_is_kept_from_the_client(points):
    said = spoken.Said(0, LIE, None, spoken.Tokens(5, 0, 9))
    asked, unasked = (
        b"".join(map(server_sent_event, spoken.chat(body, said)[1]))
        for body in ({"stream_options": {"include_usage": True}}, {})
    )
    meter = Meter(CHAT, False, drops_usage_event=True)
    passed = b"".join(map(meter.feed, cut(asked, points))) + meter.finish()
    assert (passed.split(), meter.report.is_final) == (unasked.split(), True)


def test_anthropics_hourly_cache_compaction_and_searches_are_counted():
    counts = {
        "input_tokens": 1,
        "cache_creation_input_tokens": 30,
        "cache_creation": {"ephemeral_1h_input_tokens": 20},
        "output_tokens": 2,
        "server_tool_use": {"web_search_requests": 3},
        "iterations": [
            {"type": "compaction", "input_tokens": 100, "output_tokens": 10},
            {"type": "message", "input_tokens": 1},
        ],
    }
    assert MESSAGES.usage(counts) == (Usage(101, 0, 30, 12), {"cache_write_1h_tokens": 20, "web_searches": 3})


def tariff(
    model, tier=None, operators=None, lists=("anthropic", "openai", "google", "aws"), url="https://gateway.test"
):
    return PriceBook(operators or {}).tariff("openai", url, lists, model, tier or {})


def test_a_credit_is_a_cent():
    # $1 a million in, $0.10 read from the cache, $1.25 written to it or $2 for an hour, $5 out, and a cent a search.
    usage, details = Usage(10**6, 10**6, 2 * 10**6, 10**6), {"cache_write_1h_tokens": 10**6, "web_searches": 2}
    assert to_credits(tariff("claude-haiku-4-5-20251001").cost(usage, details)) == 100 + 10 + 125 + 200 + 500 + 2


MODELS = [
    "claude-sonnet-4-5",
    "gpt-5.4",
    "gpt-4o-mini",
    "gemini-2.5-pro",
    "us.anthropic.claude-sonnet-4-5-20250929-v1:0",
]


@given(
    model=st.sampled_from(MODELS),
    tier=st.sampled_from([{}, {"service_tier": "priority"}]),
    counts=st.tuples(*[sizes] * 4),
)
def test_no_call_costs_more_than_its_highest_rates_allow(model, tier, counts):
    usage, prices = Usage(*counts), tariff(model, tier)
    rate_in, rate_out = prices.highest_rates(sum(counts[:3]))
    assert not prices.is_default
    assert (
        0
        < prices.cost(usage, {"cache_write_1h_tokens": usage.cache_write})
        <= sum(counts[:3]) * rate_in + usage.output * rate_out
    )


def test_a_faster_tier_costs_what_the_price_list_says():
    tier = {"service_tier": "priority"}
    listed = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=1000), "gpt-5.4", provider_id="openai", price_context=tier
    )
    assert to_credits(tariff("gpt-5.4", tier).cost(Usage(1000), {})) == float(listed.total_price * 100)
    assert tariff("gpt-5.4", tier).cost(Usage(1000), {}) > tariff("gpt-5.4").cost(Usage(1000), {})


def test_the_operators_price_wins_and_an_unknown_model_is_dear():
    usage, own = Usage(input=10**6, cache_read=10**6, output=10**6), {"GPT-5*": Price(input=1, output=2)}
    assert to_credits(tariff("gpt-5.4", operators=own).cost(usage, {})) == 400
    assert (to_credits(tariff("unheard-of").cost(usage, {})), tariff("unheard-of").is_default) == (21_000, True)
