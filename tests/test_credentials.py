"""Credentials that the firewall adds, so that the jail holds none."""

import base64
import gzip
import json
import subprocess

import pytest

from lab.git import git_server
from lab.internet import Reply
from tests.caller import NEEDS_MITMPROXY
from tests.test_inspection import STATUS, answering, targets
from tests.test_url_rules import TOKEN

pytestmark = NEEDS_MITMPROXY

SECRET = "canary0made0up0Qw3Er5Ty7Ui9Op"
SET = {"env": {"T": SECRET}}


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def private(respond, *accepted):
    challenge = Reply(status=401, headers={"WWW-Authenticate": 'Basic realm="lab"'})
    return lambda request: respond(request) if request.headers["Authorization"] in accepted else challenge


@pytest.mark.parametrize(
    ("details", "header", "value"),
    [
        ("", "Authorization", f"Bearer {SECRET}"),
        (",scheme=Token", "Authorization", f"Token {SECRET}"),
        (",user=__token__", "Authorization", basic("__token__", SECRET)),
        (",header=X-Api-Key", "X-Api-Key", SECRET),
    ],
    ids=range(4),
)
def test_it_takes_the_place_of_whatever_the_client_sent(root, internet, details, header, value):
    site = internet.site("a.test")
    script = f"curl -s https://a.test; curl -s -H '{header}: x' -H \"{header.lower()}: $T\" https://a.test"
    root.output(script, f"--credential=T@a.test{details}", **SET)
    assert [request.headers.get_all(header) for request in site.requests] == [[value]] * 2


def test_it_goes_to_that_host_alone_and_only_over_tls(root, internet):
    site, other = internet.site("a.test"), internet.site("b.test")
    site.respond = lambda request: Reply(status=302, headers={"Location": "https://b.test/moved"})
    script = """
        for u in http://a.test https://www.a.test https://b.test; do curl -s -H "Authorization: Bearer $T" $u; done
        curl -s -H 'Host: www.a.test' https://a.test; curl -sL https://a.test/own
    """
    root.output(script, "--credential=T@a.test", "--allow-domains=a.test", "--allow-urls=b.test/*", **SET)
    assert [each.target for each in site.requests + other.requests if SECRET in str(each.headers)] == ["/own"]
    assert (len(site.requests), targets(other)) == (3, ["GET /", "GET /moved"])


def test_it_is_nowhere_in_the_jail_or_the_record(anyone, internet):
    internet.site("a.test")
    script = "curl -s https://a.test; env; cat /proc/*/environ /proc/*/cmdline; grep -r '' ~ /run/sandboxd-trust; true"
    done = anyone.run(script, "--credential=T@a.test", "--env-all", env={"T": TOKEN + "\n", "COPY": f"a{TOKEN}"})
    assert "hello" in done.stdout and "T=ghp_sandboxdplaceholder" in done.stdout
    assert "Made0Up" not in done.stdout + done.stderr + json.dumps(anyone.events())
    assert "allowed, with T added" in [event["reason"] for event in anyone.events("network.verdict")]
    assert "would take the value of T" in anyone.run("true", "--credential=T@a.test", "--env=T", **SET).stderr


ECHOES = {
    "body": lambda said: Reply(said),
    "header": lambda said: Reply(headers={"X-Seen": said.decode()}),
    "byte by byte": lambda said: Reply(said[at : at + 1] for at in range(len(said))),
    "compressed": lambda said: Reply(gzip.compress(said), headers={"Content-Encoding": "gzip"}),
    "base64": lambda said: Reply(base64.b64encode(said[7:] + b"..")),
    "abridged": lambda said: Reply(said[7:15] + b"***" + said[-4:], 401),
}


@pytest.mark.parametrize("echo", ECHOES)
def test_a_server_that_repeats_it_is_masked(root, internet, echo):
    site = internet.site("a.test", lambda request: ECHOES[echo](request.headers["Authorization"].encode()))
    seen = root.output("curl -sSi --compressed -r 0-9 https://a.test https://a.test", "--credential=T@a.test", **SET)
    assert seen.count("*" * 15) >= 2 and "canary" not in seen and base64.b64encode(b"canary").decode() not in seen
    assert site.connections == 1 and "Range" not in site.requests[0].headers


def test_a_status_line_that_repeats_basic_authentication_is_masked_whole(root, internet):
    sent = basic("me", SECRET)
    answering(internet, f"HTTP/1.1 401 {sent}\r\nContent-Length: 0\r\n\r\n".encode())
    seen = root.output("curl -si --noproxy a.test https://a.test:8443", "--credential=T@a.test:8443,user=me", **SET)
    assert seen.split()[:4] == ["HTTP/1.1", "401", "Basic", "*" * len(sent[6:].rstrip("=")) + "=" * sent.count("=")]


def test_nor_does_it_come_back_in_a_reply_that_cannot_be_read(root, internet):
    site, tls = internet.site("a.test"), internet.authority.server_context("a.test")
    site.respond = lambda request: Reply(
        request.headers["Authorization"].encode()[::-1], 200, {"Content-Encoding": "x"}
    )

    def parrot(sock):
        with tls.wrap_socket(sock, server_side=True) as sock:
            sock.sendall(sock.recv(9999).replace(b"\r\n", b" "))

    site.listen(8443, parrot)
    flags = ("--credential=T@a.test", "--credential=T@a.test:8443")
    done = root.run("curl -s https://a.test https://a.test:8443", *flags, **SET)
    assert "502" in done.stdout and "cannot be checked" in done.stderr
    assert "canary" not in done.stdout + done.stdout[::-1] + done.stderr


def test_it_only_reads_unless_the_policy_says_otherwise(root, internet):
    site = internet.site("a.test")
    script = f"{STATUS} -I https://a.test; {STATUS} -d x https://a.test/b; {STATUS} -X DELETE https://a.test/c"
    done = root.run(script, "--credential=T@a.test", "--allow-domains=a.test", "--allow-urls=a.test/*", **SET)
    assert (done.stdout, targets(site)) == ("200 403 403 ", ["HEAD /"]) and "T only reads" in done.stderr
    (root.workspace / "p.yaml").write_text("credentials:\n  - {host: a.test, variable: T, writes: true}")
    assert root.output(script, "--policy=p.yaml", **SET) == "200 200 200 "
    assert root.output(script, "--policy=p.yaml", "--allow-urls=a.test/b", **SET) == "403 200 403 "


def test_git_fetches_a_private_repository_and_cannot_push(anyone, internet, tmp_path):
    subprocess.run(["git", "init", "-qb", "main", "--bare", tmp_path / "org/app.git"], check=True)
    site = internet.site("github.com", private(git_server(tmp_path), basic("x-access-token", TOKEN)))
    anyone.make_repository()
    anyone.on_host(f"git push -q https://x-access-token:{TOKEN}@github.com/org/app.git main")
    anyone.on_host("rm -rf .git; git init -qb main; git remote add origin https://github.com/org/app.git")
    script = "git fetch -q && git show origin/main:tracked; git push -q origin origin/main:refs/heads/other"
    assert anyone.run(script, "--allow-domains=github").stdout == ""
    site.requests.clear()
    done = anyone.run(script, "--credential=GH_TOKEN@github.com", env={"GH_TOKEN": TOKEN})
    assert done.stdout == "one\n" and "GH_TOKEN only reads" in done.stderr
    assert not any("receive" in target for target in targets(site))


@pytest.mark.parametrize(
    ("credential", "variables", "said"),
    [
        ("T@api.github.com,writes", {}, "for GitHub only ever reads"),
        ("T@ghe.corp.test,writes", {"GITHUB_SERVER_URL": "https://GHE.corp.test"}, "for GitHub only ever reads"),
        ("T@a.test,writes", {"T": TOKEN}, "for GitHub only ever reads"),
        ("GH_TOKEN@a.test,writes", {"GH_TOKEN": SECRET}, "for GitHub only ever reads"),
        ("UNSET@a.test", {}, "UNSET is not set"),
        ("T@a.test", {"T": f"{SECRET}\r\nX: y"}, "plain characters"),
        ("T@*.a.test", {}, "one host"),
        ("T@a.test:80", {}, "only over TLS"),
        ("T@a.test,header=Host", {}, "a header that takes a credential"),
        ("T@a.test,write", {}, "the nearest is credentials.writes"),
        (f"{TOKEN}@a.test", {}, "and not its value"),
        ("T", {}, "VARIABLE@HOST"),
    ],
    ids=range(12),
)
def test_a_credential_that_cannot_be_kept_safe_is_refused(root, credential, variables, said):
    done = root.run("echo ran", f"--credential={credential}", env={"T": SECRET} | variables)
    assert (done.returncode, done.stdout) == (125, "") and "--credential" in done.stderr and said in done.stderr
    assert "canary" not in done.stderr and "Made0Up" not in done.stderr


def test_a_provider_stays_behind_the_llm_proxy(root, internet):
    site = internet.site("api.anthropic.com")
    done = root.run("curl https://api.anthropic.com", "--credential=T@api.anthropic.com", **SET)
    assert site.connections == 0 and "--llm anthropic" in done.stderr
