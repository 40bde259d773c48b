"""Traces, as a collector receives them."""

import asyncio
import gc
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from lab.collector import Collector
from lab.daemon import Daemon
from lab.internet import Reply
from lab.prometheus import free_address
from proxy.llm.events import ModelCallEnded
from sandboxd import __version__
from sandboxd.audit.events import CallRefused
from sandboxd.errors import Refusal
from sandboxd.records.events import RunEnded
from sandboxd.telemetry.service import Telemetry
from sandboxd.telemetry.settings import read_tracing
from sandboxd.telemetry.spans import MAX_TEXT, MOST
from sandboxd.telemetry.traces import FLUSH_SECONDS
from tests.caller import KEY, eventually
from tests.watched import PROMPT, STARTED, busy_run, get, now, samples

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://collector.test"}
CLIENT, ERROR = 3, 2  # a span's kind and status, in the protocol


@pytest.fixture
def collector(internet):
    collector = Collector()
    collector.site = internet.site("collector.test", collector)
    return collector


@pytest.fixture
def alone(root, tmp_path):
    """Root, with a private daemon for each command."""
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    return root


@pytest.fixture
def trace(collector, monkeypatch, tmp_path):
    """Plays one run's events."""

    async def run(*events):
        telemetry = Telemetry(str(tmp_path), lambda: None)
        telemetry.watch("run", {})(now(STARTED, *events, RunEnded("exited", 0)))
        await telemetry.close()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://collector.test/v1/traces")
    return lambda *events: asyncio.run(run(*events))


def test_a_run_and_its_model_calls_join_the_callers_trace(alice, internet, collector, public):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "https://collector.test",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20made-up",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "runners",
        "OTEL_RESOURCE_ATTRIBUTES": "team=ci",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }
    daemon = Daemon(public, variables | {"SSL_CERT_FILE": str(internet.authority.file)})
    try:
        alice.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
        result = busy_run(alice, internet, TRACEPARENT=f"00-{TRACE}-{PARENT}-01", GITHUB_RUN_ID="42")
        [run] = eventually(lambda: collector.named("sandboxd run"))
    finally:
        said = daemon.stop()
    [call] = collector.named("chat claude-haiku-4-5")
    assert said == "" and collector.site.requests[0].headers["Authorization"] == "Bearer made-up"
    assert run.resource.items() >= {"service.name": "runners", "service.version": __version__, "team": "ci"}.items()
    assert (run.message.trace_id.hex(), run.message.parent_span_id.hex()) == (TRACE, PARENT)
    assert (call.message.trace_id.hex(), call.message.parent_span_id) == (TRACE, run.message.span_id)
    assert run.message.start_time_unix_nano < call.message.start_time_unix_nano < call.message.end_time_unix_nano
    assert (call.message.kind, run.message.status.code, run.attributes["error.type"]) == (CLIENT, ERROR, "max-turns")
    assert (run.attributes["sandboxd.run.id"], run.attributes["cicd.pipeline.run.id"]) == (result["id"], "42")
    assert run.attributes["sandboxd.llm.credits"] == result["llm"]["credits"]
    assert {name: value for name, value in call.attributes.items() if name.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-haiku-4-5",
        "gen_ai.usage.input_tokens": 130,
        "gen_ai.usage.cache_read.input_tokens": 30,
        "gen_ai.usage.cache_write.input_tokens": 0,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.usage.reasoning.output_tokens": 0,
    }
    events = dict(run.events)
    assert events["sandboxd.network.refused"]["server.address"] == "evil.test"
    assert events["sandboxd.llm.refused"]["sandboxd.budget"] == "max-turns"
    assert PROMPT not in str(collector.spans) and KEY not in str(collector.spans)


@pytest.mark.parametrize(
    ("variables", "spans"),
    [
        ({}, 1),
        ({"TRACEPARENT": "nonsense", "OTEL_TRACES_SAMPLER": "traceidratio"}, 1),
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-01", "TRACESTATE": "nonsense"}, 1),
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-00"}, 0),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, 0),
        ({"OTEL_SDK_DISABLED": "true"}, 0),
        ({"OTEL_TRACES_EXPORTER": "none"}, 0),
    ],
)
def test_a_private_daemon_flushes_what_is_sampled_before_it_exits(alone, collector, variables, spans):
    done = alone.run("true", env=ENDPOINT | variables)
    assert (done.returncode, done.stderr) == (0, "")
    assert [span.resource["service.name"] for span in collector.spans] == ["sandboxd"] * spans


def test_a_private_daemon_loads_no_library_unasked(alone, collector):
    def protobuf_is_mapped(variables):
        with alone.running("echo ready; read line", env=variables) as client:
            [daemon] = psutil.Process(client.pid).children()
            maps = Path(f"/proc/{daemon.pid}/maps").read_text()
            client.communicate("\n")
        return "/google/_upb/" in maps

    assert (protobuf_is_mapped({}), protobuf_is_mapped(ENDPOINT)) == (False, True)
    # Pure Python leaves no mark in the maps.
    code = """
import asyncio, sys, sandboxd.api.daemon, sandboxd.api.server as server
async def main():
    await (telemetry := server.Telemetry("/", lambda: None)).start(None)
    telemetry.watch("run", {}), telemetry.count_refusal(), await telemetry.close()
asyncio.run(main())
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = alone.on_host(f"{sys.executable} -I - <<'END'{code}END").split()
    assert {"aiohttp", "opentelemetry", "prometheus_client"} & {*loaded} == {"aiohttp"}


def test_a_silent_collector_delays_no_run_and_the_exit_only_briefly(root, internet, tmp_path):
    released = threading.Event()
    site = internet.site("collector.test", lambda request: released.wait(60) and Reply())
    daemon = Daemon(tmp_path, ENDPOINT | {"OTEL_BSP_SCHEDULE_DELAY": "10"})
    try:
        root.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
        root.output("true")
        eventually(lambda: site.requests)
        began = time.monotonic()
        assert root.output("echo ran") == "ran\n"
    finally:
        ran, said = time.monotonic(), daemon.stop()
        released.set()
    assert ran - began < 3 and FLUSH_SECONDS <= time.monotonic() - ran < FLUSH_SECONDS + 3  # an export waits 10 s
    assert said == f"sandboxd: telemetry: the collector did not take the last spans in {FLUSH_SECONDS} s\n"


def test_a_dead_collector_costs_a_private_run_one_line(alone):
    done = alone.run("echo ran; exit 7", env={"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://me:made-up@{free_address()}"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (7, "ran\n", 1)
    assert "Connection refused" in done.stderr and "made-up" not in done.stderr


def test_a_collector_that_refuses_shows_in_the_metrics(root, internet, tmp_path):
    internet.site("collector.test", lambda request: Reply(status=401))
    address = free_address()
    daemon = Daemon(tmp_path, ENDPOINT | {"OTEL_BSP_SCHEDULE_DELAY": "10"}, flags=["--metrics", address])
    try:
        root.output("true", env={"SANDBOXD_SOCKET": str(daemon.socket)})
        eventually(lambda: samples(get(address, "/metrics")[1])["telemetry_errors_total{export}"] == 1)
    finally:
        said = daemon.stop()
    assert "401" in said


def test_a_protocol_that_it_cannot_speak_is_refused_at_start(alone, tmp_path):
    variables = ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    serving = alone.sandboxd("serve", "--socket", tmp_path / "api.sock", env=variables)
    for done in (serving, alone.run("touch ran", env=variables)):
        assert done.returncode == 125 and done.stderr.count("\n") == 1
        assert "OTEL_EXPORTER_OTLP_PROTOCOL='grpc' is not supported; use http/protobuf" in done.stderr
    assert not (alone.workspace / "ran").exists()
    eventually(lambda: not list(tmp_path.glob("state/daemons/*")))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "made-up@collector:4318"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector:made-up"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer made-up"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Basic made-up=="),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such.pem"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_TRACES_SAMPLER_ARG", "50"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "-1"),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_refused_without_its_secret(name, value, monkeypatch):
    for each in (ENDPOINT | {"OTEL_TRACES_SAMPLER": "traceidratio", name: value}).items():
        monkeypatch.setenv(*each)
    with pytest.raises(Refusal, match="(?i)" + name.removeprefix("OTEL_BSP_")) as refusal:
        Telemetry("/", lambda: None)
    assert "made-up" not in str(refusal.value)


def test_traces_are_off_until_they_have_somewhere_to_go():
    assert read_tracing({"OTEL_SERVICE_NAME": "other", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}) is None
    assert read_tracing({"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_TIMEOUT": "500"}).timeout_seconds == 0.5


def test_a_flood_is_cut_short_and_counted_and_hides_no_alert(trace, collector):
    call = ModelCallEnded(1, "openai", "POST /v1/responses", "\udcff" * 9000, 200, 0.1, None, 1)
    refusals = [NetworkVerdict("dns", "x" * 9000, None, False, ""), CallRefused("bpf", 2, "sh")]
    trace(*refusals * 5000, *[call] * 1100, *[Alert("canary", "seen")] * 50)
    [run] = collector.named("sandboxd run")
    assert len(run.events) == MOST["network.refusals"] + MOST["syscall.refusals"]
    assert len(run.events[0][1]["server.address"]) == MAX_TEXT
    assert len(collector.spans) == 1 + MOST["llm.calls"] + MOST["alerts"]
    assert [run.attributes[f"sandboxd.{name}"] for name in ("network.refusals", "llm.credits")] == [5000, 1100]
    assert collector.named("alert canary")[0].attributes["sandboxd.alert.message"] == "seen"


def test_providers_and_operations_have_the_conventions_names(trace, collector):
    calls = [
        ("gemini", "POST /v1beta/models/m:streamGenerateContent", 200, "generate_content m", "gcp.gemini"),
        ("vertex", "POST /v1/publishers/google/models/m:countTokens", 200, "count_tokens m", "gcp.vertex_ai"),
        ("azure", "POST /openai/v1/embeddings", 200, "embeddings m", "azure.ai.openai"),
        ("openai", "POST /v1/completions", 200, "text_completion m", "openai"),
        ("openai", "POST /v1/chat/completions", 200, "chat m", "openai"),
        ("bedrock", "POST /model/m/converse", 429, "chat m", "aws.bedrock"),
    ]
    trace(*(ModelCallEnded(1, name, endpoint, "m", status, 1, None, 0) for name, endpoint, status, *_ in calls))
    spans = collector.spans[:-1]
    assert [(span.message.name, span.attributes["gen_ai.provider.name"]) for span in spans] == [c[3:] for c in calls]
    assert [span.attributes.get("error.type") for span in spans] == [None] * 5 + ["429"]


def test_memory_is_flat_over_thousands_of_runs_with_no_collector(monkeypatch, tmp_path):
    async def run():
        telemetry.watch("run", {})(now(STARTED, Alert("upload", "much"), RunEnded("exited", 0)))

    async def blocks_after(count):
        for _ in range(count):
            await asyncio.create_task(run())
        gc.collect()
        return sys.getallocatedblocks()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://{free_address()}")
    for name, value in {"EXPORTER_OTLP_TIMEOUT": 50, "BSP_MAX_QUEUE_SIZE": 20, "BSP_MAX_EXPORT_BATCH_SIZE": 20}.items():
        monkeypatch.setenv(f"OTEL_{name}", str(value))
    telemetry = Telemetry(str(tmp_path), lambda: None)
    warm = asyncio.run(blocks_after(1000))
    growth = asyncio.run(blocks_after(5000)) - warm
    asyncio.run(telemetry.close())
    assert growth < 5000


def test_a_real_jails_alert_and_refused_call_reach_the_collector(alone, collector):
    decoy = alone.output("cat ~/.aws/credentials; unshare -U true; true", env=ENDPOINT)
    [run], [alert] = collector.named("sandboxd run"), collector.named("alert canary")
    assert run.events == [("sandboxd.syscall.refused", {"sandboxd.syscall.name": "unshare"})]
    assert (alert.message.parent_span_id, decoy.split()[-1] in str(alert.message)) == (run.message.span_id, False)
