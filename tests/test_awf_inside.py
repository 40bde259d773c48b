"""What steps written for AWF find in a jail, and the keys of the policy that give it to them."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import asdict
from ruamel.yaml import YAML

from firewall.names import Destination
from firewall.policy import FirewallPolicy
from firewall.rules import Rules, parse_rule
from lab.internet import Reply
from lab.models import ScriptedModel, json_reply
from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.base import Report
from proxy.llm.dialects.bedrock import CONVERSE
from proxy.llm.dialects.google import GENERATE_CONTENT
from proxy.llm.dialects.openai import CHAT, RESPONSES
from proxy.llm.events import Usage
from proxy.llm.models import Models, NeedsList
from proxy.llm.policy import ModelRules
from proxy.llm.providers import PROVIDERS
from proxy.llm.steering import Warnings, add_instruction
from sandboxd.cli.suggest import Attempts, policy_lines
from sandboxd.errors import Refusal
from sandboxd.policy.ceiling import Ceiling
from sandboxd.policy.domains import Domains
from sandboxd.policy.model import Policy, convert
from sandboxd.policy.network_model import Network
from sandboxd.policy.operator import Operator, Settings
from tests.caller import KEY
from tests.tools import policy_file

ANTHROPIC = {"ANTHROPIC_API_KEY": KEY}
CLIENT = """
import json, os, urllib.request, urllib.error
def ask(url, body=None):
    try:
        reply = urllib.request.urlopen(url, body and json.dumps(body).encode())
    except urllib.error.HTTPError as error:
        reply = error
    return reply.status, json.load(reply)
def say(model="claude-haiku-4-5"):
    body = {"model": model, "max_tokens": 16, "system": "Be brief.", "messages": []}
    return ask(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body)
"""


def inside(caller, policy, expression, env):
    flags = "--policy", policy_file(caller, {"awf-sidecars": True} | policy)
    return json.loads(caller.python(f"{CLIENT}\nprint(json.dumps({expression}))", *flags, env=env))


def listing(*names):
    model = ScriptedModel(KEY)

    def answer(request):
        reply = model(request)
        return (
            json_reply({"data": [{"id": name} for name in names]})
            if request.method == "GET" and reply.status == 200
            else reply
        )

    return answer


@pytest.fixture
def host_port():
    class Hello(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nthe host ")

    with ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize(
    ("rule", "opened", "closed"),
    [
        ("https://a.test", "a.test:443 x.a.test:443", "a.test:80"),
        ("HTTP://*.a.test/", "x.a.test:80", "x.a.test:443 a.test:80"),
        ("api-*.a.test", "api-1.a.test:443 api-x.y.a.test:80", "x.api-1.a.test:443 api-1.a.test.b.test:443 a.test:80"),
        ("*.S3.*.a.test", "b.s3.eu.a.test:443", "s3.eu.a.test:443 b.s3.a.test:443"),
        ("*cdn.test", "cdn.test:443 x.mycdn.test:443", "cdn.test.x:443"),
        ("https://docs.*", "docs.a.test:443", "docs.a.test:80 x.docs.test:443"),
        ("db*.a.test:5432", "db1.a.test:5432", "db1.a.test:443"),
        ("*a*", "a.test:443", "[2001:db8::a]:443"),
    ],
)
def test_a_rule_may_have_a_scheme_and_inner_wildcards(rule, opened, closed):
    def allows(rules, place):
        host, _, port = place.rpartition(":")
        return rules.decide(Destination(host.strip("[]"), int(port))).allowed

    rules = Rules(FirewallPolicy(allowed=["other.test", rule]))
    assert [allows(rules, each) for each in opened.split()] == [True] * len(opened.split())
    assert not any(allows(rules, each) for each in closed.split())
    blocking = Rules(FirewallPolicy(allowed=[rule], blocked=[rule]))
    assert not any(allows(blocking, each) for each in opened.split())


@pytest.mark.parametrize(
    "rule", ["*", "*.*", "*.*.com", "10.*", "a*..b", "a*[b].c", "=a*.b", "ftp://a.b", "https://a.b:1"]
)
def test_a_wildcard_for_everything_and_other_odd_rules_are_refused(rule):
    with pytest.raises(ValueError):
        parse_rule(rule)


def test_a_wildcard_that_strangers_can_match_gets_a_note_and_their_number_is_bounded():
    assert [note.split()[0] for note in Domains(Network(allowed=["a.*", "x*.a.test"]), {}, {}).notes] == ["a.*"]
    with pytest.raises(Refusal, match="more than 1,000 rules"):
        Domains(Network(allowed=[f"a{number}*.test" for number in range(1001)]), {}, {})


@pytest.mark.parametrize(
    ("most", "within", "over"),
    [
        ({"allowed": ["https://a.test"]}, {"allowed": ["https://x*.a.test"]}, {"allowed": ["a.test"]}),
        ({"allowed": ["a.test"]}, {"allowed": ["x*.a.test"]}, {"allowed": ["*a.test"]}),
        ({"allowed": ["x*.a.test"]}, {"allowed": ["x*.a.test", "=x1.a.test"]}, {"allowed": ["x1.a.test"]}),
        ({"allow-host-ports": [80, 81]}, {"host-gateway-ports": ["80-81"]}, {"host-gateway-ports": ["80-82"]}),
        ({"containers": ["db"]}, {"containers": ["db"]}, {"containers": ["other"]}),
        ({"allow-addresses": []}, {}, {"containers": ["db"]}),
    ],
)
def test_the_ceiling_bounds_each_new_way_out(most, within, over):
    lines = dict.fromkeys((f"ceiling.network{key}" for key in ("", *(f".{key}" for key in most))), "a line")
    ceiling = Ceiling(Operator(convert({"ceiling": {"network": most}}, Settings), lines=lines), {})

    def check(network):
        policy = ceiling.settle(convert({"network": network}, Policy))
        ceiling.check_way_out(FirewallPolicy(allowed=policy.network.allowed), [])

    check(within)
    with pytest.raises(Refusal, match="over the operator's ceiling"):
        check(over)
    assert ceiling.docker_host({"DOCKER_HOST": "unix:///callers"}, {}) is None


@pytest.mark.parametrize(("scheme", "other"), [("https", "http"), ("http", "https")])
def test_a_ceiling_with_a_scheme_allows_urls_and_servers_with_that_scheme(scheme, other):
    settings = convert({"ceiling": {"network": {"allowed": [f"{scheme}://a.test"]}}}, Settings)
    ceiling = Ceiling(Operator(settings, lines={"ceiling.network.allowed": "a line"}), {})
    for check in (ceiling.check_remote, lambda url: ceiling.check_way_out(FirewallPolicy(urls=[url]), [])):
        check(f"{scheme}://a.test/mcp")
        with pytest.raises(Refusal, match=r"the host a\.test is over"):
            check(f"{other}://a.test/mcp")


def test_the_host_is_reached_by_name_at_the_listed_ports_and_localhost_stays_the_jails(alice, host_port):
    url = f"http://host.docker.internal:{host_port}"
    bind = f"python3 -c 'import socket; socket.create_server((\"\", {host_port}))'"
    script = f"curl -sf {url}; curl -sf --noproxy '*' {url}; curl -sf localhost:{host_port} || {bind} && echo free"
    assert alice.output(script, f"--host-gateway-ports={host_port - 1}-{host_port}") == "the host the host free\n"
    assert [event.get("statuses") for event in alice.events("network.closed")].count([200]) == 1
    done = alice.run(f"curl -s {url}; curl -s --noproxy '*' {url}", f"--host-gateway-ports={host_port - 1}")
    assert "the host " not in done.stdout and f"--host-gateway-ports {host_port}" in done.stdout


def test_suggest_keeps_hosts_with_a_scheme_containers_and_ports_of_the_host():
    attempts = Attempts()
    attempts.add({"type": "run.started", "policy": {"network": {"allowed": ["https://a.test"]}}})
    rules = Rules(FirewallPolicy(allowed=["https://a.test"], containers={"db": "192.0.2.5"}, host_ports=[(81, 81)]))
    for host, port in (("a.test", 443), ("db", 5432), ("host.docker.internal", 81), ("host.docker.internal", 82)):
        verdict = {key: value for key, value in asdict(rules.decide(Destination(host, port))).items() if value}
        attempts.add(
            {"type": "network.verdict", "via": "connect", "host": host, "port": port, "allowed": False} | verdict
        )
    network = YAML(typ="safe").load("\n".join(policy_lines("run", attempts, {}, [])))["network"]
    assert network == {"allowed": ["=a.test"], "host-gateway-ports": [81, 82], "containers": ["db"]}


def test_neither_the_host_nor_a_container_leads_past_the_llm_proxy_or_a_block():
    upstreams = {"localhost:8001": "openai", "192.0.2.5:8001": "openai"}
    nearby = {"host_ports": [(8000, 8002)], "containers": {"box": "192.0.2.5"}}
    rules = Rules(FirewallPolicy(blocked=["=box:8002", "host.docker.internal:8002"], proxy_only=upstreams, **nearby))
    for host in ("host.docker.internal", "box"):
        assert [rules.decide(Destination(host, port)).allowed for port in (8000, 8001, 8002)] == [True, False, False]
    assert not rules.decide(Destination("192.0.2.5", 8000)) and not rules.decide(Destination("x.box", 8000))
    narrowed = Rules(FirewallPolicy(urls=["http://box:8000/api/*"], **nearby))
    assert [narrowed.decide(Destination("box", port)).inspected for port in (8000, 8001)] == ["http", None]


def test_a_container_that_cannot_be_looked_up_keeps_the_command_from_running(alice):
    with socket.socket(socket.AF_UNIX) as private:
        private.bind(path := str(alice.top / "engine.sock"))
        (alice.top / "engine.sock").chmod(0o600)
        for engine, cause in ((path, "you may not use"), (f"{path}.gone", "no Docker engine")):
            done = alice.run("echo ran", "--allow-containers=box", env={"DOCKER_HOST": f"unix://{engine}"})
            assert (done.returncode, done.stdout) == (125, "") and cause in done.stderr


def test_each_provider_has_awfs_port_variables_health_and_reflection(alice, internet):
    anthropic = internet.site("api.anthropic.com", listing("claude-haiku-4-5", "claude-opus-4-5"))
    openai = internet.site("api.openai.com", listing("gpt-5.4"))
    policy = {"llm": ["anthropic", "openai"], "max-turns": 2, "models": {"blocked": ["*opus*"]}, "env-all": True}
    calls = """[say(), ask("http://172.30.0.30:10000/responses", {"model": "gpt-5.4", "input": "hi"}), say(),
        ask("http://api-proxy:10002/chat/completions", {"model": "x"}), ask("http://api-proxy:10000/v1/files"),
        [ask(f"http://api-proxy:{port}/health") for port in (10000, 10001, 10003)],
        ask("http://api-proxy:10003/reflect")[1], dict(os.environ), os.popen("$CLAUDE_CODE_API_KEY_HELPER").read()]"""
    shown = inside(alice, policy, calls, ANTHROPIC | {"OPENAI_API_KEY": KEY})
    *replies, healths, reflected, variables, helped = shown
    assert [status for status, _ in replies] == [200, 200, 402, 403, 403] and KEY not in json.dumps(shown)
    assert replies[2][1]["error"]["type"] == "max_runs_exceeded"
    assert "Maximum LLM invocations exceeded (2 / 2)." in replies[2][1]["error"]["message"]
    assert replies[3][1]["error"]["type"] == "provider_not_configured"
    assert [each.target for each in openai.requests] == ["/v1/responses", "/v1/models"]
    assert [each.method for each in anthropic.requests] == ["POST", "GET"]

    assert [status for status, _ in healths] == [200, 200, 503]
    assert [name for name, is_on in healths[0][1]["providers"].items() if is_on] == ["openai", "anthropic"]
    assert [(each["port"], each["configured"], each["models"]) for each in reflected["endpoints"][:3]] == [
        (10000, True, ["gpt-5.4"]),
        (10001, True, ["claude-haiku-4-5"]),
        (10002, False, None),
    ]
    assert reflected["runs"] == {"enabled": True, "max_runs": 2, "invocation_count": 2, "remaining_runs": 0}
    calls = alice.events("llm.call")
    assert reflected["ai_credits"]["total"] == pytest.approx(sum(call["credits"] for call in calls))
    assert [call["upstream"] for call in calls[:2]] == ["api.anthropic.com:443", "api.openai.com:443"]
    assert [(call["endpoint"], call["status"]) for call in calls[2:]] == [("GET /v1/models", 200)] * 2

    assert variables["OPENAI_BASE_URL"] == "http://172.30.0.30:10000" and "COPILOT_API_URL" not in variables
    assert variables["CODEX_API_KEY"] == variables["OPENAI_API_KEY"]
    assert variables["ANTHROPIC_AUTH_TOKEN"] == helped.strip()


def test_a_request_for_the_list_that_outlasts_the_run_is_on_record(alice, internet):
    def answer(request):
        if request.method == "GET":
            asked.set()
            over.wait(60)
        asked.wait(60)
        return json_reply({})

    asked, over = threading.Event(), threading.Event()
    internet.site("api.anthropic.com", answer)
    flags = "--policy", policy_file(alice, {"awf-sidecars": True}), "--llm=anthropic", "--transcripts"
    script = """curl -s api-proxy:10000/reflect & curl -s api-proxy:10001/v1/messages/count_tokens -d '{}'"""
    try:
        alice.output(script, *flags, env=ANTHROPIC)
    finally:
        over.set()
    assert [call.get("error") for call in alice.events("llm.call")] == [None, "it gave no list of its models"]
    assert alice.sandboxd("verify", alice.last_run()["id"]).returncode == 0


def test_azure_answers_at_openais_port(alice, internet):
    site = internet.site("lab.openai.azure.com", ScriptedModel(KEY))
    azure = {"AZURE_OPENAI_API_KEY": KEY, "AZURE_OPENAI_ENDPOINT": "https://lab.openai.azure.com"}
    call = 'ask("http://api-proxy:10000/chat/completions", {"model": "gpt-5.4", "messages": []})[0]'
    assert inside(alice, {"llm": ["azure"]}, call, azure) == 200
    assert [each.target for each in site.requests] == ["/openai/v1/chat/completions"]


def test_with_no_key_the_sidecars_still_answer_and_squids_address_is_the_firewall(alice, internet):
    for name in ("allowed.test", "other.test"):
        site = internet.site(name, lambda request: Reply(b"hello "))
    script = """curl -sf api-proxy:10000/reflect | grep -c '"configured": false'; echo $HTTPS_PROXY
        for host in allowed other; do curl -sfx $SQUID_PROXY_HOST:$SQUID_PROXY_PORT https://$host.test; done; true"""
    flags = "--policy", policy_file(alice, {"awf-sidecars": True}), "--allow-domains=allowed.test"
    assert alice.output(script, *flags) == "1\nhttp://172.30.0.10:3128\nhello " and not site.requests


GH_AW = {
    "agent": ["sonnet", "any"],
    "any": ["copilot/*", "anthropic/*", "google/*"],
    "auto": ["copilot/auto", "agent"],
    "loop": ["again"],
    "again": ["loop", "opus"],
    "opus": ["copilot/*opus*", "anthropic/*opus*"],
    "sonnet": ["anthropic/*sonnet-4-5*", "anthropic/*SONNET-4-6*"],
    "gpt-5": ["openai/gpt-5*"],
    "gpt-5.4": ["openai/gpt-5.4*"],
    "pro": ["google/gemini-*pro*"],
}
LISTED = {
    "anthropic": "claude-3-opus-20240229 claude-opus-4-20250514 claude-opus-4-5-20251101 claude-opus-4-10 claude-opus-5"
    " claude-sonnet-4-5-20250929 claude-sonnet-4-6",
    "openai": "gpt-5-2025-08-07 gpt-5.4-mini gpt-5.4 gpt-5.4-nano-2026-03-17",
    "gemini": "gemini-2.5-pro-preview-06-05 gemini-3-pro gemini-3-flash",
    "copilot": "",
}


@pytest.mark.parametrize(
    ("provider", "asked", "chosen"),
    [
        ("anthropic", "Opus", "claude-opus-4-10"),  # the newest that is not blocked
        ("anthropic", "agent", "claude-sonnet-4-6"),
        ("anthropic", "loop", "claude-opus-4-10"),
        ("anthropic", "gpt-5", "gpt-5"),
        ("openai", "gpt-5", "gpt-5.4"),
        ("openai", "gpt-5.4", "gpt-5.4"),
        ("gemini", "pro", "gemini-3-pro"),
        ("copilot", "auto", "auto"),
        ("copilot", "opus", "opus"),
    ],
)
def test_an_alias_with_patterns_stands_for_the_newest_model_that_is_allowed(provider, asked, chosen):
    models = Models(ModelRules(blocked=["*opus-5"], aliases=GH_AW), list(PROVIDERS))
    models.listed = {name: names.split() for name, names in LISTED.items()}
    assert models.choose(provider, asked) == chosen


def test_a_model_that_the_provider_has_wins_over_an_alias_and_only_an_alias_needs_the_list():
    models = Models(ModelRules(aliases=GH_AW), list(PROVIDERS))
    assert models.choose("openai", "gpt-4.1") == "gpt-4.1"
    with pytest.raises(NeedsList):
        models.choose("openai", "gpt-5")
    models.listed["openai"] = ["gpt-5", "gpt-5.4"]
    assert models.choose("openai", "gpt-5") == "gpt-5"


def test_aliases_of_whole_names_nest_only_as_in_awf():
    aliases = {"a": ["b"], "b": ["openai/c"]}
    each = (Models(ModelRules(aliases=aliases, always_nest=nests), list(PROVIDERS)) for nests in (False, True))
    assert [models.choose("openai", "a") for models in each] == ["b", "c"]


def test_an_alias_is_resolved_by_one_request_for_the_list_and_the_key_goes_in_the_chosen_header(alice, internet):
    site = internet.site("gateway.test", listing("claude-opus-4-1", "claude-opus-4-5"))
    policy = {
        "llm": ["anthropic=https://gateway.test/base"],
        "llm-auth-headers": ["anthropic=api-key"],
        "models": {"aliases": ["plan=big?effort=high", "big=anthropic/*opus*"]},
    }
    assert inside(alice, policy, '[say("plan")[0], say("big")[0]]', ANTHROPIC) == [200, 200]
    assert [each.target for each in site.requests] == ["/base/v1/models?limit=1000", *["/base/v1/messages"] * 2]
    assert {json.loads(each.body)["model"] for each in site.requests[1:]} == {"claude-opus-4-5"}
    assert {(each.headers.get("api-key"), each.headers.get("x-api-key")) for each in site.requests} == {(KEY, None)}


def test_with_no_list_an_alias_goes_on_as_it_is_and_the_record_says_why(alice, internet):
    model = ScriptedModel(KEY)
    site = internet.site("api.anthropic.com", lambda asked: model(asked) if asked.body else json_reply({}, 404))
    policy = {"llm": ["anthropic"], "models": {"aliases": ["big=anthropic/*opus*"]}}
    assert inside(alice, policy, '[say("big")[0], say("big")[0]]', ANTHROPIC) == [200, 200]
    assert [each.body and json.loads(each.body)["model"] for each in site.requests] == [b"", "big", "big"]
    assert alice.events("llm.call")[0]["error"] == "it gave no list of its models"


@pytest.mark.parametrize(
    ("limit", "answers", "statuses"),
    [
        ("max-cache-misses", [0, 9, 0, 0, 9], [200, 200, 200, 200, 402]),
        ("max-permission-denied", [401, 9, 403, 9], [401, 200, 403, 402]),
    ],
)
def test_cache_misses_in_a_row_and_denials_stop_the_calls(alice, internet, limit, answers, statuses):
    def answer(request):
        usage = {"input_tokens": 5, "output_tokens": 1, "cache_read_input_tokens": (number := answers[len(heard)])}
        heard.append(request)
        return json_reply({}, number) if number > 400 else json_reply({"usage": usage})

    heard = []
    internet.site("api.anthropic.com", answer)
    assert inside(alice, {"llm": ["anthropic"], limit: 2}, f"[say()[0] for _ in {answers}]", ANTHROPIC) == statuses
    assert len(heard) == len(answers) - 1 and alice.events("run.ended")[0]["reason"] == limit


@pytest.mark.parametrize("is_on", [True, False])
def test_the_model_is_warned_once_when_its_credits_run_low(alice, internet, is_on):
    inputs = [850_000, 1, 1]  # at a dollar for a million
    site = internet.site("api.anthropic.com", lambda request: json_reply({"usage": {"input_tokens": inputs.pop(0)}}))
    inside(
        alice,
        {"llm": ["anthropic"], "max-ai-credits": 100, "budget-warnings": is_on},
        "[say(), say(), say()]",
        ANTHROPIC,
    )
    systems = [json.dumps(json.loads(each.body)["system"]) for each in site.requests]
    assert ["[AWF TOKEN WARNING] This run has used 80%" in each for each in systems] == [False, is_on, False]
    assert all("Be brief." in each for each in systems)


def test_copilots_own_count_of_cache_writes_is_read():
    details = [{"token_type": "input", "token_count": 3}, {"token_type": "cache_write", "token_count": 90}]
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 7}}
    CHAT.read({"usage": usage, "copilot_usage": {"token_details": details}}, report := Report())
    assert CHAT.usage(report.counts)[0] == Usage(input=3, cache_read=7, cache_write=90, output=1)


def test_each_share_of_the_time_is_told_once():
    warnings = Warnings("")
    told = [warnings.due(used, 0).partition("%")[0][-2:] for used in (0.79, 0.8, 0.85, 0.96, 0.97, 1.5)]
    assert told == ["", "80", "", "95", "", "99"]


@pytest.mark.parametrize(
    ("dialect", "body"),
    [
        (MESSAGES, {"system": [{"type": "text", "text": "own"}]}),
        (CONVERSE, {"system": [{"text": "own"}]}),
        (CHAT, {"messages": [{"role": "system", "content": "own"}, {"role": "user", "content": "hi"}]}),
        (RESPONSES, {"instructions": "own"}),
        (GENERATE_CONTENT, {"system_instruction": {"parts": {"text": "own"}}}),
    ],
)
def test_a_warning_follows_the_clients_own_instructions(dialect, body):
    keys = [*body]
    add_instruction(dialect, body, "warning")
    assert 0 < json.dumps(body).find("own") < json.dumps(body).find("warning") and [*body] == keys


def test_a_copied_mount_a_workdir_and_excluded_variables(alice, internet):
    alice.on_host("mkdir -m700 ~/.tool; echo settings > ~/.tool/file; echo private > ~/.tool/token")
    flags = "--mount=~/.tool:copy", "--hide=~/.tool/token", "--workdir=~/.tool", "--env-all", "--llm=anthropic"
    flags += "--exclude-env=ONE,TWO", "--env=TWO", "--exclude-env=ANTHROPIC_API_KEY"
    shown = alice.output(
        "echo more >> file; cat *; echo $ONE$TWO$SIX", *flags, env=ANTHROPIC | {"ONE": "1", "TWO": "2", "SIX": "6"}
    )
    assert shown == "settings\nmore\n6\n" and (alice.home / ".tool/file").read_text() == "settings\n"
    done = alice.run("echo ran", "--workdir=/nowhere")
    assert (done.returncode, done.stdout) == (125, "") and "cannot start in /nowhere" in done.stderr


def test_a_step_summary_can_be_written_only_if_it_is_passed_and_is_not_the_runners(alice):
    alice.on_host("mkdir ../shared ../temp; touch ../shared/summary ../shared/env ../temp/summary; ln -s temp ../link")
    shared, temp, passing = alice.top / "shared", alice.top / "temp", "--env=GITHUB_STEP_SUMMARY"
    for place, flag, more, written in (
        (shared, "--env-all", {}, ""),
        (temp, passing, {"RUNNER_TEMP": str(alice.top / "link")}, ""),
        (temp, f"{passing}={shared}/summary", {}, ""),
        (shared, passing, {"GITHUB_ENV": f"{shared}/env"}, ""),  # as in a container action
        (shared, passing, {}, "hi\n"),
    ):
        runner = {"RUNNER_TEMP": str(temp), "GITHUB_STEP_SUMMARY": f"{place}/summary"} | more
        alice.output(f"echo hi > {place}/summary; true", f"--mount={place}:rw", flag, env=runner)
        assert (place / "summary").read_text() == written
