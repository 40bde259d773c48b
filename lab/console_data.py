"""A month of made-up work, for the console's tests and screenshots. It is root's, and a real daemon serves it."""

import hashlib
import itertools
import json
import os
import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from lab.daemon import Daemon
from proxy.llm.events import ModelCallEnded, ModelCallStarted, Usage
from proxy.llm.money import NANO
from proxy.mcp.events import ToolCallEnded
from sandboxd.audit.events import FileTouched, ProgramStarted
from sandboxd.records.events import BitsPaid, RunEnded, RunStarted
from sandboxd.records.store import Store
from sandboxd.store.bits import Bits
from sandboxd.store.database import Database
from sandboxd.store.ledger import Ledger

Say = Callable[[str], str]  # every free text passes through it
DAY = 86400
# The repository, the engine, its model, the daily limit, and a run's usual cost.
WORKFLOWS = {
    "issue-triage": ("acme/shop", "copilot", "gpt-5-mini", 200, 9),
    "fix-flaky-tests": ("acme/shop", "claude", "claude-sonnet-4-5", 900, 70),
    "update-docs": ("acme/handbook", "codex", "gpt-5-codex", 400, 26),
    "review-dependencies": ("acme/billing", "gemini", "gemini-2.5-pro", None, 18),
}
COMMANDS = {
    "copilot": "copilot --prompt",
    "claude": "claude --print",
    "codex": "codex exec",
    "gemini": "gemini --prompt",
}
HOSTS = ["docs.example.com", "cdn.example.net", "telemetry.example.org", "paste.example.net"]
LESSONS = [
    ("fix-flaky-tests", "reply", "Do not fix a flaky test by adding a retry or a sleep. Find the race."),
    ("fix-flaky-tests", "gate", "The patched tree failed `make test`. Run it before proposing a change."),
    ("issue-triage", "rejection", "Ask for a version number only if the report does not give one."),
    ("update-docs", "written", "Keep examples runnable, and leave the changelog to the release."),
]
DIFF = """\
diff --git a/tests/test_cart.py b/tests/test_cart.py
--- a/tests/test_cart.py
+++ b/tests/test_cart.py
@@ -41,6 +41,5 @@ def test_checkout_empties_the_cart(shop):
     cart = shop.cart_with("kettle", "teapot")
-    shop.checkout(cart)
-    time.sleep(0.5)
+    shop.checkout(cart).wait(timeout=10)
     assert cart.items == []
"""
_BATCH, _ITEMS = "0" * 32, itertools.count(1)
_RENAMED = "import os, socket, sys; socket.sethostname(sys.argv[1]); os.execv(sys.argv[2], sys.argv[2:])"


@contextmanager
def furnished(top: Path, say: Say = str, runs_a_day: float = 14, **variables: str) -> Iterator[Daemon]:
    (state := top / "state").mkdir(0o700, parents=True)
    chance = random.Random(4)
    _write_history(state, say, chance, runs_a_day)
    daemon = Daemon(top, variables, ["unshare", "--uts", sys.executable, "-c", _RENAMED, say("runner-1")[:64]])
    over = threading.Event()
    try:
        _file_proposals(daemon, say)
        threading.Thread(target=_attend, args=(daemon, over), daemon=True).start()
        _deliver_outcomes(daemon, say, chance)
        deadline = time.monotonic() + 60
        while ask(daemon, "GET", "history/summary")["unindexed"] and time.monotonic() < deadline:
            time.sleep(0.05)
        yield daemon
    finally:
        over.set()
        daemon.stop()


def ask(daemon: Daemon, method: str, path: str, body: object = None) -> Any:
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.connect(str(daemon.socket))
        connection.request(method, f"/v1/{path}", None if body is None else json.dumps(body))
        reply = connection.getresponse()
        text = reply.read()
    assert reply.status < 300, text
    return json.loads(text or "null")


def _write_history(state: Path, say: Say, chance: random.Random, runs_a_day: float) -> None:
    store, now = Store(str(state)), time.time()
    with closing(Database(f"{state}/store.sqlite")) as database:
        count = round(30 * runs_a_day)
        ages = sorted([chance.uniform(900, 30 * DAY) for _ in range(count - 2)] + [600, 5400], reverse=True)
        for number, age in enumerate(ages):
            name = "fix-flaky-tests" if age == 5400 else chance.choice([*WORKFLOWS])
            credits = WORKFLOWS[name][4] * chance.uniform(0.5, 1.6)
            _write_run(store, say, chance, name, now - age, credits, age == 5400 or number % 61 == 60)
            ledger, account = Ledger(database, lambda age=age: now - age), (0, say(f"{WORKFLOWS[name][0]}/{name}"))
            ledger.open_run(account, WORKFLOWS[name][3] and WORKFLOWS[name][3] * NANO)
            ledger.try_charge(account, None, None, int(credits * NANO))
        for repository, bits, limit in (("acme/payments", 58, 64), ("acme/pricing", 96, 512)):
            Bits(database, lambda: now - 5400).pay((0, say(repository)), bits, limit)


def _write_run(
    store: Store, say: Say, chance: random.Random, name: str, start: float, credits: float, has_alerts: bool
) -> None:
    repository, engine, model = WORKFLOWS[name][:3]
    began = datetime.fromtimestamp(start, UTC)
    run = f"{began:%Y%m%d-%H%M%S}-{chance.getrandbits(32):08x}"
    command = [*COMMANDS[engine].split(), say("prompt.md")]
    started = RunStarted(run, 0, 70000, command, say("/srv/work/shop"), {}, [], [], [], say(repository), say(name))
    events: list[Any] = [started]
    for call, program in enumerate(("git log --oneline -20", "make test", "git diff --stat"), 1):
        about = call, say(engine), "/v1/messages", say(model)
        events += [
            ModelCallStarted(*about, 9000),
            ModelCallEnded(*about, 200, 3.2, Usage(input=5200, output=830), credits / 3),
            ProgramStarted(40 + call, 7, say("bash"), f"/usr/bin/{program.split()[0]}", say(program).split(" ")),
        ]
    for host in HOSTS[3:] if has_alerts else [host for host in HOSTS[:3] if chance.random() < 0.07]:
        refusal = say(host), 443, False, say("no rule allows it"), None, say(f"--allow-domains {host}")
        events += [NetworkVerdict("connect", *refusal)] * chance.randint(2, 5)
    if has_alerts:
        events += [
            FileTouched("decoy", say("~/.aws/credentials"), 61, say("cat")),
            Alert("canary", say(f"the decoy from ~/.aws/credentials was sent towards {HOSTS[3]}")),
            BitsPaid(say("acme/payments"), "confidential", 6, 2),
        ]
    events.append(ToolCallEnded(1, say("safeoutputs"), say("add_comment"), "{}", "answered", 420, 61, 0.02))
    has_failed = has_alerts or chance.random() < 0.08
    events.append(RunEnded("timeout", 124, say("it ran out of time")) if has_failed else RunEnded("exited", 0))
    record, pace = store.create(0, run), chance.uniform(4, 25)
    record.extend([(began + timedelta(seconds=pace * index), event) for index, event in enumerate(events)])
    record.write_result()
    record.finish()
    record.close()


def _file_proposals(daemon: Daemon, say: Say) -> None:
    body = "The test slept for half a second and hoped that the checkout had ended.\nIt now waits for it."
    for name, kind, title, diff in (
        ("issue-triage", "add_comment", "Ask for the browser's version", ""),
        ("fix-flaky-tests", "create_pull_request", "Wait for the checkout instead of sleeping", say(DIFF)),
    ):
        texts = {"type": kind, "title": title, "repository": WORKFLOWS[name][0], "workflow": name}
        texts |= {"preview": f"{title}\n\n{body}", "digest": os.urandom(32).hex()}
        file_proposal(daemon, diff=diff, **{key: say(text) for key, text in texts.items()})


def file_proposal(daemon: Daemon, **fields: str) -> str:
    usual = dict.fromkeys(("digest", "type", "title", "repository", "workflow", "preview"), "made-up")
    proposal = usual | {"batch": _BATCH, "item": next(_ITEMS), "seconds": 3600} | fields
    return ask(daemon, "POST", "approvals", proposal)["id"]


def _attend(daemon: Daemon, over: threading.Event) -> None:
    """As the job would, or its proposals would expire."""
    while not over.wait(10):
        with suppress(OSError, AssertionError):
            ask(daemon, "POST", f"approval-batches/{_BATCH}", {})


def _deliver_outcomes(daemon: Daemon, say: Say, chance: random.Random) -> None:
    """The last prompt of update-docs is worse than the one before."""
    outputs, now = [], time.time()
    for (name, (repository, engine, model, _, cost)), share in zip(
        WORKFLOWS.items(), (0.9, 0.7, 0.85, 0.8), strict=True
    ):
        for number in range(120):
            made, is_new = now - (number * 0.68 + 0.3) * DAY, name == "update-docs" and number < 26
            prompt = "9f41c07e" if is_new else hashlib.sha256(name.encode()).hexdigest()[:8]
            variant = {"repository": repository, "workflow": name, "engine": engine, "model": model, "prompt": prompt}
            row = {key: say(text) for key, text in variant.items()} | {"time": made}
            verdict = "accepted" if chance.random() < (0.35 if is_new else share) else "rejected"
            decided = {"verdict": verdict, "decided": made + chance.uniform(600, 25000)}
            outputs.append(row | {"key": f"{name}-{number}", "type": "create_pull_request"} | decided)
            outputs.append(row | {"key": f"run-{name}-{number}", "type": "run", "verdict": "unrated", "credits": cost})
    lessons = [
        {"repository": say(WORKFLOWS[name][0]), "workflow": say(name), "text": say(text), "source": source}
        | {"about": say("create_pull_request") * (source != "written"), "time": now - index * DAY - 7200}
        | {"author": say("maintainer") * (source == "reply")}
        for index, (name, source, text) in enumerate(LESSONS)
    ]
    ask(daemon, "POST", "outcomes", {"outputs": outputs, "lessons": lessons})
