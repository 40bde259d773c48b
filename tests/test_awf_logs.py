"""What steps written for AWF read after a run: the files, `awf logs`, and the same lines from `sandboxd logs`."""

import codecs
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from firewall.events import ConnectionClosed, NetworkVerdict
from lab.internet import Reply
from lab.models import ScriptedModel
from lab.places import SANDBOXD
from proxy.llm.events import ModelCallEnded, ModelCallRefused, Usage
from sandboxd.awf.logs import Logs, access, main
from sandboxd.awf.logs.manifest import manifest_of
from sandboxd.errors import Refusal
from tests.caller import ALICE, BOB, KEY, eventually
from tests.records import START, write_record

AWF = Path(SANDBOXD).with_name("awf")
# Ten fields, of which readers split the second and fourth at a colon, and take the last from between quotes.
SQUID_LINE = re.compile(r'\d+\.\d{3} [\d.]+:\d+ [^\s"]+ [^\s"]+:[\d-]+ 1\.1 [^\s"]+ \d+ [A-Z_]+:[A-Z_]+ [^\s"]+ "-"')
HOSTILE = 'a b"\n1.000 x|<img src=x>[a](http://evil.test)`\x1b[2J\u202e@octocat ##[error]x'
# As AWF's own Squid writes them, with its health check.
AWFS_LOG = """\
1700000000.123 172.30.0.20:4000 a.test:443 192.0.2.1:443 1.1 CONNECT 200 TCP_TUNNEL:HIER_DIRECT a.test:443 "curl/8"
1700000001.000 ::1:52010 - -:- 0.0 - 0 NONE_NONE:HIER_NONE error:transaction-end-before-headers "-"
1700000002.500 172.30.0.20:4002 WWW.a.test 192.0.2.1:80 1.1 GET 404 TCP_MISS:HIER_DIRECT http://www.a.test/x "a b"
1700000003.000 172.30.0.20:4004 b.test:8443 -:- 1.1 CONNECT 403 TCP_DENIED:HIER_NONE b.test:8443 "-"
1700000004.000 172.30.0.20:4006 b.test:443 -:- 1.1 CONNECT 403 TCP_DENIED:HIER_NONE b.test:443 "-"
"""


def awf(caller, *arguments, **options):
    return subprocess.run(caller.as_self(AWF, *arguments), timeout=90, check=False, **caller._options(options))


def printed(caller, *arguments, **options):
    done = awf(caller, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def started(caller, *arguments, **options):
    with subprocess.Popen(caller.as_self(AWF, *arguments), **caller._options(options)) as process:
        try:
            yield process
        finally:
            process.kill()


def requests(text):
    """Client, host, destination, method, status, decision and URL."""
    assert all(map(SQUID_LINE.fullmatch, text.splitlines())), text
    rows = (line.split() for line in text.splitlines())
    return [(row[1].partition(":")[0], row[2], row[3], row[5], int(row[6]), row[7], row[8]) for row in rows]


def json_lines(path):
    return [*map(json.loads, path.read_text().splitlines())]


def verdict(host, allowed=True, via="connect", port=443, **more):
    return NetworkVerdict(via, host, port, allowed, "allowed" if allowed else f"no rule allows {host}", **more)


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("SANDBOXD_SOCKET", str(tmp_path / "no daemon"))
    for name in ("AWF_LOGS_DIR", "AWF_AUDIT_DIR", "GITHUB_ACTIONS", "SUDO_UID"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def write(tmp_path):
    """Writes events, a second apart, as one run's logs."""

    def write(*events, directory=tmp_path / "logs"):
        logs = Logs(str(directory), str(directory.parent / "audit"), str(tmp_path / "work"), [])
        with write_record(tmp_path / "state", [*enumerate(events)]).open("rb") as record:
            logs.add(record)
        logs.restore()
        return directory

    return write


@pytest.fixture
def read(capfd):
    def read(*arguments, status=0):
        capfd.readouterr()
        assert main([*map(str, arguments)]) == status
        said = capfd.readouterr()
        return said.err if status else said.out

    return read


@pytest.fixture
def awfs_logs(tmp_path):
    (directory := tmp_path / "fw/logs").mkdir(parents=True)
    (directory / "access.log").write_text(AWFS_LOG)
    (tmp_path / "fw/audit").mkdir()
    manifest = manifest_of({"network": {"allowed": ["a.test"]}}, 0)
    (tmp_path / "fw/audit/policy-manifest.json").write_text(json.dumps(manifest))
    return directory


def test_later_steps_find_a_real_run_in_the_files_and_the_reports(alice, internet):
    site = internet.site("listed.test", lambda request: Reply(status=404 if "missing" in request.target else 200))
    internet.site("api.anthropic.com", model := ScriptedModel(KEY))
    script = """
        curl -s https://listed.test; curl -s 'http://listed.test/missing?token=x' http://listed.test/there
        curl -s https://other.test; curl -s --noproxy '*' https://direct.test
        for stream in false true; do
            curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "claude-sonnet-4-5", "max_tokens": 999, "stream": '$stream'}'
        done; exit 3
    """
    logs, audit = alice.top / "fw/logs", alice.top / "fw/audit"
    flags = "--allow-domains", "listed.test", "--proxy-logs-dir", logs, "--audit-dir", audit
    done = awf(alice, *flags, "--", script, env={"ANTHROPIC_API_KEY": KEY})
    assert done.returncode == 3, done.stderr

    agent, text = access.AGENT, (logs / "access.log").read_text()
    to_model = access.LLM_PROXY, "api.anthropic.com:443", "-:-", "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT"
    assert sorted(row[:6] for row in requests(text)) == [
        (agent, "direct.test", "-:-", "DNS", 403, "TCP_DENIED:HIER_NONE"),
        (agent, "listed.test", f"{site.address}:80", "GET", 200, "TCP_MISS:HIER_DIRECT"),
        (agent, "listed.test", f"{site.address}:80", "GET", 404, "TCP_MISS:HIER_DIRECT"),
        (agent, "listed.test:443", f"{site.address}:443", "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT"),
        (agent, "other.test:443", "-:-", "CONNECT", 403, "TCP_DENIED:HIER_NONE"),
        to_model,
        to_model,
    ]
    assert " 404 TCP_MISS:HIER_DIRECT http://listed.test/missing " in text
    run = alice.last_run()
    assert alice.sandboxd("logs", run["id"], "--format", "squid").stdout == text
    assert [(each["host"], each["status"], each["decision"]) for each in json_lines(logs / "audit.jsonl")] == [
        (row[1], row[4], row[5].partition(":")[0]) for row in requests(text)
    ]

    calls = json_lines(logs / "api-proxy-logs/token-usage.jsonl")
    assert [(each["provider"], each["model"], each["path"], each["streaming"]) for each in calls] == [
        ("anthropic", "claude-sonnet-4-5", "/v1/messages", is_streamed) for is_streamed in (False, True)
    ]
    assert [each["output_tokens"] for each in calls] == [tokens.output for tokens in model.billed]
    assert all(each["input_tokens"] and each["cache_read_tokens"] and each["response_bytes"] for each in calls)
    assert calls[1]["ai_credits_total"] == pytest.approx(run["llm"]["credits"])

    later = {"AWF_LOGS_DIR": str(logs), "TMPDIR": str(alice.home)}
    summary = printed(alice, "logs", "summary", env=later)
    assert summary.startswith("<details>\n<summary>Firewall Activity</summary>\n")
    assert "7 requests | 5 allowed | 2 blocked | 4 unique domains" in summary
    assert all(row in summary for row in ("| listed.test | 3 | 0 |", "| other.test | 0 | 1 |"))
    rules = json.loads(printed(alice, "logs", "stats", "--format", "json", env=later))["byRule"]
    hits = {rule["ruleId"]: rule["hits"] for rule in rules}
    assert hits == {"allow-from-api-proxy": 2, "allow-both-plain": 3, "deny-default": 2}


def test_an_agent_can_neither_read_nor_forge_logs_in_a_place_that_it_writes_to(root, internet):
    shared, victim = root.top / "shared", root.top / "victim"
    for directory in (shared, victim):
        directory.mkdir()
    logs = shared / "a/fw/logs"
    flags = "--mount", f"{shared}:{shared}:rw", "--proxy-logs-dir", logs, "--audit-dir", shared / "b/audit"
    printed(root, *flags, "--", "curl -s https://first.test; true")
    script = f"""
        cd {shared}; touch control; curl -s https://second.test >/dev/null
        cat a/fw/logs/access.log; echo forged >> a/fw/logs/access.log; echo forged > a/fw/logs/more.log
        mv a moved-a && mkdir -p a/fw/logs && echo forged > a/fw/logs/more.log && ln -s {victim}/log a/fw/logs/access.log
        mv b moved-b && ln -s {victim} b
        true
    """
    assert "first.test" not in printed(root, *flags, "--", script)
    assert (shared / "control").exists()
    assert [row[1] for row in requests((logs / "access.log").read_text())] == ["first.test:443", "second.test:443"]
    assert [path.name for path in logs.glob("*.log")] == ["access.log"]
    assert json.loads((shared / "b/audit/policy-manifest.json").read_text())["version"] == 1
    assert not [*victim.iterdir()]


def test_logs_in_the_workspace_itself_are_out_of_the_agents_reach(alice):
    (log := alice.workspace / "access.log").write_text(AWFS_LOG)
    os.chown(log, ALICE, ALICE)
    script = f"cd {alice.workspace}; touch control; cat access.log; echo forged > access.log; rm audit.jsonl; true"
    assert printed(alice, "--proxy-logs-dir", ".", "--audit-dir", ".", "--", script) == ""
    assert (alice.workspace / "control").exists()
    assert log.read_text() == AWFS_LOG


def test_a_refused_run_leaves_logs_for_whoever_typed_sudo(root):
    sudo = {"SUDO_UID": str(ALICE), "SUDO_GID": str(BOB), "TMPDIR": str(root.top)}
    done = awf(root, "--proxy-logs-dir", root.top / "fw/logs", "--dns-servers", "nonsense", "--", "true", env=sudo)
    assert done.returncode == 1
    made = [path for top in (root.top / "fw", *root.top.glob("awf-audit-*")) for path in (top, *top.rglob("*"))]
    assert {"access.log", "audit.jsonl", "token-usage.jsonl", "policy-manifest.json"} < {path.name for path in made}
    assert {(path.stat().st_uid, path.stat().st_gid) for path in made} == {(ALICE, BOB)}
    assert "No firewall activity detected." in printed(root, "logs", "summary", "--source", root.top / "fw/logs")


def test_a_run_that_is_going_is_read_and_followed_unless_a_job_names_its_logs(new_caller, awfs_logs):
    caller = new_caller(41077)  # who has no other runs
    assert "none of your runs is going" in awf(caller, "logs", "--source", "running").stderr
    script = "curl -s https://one.test >/dev/null; echo; read line; curl -s https://two.test >/dev/null"
    with caller.running(script) as client, started(caller, "logs", "-f", "--source=running") as follower:
        assert follower.stdout.readline().endswith("] CONNECT one.test → 403 (DENIED)\n")
        assert "| one.test | 0 | 1 |" in printed(caller, "logs", "summary")
        assert "one.test" not in printed(caller, "logs", "summary", env={"AWF_LOGS_DIR": str(awfs_logs)})
        client.communicate("\n")
        assert "two.test" in follower.stdout.read()
        assert follower.wait(30) == 0


def test_logs_are_written_as_a_run_goes_and_so_outlive_a_killed_awf(alice):
    def hosts():
        return [row[1] for row in requests((alice.top / "access.log").read_text())]

    flags = "--proxy-logs-dir", alice.top, "--audit-dir", alice.top, "-d", "listed.test"
    with started(alice, *flags, "--", "curl -s https://one.test >/dev/null; echo; sleep 60") as client:
        assert client.stdout.readline()
        assert eventually(hosts, 30) == ["one.test:443"]
    assert ".listed.test" in (alice.top / "policy-manifest.json").read_text()


def test_a_saved_log_is_followed_a_whole_line_at_a_time(root, awfs_logs):
    first, second = AWFS_LOG.splitlines(keepends=True)[3:]
    (log := awfs_logs / "access.log").write_text(first + second[:30])
    with started(root, "logs", "-f", "--format=raw", "--source", awfs_logs) as follower:
        assert follower.stdout.readline() == first
        with log.open("a") as file:
            file.write(second[30:])
        assert follower.stdout.readline() == second


@pytest.mark.parametrize(
    "attack",
    [
        "rm a/logs/access.log; ln -s $VICTIM/file a/logs/access.log",
        "rm a/logs/access.log; ln $VICTIM/file a/logs/access.log",
        "rm a/logs/access.log; mkfifo a/logs/access.log",
        "rm a/logs/access.log; mkdir -p a/logs/access.log/x",
        "rm a/logs/access.log; echo forged > a/logs/access.log",
        "rm -r a/logs/api-proxy-logs; ln -s $VICTIM a/logs/api-proxy-logs",
        "mv a moved; ln -s $VICTIM a",
        "mv a moved; touch a",
        "mv a moved; mkdir -p a/logs; echo forged > a/logs/more.log",
        "chmod 0 a",
        "rm -r a",
    ],
)
def test_whatever_is_left_at_the_logs_names_gives_way(tmp_path, write, attack):
    (victim := tmp_path / "victim").mkdir()
    (victim / "file").write_text("mine")
    directory = write(verdict("earlier.test", False), directory=tmp_path / "work/a/logs")
    logs = Logs(str(directory), None, str(tmp_path / "work"), [])
    subprocess.run(attack, shell=True, check=True, cwd=tmp_path / "work", env=os.environ | {"VICTIM": str(victim)})
    logs.add(write_record(tmp_path / "state", [(0, verdict("later.test", False))]).read_bytes().splitlines(True))
    logs.restore()
    assert [row[1] for row in requests((directory / "access.log").read_text())] == [
        "earlier.test:443",
        "later.test:443",
    ]
    assert [path.name for path in directory.glob("*.log")] == ["access.log"]
    assert directory.parent.stat().st_mode & 0o700 == 0o700
    assert [(path.name, path.read_text()) for path in victim.iterdir()] == [("file", "mine")]


def test_only_links_that_no_agent_could_have_left_are_followed(tmp_path, write):
    for name in ("work", "real"):
        (tmp_path / name).mkdir()
    (tmp_path / "mine").symlink_to("real")
    (tmp_path / "work/planted").symlink_to(tmp_path / "real")
    (tmp_path / "chained").symlink_to("work/planted")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").write_text("mine")
    for name, why in {"work/planted": "is a link", "chained": "is a link", "loop": "40 links", "file": "Not a"}.items():
        with pytest.raises(Refusal, match=why):
            write(directory=tmp_path / name / "logs")
    assert not [*(tmp_path / "real").iterdir()]
    (logs := tmp_path / "real/logs").mkdir()
    (logs / "access.log").symlink_to(tmp_path / "file")
    (logs / "audit.jsonl").hardlink_to(tmp_path / "file")
    write(verdict("a.test", False), directory=tmp_path / "mine/logs")
    assert len(requests((logs / "access.log").read_text())) == len(json_lines(logs / "audit.jsonl")) == 1
    assert (tmp_path / "file").read_text() == "mine"


def test_a_directory_that_the_agent_needs_has_only_the_files_hidden(tmp_path):
    work = str(tmp_path / "work")
    assert Logs(f"{work}/fw", f"{work}/fw/audit", work, []).hidden == [f"{work}/fw"]
    for directory, mounts in ((work, []), (f"{work}/fw", [f"{work}/fw/tools:/tools:ro"])):
        hidden = Logs(directory, directory, work, mounts).hidden
        assert f"{directory}/access.log" in hidden
        assert directory not in hidden


def test_each_fate_of_a_request_has_its_line(write, monkeypatch):
    monkeypatch.setattr(access, "MAX_WAITING", 2)
    plain = {"via": "http", "port": 8080, "connection": 4}
    directory = write(
        verdict("a.test", via="dns", port=None),
        verdict("1.2.0.192.in-addr.arpa", False, "dns", None),
        verdict("open.test", connection=1),
        verdict("down.test", connection=2),
        ConnectionClosed(2, "down.test", 443, None, 0, 0, "cannot connect"),
        verdict("2001:db8::1", connection=3, via="transparent"),
        verdict("2001:db8::1", connection=3, tool="mcp-servers.x"),
        ConnectionClosed(3, "2001:db8::1", 443, "2001:db8::1", 1, 1),
        verdict("a.test", via="https", request="GET /in"),
        verdict("a.test", False, via="https", request="POST /out"),
        verdict("", False, via="http", port=None),
        *(verdict("a.test", request=f"PUT /{number}", **plain) for number in range(3)),
        ConnectionClosed(4, "a.test", 8080, "192.0.2.1", 1, 1, statuses=[201]),
    )
    agent, six = access.AGENT, "[2001:db8::1]:443"
    assert requests((directory / "access.log").read_text()) == [
        (agent, "down.test:443", "-:-", "CONNECT", 503, "TCP_TUNNEL:HIER_NONE", "down.test:443"),
        (agent, six, six, "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT", six),
        (agent, "a.test", "-:-", "GET", 0, "TCP_MISS:HIER_DIRECT", "https://a.test/in"),
        (agent, "a.test", "-:-", "POST", 403, "TCP_DENIED:HIER_NONE", "https://a.test/out"),
        (agent, "-", "-:-", "-", 403, "TCP_DENIED:HIER_NONE", "-"),
        (agent, "a.test:8080", "-:-", "PUT", 0, "TCP_MISS:HIER_DIRECT", "http://a.test:8080/2"),
        (agent, "a.test:8080", "192.0.2.1:8080", "PUT", 201, "TCP_MISS:HIER_DIRECT", "http://a.test:8080/0"),
        (agent, "a.test:8080", "192.0.2.1:8080", "PUT", 0, "TCP_MISS:HIER_DIRECT", "http://a.test:8080/1"),
        (agent, "open.test:443", "-:-", "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT", "open.test:443"),
        (access.TOOL, six, "-:-", "CONNECT", 200, "TCP_TUNNEL:HIER_DIRECT", six),
    ]


def test_token_usage_adds_up_over_runs_and_tells_of_a_spent_budget(write):
    about = "vertex", "POST /v1/x:generateContent", "m"
    calls = (
        ModelCallEnded(1, *about, 200, 0.25, Usage(10, 20, 30, 40, 5), 0.5),
        ModelCallEnded(2, *about, 429, 0.1, None, 0),
        ModelCallEnded(3, *about, None, 9, None, 2, "it broke off", estimated=True),
    )
    assert not (write(*calls).parent / "audit/log.jsonl").read_text()
    refusal = ModelCallRefused("vertex", about[1], 402, "spent", budget="max-ai-credits")
    missed = ModelCallRefused("vertex", about[1], 402, "missed", budget="max-cache-misses")
    directory = write(*calls, refusal, refusal, missed)
    assert [line["event"] for line in json_lines(directory / "api-proxy-logs/events.jsonl")] == [
        "max_cache_misses_exceeded"
    ]
    lines = json_lines(directory / "api-proxy-logs/token-usage.jsonl")
    assert len({line.pop("request_id") for line in lines}) == 4
    assert re.fullmatch(r"token-usage/v\d+\.\d+\.\d+", lines[0].pop("_schema"))
    assert lines[0] == {
        "timestamp": "2026-03-01T14:00:00.000Z",
        "event": "token_usage",
        "provider": "gemini",
        "model": "m",
        "path": "/v1/x:generateContent",
        "status": 200,
        "streaming": False,
        "duration_ms": 250,
        "input_tokens": 10,
        "cache_read_tokens": 20,
        "cache_write_tokens": 30,
        "output_tokens": 40,
        "reasoning_tokens": 5,
        "input_tokens_include_cache": False,
        "ai_credits_fallback_pricing_used": False,
        "ai_credits_this_response": 0.5,
        "ai_credits_total": 0.5,
    }
    assert (lines[1]["status"], lines[1]["ai_credits_total"]) == (502, 2.5)
    (spent,) = json_lines(directory.parent / "audit/log.jsonl")
    assert (spent["max_ai_credits_exceeded"], spent["ai_credits"]) == (True, 2.5)


def test_the_manifest_explains_each_kind_of_rule(write, read):
    network = {
        "allowed": ["A.test", "=exact.test", "*.wild.test", "https://tls.test", "db.test:5432", "192.0.2.1"],
        "blocked": ["bad.a.test"],
        "allow-urls": ["GET https://urls.test/a/*"],
        "containers": ["gateway"],
        "host-gateway-ports": [80, "8000-8090"],
    }
    expected = {
        "www.a.test": "allow-both-plain",
        "db.test": "allow-both-plain",
        "192.0.2.1": "allow-both-plain",
        "exact.test": "allow-both-plain",
        "sub.exact.test": "unknown",
        "x.y.wild.test": "allow-both-regex",
        "wild.test": "unknown",
        "tls.test": "allow-https-only-plain",
        "urls.test": "allow-inspected-plain",
        "gateway": "allow-topology-peer-gateway",
        "host.docker.internal": "allow-host-ports",
    }
    refused = {"x.bad.a.test": "deny-blocked-plain", "a.test": "deny-default"}
    directory = write(*map(verdict, expected), *(verdict(host, False) for host in refused))
    manifest = manifest_of({"network": network}, 0)
    (directory / "policy-manifest.json").write_text(json.dumps(manifest))
    assert [rule["order"] for rule in manifest["rules"]] == [*range(1, len(manifest["rules"]) + 1)]
    assert (manifest["allowHostPorts"], manifest["topologyPeers"]) == ("80,8000-8090", ["gateway"])

    def audited(*filters):
        entries = json.loads(read("audit", "--source", directory, "--format", "json", *filters))
        return {entry["domain"]: entry["matchedRule"] for entry in entries}

    assert audited() == expected | refused
    assert audited("--decision", "denied") == refused
    assert [*audited("--domain", "WILD", "--rule", "unknown")] == ["wild.test"]
    assert audited("--domain", "nowhere") == {}
    assert "→ deny-default  (no rule allows a.test)" in read("audit", "--source", directory)


@pytest.mark.parametrize("is_resaved", [False, True])
def test_logs_that_awf_wrote_are_read_in_every_format(awfs_logs, read, is_resaved):
    for path in awfs_logs.parent.glob("*/*") if is_resaved else ():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    source = "--source", awfs_logs
    assert read(*source, "--format", "raw") == AWFS_LOG
    lines = read(*source).splitlines()
    assert lines[0] == "[2023-11-14 22:13:20.123] CONNECT a.test → 200 (ALLOWED) [curl/8]"
    assert lines[3] == "[2023-11-14 22:13:23.000] CONNECT b.test:8443 → 403 (DENIED)"
    assert json.loads(read(*source, "--format", "json").splitlines()[0]) == {
        "timestamp": 1700000000.123,
        "clientIp": "172.30.0.20",
        "clientPort": "4000",
        "host": "a.test:443",
        "destIp": "192.0.2.1",
        "destPort": "443",
        "protocol": "1.1",
        "method": "CONNECT",
        "statusCode": 200,
        "decision": "TCP_TUNNEL:HIER_DIRECT",
        "url": "a.test:443",
        "userAgent": "curl/8",
        "domain": "a.test",
        "isAllowed": True,
        "isHttps": True,
    }
    stats = json.loads(read(*source, "--format", "json", "stats"))
    assert [(rule["ruleId"], rule["hits"]) for rule in stats.pop("byRule")] == [
        ("allow-both-plain", 2),
        ("deny-default", 2),
    ]
    once, twice = {"allowed": 1, "denied": 0, "total": 1}, {"allowed": 0, "denied": 2, "total": 2}
    assert stats == {
        "totalRequests": 4,
        "allowedRequests": 2,
        "deniedRequests": 2,
        "uniqueDomains": 3,
        "timeRange": {"start": 1700000000.123, "end": 1700000004},
        "byDomain": {"b.test": twice, "a.test": once, "www.a.test": once},
    }
    assert "Denied:          2 (50.0%)" in read("stats", *source)
    assert read("stats", *source, "--format", "markdown") == read("summary", *source)
    assert "| 2023-11-14T22:13:23.000Z | b.test | deny-default |" in read("audit", *source, "--format", "markdown")


def test_what_an_agent_chose_stays_text(write, read):
    directory = write(verdict(HOSTILE, False, "dns", None), verdict("a.test", False, "http", 80, request=HOSTILE))
    rows = requests((directory / "access.log").read_text())
    assert len(rows) == 2
    assert re.fullmatch(r"[\w.%-]+", rows[0][1])  # gh-aw puts it into Markdown as it is
    assert "reason" not in json_lines(directory / "audit.jsonl")[0]
    page = MarkdownIt().enable("table").render(read("audit", "--source", directory, "--format", "markdown"))
    assert "&lt;img src=x&gt;" in page
    assert {len(row.split("<td>")) - 1 for row in page.split("<tr>")} == {0, 4}
    assert not re.search("<(img|a|code)", page)
    for form in ("pretty", "markdown", "json"):
        said = read("audit", "--source", directory, "--format", form)
        assert said.replace("\n", "").isprintable()
    assert json.loads(said)[0]["matchReason"].endswith(HOSTILE)


def test_a_summary_of_many_domains_fits_a_job_summary(write, read):
    names = [f"{number}.{'_' * 60}.{'x' * 60}.{'y' * 60}.test" for number in range(5000)]
    directory = write(*(verdict(name, False) for name in names), verdict("busy.test"), verdict("busy.test"))
    summary = read("summary", "--source", directory)
    assert len(summary.encode()) < 1 << 20
    assert all(text in summary for text in ("| busy.test | 2 | 0 |", "5000 blocked", "And 4001 more domains"))
    assert "...and 4950 more" in read("audit", "--source", directory, "--format", "markdown")


def test_the_logs_last_written_by_the_caller_are_found(tmp_path, read, awfs_logs, monkeypatch):
    assert "no logs were found" in read(status=1)
    assert "No log sources" in read("--list")
    logs = Logs(None, None, str(tmp_path), [])
    (forged := tmp_path / "squid-logs-99999999999999").mkdir()
    (forged / "access.log").write_text(AWFS_LOG)
    os.utime(forged / "access.log", (4e9, 4e9))
    (tick := tmp_path / "tick").touch()
    eventually(lambda: tick.touch() or tick.stat().st_ctime > (forged / "access.log").stat().st_ctime)
    logs.restore()
    assert "0 requests" in (summary := read("summary"))
    assert "deny-default" in summary  # from the manifest of the same number
    assert os.stat(logs.logs_dir).st_mode & 0o077 == 0

    assert str(forged) in read("--list")
    os.chown(forged, BOB, BOB)
    monkeypatch.setenv("AWF_LOGS_DIR", str(awfs_logs))
    assert [line.split()[:2] for line in read("--list").splitlines()[1:]] == [
        ["[preserved]", logs.logs_dir],
        ["[AWF_LOGS_DIR]", str(awfs_logs)],
    ]


def test_mistakes_and_damaged_logs_are_named(tmp_path, awfs_logs, read, capfd):
    log, source = awfs_logs / "access.log", ("--source", awfs_logs)
    assert "there is no" in read("--source", tmp_path / "absent", status=1)
    assert "holds no access.log" in read("--source", tmp_path, status=1)
    assert "'xml' is not one of" in read("stats", "--format", "xml", status=1)
    assert "has no format raw" in read("--format", "raw", "stats", *source, status=1)
    (awfs_logs.parent / "audit/policy-manifest.json").write_text('{"rules": 7}')
    assert "is not a manifest" in read("audit", *source, status=1)

    (awfs_logs / "audit.jsonl").write_bytes(b'[]\n{"host":1}\n\xff\n' + b"[" * 9999)
    log.write_text(f"{AWFS_LOG}torn")
    assert main(["summary", "--source", str(awfs_logs)]) == 0
    said = capfd.readouterr()
    assert "4 requests" in said.out
    assert "access.log:6: this is no request" in said.err
    log.write_text("")
    assert "have no entries" in read("audit", *source, status=1)
    log.write_text("x" * (2 << 20))
    assert "over 1 MiB" in read(*source, status=1)
    for plant in (lambda: log.symlink_to(__file__), lambda: os.mkfifo(log)):
        log.unlink()
        plant()
        assert "not a regular file" in read(*source, "--format", "raw", status=1)


def test_sandboxd_logs_filters_the_same_lines(root, tmp_path):
    events = [
        verdict("a.test", via="http", port=80, connection=1, request="GET /one"),
        verdict("a.test", via="http", port=80, connection=1, request="GET /two"),
        verdict("b.test", False),
        ConnectionClosed(1, "a.test", 80, "192.0.2.1", 1, 1, statuses=[200, 404]),
    ]
    path = write_record(tmp_path / "state", [*enumerate(events)])
    with path.open("a") as file:
        file.write('{"time":"2026-03-01T14:00:09Z","type":"network.verdict","via":7}\n')

    def squid(*more, source=path):
        return root.sandboxd("logs", source, "--format", "squid", *more)

    assert [row[1] for row in requests(squid("--verdict", "denied").stdout)] == ["b.test:443"]
    assert squid("--grep", "/two").stdout == (
        f'{START.timestamp() + 1:.3f} 172.30.0.20:0 a.test 192.0.2.1:80 1.1 GET 404 TCP_MISS:HIER_DIRECT http://a.test/two "-"\n'
    )
    assert "leave it out" in squid("--json").stderr
    assert "holds no events" in squid(source=__file__).stderr


def test_writing_logs_loads_nothing_slow():
    code = "import sys, sandboxd.cli.run; had = {*sys.modules}; import sandboxd.awf.logs; print(*{*sys.modules} - had)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"click", "msgspec", "typing", "dataclasses", "contextlib"} & {*loaded}
