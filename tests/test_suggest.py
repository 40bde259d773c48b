"""From what a run tried to a policy."""

import re

from ruamel.yaml import YAML

from sandboxd.cli.suggest import Attempts, policy_lines
from sandboxd.policy.domains import ecosystems
from tests.caller import KEY, NEEDS_MITMPROXY
from tests.test_ecosystems import pips_own_hosts

LOOK_UP = "python3 -c 'import socket, sys; socket.gethostbyname(sys.argv[1])'"


def suggest(caller):
    done = caller.sandboxd("suggest", caller.last_run()["id"])
    assert done.returncode == 0, done.stderr
    (caller.workspace / "p.yaml").write_text(done.stdout)
    return done.stdout, YAML().load(done.stdout)


def test_the_suggestion_lets_the_same_run_through_and_names_who_asked(anyone, internet):
    index, _ = pips_own_hosts()
    for name in (index, "crates.io", "github.com", "docs.test", "storage.googleapis.com", "used.test"):
        internet.site(name)
    internet.site("db.test").listen(5432, lambda sock: sock.sendall(b"HTTP/1.0 200 OK\r\n\r\nhello"))
    script = f"""
        curl -s https://{index} https://index.crates.io https://static.crates.io https://api.github.com https://used.test
        curl -s http://storage.googleapis.com; curl -sp http://db.test:5432; {LOOK_UP} docs.test && curl -s https://docs.test
    """
    done = anyone.run(script, "--allow-domains=used.test,unused.test")
    assert f"sandboxd suggest {anyone.last_run()['id']}" in done.stderr
    text, policy = suggest(anyone)
    names = ["github", "python", "rust", "=db.test:5432", "=docs.test", "=storage.googleapis.com", "=used.test"]
    assert policy.keys() == {"network"} and sorted(policy["network"]["allowed"]) == sorted(names)
    assert re.search(r"rust +# index.crates.io \(curl\), static.crates.io \(curl\)", text)
    assert re.search(r'"=docs.test" +# python3\n', text) and re.search(r'"=used.test" +# curl\n', text)
    anyone.run(script, "--policy=p.yaml")
    assert anyone.last_run()["network"]["refused"] == 0


def test_what_no_rule_should_open_is_left_out_or_sent_the_right_way(root, internet):
    inside = internet.site("inside.test", private=True)
    script = "curl -s https://bad.test https://api.openai.com https://inside.test; cp $(which curl) /tmp/ssh; /tmp/ssh -s --noproxy '*' git.test"
    flags = ("--block-domains=bad.test", "--allow-domains=inside.test", "--llm=anthropic")
    root.run(script, *flags, env={"ANTHROPIC_API_KEY": KEY})
    text, policy = suggest(root)
    network = {
        "allowed": ["=git.test:22", "=inside.test"],
        "blocked": ["bad.test"],
        "allow-addresses": [inside.address],
    }
    assert policy == {"network": network, "llm": ["anthropic", "openai"]}
    assert "# left out: bad.test (curl): blocked by bad.test" in text


def test_a_link_local_address_is_never_suggested():
    attempts = Attempts()
    refusal = {"type": "network.verdict", "via": "connect", "host": "a.test", "port": 443, "allowed": False}
    attempts.add(refusal | {"reason": "it resolves to it", "fix": "--allow-addresses 169.254.1.1"})
    assert policy_lines("r", attempts, {}, [])[1:] == [
        "network: {}",
        "# left out: a.test: it leads to a link-local address",
    ]


def test_a_programs_name_stays_a_comment(root):
    code = r"""
import socket
open("/proc/self/comm", "w").write("x\nlive: true\x1b")
try: socket.gethostbyname("a.test")
except OSError: pass
"""
    root.python(code)
    text, policy = suggest(root)
    assert policy == {"network": {"allowed": ["=a.test"]}} and r"x\nlive: true\x1b" in text


@NEEDS_MITMPROXY
def test_a_host_with_url_rules_gets_url_rules(root, internet):
    internet.site("a.test"), internet.site("b.test")
    script = 'curl -s https://a.test/docs/1 https://b.test "https://a.test/it\'s,*"; curl -s -d x https://a.test/form'
    root.run(script, "--allow-urls=GET a.test/docs/*,a.test/unused", "--credential=T@b.test", env={"T": KEY})
    urls = ["GET a.test/docs/*", "READ https://a.test/it%27s%2C%2A", "POST https://a.test/form"]
    credential = {"host": "b.test", "variable": "T", "header": "Authorization"}
    assert suggest(root)[1] == {"network": {"allow-urls": urls}, "credentials": [credential]}
    assert root.output(script, "--policy=p.yaml", env={"T": KEY}).count("hello") == 4


def test_a_run_that_tried_nothing_needs_nothing(root):
    root.output("true", "--allow-domains=python")
    assert suggest(root)[1] == {"network": {}}
    root.output("true", "--policy=p.yaml")


def suggested_after(policy, *verdicts):
    attempts = Attempts(policy)
    for verdict in verdicts:
        attempts.add({"type": "network.verdict", "via": "connect", "port": 443, "allowed": True} | verdict)
    return YAML().load("\n".join(policy_lines("r", attempts, ecosystems({}, {}), [])))["network"]


def test_an_unused_url_rule_stays_if_its_host_would_be_opened_whole():
    urls = ["GET github.com/me/*", "GET *.b.test/docs/*", "GET unused.test/*", "GET *.unused.test/*"]
    policy = {"network": {"allow-urls": urls}, "credentials": [{"host": "api.b.test", "variable": "T"}]}
    assert suggested_after(policy, {"host": "api.github.com"}) == {"allowed": ["github"], "allow-urls": urls[:2]}


def test_every_block_stays():
    network = {"blocked": [f"h{number}.a.test" for number in range(1001)], "allow-urls": ["*.a.test/*"]}
    request = {"host": "www.a.test", "rule": "*.a.test/*", "request": "GET /"}
    assert suggested_after({"network": network}, request) == network


def test_one_host_that_is_not_its_own_or_is_no_host_names_no_ecosystem():
    hosts = ("cdn.jsdelivr.net", "a b\n", "dl.google.com")
    assert suggested_after({}, *({"host": host} for host in hosts)) == {
        "allowed": ["=cdn.jsdelivr.net", "=dl.google.com"]
    }
