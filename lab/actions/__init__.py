"""A repository on the stand-in GitHub whose workflows act executes here, as a self-hosted runner would.

actions = Actions(directory, internet, environment)
actions.push({".github/workflows/triage.md": text})     # compiles, commits and pushes
run = actions.run("triage", "issues", {"action": "opened", "issue": actions.app.issue("It crashes")})
run.jobs, run.log, actions.hub.writes

The lock runs as it was compiled. act does not enforce `permissions`, so the stand-in GitHub does.
"""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML

from lab import github_mcp
from lab.actions import marketplace
from lab.actions.tokens import JOB_TOKEN, GuardedHub
from lab.hub.rest import sent
from lab.hub.state import PERSON, USERS, Json
from lab.internet import Internet
from lab.places import CHECKOUT, SANDBOXD

ACT = CHECKOUT / ".tools/actions/bin/act"
ON_THIS_MACHINE = ("--platform=self-hosted=-self-hosted", "--no-cache-server", "--action-offline-mode")

# Bash reads this before each script. act has no variables or tokens for one job alone.
_BEFORE_A_STEP = """
unset BASH_ENV
for name in $(compgen -e); do
  if [[ ${!name} == "$LAB_ACTIONS_TOKEN" ]]; then export "$name=$LAB_ACTIONS_TOKEN-$GITHUB_JOB"; fi
done
machine=$LAB_ACTIONS_STORE/machines/$GITHUB_RUN_ID/$GITHUB_JOB
mkdir -p "$machine/home"
export HOME=$machine/home SANDBOXD_STATE_DIR=$machine/state
if [[ -S $machine/api.sock ]]; then export SANDBOXD_SOCKET=$machine/api.sock; fi
unset name machine LAB_ACTIONS_TOKEN LAB_ACTIONS_STORE
"""


@dataclass
class Run:
    id: int
    jobs: dict[str, str]  # the result of each one that was not skipped
    log: str
    summaries: dict[str, str]


class Actions:
    def __init__(self, directory: Path, internet: Internet, environment: dict[str, str]) -> None:
        self.hub = GuardedHub(directory / "hub")
        self.app, self.clone, self._store = self.hub.app, directory / "clone", directory / "store"
        self.secrets, self.next_id = {"GITHUB_TOKEN": JOB_TOKEN}, 4242
        internet.site("api.github.com", self.hub)
        internet.site("github.com", self.hub.git)

        (programs := self._store / "bin").mkdir(parents=True)
        (programs / "sandboxd").symlink_to(SANDBOXD)
        shutil.copy(github_mcp.__file__, programs / "github-mcp-server")
        (self._store / "before").write_text(_BEFORE_A_STEP)
        for name in marketplace.ACTIONS:
            (action := self._store / name).mkdir(parents=True, exist_ok=True)
            (action / "action.yml").write_text(f"name: {name}\nruns: {{using: node20, main: main.js}}\n")
            command = json.dumps([sys.executable, ["-IS", marketplace.__file__, name], {"stdio": "inherit"}])
            (action / "main.js").write_text(
                f"process.exit(require('child_process').spawnSync(...{command}).status ?? 1)"
            )
        self._environment = environment | {"PATH": f"{programs}:{environment['PATH']}"}
        self.clone.mkdir()
        self.git("clone", "-q", self.app.git.path, ".")
        self.git("rm", "-qr", ".github")  # whose locks have no source

    def _call(self, *command: str | Path) -> str:
        done = subprocess.run(command, cwd=self.clone, env=self._environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def git(self, *arguments: str | Path) -> str:
        return self._call("git", "-c", f"user.name={PERSON}", "-c", "user.email=octocat@example.test", *arguments)

    def push(self, files: dict[str, str], branch: str = "main", message: str = "Change files") -> str:
        """As an author does. Returns the commit."""
        self.git("checkout", "-qB", branch, "main")
        for name, text in files.items():
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / name).write_text(text)
        if any(name.startswith(".github/workflows/") for name in files):
            self._call(SANDBOXD, "compile")
        self.git("add", "-A")
        self.git("commit", "-qm", message)
        self.git("push", "-q", "--tags", "origin", branch)
        return self.app.git.branches[branch]

    def machine(self, run_id: int, job: str) -> Path:
        """Holds the job's home and `state`. The job uses a daemon whose socket is here, or else starts its own."""
        return self._store / f"machines/{run_id}/{job}"

    @property
    def caches(self) -> list[str]:
        return [each.read_text() for each in self._store.glob("caches/*/*/key")]

    def run(self, workflow: str, name: str, event: Json, actor: str = PERSON) -> Run:
        run_id, self.next_id = self.next_id, self.next_id + 1
        event = {"repository": self.app.about, **({"sender": USERS[actor]} if name != "schedule" else {}), **event}
        ref, sha = "refs/heads/main", self.app.git.branches["main"]
        if pull := event.get("pull_request"):  # the head stands for the merge commit
            ends = {end: pull[end] | {"sha": self.app.git.branches[pull[end]["ref"]]} for end in ("head", "base")}
            event |= {"number": pull["number"], "pull_request": pull | ends}
            ref, sha = f"refs/pull/{pull['number']}/merge", ends["head"]["sha"]
        (self._store / "event.json").write_text(json.dumps(sent(event)))
        self.git("checkout", "-q", sha)

        text = (self.clone / (path := f".github/workflows/{workflow}.lock.yml")).read_text()
        lock = YAML(typ="safe").load(text)
        types = isinstance(trigger := lock["on"][name], dict) and trigger.get("types")
        assert not types or event["action"] in types, "GitHub would start no run"
        self.hub.permissions = {job: keys["permissions"] for job, keys in lock["jobs"].items()}

        job = {
            "REPOSITORY": self.app.name,
            "REF": ref,
            "RUN_ID": run_id,
            "WORKFLOW_REF": f"{self.app.name}/{path}@{ref}",
        }
        variables = {f"GITHUB_{key}": value for key, value in job.items()} | {
            "SHA_REF": sha,
            "BASH_ENV": self._store / "before",
            "LAB_ACTIONS_STORE": self._store,
            "LAB_ACTIONS_TOKEN": JOB_TOKEN,
            "SANDBOXD_WRITE_PAUSE": 0,
        }
        flags = [f"--actor={actor}", f"--eventpath={self._store}/event.json", f"--workflows={path}"]
        flags += [f"--env={key}={value}" for key, value in variables.items()]
        flags += [f"--secret={key}={value}" for key, value in self.secrets.items()]
        for repository, version in set(re.findall(r"uses: ([\w-]+/[\w-]+)[\w/-]*@([\w.]+)", text)):
            flags.append(f"--local-repository={repository}@{version}={self._store / repository}")
        done = subprocess.run(
            [ACT, name, "--json", "--no-skip-checkout", *ON_THIS_MACHINE, *flags],
            cwd=self.clone,
            env=self._environment | {"ACT_DISABLE_VERSION_CHECK": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        run = _read(run_id, done.stdout)
        print(run.log)
        assert (done.returncode == 0) == ("failure" not in run.jobs.values()), "act could not run the lock"
        return run


def _read(run_id: int, printed: str) -> Run:
    entries = [json.loads(line) if line.startswith("{") else {"msg": line} for line in printed.splitlines()]
    jobs = {each["jobID"]: each["jobResult"] for each in entries if each.get("jobResult", "skipped") != "skipped"}
    said = [each for each in entries if not each["msg"].startswith("LocalRepositoryCache")]
    log = "".join(f"[{each.get('jobID', 'act')}] {each['msg'].rstrip()}\n" for each in said)
    summaries = {each["jobID"]: each["content"] for each in entries if each.get("command") == "summary"}
    return Run(run_id, jobs, log, summaries)
