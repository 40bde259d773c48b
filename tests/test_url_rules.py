"""The verdict on one request, as a pure function."""

import base64
import gzip
import json
import time
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firewall.codings import decode_whole
from firewall.inspection.judge import Request, judge
from firewall.inspection.urls import parse_url_rule
from firewall.names import Destination
from firewall.policy import Credential, FirewallPolicy
from firewall.rules import Rules, RuleSet, parse_rule, unusual_rules

TOKEN = "ghp_" + "Made0Up" * 5 + "x"
TO = Destination("a.test", 443)
READER = Credential("a.test", 443, "T", "made-up-secret", "Authorization", None, None, False)


def ask(line, *urls, body=b"", credentials=(), **headers):
    method, target = line.split(" ", 1)
    fields = [
        (name.replace("_", "-").encode(), value.encode()) for name, value in ({"Host": "a.test"} | headers).items()
    ]
    rules = Rules(FirewallPolicy(urls=list(urls), credentials=list(credentials)))
    return judge(rules, "https", TO, Request(method.encode(), target.encode(), fields, body))


@pytest.mark.parametrize(
    ("rule", "allowed", "refused"),
    [
        ("https://a.test/docs/*", "GET /docs/, POST /docs/a/b?c, GET /%64ocs/a", "GET /docs, GET /docsx/, GET /Docs/a"),
        ("GET a.test/one", "GET /one, HEAD /one, GET /one?x=/two", "POST /one, GET /one/, GET /one/x, GET /two?/one"),
        ("put|delete https://A.test./*", "PUT /, DELETE /a", "GET /"),
        ("GET POST a.test/*.whl", "GET /a/b.whl, POST /.whl", "GET /a.zip, GET /a;.whl, GET /a%3F.whl, GET /a%23.whl"),
        (
            "a.test/refs?service=git-*-pack",
            "GET /refs?service=git-upload-pack",
            "GET /refs, GET /refs?x&service=git--pack",
        ),
        ("a.test/@org%2f*", "GET /@org%2Fpkg, GET /%40org%2fpkg", "GET /@other%2fpkg"),
        ("a.test/org/repo/*", "GET /org/repo/a%2Fb, GET /org/repo/a...b", "GET /org%2Frepo/a, GET //org/repo/a"),
        ("*.test/a", "GET /a", "GET /b"),
        ("READ a.test/*", "GET /a, HEAD /a", "POST /a, DELETE /a, OPTIONS /a, GET /info/refs?service=git-receive-pack"),
    ],
)
def test_methods_and_paths(rule, allowed, refused):
    assert [line for line in f"{allowed}, {refused}".split(", ") if ask(line, rule).verdict] == allowed.split(", ")


@pytest.mark.parametrize(
    "path",
    r"""
    ../b %2e%2e/b .%2E/b ..%2fb %252e%252e/b ..\b ..%5cb ..;/b x;/../../b x%2f..%2f..%2fb %c0%ae%c0%ae/b
    %ef%bc%8e%ef%bc%8e/b ..%20/b .. ..?x x%00 x%0d%0aHost:%20b x#/y %2525252e
    %u002e%U002E/b %e0%80%ae%e0%80%ae/b
    """.split(),
)
def test_no_reading_of_a_path_leaves_its_rule(path):
    assert ask("GET /a/x", "a.test/a/*").verdict
    assert not ask(f"GET /a/{path}", "a.test/a/*").verdict


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("POST /a", {"X_HTTP_Method_Override": "DELETE"}),
        ("POST /a", {"X_Original_URL": "/b"}),
        ("POST /a?%5Fmethod=DELETE", {}),
        ("POST /a", {"body": b"a=1&_method=DELETE"}),
        ("POST /a", {"body": b'name="_method"\r\n\r\nPUT', "Content_Type": "multipart/form-data; boundary=b"}),
        ("POST /a", {"body": b"_method=PUT", "Content_Type": "multipart/form-data"}),
        ("POST /a", {"Host": "b.test"}),
        ("POST /a", {"Host": "a.test:8443"}),
        ("POST /a", {"HOST": "b.test"}),
        ("POST /a", {"X": "y\r\n\r\nDELETE /b HTTP/1.1"}),
        ("POST /a HTTP/1.1\r\n\r\nDELETE /b", {}),
        ("TRACE /a", {}),
        ("POST /a", {"X": "y" * 70_000}),
        ("POST /a", {"body": b"x", "Content_Encoding": "compress"}),
        ("POST /a", {"body": gzip.compress(b"x" * 99)[:-9], "Content_Encoding": "gzip"}),
        ("POST /a?$httpMethod=DELETE", {}),
        ("POST /a", {"body": b"%5f%4Dethod=DELETE", "Content_Type": ""}),
        ("POST /a", {"body": b"_method=PUT", "Content_Type": "application/x-www-form-urlencoded; a=multipart"}),
        ("POST /a", {"Connection": "close, Content-Type"}),
    ],
    ids=range(19),
)
def test_a_request_cannot_pass_for_another(line, more):
    assert ask("POST /a?payment_method=card", "a.test/a*", body=b"method=x").verdict
    assert not ask(line, "a.test/a*", **more).verdict


@pytest.mark.parametrize(
    ("line", "more", "place"),
    [
        (f"GET /{TOKEN}", {}, "URL"),
        (f"GET /?q=%67{TOKEN[1:]}", {}, "URL"),
        ("GET /?k=" + quote("-----BEGIN OPENSSH PRIVATE KEY-----"), {}, "URL"),
        ("GET /", {"Cookie": "a=AKIAMADEUPMADEUP0000"}, "headers"),
        ("GET /", {"Authorization": "Basic " + base64.b64encode(f"x:{TOKEN}".encode()).decode()}, "headers"),
        ("POST /", {"body": b"x" * 9_000_000 + b"sk-ant-api03-" + b"Ab1" * 20}, "body"),
        ("POST /", {"body": gzip.compress(b"a") + gzip.compress(TOKEN.encode()), "Content_Encoding": "GZIP"}, "body"),
    ],
    ids=range(7),
)
def test_a_credentials_shape_is_refused_and_never_quoted(line, more, place):
    ruling = ask(line, "a.test/*", **more)
    assert not ruling.verdict and f"in its {place}" in ruling.verdict.reason and "Made0Up" not in repr(ruling)


@pytest.mark.parametrize(
    "text",
    [
        "sk-learn-extras-for-large-data-sets-1.0.tar.gz",
        "task-admin-panel-for-the-people-who-run-the-whole-show",
        "?X-Amz-Credential=AKIAMADEUPMADEUP0000%2F2027&jwt=eyJhbGciOiJIUzI1NiJ9.eyJhIjoxMjM0NTY3fQ.c2ln",
        "flask-" + "0123456789abcdef" * 4 + ".tar.gz",
        "?password=hunter2hunter2&token=ghp_...",
    ],
)
def test_what_only_resembles_a_credential_passes(text):
    assert ask(f"GET /{text}", "a.test/*").verdict


def test_a_body_that_expands_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("firewall.inspection.judge.MAX_BODY_BYTES", 1 << 20)
    verdicts = [
        ask("POST /", "a.test/*", body=gzip.compress(bytes(size)), Content_Encoding="gzip").verdict
        for size in (1 << 20, (1 << 20) + 1)
    ]
    assert [*map(bool, verdicts)] == [True, False]


def graphql(query, path="/graphql", **more):
    return f"POST {path}", "application/json; charset=utf-8", json.dumps({"query": query, **more})


GIT, LFS = "application/x-git-upload-pack-request", "application/vnd.git-lfs+json"
READS = [
    ("POST /o/r.git/git-upload-pack", GIT, "0014command=ls-refs\n0000"),
    ("POST /o/r/git-upload-pack", GIT, "0032want " + "0" * 40),
    ("POST /o/r.git/info/lfs/objects/batch", LFS, '{"operation": "download", "objects": []}'),
    graphql('{ search(query: "mutation { x }") { id } }'),
    graphql("# mutation\nquery A { ...F } fragment F on Q { mutation }", "/api/graphql", variables={"a": 1}),
    ("GET /graphql?query=%7Ba%7D", "", ""),
    ("GET /token?scope=repository:org/push:pull", "", ""),
]
WRITES = [
    ("GET /a", "", "a body"),
    ("GET /token?scope=repository%3Aorg%2Fapp%3Apull%2Cpush", "", ""),
    ("POST /o/r.git/git-receive-pack", GIT, "0014command=fetch"),
    ("POST /o/r.git/git-receive-pack;/git-upload-pack", GIT, "0014command=fetch"),
    ("POST /repos/o/r/issues?/git-upload-pack", GIT, "0014command=fetch"),
    ("POST /repos/o/r/statuses/git-upload-pack", GIT, '{"state": "success"}'),
    ("POST /o/r.git/info/lfs/objects/batch", LFS, '{"operation": "upload"}'),
    ("POST /o/r.git/info/lfs/objects/batch", LFS, '{"operation": "upload", "operation": "download"}'),
    ("POST /o/r.git/info/lfs/objects/batch", LFS, '{"operation": "download", "Operation": "upload"}'),
    ("POST /o/r.git/info/lfs/locks", LFS, '{"operation": "download"}'),
    graphql("mutation { x }"),
    graphql("subscription { x }"),
    graphql("query A { a } mutation B { b }", operationName="B"),
    graphql('query A { a(b: """\\""" """) } ,\ufeffmutation{b}'),
    graphql("{ a } # \r mutation { b }"),
    graphql("{ a }", extensions={"persistedQuery": {}}),
    graphql("{ a }", "/repos/o/r/statuses/graphql"),
    graphql("{ a }", "/graphql?query=mutation%7Bb%7D"),
    graphql("{a" * 9000),
    ("POST /graphql", "application/json", '{"query": "mutation { b }", "query": "{ a }"}'),
    ("POST /graphql", "application/json", '[["query", "{ a }"]]'),
    ("POST /graphql", "application/json; charset=utf-7", '{"query": "{ a }"}'),
    ("POST /graphql", "application/x-www-form-urlencoded", '{"query": "{ a(b: \\"&query=mutation{b}&\\") }"}'),
    ("GET /graphql?query=mutation%7Bb%7D", "", ""),
    ("GET /graphql?query=%7Ba%7D&query=mutation%7Bb%7D", "", ""),
]


@pytest.mark.parametrize("request_", READS + WRITES, ids=range(len(READS + WRITES)))
def test_a_credential_serves_only_reads(request_):
    line, kind, body = request_
    ruling = ask(line, body=body.encode(), Content_Type=kind, credentials=[READER])
    assert bool(ruling.verdict) == bool(ruling.added) == (request_ in READS)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("https://a.test", "end it with /*"),
        ("GET", "join methods with |"),
        ("FETCH a.test/", "not a method"),
        ("ftp://a.test/", "expected"),
        ("https://u:hunter2@a.test/", "no password"),
        ("https://a*.test/", "expected"),
        ("https://a.test:80/", "does not carry https"),
        ("a.test/a/../b", "segment"),
        ("a.test/a\nb", "expected"),
    ],
)
def test_a_rule_that_cannot_be_meant_is_refused(text, said):
    with pytest.raises(ValueError) as error:
        parse_url_rule(text)
    assert said in str(error.value) and "hunter2" not in str(error.value)


def test_a_websockets_rule_allows_no_other_method():
    rule, upgrade = "WEBSOCKET a.test/live", {"Upgrade": "websocket"}
    assert ask("GET /live", rule, **upgrade).verdict
    assert not ask("DELETE /live", rule, **upgrade).verdict
    assert not ask("GET /live", rule, body=b"x", **upgrade).verdict


@pytest.mark.parametrize(("name", "allowed"), [(b"Content-Type", True), (b"Content_Type", False)])
def test_a_type_that_the_server_may_not_see_makes_no_read(name, allowed):
    body = rb"""{"query": "{ a(b: \"&query=mutation{b}&\") }"}"""
    request = Request(b"POST", b"/graphql", [(b"Host", b"a.test"), (name, b"application/json")], body)
    assert judge(Rules(FirewallPolicy(credentials=[READER])), "https", TO, request).verdict.allowed == allowed


def test_a_rule_is_for_its_own_scheme_and_port():
    rules = ("a.test/a", "http://a.test/b", "a.test:8443/c")
    assert [bool(ask(f"GET /{path}", *rules).verdict) for path in "abc"] == [True, False, False]


def test_a_file_that_is_put_is_no_form():
    assert ask("PUT /script.py", "a.test/*", body=b"a = 1; method='x'").verdict


def test_a_path_that_is_not_utf8_is_refused_with_its_rule():
    request = Request(b"GET", b"/caf\xe9", [(b"Host", b"a.test")], b"")
    assert "/caf%E9" in judge(Rules(FirewallPolicy(urls=["a.test/a"])), "https", TO, request).verdict.fix


def test_a_body_of_many_members_is_unpacked_in_linear_time():
    body, began = gzip.compress(bytes(4000), 0) * 9000, time.process_time()
    assert decode_whole(body, b"gzip", 1 << 30) == bytes(4000 * 9000)
    assert time.process_time() - began < 5


def test_many_stars_do_not_backtrack():
    began = time.process_time()
    assert not ask("GET /" + "a" * 60_000, "a.test/" + "*a" * 500 + "*b*").verdict
    assert time.process_time() - began < 10  # backtracking would outlast the sun


@given(
    st.lists(st.from_regex(r"(\*\.|=)?([abB]\.){1,2}[ab]\.?(:22)?", fullmatch=True)),
    st.from_regex(r"([ab]\.){0,3}[ab]", fullmatch=True),
)
def test_rules_found_by_their_text_mean_what_they_mean_parsed(texts, host):
    def covers(rule):
        return (
            rule.covers != "subdomains"
            if host == rule.host
            else host.endswith(f".{rule.host}") and rule.covers != "itself"
        )

    assert {rule.text for rule in RuleSet(texts).covering(host)} == {text for text in texts if covers(parse_rule(text))}


@given(st.text("ab1.*=-_\n", max_size=12) | st.from_regex(r"(a{54,64}\.){3,5}a{23,27}", fullmatch=True))
def test_a_rule_that_is_not_parsed_would_have_parsed(text):
    assert [*unusual_rules([text])] or parse_rule(text)


def test_nor_can_a_json_body_name_another_method():
    bodies = [b'{"payment_method": "card"}', b'{"_method" : "DELETE"}']
    verdicts = [ask("POST /", "a.test/", body=body, Content_Type="application/json").verdict for body in bodies]
    assert [*map(bool, verdicts)] == [True, False]
