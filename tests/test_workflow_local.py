"""`sandboxd workflow run` and `new`, through the installed command, with real jails and a scripted model."""

import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from lab.hub import PERSONAL_TOKEN, Hub
from lab.models import ScriptedModel, Turn
from lab.places import AGENTS
from tests.caller import KEY, eventually
from tests.test_outputs_detection import CLEAR, THREAT

FILE = ".github/workflows/try.md"
# The script `agent` takes the engine's place, and reads the prompt from stdin as the engine would.
SCRIPTED = "engine: {id: claude, command: ./agent}\n"
BY_HAND = f"on: workflow_dispatch\n{SCRIPTED}"
# For tests of what happens before the agent's job, whose own condition spares them the rest.
ONLY_JOBS = f"{BY_HAND}if: needs.last.outputs.never\njobs:\n"


class Author:
    def __init__(self, caller):
        self.caller, self.root = caller, caller.workspace
        caller.make_repository()
        caller.environment |= {"ANTHROPIC_API_KEY": KEY, "TMPDIR": str(caller.top)}

    def write(self, name, text):
        self.caller.on_host(f"mkdir -p $(dirname {name}); touch {name}; chmod +x {name}")
        (self.root / name).write_text(text)

    def workflow(self, keys, script="", body="Go."):
        self.write(FILE, f"---\n{keys}\n---\n{body}\n")
        self.write("agent", f"#!/bin/sh -e\n{script}\n")

    def run(self, *flags, event=None, **variables):
        if event is not None:
            (path := self.caller.top / "event.json").write_text(json.dumps(event))
            flags += ("--event", str(path))
        return self.caller.sandboxd("workflow", "run", FILE, *flags, env=variables)

    def files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}


@pytest.fixture
def author(alice):
    return Author(alice)


def test_a_preview_needs_no_token_sees_uncommitted_edits_and_changes_nothing(author, internet):
    internet.site("api.anthropic.com", ScriptedModel(KEY, Turn(CLEAR)))
    github = [internet.site(name) for name in ("github.com", "api.github.com")]
    keys = f"""\
on: {{issues: {{types: [opened]}}, reaction: eyes}}
{SCRIPTED}safe-outputs:
  add-comment:
  jobs: {{notify: {{inputs: {{text: {{}}}}, steps: [{{run: touch ~/notified}}]}}}}
steps:
  - run: echo "step:$GIVEN:$ANTHROPIC_API_KEY" > /tmp/gh-aw/agent/note; echo changed > new
    env: {{GIVEN: "${{{{ secrets.GIVEN }}}}"}}"""
    script = """safeoutputs notify --text hello
safeoutputs add_comment --body "$(tail -1) $(cat tracked new /tmp/gh-aw/agent/note) $(ls -A | xargs) ($GIVEN)"
echo spoiled > tracked"""
    author.workflow(keys, script, "About ${{ steps.sanitized.outputs.text }} in ${{ github.repository }}.")
    author.caller.on_host(
        "git remote add origin git@github.com:acme/app.git; echo edited > tracked; touch new .env;"
        "echo .env >> .git/info/exclude"
    )
    before = author.files()
    event = {"action": "opened", "issue": {"number": 3, "title": "A crash"}}

    done = author.run(event=event, GIVEN="given-value")

    assert done.returncode == 0, done.stderr
    assert (
        "About A crash in acme/app. edited\nchanged\nstep:given-value: .git .github agent new tracked ()" in done.stdout
    )
    assert "this was a preview" in done.stderr and "notify: this job makes writes" in done.stderr
    assert author.files() == before and not (author.caller.home / "notified").exists()
    assert [site.requests for site in github] == [[], []]
    assert not list(author.caller.top.glob("sandboxd-workflow-*"))
    kept = Path(re.search("the prompt and the record are in (.*)", done.stderr)[1])
    assert "issue: 3" in (kept / "activation/prompt.md").read_text() and (kept / "agent/events.jsonl").exists()


def test_a_checkout_outside_a_home_is_hidden_but_for_the_programs_in_it(author):
    top = Path(tempfile.mkdtemp(dir=os.environ["LAB_PUBLIC"]))
    top.chmod(0o755)
    os.chown(top, author.caller.uid, author.caller.uid)
    main, tree = top / "main", top / "caf\u00e9"
    author.caller.on_host(
        f"git clone -q . {main}; cd {main}; echo seen > ../beside;"
        f'for each in {tree} \'../a:b %41\'; do git worktree add -q --detach "$each"; echo private > "$each/.env"; done'
    )
    author.root = author.caller.workspace = tree
    look = f"cat {top}/*/.env {main}/.git/HEAD {top}/state/*/*/* {top}/beside 2>/dev/null"
    author.workflow(f"on: workflow_dispatch\nengine: {{id: claude, command: {tree}/node_modules/.bin/engine}}")
    author.write("node_modules/engine/cli", f'#!/bin/sh\necho "saw:" $({look}) $(cat "${{0%/*}}/data") $(tool).')
    author.caller.on_host(
        f"cp .env {main}; printf '.env\\nnode_modules' > .gitignore;"
        "mkdir node_modules/.bin; ln -s ../engine/cli node_modules/.bin/engine; echo data > node_modules/engine/data;"
        f"mkdir {main}/bin; echo 'echo tool' > {main}/bin/tool; chmod +x {main}/bin/tool;"
        f"mkdir -p {top}/state/sandboxd/workflows; echo kept > {top}/state/sandboxd/workflows/note"
    )

    done = author.run(PATH=f"{main}/bin:{os.environ['PATH']}", XDG_STATE_HOME=f"{top}/state")

    assert done.returncode == 0 and "saw: seen data tool." in done.stderr, done.stderr


@pytest.mark.heavy
def test_memory_is_kept_between_runs_unless_detection_objects(author, internet):
    model = ScriptedModel(KEY, Turn(CLEAR))
    internet.site("api.anthropic.com", model)
    script = """cd /tmp/gh-aw; word=$(tail -1)
for each in cache-memory repo-memory/default; do echo $word >> $each/notes.md; echo "$each holds" $(cat $each/notes.md); done"""
    keys = (
        f"on: {{workflow_dispatch: {{inputs: {{word: }}}}}}\n{SCRIPTED}tools: {{cache-memory: true, repo-memory: true}}"
    )
    author.workflow(keys, script, "${{ inputs.word }}")

    for word, verdict, status in (("one", CLEAR, 0), ("poison", THREAT, 1), ("two", CLEAR, 0)):
        model.turns = (Turn(verdict),)
        done = author.run("--input", f"word={word}")
        assert done.returncode == status, done.stderr
    assert "cache-memory holds one two\nrepo-memory/default holds one two\n" in done.stderr


@pytest.mark.heavy
def test_only_apply_writes_and_it_publishes_no_uncommitted_edit(author, internet, tmp_path):
    hub = Hub(tmp_path)
    internet.site("api.github.com", hub)
    internet.site("github.com", hub.remote)
    internet.site("api.anthropic.com", ScriptedModel(KEY, Turn(CLEAR)))
    author.caller.on_host(
        "rm -rf .git tracked; git clone -q https://github.com/acme/app.git .; echo private >> README.md"
    )
    script = "git switch -qc fix; echo '# fixed' >> app.py; git commit -qam Fix; safeoutputs create_pull_request --title Fix --body 'It fixes the thing.' --branch fix"
    engine = json.dumps({"id": "claude", "command": "/tmp/gh-aw/agent/run"})
    step = json.dumps(
        {"run": f"printf '#!/bin/sh -e\\n%s' \"{script}\" > /tmp/gh-aw/agent/run; chmod +x /tmp/gh-aw/agent/run"}
    )
    author.workflow(
        f"on: workflow_dispatch\nengine: {engine}\ntools: {{github: false}}\nsteps: [{step}]\nsafe-outputs: {{create-pull-request: }}"
    )
    variables = {"GH_TOKEN": PERSONAL_TOKEN, "SANDBOXD_WRITE_PAUSE": "0"}

    preview = author.run(**variables)
    assert (preview.returncode, hub.writes) == (0, []), preview.stderr
    assert "+# fixed" in preview.stdout and "private" not in preview.stdout

    done = author.run("--apply", **variables)
    assert done.returncode == 0, done.stderr
    [pull] = hub.app.pulls
    files = hub.app.git.files(pull["head"]["ref"])
    message = subprocess.check_output(["git", "-C", hub.app.git.path, "log", "-1", "--format=%B", pull["head"]["ref"]])
    assert files["app.py"].endswith(b"# fixed\n") and files["README.md"] == b"# App\n" and hub.violations == []
    assert b"\n\n[skip ci]\n\nSandboxd-Key: " in message and "say [skip ci]" in done.stderr


@pytest.mark.heavy
def test_a_new_workflow_compiles_and_runs_with_a_real_engine(author, internet):
    issue = {"title": "The README is missing", "body": "There is no README at the top of the repository."}
    agent = ScriptedModel(KEY, Turn("Filing.", tool=("create_issue", issue)), Turn("Done."))
    detector = ScriptedModel(KEY, Turn(CLEAR))
    internet.site(
        "api.anthropic.com",
        lambda request: (
            agent if b"Compare the README" in request.body and b"malicious_patch" not in request.body else detector
        )(request),
    )

    assert author.caller.sandboxd("workflow", "new", "try").returncode == 0
    assert "exists" in author.caller.sandboxd("workflow", "new", "try.md").stderr
    assert "cannot be a workflow's name" in author.caller.sandboxd("workflow", "new", "../up").stderr
    compiled = author.caller.sandboxd("compile")
    assert compiled.returncode == 0 and "warning" not in compiled.stderr, compiled.stderr

    done = author.run(PATH=f"{AGENTS}/.bin:{os.environ['PATH']}")
    assert done.returncode == 0, done.stderr
    assert "[try] The README is missing" in done.stdout


def test_the_authors_jobs_run_as_in_actions(author):
    author.workflow(f"""{ONLY_JOBS}\
  first:
    outputs: {{text: "${{{{ steps.a.outputs.text }}}}", b: "${{{{ steps.b.outcome }}}}"}}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
      - id: a
        run: |
          printf 'text<<END\\nx=1\\n$(two)\\nEND\\n' >> "$GITHUB_OUTPUT"
          echo SET=earlier >> "$GITHUB_ENV"
          mkdir -p out/deep; echo "${{{{ hashFiles('track*') }}}}" > out/deep/hash; touch out/skipped.log
          sleep 100 & echo $! > ~/pid
      - {{id: b, run: false | true, shell: bash, continue-on-error: true}}
      - {{run: 'echo $SET > set', working-directory: out}}
      - {{uses: actions/upload-artifact@v4, with: {{name: out, path: "out\\n!**/*.log"}}}}
      - {{uses: other/action@v1, if: "${{{{ !env.SANDBOXD_LOCAL }}}}"}}
  writer:
    permissions: {{issues: write}}
    steps: [{{run: touch ~/wrote}}]
  last:
    needs: [first, writer]
    steps:
      - {{uses: actions/download-artifact@v4, with: {{name: out}}}}
      - run: echo "${{{{ needs.first.outputs.text }}}} ${{{{ needs.first.outputs.b }}}} ${{{{ vars.V }}}}" $(ls) $(cat set) $(wc -c < deep/hash) >> "$GITHUB_STEP_SUMMARY"
      - {{uses: other/action@v1}}
      - {{run: echo unreached >> "$GITHUB_STEP_SUMMARY"}}
      - {{run: sleep 100, timeout-minutes: 0.001, if: failure()}}""")

    done = author.run(V="var")

    assert (done.returncode, done.stdout) == (1, "x=1\n$(two) failure var deep set earlier 65\n\n"), done.stderr
    for words in ("only a runner of Actions can run other/action", "ran out of time", "setup-node is not run here"):
        assert words in done.stderr
    assert "first: success" in done.stderr and "last: failure" in done.stderr and "agent: skipped" in done.stderr
    assert not (author.caller.home / "wrote").exists()
    status = Path("/proc", (author.caller.home / "pid").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


def test_an_interrupted_run_takes_its_last_steps_and_leaves_nothing(author):
    steps = "[{run: touch ~/began; sleep 100}, {run: touch ~/next}, {run: touch ~/tidied, if: always()}]"
    author.workflow(f"{ONLY_JOBS}  last: {{steps: {steps}}}")
    with author.caller.popen("workflow", "run", FILE) as client:
        eventually((author.caller.home / "began").exists, 30)
        client.send_signal(signal.SIGTERM)
        assert client.wait(20) == 130
    assert [(author.caller.home / name).exists() for name in ("next", "tidied")] == [False, True]
    assert not list(author.caller.top.glob("sandboxd-workflow-*"))


def test_an_event_that_is_filtered_out_says_why(author):
    author.workflow(f"on: {{slash_command: ask}}\n{SCRIPTED}")
    done = author.run(event={"action": "created", "issue": {"number": 1}, "comment": {"body": "Thanks"}})
    assert done.returncode == 0 and re.search("the agent did not run.*'/ask'", done.stderr), done.stderr


@pytest.mark.parametrize(
    ("keys", "flags", "variables", "words"),
    [
        (BY_HAND, (), {"ANTHROPIC_API_KEY": ""}, "needs a key; set ANTHROPIC_API_KEY"),
        (BY_HAND, ("--apply",), {}, "--apply needs a token"),
        (BY_HAND, ("--apply",), {"GITHUB_TOKEN": PERSONAL_TOKEN}, "--apply needs a repository"),
        (BY_HAND, ("--event", "tracked"), {}, "tracked:1: this is not an event's JSON"),
        (BY_HAND, (), {"event": {"issue": {}}}, "looks like the event issues"),
        (BY_HAND, ("--input", "a=1"), {}, "the inputs are none"),
        ("on: {workflow_dispatch: {inputs: {a: {required: true}}}}", (), {}, "add --input a=VALUE"),
        (f"{BY_HAND}post-steps: [{{uses: other/action@v1}}]", (), {}, "only a runner of Actions can run other/action"),
        ("description: A fragment", (), {}, "cannot be run: it has no trigger"),
    ],
)
def test_what_cannot_work_is_said_before_anything_runs(author, keys, flags, variables, words):
    author.workflow(keys)
    done = author.run(*flags, **variables)
    assert done.returncode == 125 and words in done.stderr and "activation" not in done.stderr, done.stderr


def test_a_task_an_engine_and_a_model_can_be_given_for_one_run(author):
    author.workflow(f"on: workflow_dispatch\n{SCRIPTED}model: opus", 'echo "model=$ANTHROPIC_MODEL"; tail -n 4')
    task = "Count ${{ github.repository }} {{#runtime-import tracked}}"

    done = author.run("--task", task, "--engine", "claude", "--model", "haiku")

    assert done.returncode == 0 and "model=claude-haiku-5-5\n" in done.stderr, done.stderr
    assert f"## The task for this run\n\n{task}\n" in done.stderr
    assert "the engine gemini needs a key; set GEMINI_API_KEY" in author.run("--engine", "gemini").stderr
    assert "--task needs some text" in author.run("--task", " ").stderr
