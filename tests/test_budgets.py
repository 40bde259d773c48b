"""Promise 5: money and turns are hard caps."""

import importlib
import json
import pkgutil
import time
import uuid

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from lab.daemon import Daemon
from lab.internet import Reply
from lab.models import ScriptedModel, json_reply
from sandboxd import store
from sandboxd.store.ledger import LEASE_SECONDS, Ledger
from sandboxd.store.schema import metadata
from tests.caller import KEY, eventually

KEYS = {"env": dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)}
ALL = ("--llm=anthropic", "--llm=openai", "--llm=gemini")
MESSAGES = "$ANTHROPIC_BASE_URL/v1/messages"
HAIKU = {"model": "claude-haiku-4-5", "max_tokens": 2000}  # a credit for 2,000 tokens out
ONE_INPUT = 0.0103  # credits, for the scripted model's 100 fresh and 30 cached tokens


def calls(count, body=HAIKU, url=MESSAGES, at_once=False):
    """A script that prints each call's status."""
    one = f"curl -s -o /dev/null -w '%{{http_code}}\\n' {url} -d '{json.dumps(body)}'"
    return f"for i in $(seq {count}); do {one} {'&' if at_once else ';'} done; wait"


def billed(model):
    """By the provider's own count, at Haiku's prices."""
    return sum(each.input * 10 + each.cached + each.output * 50 for each in model.billed) / 100_000


@pytest.fixture
def greedy(internet):
    """A model that writes as much as it is let."""
    model = ScriptedModel(KEY, wants=100_000, seconds=0.05)
    model.sites = [
        internet.site(host, model)
        for host in ("api.anthropic.com", "api.openai.com", "generativelanguage.googleapis.com")
    ]
    return model


def test_50_calls_at_once_pass_the_cap_by_at_most_one_input(anyone, greedy):
    greedy.seconds = 0.5  # so that calls overlap on a busy machine too
    done = anyone.run(calls(50, at_once=True), *ALL, "--max-ai-credits=20.5", **KEYS)
    run = anyone.last_run()
    assert 20 < billed(greedy) <= 20.5 + ONE_INPUT
    assert run["llm"]["credits"] == pytest.approx(billed(greedy))
    assert set(done.stdout.split()) == {"200", "402"} and greedy.most_at_once > 3
    assert (run["reason"], run["llm"]["shortened_calls"]) == ("max-ai-credits", 1)
    assert "raise it with --max-ai-credits" in done.stderr and "20.51 credits ($0.21)" in done.stderr


def test_a_run_that_names_no_cap_stops_at_100_dollars(root, greedy, operate):
    operate({"prices": {HAIKU["model"]: {"input": 1, "output": 30_000}}}, root)  # $60 a call
    assert root.run(calls(3), "--llm=anthropic", **KEYS).stdout.split() == ["200", "200", "402"]
    assert (root.last_run()["reason"], round(root.last_run()["llm"]["credits"], -1)) == ("max-ai-credits", 10_000)
    assert root.output(calls(3), "--llm=anthropic", "--max-ai-credits=100000000", **KEYS).split() == ["200"] * 3


def test_a_call_that_does_not_fit_waits_and_then_goes_whole(root, greedy):
    greedy.wants = 10
    assert root.output(calls(20, at_once=True), *ALL, "--max-ai-credits=2", **KEYS).split() == ["200"] * 20
    assert (greedy.most_at_once, root.last_run()["llm"]["shortened_calls"], root.last_run()["reason"]) == (
        1,
        0,
        "exited",
    )


@pytest.mark.parametrize(
    ("url", "body", "limit_is_at", "dollars_a_million"),
    [
        (
            MESSAGES,
            HAIKU | {"max_tokens": 64000, "thinking": {"type": "enabled", "budget_tokens": 30000}},
            ["max_tokens"],
            5,
        ),
        ("$OPENAI_BASE_URL/chat/completions", {"model": "gpt-4o", "messages": []}, ["max_completion_tokens"], 10),
        ("$OPENAI_BASE_URL/chat/completions", {"model": "gpt-4o", "max_tokens": 900, "n": 4}, ["max_tokens"], 4 * 10),
        ("$OPENAI_BASE_URL/responses", {"model": "gpt-4o"}, ["max_output_tokens"], 10),
        (
            "$GOOGLE_GEMINI_BASE_URL/v1beta/models/gemini-2.5-flash:generateContent",
            {},
            ["generationConfig", "maxOutputTokens"],
            2.5,
        ),
        (
            "$GOOGLE_GEMINI_BASE_URL/v1/models/gemini-2.5-flash:generateContent",
            {"generation_config": {"max_output_tokens": 9000}},
            ["generation_config", "max_output_tokens"],
            2.5,
        ),
    ],
    ids=range(6),
)
def test_the_output_limit_is_lowered_to_what_is_left(root, greedy, url, body, limit_is_at, dollars_a_million):
    assert root.output(calls(1, body, url), *ALL, "--max-ai-credits=2", **KEYS) == "200\n"
    [request] = [request for site in greedy.sites for request in site.requests]
    sent = limit = json.loads(request.body)
    for key in limit_is_at:
        limit = limit[key]
    assert limit == 20_000 // dollars_a_million
    assert sent.get("thinking", {}).get("budget_tokens", 0) < limit


@pytest.mark.parametrize(
    ("url", "error"),
    [
        (MESSAGES, {"type": "billing_error"}),
        ("$OPENAI_BASE_URL/responses", {"type": "budget_exhausted", "code": "budget_exhausted"}),
        (
            "$GOOGLE_GEMINI_BASE_URL/v1beta/models/m:streamGenerateContent",
            {"code": 402, "status": "FAILED_PRECONDITION"},
        ),
    ],
)
def test_exhaustion_is_a_402_in_the_providers_shape(root, greedy, url, error):
    reply, status = root.output(
        f"curl -s -w '\\n%{{http_code}}' {url} -d {{}}", *ALL, "--max-ai-credits=0", **KEYS
    ).splitlines()
    message = "sandboxd: the budget is used up: --max-ai-credits 0"
    assert (status, json.loads(reply)["error"], greedy.billed) == ("402", error | {"message": message}, [])


def test_turns_count_only_inference_that_was_answered(root, greedy):
    answers = iter([Reply(status=529)])
    greedy.sites[0].respond = lambda request: next(answers, None) or greedy(request)
    free = f"curl -sf $ANTHROPIC_BASE_URL/v1/models {MESSAGES}/count_tokens --next -sf {MESSAGES}/count_tokens -d {{}} >/dev/null"
    script = f"{calls(10, at_once=True)}; {free}; echo $?"
    assert sorted(root.output(script, *ALL, "--max-turns=3", **KEYS).split()) == ["0"] + ["200"] * 3 + ["402"] * 6 + [
        "529"
    ]
    assert root.last_run()["reason"] == "max-turns"


def test_a_reply_with_no_usage_is_charged_its_reservation_and_an_error_nothing(root, greedy):
    answers = iter([json_reply({"content": []}), Reply(status=500)])
    greedy.sites[0].respond = lambda request: next(answers)
    assert "1 call gave no final usage" in root.run(calls(2), *ALL, **KEYS).stderr
    reserved = root.events("llm.request")[0]["reserved"]
    assert [call["credits"] for call in root.events("llm.call")] == [reserved, 0] and reserved > 1


def test_a_model_with_no_price_is_dear_unless_the_reply_names_one_that_has(root, greedy):
    greedy.wants = 1000
    assert "no price is known for mystery" in root.run(calls(1, HAIKU | {"model": "mystery"}), *ALL, **KEYS).stderr
    assert root.last_run()["llm"]["credits"] == pytest.approx(130 * 30e-4 + 1000 * 150e-4)
    greedy.sites[0].respond = lambda request: json_reply(
        {"model": "claude-haiku-4-5", "usage": {"output_tokens": 2000}}
    )
    assert "1 credits" in root.run(calls(1, HAIKU | {"model": "auto"}), *ALL, **KEYS).stderr


def test_a_call_whose_client_left_while_it_waited_is_never_sent(root, greedy):
    greedy.wants, greedy.seconds = 10, 1
    script = f"({calls(1)}) & sleep 0.3; {calls(1).replace('curl', 'curl -m 0.2')}; sleep 0.2"
    assert root.output(script, *ALL, "--max-ai-credits=2", **KEYS).split() == ["000", "200"]
    assert len(greedy.sites[0].requests) == 1


def test_rate_limits(root, greedy):
    script = f"{calls(2)}; curl -si {MESSAGES} -d {{}}"
    seen = root.output(script, *ALL, "--rate-limit-rpm=2", **KEYS)
    assert seen.startswith("200\n200\nHTTP/1.1 429") and "Retry-After: 60" in seen and len(greedy.billed) == 2
    assert root.output(calls(3), *ALL, "--rate-limit-bytes-pm=100", **KEYS).split() == ["200", "200", "429"]


@pytest.fixture
def daily():
    return f"--budget-key={uuid.uuid4()}"


@pytest.mark.parametrize("daemons", ["one daemon", "a private daemon each"])
def test_10_runs_at_once_keep_one_daily_budget(new_caller, greedy, daily, daemons, tmp_path):
    callers = [new_caller(0) for _ in range(10)]
    for caller in callers if daemons != "one daemon" else ():
        del caller.environment["SANDBOXD_SOCKET"]
        caller.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    flags = ("--llm=anthropic", daily, "--max-daily-ai-credits=12.5", "--max-ai-credits=2.5")
    clients = [caller.popen("run", *flags, "--", "sh", "-c", calls(5, at_once=True), **KEYS) for caller in callers]
    said = [client.communicate(timeout=100)[1] for client in clients]
    assert 12 < billed(greedy) <= 12.5 + ONE_INPUT, said
    assert all("counted per machine" in summary for summary in said)
    assert callers[0].output(calls(1), *flags, **KEYS) == "402\n"
    run = callers[0].last_run()
    assert (run["reason"], run["llm"]["daily"]["credits"]) == ("max-daily-ai-credits", pytest.approx(billed(greedy)))


def test_a_daily_budget_is_one_callers_one_workflows_and_outlives_the_daemon(alice, bob, greedy, tmp_path):
    def statuses(caller, workflow):
        job = {"GITHUB_WORKFLOW_REF": f"o/r/.github/workflows/{workflow}", "SANDBOXD_SOCKET": str(daemon.socket)}
        return caller.output(calls(2), *ALL, "--max-daily-ai-credits=1", env=KEYS["env"] | job).split()

    daemon = Daemon(tmp_path, alice.environment)
    assert statuses(alice, "a.yml@refs/heads/main") == ["200", "402"]
    assert daemon.stop() == ""
    daemon = Daemon(tmp_path, alice.environment)
    assert statuses(alice, "a.yml@refs/heads/other") == ["402", "402"]
    assert statuses(alice, "b.yml@refs/heads/main") == statuses(bob, "a.yml@refs/heads/main") == ["200", "402"]
    assert daemon.stop() == ""


@pytest.mark.parametrize("cap", [["--max-daily-ai-credits=100"], []])
def test_a_call_in_flight_is_charged_if_its_proxy_is_killed(root, greedy, daily, daemon, cap):
    greedy.seconds = 5
    with root.running(f"echo ready; {calls(1)}", *ALL, daily, *cap, **KEYS) as client:
        eventually(lambda: greedy.most_at_once)
        for process in daemon.named("sandboxd-llm"):
            process.kill()
        client.wait(10)
    llm = root.last_run()["llm"]
    assert llm["daily"]["credits"] == llm["credits"] == root.events("llm.request")[0]["reserved"]


def test_a_run_does_not_start_without_its_store(root, tmp_path):
    del root.environment["SANDBOXD_SOCKET"]
    (tmp_path / "store.sqlite").write_text("not a database" * 100)
    done = root.run(
        "echo ran", *ALL, "--max-daily-ai-credits=1", env=KEYS["env"] | {"SANDBOXD_STATE_DIR": str(tmp_path)}
    )
    assert (done.returncode, done.stdout, "cannot keep the daily budget" in done.stderr) == (125, "", True)


def test_the_ledgers_window_rolls_and_a_dead_daemons_holds_become_charges(database):
    now, account = [time.time()], (0, "key")
    ledger = Ledger(database, lambda: now[0])
    assert ledger.try_hold(account, 100, "dead", 1, 60, 60) == 60
    assert ledger.try_hold(account, 100, "next", 1, 60, 60) is None
    now[0] += LEASE_SECONDS + 1
    assert ledger.try_hold(account, 100, "next", 1, 60, 60) == 40
    ledger.settle(account, "next", 1, 30)
    now[0] += 24 * 3600 - 60
    assert ledger.close_run(account, "next") == 90
    now[0] += 180
    assert ledger.close_run(account, "next") == 0


def test_the_migrations_make_the_schema(database):
    for module in pkgutil.iter_modules(store.__path__):  # each adds its tables
        importlib.import_module(f"{store.__name__}.{module.name}")
    with database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_the_ledger_serves_in_order_and_charges_a_late_call_once(database):
    now, account = [time.time()], (0, "key")
    ledger = Ledger(database, lambda: now[0])

    def ask(run, wanted):
        now[0] += 1
        return ledger.try_hold(account, 100, run, 1, wanted, 10)

    assert (ask("first", 10), ask("large", 1000), ask("small", 10)) == (10, None, None)
    ledger.settle(account, "first", 1, 1)
    assert (ask("small", 10), ask("large", 1000), ask("small", 10)) == (None, 99, None)
    for _ in range(3):
        now[0] += LEASE_SECONDS - 2
        ledger.renew("large")
        assert ask("small", 10) is None
    now[0] += LEASE_SECONDS
    assert (ask("small", 10), ledger.close_run(account, "small")) == (10, 21)
    ledger.settle(account, "large", 1, 5)
    assert ledger.close_run(account, "large") == 16


def test_a_refusal_after_reserving_gives_the_reservation_back(root, greedy, daily):
    bad = HAIKU | {"max_tokens": 64000, "thinking": {"budget_tokens": -1}}
    flags = (daily, "--max-ai-credits=10", "--max-daily-ai-credits=10", "--timeout=20s")
    assert root.output(f"{calls(1, bad)}; {calls(1)}", *ALL, *flags, **KEYS).split() == ["400", "200"]
    assert root.last_run()["llm"]["daily"]["credits"] == pytest.approx(1 + ONE_INPUT)


@pytest.mark.parametrize("cap", ["--max-ai-credits=1000", "--max-daily-ai-credits=1000"])
def test_under_a_cap_a_call_with_provider_tools_runs_alone(root, greedy, daily, cap):
    searching = HAIKU | {"tools": [{"type": "web_search_20250305"}]}
    root.output(calls(5, searching, at_once=True), *ALL, daily, cap, "--allow-provider-tools=web-search", **KEYS)
    assert (len(greedy.billed), greedy.most_at_once) == (5, 1)


def test_the_agent_cannot_choose_a_discount_but_pays_for_a_dearer_tier(root, greedy):
    bodies = [
        {"model": "gpt-5.4", "max_output_tokens": 1000, "service_tier": tier} for tier in ("auto", "flex", "priority")
    ]
    root.output("; ".join(calls(1, body, "$OPENAI_BASE_URL/responses") for body in bodies), *ALL, **KEYS)
    for kind, key in (("llm.request", "reserved"), ("llm.call", "credits")):
        standard, flex, priority = (event[key] for event in root.events(kind))
        assert standard == flex < priority


def test_input_that_a_server_adds_is_reserved_for_once_it_has_been_seen(root, greedy):
    greedy.sites[0].respond = lambda request: json_reply({"usage": {"input_tokens": 100_000, "output_tokens": 1}})
    root.output(calls(2), *ALL, **KEYS)
    first, second = (event["reserved"] for event in root.events("llm.request"))
    assert first < root.events("llm.call")[0]["credits"] < second


def test_a_call_that_breaks_off_unanswered_is_charged_unless_it_failed_at_once(root, greedy):
    delays = iter([0, 0.5])

    def hang_up(request):
        time.sleep(next(delays))
        raise ConnectionAbortedError

    greedy.sites[0].respond = hang_up
    assert root.output(calls(2), *ALL, **KEYS).split() == ["502", "502"]
    assert [call["credits"] for call in root.events("llm.call")] == [0, root.events("llm.request")[1]["reserved"]]


def test_an_advisors_tokens_are_priced_as_its_own(root, greedy):
    advice = {"type": "advisor_message", "model": "claude-opus-4-5", "output_tokens": 2000}
    greedy.sites[0].respond = lambda request: json_reply({"usage": {"output_tokens": 2000, "iterations": [advice]}})
    root.output(calls(1), *ALL, **KEYS)
    assert (root.last_run()["llm"]["credits"], root.last_run()["llm"]["usage"]["output"]) == (1 + 5, 4000)


def test_a_late_refund_leaves_the_window_with_the_charge_that_it_undoes(database):
    now, account = [time.time()], (0, "key")
    ledger = Ledger(database, lambda: now[0])
    ledger.try_hold(account, 100, "stalled", 1, 90, 90)
    now[0] += 60
    ledger.try_hold(account, 100, "other", 1, 0, 0)
    now[0] += 3600
    ledger.settle(account, "stalled", 1, 100)
    now[0] += 23.5 * 3600
    assert ledger.try_hold(account, 100, "next", 1, 90, 90) == 0
