"""Promise 6: everything is on record, where the agent cannot read or alter it."""

import hashlib
import json

from lab.models import ScriptedModel
from tests.caller import KEY


def test_a_run_leaves_a_whole_chained_record(anyone, internet):
    internet.site("listed.test")
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    script = """
        curl -s https://listed.test 'http://unlisted.test/path?token=x'
        curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "m"}'; touch file; exit 3
    """
    flags = ("--allow-domains", "listed.test", "--llm", "anthropic", "--audit-dir", "../audit/new")
    anyone.run(script, *flags, env={"ANTHROPIC_API_KEY": KEY})
    audit = anyone.top / "audit/new"
    lines = (audit / "events.jsonl").read_bytes().splitlines()
    events, result = [*map(json.loads, lines)], json.loads((audit / "result.json").read_text())

    hashes = [hashlib.sha256(line).hexdigest() for line in lines]
    assert [event["prev"] for event in events] == ["0" * 64, *hashes[:-1]]
    assert [(event["v"], event["seq"]) for event in events] == [(1, n + 1) for n in range(len(events))]
    assert (result["events"], result["last_hash"], result["exit_status"]) == (len(events), hashes[-1], 3)
    assert (events[0]["type"], events[-1]["type"]) == ("run.started", "run.ended")
    assert {"llm.request", "llm.call", "network.closed", "workspace.settled"} < {event["type"] for event in events}
    verdicts = [(e["host"], e["allowed"], e.get("rule"), e.get("request")) for e in events if "allowed" in e]
    assert verdicts == [("listed.test", True, "listed.test", None), ("unlisted.test", False, None, "GET /path")]
    assert {path.stat().st_uid for path in (audit, *audit.iterdir())} == {anyone.uid}
    assert result == anyone.last_run()
    assert "DENY  http unlisted.test:80 GET /path" in anyone.sandboxd("logs", result["id"]).stdout


def test_the_agent_cannot_read_records_even_through_roots_mount(root, daemon):
    root.output("true")
    (daemon.state.parent / "control").write_text("run.started")
    found = root.output("grep -rls run.started /all", "--mount", f"{daemon.state.parent}:/all")
    assert found == "/all/control\n"
    assert "sandboxd's own" in root.run("true", "--mount", f"{daemon.state}/runs").stderr


def test_the_agent_cannot_drive_the_daemon_even_through_roots_mount(root, daemon):
    (door := root.top / "door").mkdir()
    (door / "api.sock").hardlink_to(daemon.socket)
    reply = root.output("curl -s --unix-socket /door/api.sock http://localhost/v1/runs", "--mount", f"{door}:/door:rw")
    assert json.loads(reply) == {"error": "this daemon does not serve you"}


def test_the_agent_cannot_touch_an_audit_directory_in_its_workspace(anyone):
    anyone.on_host("echo old > ../victim")
    attack = "cat logs/audit/* events.jsonl; mv logs moved; rm -rf logs; mkdir -p logs/audit;"
    attack += "ln -sf $PWD/../victim logs/audit/result.json; ln -sf ../victim result.json; true"
    for flags in (["--audit-dir=logs/audit"], ["--audit-dir=logs/audit"], ["--audit-dir=logs/audit", "--live"]):
        assert anyone.output(attack, *flags) == ""
        assert json.loads((anyone.workspace / "logs/audit/result.json").read_text()) == anyone.last_run()
    anyone.on_host("rm -r logs result.json")
    anyone.output(attack, "--audit-dir=.", "--live")
    assert json.loads((anyone.workspace / "result.json").read_text()) == anyone.last_run()
    assert (anyone.top / "victim").read_text() == "old\n"


def test_a_flood_of_verdicts_is_recorded_in_full(root):
    code = """
import socket
for n in range(5000):
    try: socket.gethostbyname(f"host{n}.test")
    except OSError: pass
"""
    done = root.run("python3 -", input=code)
    assert {event["host"] for event in root.events("network.verdict")} == {f"host{n}.test" for n in range(5000)}
    assert len(done.stderr.splitlines()) < 60


def test_logs_can_be_followed(root):
    with root.running("echo ready; read x; getent hosts late.test") as client:
        follower = root.popen("logs", "--follow", root.last_run()["id"])
        assert "run.started" in follower.stdout.readline()
        client.communicate("\n")
    rest = follower.communicate(timeout=10)[0]
    assert "late.test" in rest and "run.ended" in rest


def test_a_lookup_is_on_record_even_if_its_client_vanishes(root, internet):
    internet.site("listed.test")
    code = """
import os, socket, time
with socket.create_connection(("127.0.0.1", int(os.environ["HTTP_PROXY"].rpartition(":")[2]))) as s:
    s.sendall(b"CONNECT data.listed.test:443 HTTP/1.1\\r\\n\\r\\n"); time.sleep(0.2)
"""
    root.python(code, "--allow-domains", "listed.test")
    assert [(event["type"], event["host"]) for event in root.events() if "host" in event] == [
        ("network.asked", "data.listed.test"),
        ("network.lookup", "data.listed.test"),
        ("network.verdict", "data.listed.test"),
    ]
