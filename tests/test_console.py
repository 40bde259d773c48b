"""`sandboxd console`, through the installed command and plain HTTP. test_console_browser.py has the browser."""

import html
import os
import re
import socket
import tempfile
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil
import pytest

from firewall.events import NameLookedUp
from lab.console import watching
from lab.console_data import ask, file_proposal, furnished
from sandboxd.cli.client import Daemon
from sandboxd.console import charts, launches, menu, text
from sandboxd.console.keeper import answer_one
from sandboxd.console.launches import Launches
from sandboxd.console.pages import ROUTES
from sandboxd.errors import Refusal
from sandboxd.processes.channel import Channel
from tests.caller import KEY, Caller, eventually
from tests.memory import holds_the_key
from tests.records import write_record

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
ACTIONS = [path.format(id="1") for method, path, _ in ROUTES if method == "POST"]
PAGES = [path for method, path, _ in ROUTES if method == "GET" and "{" not in path]


@pytest.fixture(scope="module")
def served(_internet):
    with furnished(Path(tempfile.mkdtemp()), runs_a_day=2) as daemon:
        yield daemon


@pytest.fixture(scope="module")
def owner(served):
    owner = Caller(0, Path(tempfile.mkdtemp()), {"SANDBOXD_SOCKET": str(served.socket), "ANTHROPIC_API_KEY": KEY})
    (workflows := owner.workspace / ".github/workflows").mkdir(parents=True)
    (workflows / "good.md").write_text("---\non: workflow_dispatch\n---\nGo.\n")
    (workflows / "broken.md").write_text("---\non: workflow_dispatch\nengin: claude\n---\nGo.\n")
    (owner.workspace / "elsewhere.md").write_text("---\non: workflow_dispatch\n---\nGo.\n")
    return owner


@pytest.fixture(scope="module")
def console(owner):
    with watching(owner.popen("console", "--host", "Console.example")) as console:
        yield console
        console.process.terminate()
        assert console.process.communicate(timeout=60) == ("", "")
        assert console.process.returncode == 0


def words(reply):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", reply.text)).split())


def link(reply, label):
    found = re.search(f'href="([^"#]*)[^>]*>{label}<', reply.text)
    return found and html.unescape(found[1])


def test_the_link_is_on_loopback_and_its_token_becomes_a_cookie(console):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{43}", console.url)
    reply = console.request("GET", f"/runs?token={console.token}&show=failed", {})
    cookie, *attributes = reply.headers["Set-Cookie"].split("; ")

    base = re.fullmatch(r"(/\w{22})/runs\?show=failed", reply.headers["Location"])[1]
    assert {"HttpOnly", "SameSite=Lax", f"Path={base}/"} <= {*attributes} and console.token not in cookie
    page = console.request("GET", f"{base}/runs", {"Cookie": cookie})
    assert page.status == 200 and not re.search(f'(href|action)="(?!{base}/|/assets/|#)', page.text)
    assert console.request("GET", f"{base}/runs", {"Cookie": cookie[:-1]}).status == 401
    assert base not in console.request("GET", "/", {}).text
    assert console.request("GET", f"//a.test/?token={console.token}", {}).headers["Location"].startswith(f"{base}/")


def test_nothing_is_served_or_done_without_the_token(console):
    for method, path, _ in ROUTES:
        for query, headers in (("", {}), ("?token=", {}), ("?token=%C3%A9", {}), ("", {"Authorization": "Bearer x"})):
            reply = console.request(method, path.format(id="1") + query, headers)
            assert (reply.status, "csrf" in reply.text, reply.headers["Set-Cookie"]) == (401, False, None)


def test_only_its_own_names_are_answered(console):
    hosts = {"localhost:9": 200, "[::1]:9": 200, "console.example": 200, "a.test": 403, "localhost.a.test": 403}
    hosts |= {"127.0.0.1.a.test": 403, "a.test@localhost": 403}

    assert {host: console.get("/enclaves", Host=host).status for host in hosts} == hosts
    assert console.request("GET", f"/?token={console.token}", {"Host": "a.test"}).status == 403


def test_an_action_needs_one_of_the_consoles_own_forms(console, served):
    path = f"/approvals/{(proposal := file_proposal(served))}/approve"

    for action in (*ACTIONS, path):
        assert console.request("POST", action, FORM | {"Authorization": f"Bearer {console.token}"}, "").status == 403
    assert console.post(path, {"csrf": "wrong"}).status == 403
    for header in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}):
        assert console.post(path, **header).status == 403
    assert console.get(path).status == 405
    assert ask(served, "GET", f"approvals/{proposal}")["approval"]["state"] == "waiting"

    assert console.post(path, Origin=f"http://{console.address}").status == 303
    assert ask(served, "GET", f"approvals/{proposal}")["approval"]["state"] == "approved"


def test_every_reply_has_the_policy_and_names_nothing_outside(console):
    replies = [*map(console.get, (*PAGES, "/assets/console.js", "/nowhere")), console.request("GET", "/", {})]

    assert [reply.status for reply in replies] == [200] * (len(PAGES) + 1) + [404, 401]
    for reply in replies:
        policy = reply.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'") and "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|\*|http|data:", policy) and reply.headers["X-Content-Type-Options"] == "nosniff"
        assert not re.search(r'(src|href|action)="(?!/\w|/["?]|#)', reply.text)


def test_the_web_server_is_nobody_and_holds_no_key(console):
    console.get("/start")
    keeper = psutil.Process(console.process.pid)
    (server,) = keeper.children()

    assert {*server.uids(), *server.gids()} == {65534}
    status = Path(f"/proc/{server.pid}/status").read_text()
    assert "CapPrm:\t0000000000000000" in status and "NoNewPrivs:\t1" in status
    assert (holds_the_key(keeper), holds_the_key(server)) == (True, False)


def test_the_keeper_serves_only_its_menu(served, owner, monkeypatch):
    monkeypatch.setenv("SANDBOXD_SOCKET", str(served.socket))

    def refusal(request):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            Channel(ours).send(request)
            answer_one(theirs, Daemon(), Launches(str(owner.workspace)))
            return Channel(ours).receive(menu.Answer)[0].refusal

    run = {"command": ["true"], "cwd": str(owner.workspace)}
    assert refusal(menu.Ask("GET", "/v1/enclaves/ledger")) is None
    for method, path in (
        ("POST", "/v1/runs"),
        ("POST", "/v1/reload"),
        ("POST", "/v1/approvals"),
        ("GET", "/v1/runs/a/transcripts"),
        ("GET", "/v1/approvals/../key"),
        ("GET", "/v1/lessons? HTTP/1.0\r\nA: b"),
        ("POST /v1/runs HTTP/1.0\r\nA:", "/v1/lessons"),
    ):
        assert "may not ask" in refusal(menu.Ask(method, path, run))


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"workflow": "../../elsewhere"}, "no such workflow"),
        ({"engine": "--apply"}, "An engine is one of"),
        ({"task": "x" * 200_000}, "at most 20,000 characters"),
    ],
)
def test_only_a_listed_workflow_and_engine_can_be_started(console, fields, why):
    reply = console.post("/start", {"workflow": "good", "task": "what I typed"} | fields)

    assert reply.status == 422 and why in words(reply) and fields.get("task", "what I typed") in reply.text
    assert "good (copilot)" in words(reply) and re.search("broken cannot be started: .*engin", words(reply))
    assert console.get("/start/1").status == 404


def test_four_workflows_run_at_once_and_one_that_ends_gives_up_its_place(owner, tmp_path, monkeypatch):
    os.mkfifo(fifo := tmp_path / "fifo")
    # Its child outlives it, and keeps its output open until the test closes the FIFO.
    (command := tmp_path / "sandboxd").write_text(f"#!/bin/sh\nexec 3< {fifo}; cat <&3 & echo $3 ${{4##*/}}; wait\n")
    command.chmod(0o755)
    monkeypatch.setattr(launches, "own_path", lambda: str(command))
    order = menu.Start("good", "--apply", "", apply=False)

    with open(fifo, "r+b", buffering=0), closing(Launches(str(owner.workspace))) as started:
        assert [started.start(order) for _ in range(4)] == [1, 2, 3, 4]
        with pytest.raises(Refusal, match="4 workflows are running"):
            started.start(order)
        eventually(lambda: started.listing(1)[-1].output == "--task=--apply good.md\n", 30)
        started.cancel(1)
        eventually(lambda: started.listing(None)[-1].state == "cancelled", 30)
        assert started.start(order) == 5


def test_a_live_run_is_listed_and_can_be_stopped(console, owner):
    with owner.running("echo started; sleep 600") as client:
        run = eventually(lambda: re.search(r'action="(/runs/[\w-]+)/stop"', console.get("/").text), 30)[1]

        assert console.post(f"{run}/stop").headers["Location"] == run
        assert client.wait(30) != 0
    eventually(lambda: "Stopped" in words(console.get(run)), 30)
    assert "/stop" not in console.get(run).text


@pytest.mark.parametrize("verb", ["apply", "discard"])
def test_staged_changes_show_their_diff_and_wait_for_a_decision(console, owner, verb):
    owner.output(f"echo '<b>new</b>' > {verb}", "--stage")
    run = f"/runs/{owner.last_run()['id']}"
    eventually(lambda: f'href="{run}/changes"' in console.get("/approvals").text, 30)

    assert "+&lt;b&gt;new&lt;/b&gt;" in console.get(f"{run}/changes").text and not (owner.workspace / verb).exists()
    assert console.post(f"{run}/{verb}").status == 303
    assert (owner.workspace / verb).exists() == (verb == "apply")
    eventually(lambda: console.get(f"{run}/changes").status == 409, 30)


def test_a_rejection_keeps_its_reason_and_is_final(console, served):
    path = "/approvals/" + file_proposal(served, title="Rename it", diff="@@ -1 +1 @@\n-old\n+new\n")
    assert link(console.get("/approvals"), "<strong>Rename it") == path
    assert '<span class="good">+new</span>' in console.get(path).text

    assert console.post(f"{path}/reject", {"reason": "Too\r\nbroad"}).status == 303

    again = console.post(f"{path}/approve")
    assert again.status == 409 and "already rejected" in words(again)
    assert ask(served, "GET", path[1:])["approval"]["reason"] == "Too\nbroad"
    assert path not in console.get("/approvals").text and path in console.get("/approvals?state=settled").text


def test_lessons_are_added_edited_and_deleted(console, served):
    def stored():
        return {each["text"]: each["id"] for each in ask(served, "GET", "lessons?repository=acme/new&workflow=tidy")}

    assert (
        console.post("/lessons", {"repository": " Acme/New", "workflow": "tidy", "text": "Be\r\nbrief."}).status == 303
    )
    path = f"/lessons/{stored()['Be brief.']}"
    too_long = console.post(f"{path}/edit", {"text": "long " * 100})
    assert too_long.status == 422 and "shorten or split it" in words(too_long) and "long " * 99 in too_long.text

    console.post(f"{path}/edit", {"text": "Be exact."})
    assert [*stored()] == ["Be exact."] and "Be exact. In the prompt" in words(console.get("/lessons"))
    console.post(f"{path}/delete")
    assert not stored() and console.post(f"{path}/delete").status == 404


def test_the_summaries_give_rules_budgets_bits_and_drops(console):
    assert "paste.example.net:443 no rule allows it --allow-domains paste.example.net" in words(console.get("/denied"))
    assert re.search(r"acme/shop/fix-flaky-tests [\d.]+ of 900 .* limit 900", words(console.get("/spend")))
    assert "acme/payments 58 of 64 6" in words(console.get("/enclaves"))
    outcomes = console.get("/outcomes")
    assert "A drop in update-docs" in words(outcomes) and outcomes.text.count("<polyline") == 4
    assert "issue-triage" not in console.get("/outcomes?workflow=update-docs").text


def test_a_runs_alerts_come_first(console):
    run = re.search(r'href="(/runs/[\w-]+)"', console.get("/runs?show=alerts").text)[1]

    assert re.search("1 alert Canary: the decoy .* Command .* Timeline .* run.started", words(console.get(run)))


def test_runs_and_events_are_paged_without_a_gap(console, served):
    def walk(path, label, pattern):
        while path:
            yield from re.findall(pattern, (reply := console.get(path)).text)
            path = link(reply, label)

    names = [f"h{number}.test" for number in range(450)]
    run = "/runs/" + write_record(served.state, [(1, NameLookedUp(name)) for name in names]).parent.name
    eventually(lambda: console.get(run).status == 200, 30)

    assert [*walk(run, "Later", r"h\d+\.test")] == names and names[200] not in console.get(run).text
    assert sorted(walk(f"{run}?last=true", "Earlier", r"h\d+\.test")) == sorted(names)
    listed = [*walk("/runs", "Older", r'class="cut" href="/runs/([\w-]+)"')]
    assert len(listed) > 50 and listed == [each["id"] for each in ask(served, "GET", "history/runs?limit=200")["runs"]]


def test_a_bad_request_is_explained(console):
    statuses = {"/?days=3": 400, "/runs?show=x": 400, "/runs/x": 404, "/approvals/x": 404, "/start/x": 404}
    statuses |= {"/runs?text=%00%ff%0d%0a": 200, f"/runs?text={'x' * 999}": 400, "/runs/a%2f..%2fb": 404}
    statuses |= {"/?done=Call+this+number": 200, "/assets/../site.py": 404, "/lessons?workflow=%00": 400}

    assert {path: console.get(path).status for path in statuses} == statuses
    assert "Call this number" not in console.get("/?done=Call+this+number").text
    assert console.post("/lessons", {"text": "x" * (2 << 20)}).status == 413


def test_a_caller_sees_only_their_own_and_the_server_ends_with_the_command(console, served, alice):
    served.socket.parent.chmod(0o755)
    run = re.search(r'href="(/runs/[\w-]+)"', console.get("/runs").text)[1]
    proposal = f"/approvals/{file_proposal(served)}"

    with watching(alice.popen("console", env={"SANDBOXD_SOCKET": str(served.socket)})) as hers:
        for path in PAGES:
            assert (reply := hers.get(path)).status == 200 and "acme" not in reply.text
        assert [hers.get(run).status, hers.post(f"{proposal}/approve").status] == [404, 404]
        (server,) = psutil.Process(hers.process.pid).children()
        assert server.uids().effective == alice.uid

        hers.process.kill()
        eventually(lambda: not _is_listening(hers), 30)


def _is_listening(console):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(console.address.rpartition(":")[2]))) == 0


@pytest.mark.heavy
def test_it_shows_and_stops_another_machines_runs(operate, postgres, alice):
    settings = {"store": postgres.new_database()}
    here, _ = operate(settings), operate(settings, alice)
    alice.output("echo new > file", "--stage")
    staged = f"/runs/{alice.last_run()['id']}/changes"

    with (
        alice.running("echo started; sleep 600") as client,
        watching(alice.popen("console", env={"SANDBOXD_SOCKET": str(here.socket)})) as console,
    ):
        run = f"/runs/{alice.last_run()['id']}"
        eventually(
            lambda: "run.started" in console.get(run).text and "They are kept on" in console.get(staged).text, 60
        )
        assert "across the fleet" in console.get("/").text

        assert console.post(f"{run}/stop").status == 303 and client.wait(60) != 0


def test_a_port_that_is_taken_is_named(console, owner):
    done = owner.sandboxd("console", "--listen", console.address)

    assert (done.returncode, done.stdout) == (125, "") and f"console on {console.address}: Address" in done.stderr


def test_no_line_of_a_diff_is_hidden_or_passes_for_a_heading():
    diff = "diff --git a/x b/x\n--- a/x\n+++ b/x\n@@ -1 +1 @@\n--- gone\n+++ new\n"
    assert [tone for tone, _ in text.diff_lines(diff)] == ["plain", "dim", "dim", "info", "bad", "good"]
    long = "\n".join(f"+{number}" for number in range(10 * text.MAX_COLOURED_LINES))
    assert "\n".join(line for _, line in text.diff_lines(long)) == long
    assert text.visible("é\u3164\U000e0100\u202e\u200b\r\x1b\t\n") == "é\\u3164\\U000e0100\\u202e\\u200b\\r\\x1b\t\n"


def test_a_charts_bars_and_limit_are_to_scale():
    days = [datetime(2026, 3, 1, tzinfo=UTC) + timedelta(day) for day in range(3)]

    chart = charts.bars(days, {"credits": ("info", [100.0, 0.0, 300.0])}, limit=400)

    assert [(bar.label, bar.height) for bar in chart.bars] == [("Mar 1: 100 credits", 25), ("Mar 3: 300 credits", 75)]
    assert (chart.limit.y, chart.levels[-1].label) == (0, "400")
    assert [level.label for level in charts.bars(days, {"runs": ("info", [0, 0, 0])}).levels] == ["0", "1"]
