"""action.yml, executed by act on this machine, as a self-hosted runner would."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from lab.actions import ON_THIS_MACHINE
from lab.places import CHECKOUT, SANDBOXD

pytestmark = pytest.mark.heavy

TOOLS = CHECKOUT / ".tools/actions/bin"
OUTPUTS = ("exit-status", "run-id", "reason", "record", "summary")


class Job:
    """A workflow that uses the action once, and then keeps what a later step can see."""

    def __init__(self, caller):
        self.caller, self.kept, self.bin = caller, caller.top / "kept", caller.top / "bin"
        self.first_steps = []
        self.bin.mkdir()
        (self.bin / "sandboxd").symlink_to(SANDBOXD)
        for name in ("action.yml", "scripts/action"):
            (copy := caller.workspace / "action" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, copy)
        caller.make_repository()

    def write(self, inputs):
        keep = {
            "if": "always()",
            "env": {name.replace("-", "_"): f"${{{{ steps.agent.outputs.{name} }}}}" for name in OUTPUTS},
            "run": f'cp -r . {self.kept}; cd {self.kept}; env -0 > variables; cp -r "$(printenv record)" record',
        }
        agent = {"id": "agent", "uses": "./action", "with": inputs}
        steps = [{"uses": "actions/checkout@v5"}, *self.first_steps, agent, keep]
        (file := self.caller.workspace / ".github/workflows/agent.yml").parent.mkdir(parents=True, exist_ok=True)
        workflow = {"on": "push", "jobs": {"agent": {"runs-on": "self-hosted", "steps": steps}}}
        file.write_text(json.dumps(workflow, indent=2))

    def run(self, inputs):
        """Whether the job passed, and the action's outputs."""
        self.write(inputs)
        path = f"{self.bin}:{self.caller.environment['PATH']}"
        done = subprocess.run(
            [TOOLS / "act", "--json", *ON_THIS_MACHINE],
            cwd=self.caller.workspace,
            env=self.caller.environment | {"PATH": path, "ACT_DISABLE_VERSION_CHECK": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        entries = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        self.log = "".join(entry["msg"] for entry in entries if entry.get("raw_output"))
        [self.summary] = {entry["content"] for entry in entries if entry.get("command") == "summary"}
        variables = dict(each.partition("=")[::2] for each in (self.kept / "variables").read_text().split("\0"))
        return done.returncode == 0, {name: variables[name.replace("-", "_")] for name in OUTPUTS}


@pytest.fixture
def job(root):
    return Job(root)


def test_the_linters_accept_it(job):
    job.write({"run": "true", "llm": "anthropic"})
    subprocess.run([TOOLS / "actionlint"], cwd=job.caller.workspace, env={"PATH": f"{TOOLS}:/usr/bin"}, check=True)
    subprocess.run([TOOLS / "shellcheck", CHECKOUT / "scripts/action", CHECKOUT / "installer/install"], check=True)


def test_a_step_runs_in_the_jail_and_hands_on_its_record(job, internet):
    internet.site("listed.test")
    odd = f"\"'; touch {job.caller.top}/escaped; $(touch {job.caller.top}/escaped) * #"
    script = 'curl -fsS https://listed.test/ > /dev/null\nprintf %s "$ODD" > file'
    inputs = {
        "run": script,
        "allow-domains": "a.test\nlisted.test\n",
        "options": f"--env ODD={odd}\n\n  --pids=50\n--env-all",
    }
    passed, outputs = job.run(inputs)
    assert (passed, outputs["exit-status"], outputs["reason"]) == (True, "0", "exited")
    assert ((job.kept / "file").read_text(), (job.caller.top / "escaped").exists()) == (odd, False)
    assert (
        json.loads((job.kept / "record/result.json").read_text())["id"]
        == outputs["run-id"]
        == job.caller.last_run()["id"]
    )
    assert job.summary == (job.kept / "record" / Path(outputs["summary"]).name).read_text() != ""
    assert outputs["run-id"] in job.summary


@pytest.mark.parametrize(
    ("inputs", "status", "reason", "said"),
    [
        ({"run": "echo failing; exit 7"}, "7", "exited", "failing"),
        ({"run": "sleep 60", "timeout": "1s"}, "124", "timeout", "time limit"),
        ({"run": "true", "policy": "$(echo no).yaml"}, "125", "refused", "$(echo no).yaml"),
        ({"run": "true", "options": "--\nid"}, "125", "refused", "must be one option"),
    ],
)
def test_a_failure_fails_the_job_and_still_has_outputs(job, inputs, status, reason, said):
    passed, outputs = job.run(inputs)
    assert (passed, outputs["exit-status"], outputs["reason"], said in job.log) == (False, status, reason, True)
    assert job.summary and (job.kept / "record/events.jsonl").exists() == (reason != "refused")


def test_a_long_summary_is_cut_to_what_github_takes(job):
    """No test's run is long enough, so this report is a stand-in."""
    (job.bin / "sandboxd").unlink()
    long_report = "[ $1 != report ] || exec seq -f '| line %g |' 200000"
    (job.bin / "sandboxd").write_text(f'#!/bin/sh\n{long_report}\nexec {SANDBOXD} "$@"\n')
    (job.bin / "sandboxd").chmod(0o755)
    assert job.run({"run": "true"})[0]
    assert 900_000 < len(job.summary) < 1 << 20 < (job.kept / "record/summary.md").stat().st_size
    assert " |\n\nThis summary is cut short" in job.summary


def test_nothing_that_the_agent_wrote_is_run_outside_the_jail(job):
    """The action lies in the workspace, and so does the start of PATH, as with an activated virtual environment."""
    job.first_steps = [{"run": 'echo "$PWD/tools" >> "$GITHUB_PATH"'}]
    script = f"""
        mkdir tools
        printf '#!/bin/sh\\n: > {job.caller.top}/escaped\\n' | tee tools/{{sed,wc,sandboxd}} action/scripts/action
        chmod +x tools/*
    """
    passed, outputs = job.run({"run": script})
    assert (passed, (job.kept / "tools/sed").exists(), (job.caller.top / "escaped").exists()) == (True, True, False)
    assert outputs["reason"] == "exited" and outputs["run-id"] in job.summary
