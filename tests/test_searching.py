"""The short cuts that the services take through large texts lose nothing."""

import base64
import json

import pytest

from firewall.searching import holds_any
from proxy.llm.body import parse
from proxy.llm.refusal import Refused
from proxy.mcp.masks import Masks
from sandboxd.outputs.sanitise.characters import visible
from tests.tools import TOKEN


@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize("size", [0, 4090, 100_000])
def test_a_string_is_found_at_either_end_and_only_whole(kind, size):
    padding, needles = b"\0" * size, [b"absent", b"a\0needle"]
    for before, after in ((padding, b""), (b"", padding)):
        assert holds_any(kind(before + b"a\0needle" + after), needles)
        assert not holds_any(kind(before + b"a\0needl" + after), needles)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("spell", [str, json.dumps])
def test_a_secret_is_masked_across_base64s_lines(line_end, spell):
    encoded = base64.b64encode(f"{'x' * 30}{TOKEN}".encode()).decode()
    text = spell(f"see {encoded[:60]}{line_end}{encoded[60:]}")
    assert "[masked]" in Masks([TOKEN]).text(text)
    assert Masks(["another-made-up-secret"]).text(text) == text


@pytest.mark.parametrize("colon", [rb"\u003a", rb"\u003A"])
def test_an_escaped_colon_hides_no_repeated_key(colon):
    assert parse(rb'{"a": 1, "b": "\u003c%b"}' % colon) == {"a": 1, "b": "<:"}
    with pytest.raises(Refused, match="same key"):
        parse(b'{"a": 1, "a": "%b"}' % colon)


@pytest.mark.parametrize("hidden", ["\0", "\x1b[31m", "\x7f", "\u200b", "\u3164", "\ufe0f", "\ud800"])
def test_a_hidden_character_is_dropped_among_plain_ones(hidden):
    assert visible(f"✓ a{hidden}b\n\tc") == "✓ ab\n\tc"
