"""The soak's runs, and the far side that they talk to, which counts what it served to each."""

import json
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from lab.internet import Internet, Reply, Request
from lab.models import ScriptedModel
from lab.places import CHECKOUT, SANDBOXD
from sandboxd.records.store import RUN_ID

KEY = "sk-ant-api03-made0up0for0the0soak"
CLIENT_SECONDS = 120
# The model writes all that it may, so that a call charged by estimate leaves no slack for a lost one to hide in.
OUTPUT_TOKENS = 2000
CREDITS_A_CALL = 1.0103
STAGED_FILES = 200
_RUNS_A_BUDGET = 16
_LINGER_SECONDS = (0, 0, 0, 0, 0.3, 1, 2, 12)  # the longest shows a run that outlives a guard

_ASK = {"model": "claude-haiku-4-5", "max_tokens": OUTPUT_TOKENS, "stream": True, "metadata": {"user_id": "NAME"}}
_CALL = f"curl -fsS -o /dev/null $ANTHROPIC_BASE_URL/v1/messages -d '{json.dumps(_ASK)}'"
_USE_TOOLS = "from mcp_client import *; Client('lab').tools(); Client('mcpscripts').call('greet')"
_TOOLS = {
    "mcp-servers": {"lab": {"command": "python3", "args": ["mcp_server.py"]}},
    "mcp-scripts": {"greet": {"description": "Greets.", "run": "sleep 0.3; echo hello"}},
}
_SCRIPTS = {
    "plain": "ls /usr > /dev/null",
    "network": "for i in 1 2 3 4 5 6; do curl -fsS https://site.test/NAME; sleep 0.1; done; ! curl -s http://other.test",
    "models": f"for i in 1 2 3; do {_CALL} & {_CALL}; wait $!; done",
    "tools": f'python3 -Bc "{_USE_TOOLS}" 2>&1',  # its traceback, when a tool is killed, is not sandboxd's
    "lease": "sleep 0.2",
    "staged": f"mkdir many; cd many; seq {STAGED_FILES} | xargs touch",
}


@dataclass
class Trial:
    """One `sandboxd run`, as its caller saw it."""

    number: int
    kind: str
    workspace: Path
    began: float
    ended: float = 0
    status: int | None = None  # None if it hung
    has_started: bool = False  # then it has written the file `work`
    said: str = ""

    @property
    def name(self) -> str:
        return self.workspace.name

    @property
    def budget_key(self) -> str:
        return f"budget-{self.number // _RUNS_A_BUDGET}"


class FarSide:
    def __init__(self, internet: Internet) -> None:
        self._model = ScriptedModel(KEY, wants=OUTPUT_TOKENS, seconds=0.3)
        self._site = internet.site("site.test", lambda request: Reply())
        self._provider = internet.site("api.anthropic.com", self._model)

    def pages(self) -> Counter[str]:
        return Counter(request.target[1:] for request in self._site.requests)

    def calls(self) -> Counter[str]:
        return Counter(filter(None, map(_asker, self._provider.requests)))


def _asker(request: Request) -> str | None:
    try:
        return json.loads(request.body)["metadata"]["user_id"]
    except ValueError:  # its proxy was killed in the middle of sending it
        return None


def sandboxd(*arguments: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [SANDBOXD, *arguments],
        cwd=cwd,
        env=os.environ | {"ANTHROPIC_API_KEY": KEY},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=CLIENT_SECONDS,
        check=False,
    )


def attempt(seed: int, number: int, top: Path) -> Trial:
    chance = random.Random(f"{seed} {number}")
    trial = Trial(number, chance.choice([*_SCRIPTS]), top / f"run-{number}", time.monotonic())
    trial.workspace.mkdir()
    work = _SCRIPTS[trial.kind].replace("NAME", trial.name)
    linger = 0 if trial.kind == "lease" else chance.choice(_LINGER_SECONDS)  # or every caller would be in its line
    script = f"echo {trial.name} > work; echo started; {work}; sleep {linger}"
    try:
        done = sandboxd("run", *_prepare(trial), "--", "sh", "-ec", script, cwd=trial.workspace)
        trial.has_started, trial.said = "started" in done.stdout, done.stderr
        if trial.kind == "staged" and done.returncode == 0 and (run := RUN_ID.search(done.stderr)):
            trial.said += sandboxd("apply", run[0]).stderr
        trial.status = done.returncode
    except subprocess.TimeoutExpired as error:
        trial.said += str(error)
    trial.ended = time.monotonic()
    return trial


def _prepare(trial: Trial) -> list[str]:
    """Returns its flags."""
    if trial.kind == "tools":
        for name in ("mcp_client.py", "mcp_server.py"):
            shutil.copy(CHECKOUT / "lab" / name, trial.workspace)
        (trial.workspace / "policy.yaml").write_text(json.dumps(_TOOLS))
    return {
        "network": ["--allow-domains=site.test"],
        "models": ["--llm=anthropic", "--max-daily-ai-credits=1000", f"--budget-key={trial.budget_key}"],
        "tools": ["--policy=policy.yaml"],
        "lease": ["--lease=soak"],
        "staged": ["--stage"],
    }.get(trial.kind, [])
