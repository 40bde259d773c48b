"""The operator's defaults, ceiling, quotas and retention, and callers who share a daemon."""

import json
import os
import subprocess

import pytest

from lab.models import ScriptedModel
from sandboxd.errors import Refusal
from sandboxd.policy.operator_file import read_operator
from sandboxd.records.record import UNFINISHED
from sandboxd.records.retention import sweep
from tests.caller import ALICE, KEY, NEEDS_MITMPROXY, eventually
from tests.test_ecosystems import pips_own_hosts

CEILING = """\
defaults:
  network:
    dns-servers: 203.0.113.1
ceiling:
  network:
    allowed: [a.test, "*.b.test", =c.test, "db.test:5432", python]
    allow-addresses: [10.99.0.0/24]
    allow-host-ports: [5432]
  workspace: {top}
  mount: [{public}/read, "{public}/write:rw"]
  llm: [anthropic, openai=https://gateway.test/v1]
  allow-provider-tools: web-search
  live: false
  env-all: false
  timeout-minutes: 10
  memory: 1G
  cpus: 1
  pids: 100
  disk: 1G
  max-ai-credits: 50
  max-turns: 5
"""
WITHIN = """
    --allow-domains=a.test,x.a.test,*.a.test,=a.test,x.b.test,*.b.test,=c.test,db.test:5432,python
    --allow-addresses=10.99.0.128/25 --allow-host-ports=5432 --mount={public}/read/sub --mount={public}/write:/w:rw
    --llm=anthropic --llm=openai=https://gateway.test/v1/ --allow-provider-tools=web-search --dns-servers=203.0.113.1
    --timeout=600 --memory=1024M --cpus=1 --pids=100 --disk=1M --max-ai-credits=50 --max-turns=0
"""
OVER = {
    **dict.fromkeys(["--allow-domains=b.test", "--allow-domains=c.test", "--allow-domains=nota.test"], 6),
    **dict.fromkeys(["--allow-domains=*.test", "--allow-domains=a.test:22", "--allow-domains=db.test"], 6),
    **dict.fromkeys(["--allow-domains=rust", "--allow-domains=203.0.113.9"], 6),
    **dict.fromkeys(["--allow-addresses=10.99.0.0/23", "--allow-addresses=::/0"], 7),
    "--allow-host-ports=22": 8,
    **dict.fromkeys(["--upstream-proxy=http://a.test", "--dns-servers=10.99.0.9"], 5),
    "--workspace={public}/write": 9,
    **dict.fromkeys(["--mount={public}", "--mount={public}/read:rw", "--mount={public}/read/link"], 10),
    **dict.fromkeys(["--llm=gemini", "--llm=openai", "--llm=anthropic=http://localhost:9"], 11),
    "--allow-provider-tools=mcp": 12,
    "--live": 13,
    "--env-all": 14,
    "--memory=2G": 16,
    "--cpus=1.5": 17,
    "--timeout=11m": 15,
    "--pids=101": 18,
    "--disk=2G": 19,
    "--max-ai-credits=50.1": 20,
    "--max-turns=6": 21,
}
KEYS = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"], KEY)
CALL = """curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "m", "max_tokens": 9}'"""


@pytest.fixture
def bounded(anyone, public, operate):
    for name in ("read/sub", "write"):
        (public / name).mkdir(parents=True)
        os.chown(public / name, anyone.uid, anyone.uid)
    (public / "read/link").symlink_to("/etc")
    operate(CEILING.format(top=anyone.top, public=public), anyone)
    anyone.environment |= KEYS
    return anyone


def post(caller, path, body):
    command = ["curl", "-s", "--unix-socket", caller.environment["SANDBOXD_SOCKET"], "-d", json.dumps(body)]
    return json.loads(subprocess.check_output(caller.as_self(*command, f"http://d/v1/{path}")))


def test_a_request_over_the_ceiling_is_refused_with_its_line(bounded, public):
    assert bounded.output("echo ran", *WITHIN.format(public=public).split()) == "ran\n"
    for flag, line in OVER.items():
        done = bounded.run("echo ran", flag.format(public=public))
        assert (done.returncode, done.stdout) == (125, ""), flag
        assert "over the operator's ceiling" in done.stderr and f"config.yaml:{line}: " in done.stderr, done.stderr
    assert "config.yaml:16: memory: 1G" in bounded.run("true", "--dry-run", "--memory=2G").stderr
    assert "HTTPS_PROXY" in bounded.run("true", env={"HTTPS_PROXY": "http://a.test"}).stderr


def test_what_a_request_leaves_unsaid_is_held_to_the_ceiling(bounded):
    limits = "timeout 10m, memory 1G, cpus 1.0, pids 100, disk 1G, max-ai-credits 50.0, max-turns 5"
    assert limits in bounded.output("", "--dry-run")
    assert bounded.output("cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max 2>/dev/null; true") == "101\n"


@NEEDS_MITMPROXY
def test_url_rules_and_credentials_are_under_it_too(alice, operate):
    operate({"ceiling": {"network": {"allowed": ["=a.test"]}}}, alice)
    alice.environment["T"] = KEY
    alice.output("true", "--allow-urls=a.test/*", "--credential=T@a.test")
    for flag in (
        "--allow-urls=b.test/*",
        "--allow-urls=*.a.test/*",
        "--allow-urls=a.test:8443/",
        "--credential=T@b.test",
    ):
        assert "over the operator's ceiling" in alice.run("true", flag).stderr


def test_a_callers_own_registries_do_not_lift_it(alice, internet, operate):
    operate({"ceiling": {"network": {"allowed": ["python", "inside.test"]}}}, alice)
    index, evil = internet.site(pips_own_hosts()[0]), internet.site("evil.test")
    inside = internet.site("inside.test", private=True)
    registry = {"hosts": [f"={each.name}" for each in (index, evil, inside)], "mirrors": ["inside.test:80"]}
    command = ["curl", "-s", *(f"http://{each.name}" for each in (index, evil, inside))]
    request = {"command": command, "cwd": str(alice.workspace), "policy": {"network": {"allowed": ["python"]}}}
    run = post(alice, "runs", request | {"registries": {"python": registry}})
    assert "your python registry =evil.test is over the operator's ceiling" in run["notes"][0]
    eventually(lambda: alice.last_run()["state"] == "ended")
    assert [each.connections for each in (index, evil, inside)] == [1, 0, 0]


def test_defaults_add_to_lists_and_give_way_in_values(alice, internet, operate):
    defaults = {"network": {"allowed": ["a.test"], "blocked": "c.test"}, "env": {"A": "1", "B": "1"}, "pids": 50}
    operate({"defaults": defaults | {"timeout-minutes": 5}}, alice)
    for name in "abc":
        internet.site(f"{name}.test")
    script = "echo $A$B; curl -s https://a.test https://b.test https://c.test; true"
    seen = alice.output(script, "--allow-domains=b.test,c.test", "--env=B=2")
    assert seen == "12\nhello from a.test\nhello from b.test\n"
    plan = alice.output("", "--dry-run", "--pids=8192")
    assert "timeout 5m" in plan and "pids 8192" in plan


def test_a_request_may_repeat_a_default_mount_and_replace_an_alias(alice, internet, operate):
    provider = internet.site("api.anthropic.com", ScriptedModel(KEY))
    operate({"defaults": {"mount": "/usr/share:/m", "models": {"aliases": {"m": "operators"}}}}, alice)
    (alice.workspace / "policy.yaml").write_text("mount: /usr/share:/m\nmodels: {aliases: {m: callers}}")
    alice.output(CALL, "--llm=anthropic", "--policy=policy.yaml", env=KEYS)
    assert json.loads(provider.requests[0].body)["model"] == "callers"


def test_a_listed_provider_does_not_lead_to_another(alice, operate):
    operate({"ceiling": {"llm": "copilot"}}, alice)
    alice.output("true", "--llm=copilot", env={"COPILOT_GITHUB_TOKEN": KEY})
    other = {"COPILOT_PROVIDER_BASE_URL": "https://api.openai.com/v1", "COPILOT_PROVIDER_API_KEY": KEY}
    assert "over the operator's ceiling" in alice.run("true", "--llm=copilot", env=other).stderr


def test_under_a_network_ceiling_a_model_is_at_its_own_address_or_the_operators(alice, operate):
    entry = {"key": KEY, "variables": {"OPENAI_BASE_URL": "https://gateway.test/v1/"}}
    operate({"ceiling": {"network": {"allowed": []}}, "providers": {"openai": entry}}, alice)
    alice.output("true", "--llm=openai")
    alice.output("true", "--llm=openai", env=KEYS)
    for url in ("https://a.test", "http://api.openai.com", "https://api.openai.com:8443"):
        assert "over the operator's ceiling" in alice.run("true", f"--llm=openai={url}", env=KEYS).stderr


def test_the_operators_key_has_a_daily_cap_that_no_caller_can_lift(alice, operate, internet):
    internet.site("api.anthropic.com", ScriptedModel(KEY, wants=1000))
    settings = {"providers": {"anthropic": {"key": KEY}}, "prices": {"dear": {"input": 1, "output": 300_000}}}
    body = json.dumps({"model": "dear", "max_tokens": 1000})  # $300
    call = f"curl -so /dev/null -w '%{{http_code}} ' $ANTHROPIC_BASE_URL/v1/messages -d '{body}';"
    flags = "--llm=anthropic", "--max-ai-credits=100000000", "--max-daily-ai-credits=100000000"
    operate(settings, alice)
    done = alice.run(call * 3, *flags)
    assert done.stdout == "200 200 402 " and "quotas.default.max-daily-ai-credits" in done.stderr


def test_a_file_with_a_password_among_its_variables_must_be_private(tmp_path):
    (config := tmp_path / "config.yaml").write_text("defaults: {env: {TZ: UTC, SSH_AUTH_SOCK: /x, GH_TOKEN: }}")
    config.chmod(0o644)
    read_operator(str(config))
    config.write_text("defaults: {env: {DB_PASSWORD: made-up-word}}")
    with pytest.raises(Refusal, match="must be private"):
        read_operator(str(config))


def test_a_quota_bounds_one_callers_runs(alice, bob, operate):
    operate(f"quotas:\n  default: {{runs: 2}}\n  {ALICE}:\n    runs: 1\n", alice, bob)
    with alice.running("echo ready; cat") as client, bob.running("echo ready; cat"):
        done = alice.run("true")
        assert done.returncode == 125 and "config.yaml:4: runs: 1" in done.stderr
        bob.output("true")
        client.communicate()
        alice.output("true")


@pytest.mark.parametrize("section", ["ceiling", "quotas"])
def test_changing_the_budget_key_does_not_pass_the_operators_cap(alice, bob, internet, operate, section):
    provider = internet.site("api.anthropic.com", ScriptedModel(KEY))
    cap = {"max-daily-ai-credits": 3}
    prices = {"m": {"input": 0, "output": 1000}}  # 0.7 credits a call
    operate({section: cap if section == "ceiling" else {"default": cap}, "prices": prices}, alice, bob)
    runs = [
        alice.popen("run", "--llm=anthropic", f"--budget-key=k{n}", "--", "sh", "-c", CALL, env=KEYS) for n in range(8)
    ]
    said = "".join(run.communicate()[1] for run in runs)
    assert 3 <= len(provider.requests) <= 5 and "as far as the operator allows" in said
    before = len(provider.requests)
    alice.run(CALL, "--llm=anthropic", env=KEYS)
    assert len(provider.requests) == before
    assert "Hello" in bob.output(CALL, "--llm=anthropic", env=KEYS)


def test_the_lower_of_the_ceiling_and_a_quota_is_the_budgets_cap(tmp_path):
    quotas = {"default": {"max-daily-ai-credits": 9}, str(ALICE): {"max-daily-ai-credits": 0}}
    (config := tmp_path / "config.yaml").write_text(
        json.dumps({"ceiling": {"max-daily-ai-credits": 5}, "quotas": quotas})
    )
    config.chmod(0o600)
    assert [read_operator(str(config)).daily_cap(uid)[0] for uid in (ALICE, 0)] == [0, 5]


def test_jobs_that_share_a_uid_cannot_read_each_others_records_from_a_jail(anyone, public, daemon):
    os.chown(public, anyone.uid, anyone.uid)
    anyone.output("true first-jobs-word", f"--audit-dir={public}/audit")
    (public / "control").write_text("first-jobs-word")
    assert "first-jobs-word" in anyone.on_host(f"cat {public}/audit/events.jsonl")
    script = f"grep -rls first-jobs-wor[d] {public} {daemon.state}; curl -s --unix-socket {daemon.socket} http://d/v1/runs; true"
    assert anyone.output(script) == f"{public}/control\n"


def test_two_users_cannot_list_read_stop_or_mount_each_others_things_or_roots(alice, bob, root, daemon):
    for owner in (bob, root):
        owner.on_host("echo private > ~/secret; chmod 700 ~ .")
        owner.output("touch change", "--stage")
        staged = owner.last_run()["id"]
        with owner.running("echo ready; cat") as client:
            live = owner.last_run()["id"]
            assert live in owner.sandboxd("ps").stdout and live not in alice.sandboxd("ps", "--all").stdout
            for command in ("logs", "report", "verify", "suggest", "stop", "diff", "apply", "discard"):
                for run in (staged, live):
                    done = alice.sandboxd(command, run)
                    assert done.returncode != 0 and done.stdout == "" and "you have no run" in done.stderr, command
            for path in (owner.home, owner.home / "secret", owner.workspace, daemon.state / "runs"):
                for flag in (f"--mount={path}:/m", f"--mount={path}:/m:rw", f"--workspace={path}"):
                    assert alice.run("true", flag).returncode == 125
            assert client.poll() is None
        assert "change" in owner.sandboxd("diff", staged).stdout


def kept(caller):
    return [run["command"][-1] for run in json.loads(caller.sandboxd("ps", "--all", "--json").stdout)]


def test_old_records_go_but_not_a_live_one_or_one_with_changes_waiting(alice, operate):
    operate({"retention": {"age": "2s"}}, alice)
    alice.output("touch file", "--stage")
    with alice.running("echo ready; cat"):
        alice.output("true")
        assert "true" in kept(alice)
        eventually(lambda: "true" not in kept(alice))
        assert kept(alice) == ["echo ready; cat", "touch file"]


def test_a_record_that_has_a_result_stays_until_it_is_finished(tmp_path):
    (record := tmp_path / "0/run").mkdir(parents=True)
    for name in ("result.json", UNFINISHED):
        (record / name).write_text("{}")
    sweep(str(tmp_path), 0, 0)
    (record / UNFINISHED).unlink()
    sweep(str(tmp_path), 0, 0)
    assert not record.exists()


def test_over_the_size_the_caller_with_most_loses_their_oldest(alice, bob, operate):
    operate({"retention": {"size": "1M"}}, alice, bob)
    bob.output("true")
    for number in range(5):
        alice.output(f"for i in 1 2 3; do env true $(seq 6000); done # {number}")
    eventually(lambda: len(kept(alice)) < 5)
    assert kept(alice)[0].endswith("# 4") and kept(bob) == ["true"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ceiling:\n  memroy: 1G", ":2: ceiling.memroy: unknown key; the nearest is ceiling.memory"),
        ("ceiling:\n  network:\n    allowed:\n      - a.test\n      - pyhton", ":5: ceiling.network.allowed: 'pyhton'"),
        ("ceiling:\n  mount: data", ":2: ceiling.mount: expected an absolute path"),
        ("ceiling:\n  transcripts: true", ":2: ceiling.transcripts: unknown key"),
        ("ceiling:\n  memory: 1G\ndefaults:\n  memory: 2G", ":4: defaults.memory: it is over the ceiling"),
        ("defaults:\n  workspace: /srv", ":2: defaults.workspace: this is for each request"),
        ("defaults:\n  env:\n    V: 3.10", ":3: defaults.env.V: put the value in quotes"),
        ("quotas:\n  nosuchuser: {runs: 1}", ":2: quotas.nosuchuser: no user has this name"),
        ("quotas:\n  default:\n    run: 1", ":3: quotas.default.run: unknown key"),
        ("retention:\n  age: soon", ":2: retention.age: 'soon' is not a time"),
        ("retention: !forever yes", ":1: retention: YAML takes a word that starts with ! for a tag"),
        ("defaults:\n  credentials: {}", ":2: defaults.credentials"),
        ('providers:\n  openai:\n    key-file: "/\\0"', "key-file must be an absolute path"),
        ("ceiling:\n  workspace: /srv/a:b", ":2: ceiling.workspace: expected an absolute path, with no colon"),
    ],
    ids=range(14),
)
def test_a_mistake_in_the_operators_file_is_located(tmp_path, text, said):
    (config := tmp_path / "config.yaml").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    with pytest.raises(Refusal) as refusal:
        read_operator(str(config))
    assert said in str(refusal.value)
