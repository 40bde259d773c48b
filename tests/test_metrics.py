"""Metrics and health, as a scraper sees them."""

import asyncio
import gc
import json
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest
from ruamel.yaml import YAML

from firewall.alerts import Alert
from firewall.events import ConnectionClosed, NetworkVerdict
from lab.daemon import Daemon
from lab.places import CHECKOUT
from lab.prometheus import MONITORING, free_address, prometheus
from proxy.llm.events import ModelCallEnded, ModelCallRefused, Usage
from sandboxd import __version__
from sandboxd.audit.events import CallRefused, FileTouched, ProgramStarted
from sandboxd.records.events import FilesChanged, RunEnded
from sandboxd.records.record import Record
from sandboxd.telemetry.port import DEADLINE_SECONDS, PAUSE_SECONDS
from sandboxd.telemetry.service import Telemetry
from tests.caller import eventually
from tests.watched import STARTED, busy_run, get, now, samples

ENDED = RunEnded("exited", 0)
RULES = YAML(typ="safe").load(MONITORING / "alerts.yml")["groups"][0]["rules"]


@pytest.fixture
def watched(root, internet, tmp_path):
    """Root's daemon, with a metrics port, on a small disk of its own."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100M,mode=755", "small", tmp_path], check=True)
    address = free_address()
    daemon = Daemon(tmp_path, internet.trust_variables(), flags=["--metrics", address])
    daemon.address, root.environment["SANDBOXD_SOCKET"] = address, str(daemon.socket)
    daemon.scrape = lambda: samples(get(address, "/metrics")[1])
    yield daemon
    said = daemon.stop()
    subprocess.run(["umount", "--lazy", tmp_path], check=True)
    assert said == ""


@pytest.fixture
def telemetry(tmp_path):
    telemetry = Telemetry(str(tmp_path), lambda: None)
    telemetry.read_metrics = telemetry.keep_metrics()
    telemetry.scrape = lambda: samples(telemetry.read_metrics().body.decode())
    return telemetry


def play(telemetry, *events):
    async def run():
        telemetry.watch("run", {})(now(*events))

    asyncio.run(run())


def test_every_series_is_there_from_boot_and_agrees_with_the_record(watched, root, internet):
    boot = watched.scrape()
    assert {value for name, value in boot.items() if "_total" in name and not name.startswith("process")} == {0}
    assert any(name.startswith("build_info") and __version__ in name for name in boot)
    assert (boot["ready"], boot["state_disk_size_bytes"]) == (1, 100 << 20)
    assert boot["process_resident_memory_bytes"] > 1 << 20 and boot["process_open_fds"] > 3

    run = busy_run(root, internet)
    after, network, used = watched.scrape(), run["network"], run["used"]
    assert after.keys() == boot.keys()
    for verdict in ("allowed", "refused"):
        assert (
            sum(value for name, value in after.items() if f"verdicts_total{{{verdict}" in name) == network[verdict] > 0
        )
    expected = {
        "runs_total{max-turns}": 1,
        "budget_stops_total{max-turns}": 1,
        "network_bytes_total{sent}": network["sent"],
        "network_bytes_total{received}": network["received"],
        "llm_calls_total{answered,anthropic}": 1,
        "llm_calls_total{refused,anthropic}": 2,
        "llm_tokens_total{input,anthropic}": 100,
        "llm_tokens_total{cache_read,anthropic}": 30,
        "llm_tokens_total{output,anthropic}": 7,
        "llm_credits_total{anthropic}": run["llm"]["credits"],
        "run_startup_seconds_sum": used["startup_seconds"],
        "run_cpu_seconds_total": used["cpu_seconds"],
        "run_peak_memory_bytes_sum": used["peak_memory_bytes"],
        "workspaces_total{applied}": 1,
    }
    assert {name: after[name] for name in expected} == expected and all(expected.values())


def test_runs_are_counted_by_result(watched, root):
    with root.running("echo ready; read line") as client:
        assert watched.scrape()["runs_in_progress"] == 1
        client.communicate("\n")
    root.run("exit 3")
    root.run("sleep 9", "--timeout=1s")
    assert root.run("true", "--llm=anthropic").returncode == 125
    after = watched.scrape()
    assert {name: value for name, value in after.items() if name.startswith("runs_") and value} == dict.fromkeys(
        ("runs_total{success}", "runs_total{nonzero}", "runs_total{timeout}", "runs_refused_total"), 1
    )


def test_a_full_disk_is_alive_but_not_ready_and_names_no_path(watched, tmp_path):
    assert get(watched.address, "/healthz") == get(watched.address, "/readyz") == (200, "ok\n")
    (tmp_path / "filler").write_bytes(bytes(97 << 20))
    assert (get(watched.address, "/healthz")[0], get(watched.address, "/readyz")) == (200, (503, "not ready\n"))
    assert watched.scrape()["ready"] == 0 and str(tmp_path) not in get(watched.address, "/metrics")[1]
    (tmp_path / "filler").unlink()
    assert get(watched.address, "/readyz")[0] == 200


def test_the_port_serves_three_pages_and_nothing_else(watched):
    host, port = watched.address.split(":")
    assert get(watched.address, "/v1/runs") == (404, "the paths are /metrics, /healthz, /readyz\n")
    assert (get(watched.address, "/metrics", "POST")[0], get(watched.address, "/healthz?x", "HEAD")) == (405, (200, ""))
    for request in (b"\x16\x03\x01\xff\r\n\r\n", b"GET /metrics HTTP/1.1\r\nX: ".ljust(8192, b"x")):
        with socket.create_connection((host, port), 5) as client:
            client.sendall(request)
            assert client.recv(100).startswith(b"HTTP/1.1 400 ")


def test_idle_clients_cost_few_descriptors_and_do_not_hold_up_runs(watched, root):
    def held():
        return sum(each.status == "ESTABLISHED" for each in psutil.Process(watched.process.pid).net_connections("tcp"))

    with ExitStack() as clients:
        idle = [clients.enter_context(socket.create_connection(watched.address.split(":"), 5)) for _ in range(125)]
        assert root.output("echo ran") == "ran\n"
        assert 0 < held() <= DEADLINE_SECONDS / PAUSE_SECONDS + 1
        assert idle[0].recv(1) == b""
    assert get(watched.address, "/healthz")[0] == 200


def test_a_daemon_that_takes_over_gets_the_socket_and_its_queue(tmp_path):
    async def hand_over(listener):
        old, new = Telemetry(str(tmp_path), lambda: "stopping"), Telemetry(str(tmp_path), lambda: None)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        await old.start(listener.dup())
        before = await asyncio.to_thread(get, address, "/readyz")
        await old.stop_serving()
        waiting = asyncio.create_task(asyncio.to_thread(get, address, "/readyz"))
        await asyncio.sleep(0.2)
        await new.start(listener)
        after = await waiting
        await asyncio.gather(old.close(), new.close())
        return before[0], after[0]

    assert asyncio.run(hand_over(socket.create_server(("127.0.0.1", 0)))) == (503, 200)


def test_audit_events_and_alerts_are_counted_and_no_name_becomes_a_label(telemetry):
    boot = telemetry.scrape()
    play(
        telemetry,
        STARTED,
        *[ProgramStarted(2, 1, "chosen", "/chosen", [])] * 3,
        CallRefused("chosen", 2, "chosen"),
        FileTouched("decoy", "/chosen"),
        FilesChanged("/chosen", ["a", "b"], ["c"], 5),
        Alert("canary", "chosen"),
        ConnectionClosed(1, "chosen", 1, None, 0, 0, "chosen"),
        ModelCallEnded(1, "chosen", "chosen", "chosen", 500, 1, Usage(output=5, reasoning=4), 0),
        ModelCallRefused(None, "chosen", 404, "chosen"),
        RunEnded("memory", 137, "chosen", ["memory"]),
    )
    after = telemetry.scrape()
    assert after.keys() == boot.keys()
    assert {name: value for name, value in after.items() if value and re.match("(?!process).*_total", name)} == {
        "audit_programs_total": 3,
        "audit_refused_syscalls_total": 1,
        "audit_file_touches_total{decoy}": 1,
        "audit_file_changes_total{written}": 2,
        "audit_file_changes_total{deleted}": 1,
        "audit_file_changes_total{unlisted}": 5,
        "alerts_total{canary}": 1,
        "network_failures_total": 1,
        "llm_calls_total{failed,other}": 1,
        "llm_calls_total{refused,other}": 1,
        "llm_tokens_total{output,other}": 5,
        "llm_reasoning_tokens_total{other}": 4,
        "runs_total{memory}": 1,
        "run_limits_hit_total{memory}": 1,
    }


@pytest.mark.parametrize(
    ("events", "counted"),
    [
        ([STARTED], {"runs_total{failed}": 1}),  # the disk had no room for its end
        ([STARTED, ENDED, RunEnded("failed", 125)], {"runs_total{success}": 1}),  # --audit-dir could not be written
        ([], {}),
    ],
)
def test_a_run_ends_exactly_once(telemetry, events, counted):
    play(telemetry, *events)
    assert {name: value for name, value in telemetry.scrape().items() if name.startswith("runs_") and value} == counted


def test_a_failure_of_telemetry_is_told_once_and_spares_the_record(telemetry, tmp_path, capsys):
    async def run():
        record.listeners.append(telemetry.watch("run", {}))
        record.extend(now(STARTED, *[ConnectionClosed(1, "a.test", 80, None, -1, 0)] * 5, ENDED))

    record = Record(str(tmp_path))
    asyncio.run(run())
    record.close()
    after = telemetry.scrape()
    assert (record.result.events, after["telemetry_errors_total{metrics}"], after["runs_total{success}"]) == (7, 5, 1)
    assert capsys.readouterr().err.count("sandboxd: telemetry: ") == 1


def test_the_fold_keeps_up_with_a_busy_firewall(telemetry):
    pair = NetworkVerdict("connect", "a.test", 443, True, ""), ConnectionClosed(1, "a.test", 443, None, 9, 9)
    events = now(STARTED, *pair * 10_000)

    async def one_second_of_events():
        listener, began = telemetry.watch("run", {}), time.process_time()
        listener(events)
        return time.process_time() - began

    seconds = min(asyncio.run(one_second_of_events()) for _ in range(5))
    print(f"{seconds / len(events) * 1e6:.2f} µs an event")
    assert seconds < 0.1 and telemetry.scrape()["network_verdicts_total{allowed,connect}"] == 50_000


def test_memory_is_flat_over_thousands_of_runs(telemetry):
    async def run(number):
        host = f"{number}.test"
        telemetry.watch(str(number), {})(now(STARTED, NetworkVerdict("dns", host, None, False, host), ENDED))

    async def blocks_after(count):
        for number in range(count):
            await asyncio.create_task(run(number))
        gc.collect()
        return sys.getallocatedblocks()

    warm = asyncio.run(blocks_after(100))
    assert asyncio.run(blocks_after(5000)) - warm < 500
    assert telemetry.scrape()["runs_total{success}"] == 5100


def test_a_real_jails_audit_and_alerts_are_counted(watched, root):
    root.output("cat ~/.aws/credentials; unshare -U true; echo work > file")
    counted = watched.scrape()
    names = ("refused_syscalls_total", "file_touches_total{decoy}", "file_changes_total{written}", "programs_total")
    assert [counted[f"audit_{name}"] for name in names] == [1, 1, 1, 3]
    assert counted["alerts_total{canary}"] == 1


def test_the_manual_names_every_metric_and_rule(telemetry):
    manual = (CHECKOUT / "docs/monitoring.md").read_text()
    names = re.findall(r"# TYPE sandboxd_(?!process)(\w+)", telemetry.read_metrics().body.decode())
    assert [name for name in (*names, *(rule["alert"] for rule in RULES)) if f"`{name}`" not in manual] == []


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], cwd=MONITORING, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.heavy
def test_promtool_accepts_the_rules_and_sees_each_fire_and_hold_back():
    promtool("check", "config", "--lint-fatal", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")
    tests = YAML(typ="safe").load(MONITORING / "alerts_test.yml")["tests"]
    assert [test["alert_rule_test"][0]["alertname"] for test in tests] == [rule["alert"] for rule in RULES]
    for test in tests:
        assert test["alert_rule_test"][0]["exp_alerts"] and 'instance="fine"' in test["input_series"][0]["series"]


@pytest.mark.heavy
def test_prometheus_scrapes_the_daemon_and_answers_every_query(watched, root, internet):
    def values(query):
        for name, value in {"$instance": watched.address, "$__rate_interval": "1m", "$__range": "5m"}.items():
            query = query.replace(name, value)
        return [float(each["value"][1]) for each in (ask("query", query=query) or {"result": []})["result"]]

    with prometheus(watched.address) as ask:
        eventually(lambda: values("up") == [1], seconds=30)
        busy_run(root, internet)
        eventually(lambda: values('sandboxd_runs_total{result="max-turns"}') == [1])
        promtool("check", "metrics", input=get(watched.address, "/metrics")[1])

        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
        assert len(queries) > 30
        assert [query for query in queries if not any(value >= 0 for value in values(query))] == []
        assert ask("label/instance/values", **{"match[]": "sandboxd_build_info"}) == [watched.address]

        # promtool's tests make their series up; these are the daemon's own.
        selectors = {each for rule in RULES for each in re.findall(r"\b(?:up|sandboxd_\w+)(?:{.*?})?", rule["expr"])}
        assert len(selectors) >= len(RULES) and [each for each in selectors if not values(each)] == []
        loaded = ask("rules")["groups"][0]["rules"]
        assert [(rule["health"], rule["state"]) for rule in loaded] == [("ok", "inactive")] * len(RULES)
