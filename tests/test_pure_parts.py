"""Decisions and parsers, which need no jail."""

import base64
import contextlib
import itertools
import re
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firewall import hello
from firewall.addresses import AddressGuard
from firewall.masking import Secrets, StreamMask
from firewall.names import Destination, parse_host
from firewall.policy import FirewallPolicy
from firewall.rules import Rules, parse_rule
from sandboxd.cli.output import Defuser
from sandboxd.workspace import git_config
from tests.caller import KEY


def cut(data, points):
    edges = [0, *sorted(point % (len(data) + 1) for point in points), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(edges)]


cuts = st.lists(st.integers(0, 10_000), max_size=20)


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        ("a.com", "a.com:80 a.com:443 x.y.a.com:443", "a.com:22 xa.com:443 a.com.evil.com:443 com:443"),
        ("*.a.com", "x.a.com:443", "a.com:443"),
        ("=a.com", "a.com:443", "x.a.com:443"),
        ("A.com.:5432", "a.com:5432 db.a.com:5432", "a.com:443"),
        ("203.0.113.9", "203.0.113.9:80", "203.0.113.90:80 203.0.113.9:22"),
    ],
)
def test_rules(rule, allowed, refused):
    rules = Rules(FirewallPolicy(allowed=[rule]))
    for text in f"{allowed} {refused}".split():
        host, port = text.split(":")
        assert bool(rules.decide(Destination(host, int(port)))) == (text in allowed.split()), text


def test_a_block_wins_on_every_port_unless_it_names_one():
    rules = Rules(FirewallPolicy(allowed=["=x.a.com:22", "b.com"], blocked=["a.com", "b.com:80"]))
    verdicts = [rules.decide(Destination(*to)) for to in (("x.a.com", 22), ("b.com", 80), ("b.com", 443))]
    assert [(verdict.allowed, verdict.rule) for verdict in verdicts] == [
        (False, "a.com"),
        (False, "b.com:80"),
        (True, "b.com"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a..com",
        "a.com\n",
        "evil.com\0.a.com",
        "[a.com]",
        "0x7f.1",
        "2130706433",
        "\u212a.com",
        "fe80::1%lo",
        "a" * 64 + ".com",
    ],
)
def test_odd_names_are_not_names(text):
    with pytest.raises(ValueError):
        parse_host(text)
    with pytest.raises(ValueError):
        parse_rule(text)


@pytest.mark.parametrize(
    "address",
    "169.254.169.254 168.63.129.16 100.100.100.200 fd00:ec2::254 127.0.0.2 0.0.0.0 10.1.1.1 172.31.0.1 192.168.0.1 "
    "::1 :: fe80::1 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe 2002:7f00:1:: 224.0.0.1 255.255.255.255".split(),
)
def test_the_address_guard_objects_to_internal_addresses(address):
    assert AddressGuard([]).objection(address)
    assert AddressGuard(["203.0.113.0/24"]).objection(address)
    assert AddressGuard([address]).objection(address) is None


def test_the_address_guard_passes_the_rest():
    assert [AddressGuard([]).objection(a) for a in ("203.0.113.7", "172.32.0.1", "2001:db8::1")] == [None] * 3


def client_hello(name):
    outgoing, context = ssl.MemoryBIO(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


@given(points=cuts)
def test_a_server_name_is_found_however_the_hello_is_split_into_records(points):
    records = b"".join(
        b"\x16\x03\x01" + len(part).to_bytes(2) + part for part in cut(client_hello("A.test")[5:], points) if part
    )
    assert hello.server_name(records) == "a.test"
    for point in points:
        with pytest.raises(hello.Incomplete):
            hello.server_name(records[: point % len(records)])


def test_a_hello_may_name_no_server_but_not_two():
    assert hello.server_name(client_hello(None)) is None
    extension = b"\0\0\0\x0b\0\x09\0\0\x06a.test"
    body = bytes(34) + b"\0\0\2\x13\1\1\0" + (2 * len(extension)).to_bytes(2) + 2 * extension
    with pytest.raises(ValueError, match="two servers"):
        hello.server_name(b"\x16\3\1" + (len(body) + 4).to_bytes(2) + b"\1" + len(body).to_bytes(3) + body)


@given(points=cuts, padding=st.binary(max_size=5))
def test_a_key_is_masked_wherever_the_stream_is_cut(points, padding):
    mask, key = StreamMask(Secrets([KEY])), KEY.encode()
    text = b"sk-ant " + key + key + padding + b" sk"
    assert b"".join(map(mask.feed, cut(text, points))) + mask.finish() == text.replace(key, b"[masked]")
    assert b"[masked]" in Secrets([KEY]).mask(base64.b64encode(padding + key))


@given(
    words=st.lists(st.sampled_from([b"::", b":", b"#", b"##[", b"error", b"Set-Env", b" ", b"]", b"\n", b"\r", b"x"])),
    points=cuts,
)
def test_no_workflow_command_survives_and_only_spaces_are_added(words, points):
    defuser, text = Defuser(), b"".join(words)
    result = b"".join(map(defuser.feed, cut(text, points))) + defuser.finish()
    assert not re.search(rb"(?i)(\A|[\r\n])\s*::(error|set-env)( .*)?::|##\[(error|set-env)[ \]]", result)
    assert result.replace(b" ", b"") == text.replace(b" ", b"")


@given(value=st.text(st.characters(exclude_characters="\0\r", exclude_categories=["Cs"])))
def test_git_reads_back_the_configuration_that_is_written(value):
    entries = [("a.flag", None), ('remote.o.r"i\\g.url', value)]
    assert git_config.parse(git_config.render(entries).encode(), "") == entries


@given(points=cuts, encoding=st.sampled_from(["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]))
def test_a_byte_order_mark_cannot_switch_the_runners_encoding(points, encoding):
    defuser, text = Defuser(), "\ufeff::error::x\n".encode(encoding)
    assert b"".join(map(defuser.feed, cut(text, points))) + defuser.finish() == b" " + text


_odd = st.text('aZ9 .=[]"\\#;\t\r/:é', min_size=1, max_size=6) | st.sampled_from(["core", "http", "a b", "https://x/"])
_lines = st.builds("[{}]".format, _odd) | st.builds('[url "{}"]'.format, _odd) | st.builds("\tkeY = {}".format, _odd)


@given(lines=st.lists(_lines, max_size=3))
def test_a_plain_git_configuration_reads_as_git_reads_it(lines):
    content = "\n".join(["[http]", "\textraHeader = AUTHORIZATION: basic eA==", *lines]).encode()
    assert git_config.read_plain(content) in (git_config.ask_git(content, ""), *([None] if lines else []))
