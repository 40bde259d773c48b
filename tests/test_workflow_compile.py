"""`sandboxd compile`: what a lock grants, in what order its jobs run, and what linters make of it."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from lab.places import CHECKOUT, SANDBOXD
from sandboxd.workflows import authored, expressions
from sandboxd.workflows.compiling import compile_files
from sandboxd.workflows.inert import Fault, defuse
from sandboxd.workflows.lock_text import render

CORPUS = CHECKOUT.parent / "shared/corpus/agentics/workflows"
TOOLS = CHECKOUT / ".tools/actions/bin"
STAGES = ["activation", "agent", "detection", "safe_outputs", "conclusion"]
TITLE = "${{ github.event.issue.title }}"

PLAIN = """\
on: {slash_command: dedupe}
permissions: {contents: read, issues: read}
safe-outputs:
  add-comment:
"""
FULL = """\
name: "Café: #1"
on:
  pull_request: {types: [opened, labeled]}
  stop-after: +3d
  steps:
    - {id: busy, run: gh pr list}
if: needs.pre_activation.outputs.busy_result == 'success' && needs.early.outputs.go == 'yes'
permissions: {contents: read, pull-requests: read}
engine: claude
env: {NOTES: /tmp/gh-aw/agent/notes}
runtimes: {node: {version: "22"}, go: {version: "1.20", if: "hashFiles('go.mod') != ''"}}
services:
  db: {image: "postgres@sha256:0000000000000000000000000000000000000000000000000000000000000000", ports: ["5432:5432"]}
tools: {cache-memory: true, repo-memory: true}
steps:
  - {uses: actions/checkout@v4, with: {persist-credentials: true}}
  - run: echo "${{ github.event.pull_request.title }}" > /tmp/gh-aw/agent/title
post-steps:
  - run: ls /tmp/gh-aw-other
jobs:
  early:
    outputs: {go: "${{ steps.ask.outputs.go }}"}
    steps: [{id: ask, run: echo go=yes >> "$GITHUB_OUTPUT"}]
  lint:
    if: always() || failure()
    steps: [{run: "echo ${{ needs.activation.outputs.title }}"}]
  late:
    needs: safe_outputs
    steps: [{run: echo late}]
safe-outputs:
  create-issue:
  jobs:
    tell-chat:
      description: Tell the chat.
      inputs: {text: {type: string, description: What to say., required: true}}
      steps: [{run: cat "$GH_AW_AGENT_OUTPUT"}]
"""


def load(text, version=(1, 2)):
    yaml = YAML(typ="safe", pure=True)
    yaml.version = version
    return yaml.load(text)


class Repository:
    def __init__(self, top):
        self.top, self.directory = top, top / ".github/workflows"
        self.directory.mkdir(parents=True)
        self.lock = self.directory / "w.lock.yml"

    def write(self, frontmatter, name="w", prompt="Look around."):
        (path := self.directory / f"{name}.md").write_text(f"---\n{frontmatter}---\n{prompt}\n")
        return path

    def call(self, *arguments, **variables):
        command = [SANDBOXD, "compile", *arguments]
        return subprocess.run(command, cwd=self.top, env=os.environ | variables, capture_output=True, text=True)

    def compile(self, check=False):
        return compile_files((str(self.directory),), check, False)

    def jobs(self, frontmatter):
        self.write(frontmatter)
        assert self.compile() == 0
        return load(self.lock.read_text())["jobs"]


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("full")).jobs(FULL)


def using(job, action):
    return [step for step in job["steps"] if step.get("uses", "").startswith(f"actions/{action}@")]


def writes(job):
    return {scope for scope, level in job["permissions"].items() if level == "write"} - {"copilot-requests"}


def test_a_plain_workflow_is_five_short_jobs(repository):
    repository.write(PLAIN)
    done = repository.call()
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(".github/workflows/w.lock.yml: written")
    assert repository.lock.stat().st_size < 10_000
    lock = load(repository.lock.read_text())
    assert list(lock["jobs"]) == STAGES
    assert lock["permissions"] == {}
    for job in lock["jobs"].values():
        assert job["runs-on"] == "self-hosted"
        for step in job["steps"]:
            assert re.fullmatch(r"sandboxd stage \w+|actions/[\w-]+@[0-9a-f]{40}", step.get("run") or step["uses"])


def test_a_job_that_runs_a_model_writes_nothing_and_no_other_has_its_key(full):
    assert writes(full["safe_outputs"]) == {"issues", "contents"}
    assert writes(full["agent"]) == writes(full["detection"]) == writes(full["activation"]) == set()
    holders = [step["id"] for job in full.values() for step in job["steps"] if "secrets.ANTHROPIC" in str(step)]
    assert holders == ["agent", "detect"]


def test_a_staged_workflow_may_write_nothing_and_tells_its_output_jobs(repository):
    jobs = repository.jobs(FULL + "  staged: true\n")
    assert not writes(jobs["safe_outputs"])
    assert jobs["tell-chat"]["steps"][-1]["env"]["GH_AW_SAFE_OUTPUTS_STAGED"] == "true"


def test_every_checkout_is_of_the_base_and_keeps_no_token(full):
    checkouts = [step["with"] for name in ("pre_activation", *STAGES) for step in using(full[name], "checkout")]
    assert len(checkouts) == 4
    for inputs in checkouts:
        assert inputs["persist-credentials"] is False
        assert inputs["ref"] == "${{ github.event.pull_request.base.sha }}"


@pytest.mark.parametrize(
    ("inputs", "ours", "theirs"),
    [
        ("{}", "base", "base"),
        ("{ref: '${{ github.sha }}'}", "base", "base"),
        ("{ref: '${{ github.head_ref }}', repository: '${{ github.event.fork }}'}", "base", "head"),
        ("{ref: '${{ github.head_ref }}', path: pull}", "head", "head"),
        ("{ref: docs}", "docs", "docs"),
    ],
)
def test_scripts_come_from_the_base_unless_the_head_is_asked_for_and_then_zizmor_speaks(
    repository, inputs, ours, theirs
):
    steps = f"[{{uses: actions/checkout@v7, with: {inputs}}}]"
    jobs = repository.jobs(f"on: pull_request_target\nsteps: {steps}\njobs: {{own: {{steps: {steps}}}}}\n")
    contexts = {"github": {"sha": "merge", "head_ref": "head", "event": {"pull_request": {"base": {"sha": "base"}}}}}
    refs = [expressions.fill(using(jobs[name], "checkout")[-1]["with"]["ref"], contexts) for name in ("agent", "own")]
    assert refs == [ours, theirs]
    assert ("zizmor: ignore" in repository.lock.read_text()) == ("head" not in refs)


def test_a_script_that_checks_the_head_out_is_told_from_one_that_reads_it():
    for script in ("gh pr checkout 1", "git fetch origin pull/1/head\ngit checkout FETCH_HEAD"):
        assert authored.fetches_head({"run": script})
    assert not authored.fetches_head({"run": "git diff ${{ github.event.pull_request.head.sha }}"})


@pytest.mark.parametrize("condition", ["${{ true }} && ${{ 1 || 2 }}", "'${{ github.actor }}' == 'mona'"])
def test_a_condition_with_braces_inside_does_not_open_the_gate(condition):
    made = authored.all_of("needs.gate.result", condition)
    assert "${{" not in made
    for result in (True, False):
        assert expressions.is_true(made, {"github": {"actor": "mona"}, "needs": {"gate": {"result": result}}}) == result


def test_the_last_job_gets_only_results_and_only_the_writes_that_it_makes(repository):
    on = "on: {issues: , reaction: eyes, github-token: '${{ secrets.OURS }}'%s}\n"
    last = repository.jobs(on % "")["conclusion"]
    assert not writes(last) and "secrets." not in str(last)
    needs = {name: {"result": "skipped", "outputs": {"text": "long"}} for name in last["needs"]}
    given = expressions.fill(last["steps"][-1]["env"]["SANDBOXD_NEEDS"], {"needs": needs})
    assert json.loads(given) == {name: {"result": "skipped"} for name in STAGES[:-1]}
    last = repository.jobs(on % ", status-comment: true")["conclusion"]
    assert writes(last) == {"issues"} and "secrets.OURS" in str(last)


def test_writes_and_memory_wait_for_detection(full):
    assert [name for name, job in full.items() if using(job, "cache/save")] == ["safe_outputs"]
    for passed in ("true", "false", ""):
        needs = {"detection": {"outputs": {"passed": passed}}}
        assert expressions.is_true(full["safe_outputs"]["if"], {"needs": needs}) == (passed == "true")


@pytest.mark.parametrize("activated", ["true", "false"])
def test_nothing_of_the_authors_runs_for_an_event_that_was_not_admitted(full, activated):
    gate = {"outputs": {"activated": activated}}
    contexts = {"needs": {"pre_activation": gate, "activation": gate}, "steps": {"admit": gate}}
    for each in (full["pre_activation"]["steps"][-1], full["early"], full["lint"], full["late"], full["agent"]):
        condition = re.sub(r"\w+\(\)", "true", each.get("if", "true"))
        assert expressions.is_true(condition, contexts) == (activated == "true")


def test_the_authors_jobs_run_where_they_are_needed(full):
    assert full["activation"]["needs"] == ["early", "pre_activation"]
    assert full["agent"]["needs"] == ["activation", "early", "lint"]
    assert {"late", "tell-chat"} < set(full["conclusion"]["needs"])
    assert "title" in full["activation"]["outputs"] and "body" not in full["activation"]["outputs"]
    asking = full["pre_activation"]["steps"][-1]
    assert asking["continue-on-error"] and asking["env"]["GH_TOKEN"] == "${{ github.token }}"
    for types, runs in (('["tell_chat"]', True), ('["tell_chat_twice"]', False), ("", False)):
        needs = {"safe_outputs": {"outputs": {"types": types}}}
        assert expressions.is_true(full["tell-chat"]["if"], {"needs": needs}) == runs


def test_the_agents_job_has_its_runtimes_services_and_a_directory_of_its_own(full):
    job = full["agent"]
    assert using(job, "setup-go")[0]["with"] == {"cache": False, "go-version": "1.20"}
    assert job["services"]["db"]["ports"] == ["5432:5432"]
    _, own, _, after = (step for step in job["steps"] if "run" in step)
    assert own["run"] == 'echo "${EXPR_GITHUB_EVENT_PULL_REQUEST_TITLE}" > ${{ runner.temp }}/gh-aw/agent/title'
    assert own["env"]["NOTES"] == "${{ runner.temp }}/gh-aw/agent/notes"
    assert after["run"] == "ls /tmp/gh-aw-other"


def test_the_same_source_gives_the_same_bytes(repository):
    source = repository.write(FULL)
    assert repository.call(PYTHONHASHSEED="1").returncode == 0
    repository.lock.write_text(first := re.sub(r"\d{4}(-\d\d-\d\dT)", r"2020\1", repository.lock.read_text()))
    source.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"  \r\n"))
    assert "unchanged" in repository.call(PYTHONHASHSEED="2").stdout
    assert repository.lock.read_text() == first
    repository.jobs(FULL.replace("+3d", "+4d"))
    assert '"2020-' in first and '"2020-' not in repository.lock.read_text()


def test_check_fails_on_a_missing_stale_edited_or_orphaned_lock(repository, capfd):
    def complaint():
        capfd.readouterr()
        status, said = repository.compile(check=True), capfd.readouterr().err
        assert status == bool(said)
        return said

    source = repository.write(PLAIN)
    assert "is missing" in complaint() and not repository.lock.exists()
    repository.compile()
    good = repository.lock.read_bytes()
    repository.write(PLAIN, prompt="Other words.")
    repository.lock.write_bytes(good.replace(b"\n", b"\r\n"))
    assert not complaint()
    repository.lock.write_bytes(good.replace(b"contents: read", b"contents: write"))
    assert "is stale" in complaint()
    repository.lock.write_bytes(good)
    repository.write(PLAIN + "network: {allowed: [example.com]}\n")
    assert "is stale" in complaint() and repository.lock.read_bytes() == good
    source.unlink()
    assert "delete it" in complaint()


def test_explain_says_who_holds_and_consumes_what(repository):
    repository.write(FULL)
    told = {part.split()[0]: part for part in repository.call("--explain").stdout.strip().split("\n\n")}
    assert not repository.lock.exists()
    assert re.search(r"produces +agent .*, for detection, safe_outputs$", told["agent"])
    assert re.search(r"secrets +ANTHROPIC_API_KEY", told["agent"]) and "engine: claude" in told["agent"]
    assert "issues: write" in told["safe_outputs"] and "secrets " not in told["safe_outputs"]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (f"steps:\n  - run: |\n      true\n      eval {TITLE}\n", r"9: .* would run as code here; put it in"),
        ("jobs:\n  a:\n    needs: [nowhere]\n    steps: [{run: a}]\n", r"8: .*nowhere"),
        ("jobs:\n  a: {needs: a, steps: [{run: a}]}\n", r"7: these jobs wait for each other: a needs a"),
        ("jobs:\n  detection: {steps: [{run: a}]}\n", r"7: .*detection"),
        ("steps:\n  - {id: agent, run: a}\n", r"7: .*already has a step with the id agent"),
        ("runtimes:\n  cobol: {version: '1'}\n", r"7: .*cobol"),
    ],
)
def test_a_mistake_names_its_line_and_holds_up_no_other_file(repository, capfd, more, said):
    repository.write(PLAIN + more, "bad")
    repository.write(PLAIN)
    assert repository.compile() == 125
    assert re.search(rf"bad\.md:{said}", capfd.readouterr().err)
    assert list(repository.directory.glob("*.lock.yml")) == [repository.lock]


def test_what_a_lock_cannot_honour_is_said(repository, capfd):
    head = "steps: [{uses: actions/checkout@v7, with: {ref: '${{ github.head_ref }}'}}]\n"
    rest = "tools: {cache-memory: true}\ncheckout: {pull-request: false}\n"
    repository.jobs("on: daily\n" + rest)
    assert capfd.readouterr().err == ""
    repository.jobs("on: issues\n" + rest + head)
    said = capfd.readouterr().err
    assert re.search(r"w\.md:3: warning: .* on issues restore this but not save it", said)
    assert re.search(r"w\.md:5: warning: .*ref: ignored, since steps and tools run the base's code", said)
    repository.write("on: pull_request\n" + rest)
    assert repository.compile() == 125 and "always has the pull request's head" in capfd.readouterr().err


def test_an_action_is_pinned_or_warned_of(repository, capfd):
    job = repository.jobs(PLAIN + "steps:\n  - uses: actions/setup-go@v7\n  - uses: actions/setup-go@v70\n")["agent"]
    assert [len(step["uses"].partition("@")[2]) for step in using(job, "setup-go")] == [40, 3]
    assert re.fullmatch(
        r".*w\.md:8: warning: no commit is known for actions/setup-go@v70; .*\n", capfd.readouterr().err
    )


def test_a_lock_is_not_written_through_a_link(repository):
    (other := repository.top / "other").write_text("kept")
    repository.lock.symlink_to(other)
    assert list(repository.jobs(PLAIN)) == STAGES and other.read_text() == "kept"


HOSTILE = "a  'b' \"c\" * $(touch ran) `touch ran`; touch ran \\\nEND\ntouch ran"


@pytest.mark.parametrize(
    "script",
    [
        "printf %s @",
        "printf %s \"<@>\" '<@>' $'\\t@\\t' \"it's @\"",
        '# it\'s @\nprintf %s "$(printf %s \'@\' "@" @)" $((1 << 2)) @',
        "cat <<END\n'@' $((1 + 1))\nEND\nprintf %s '@'",
        "cat <<-'END' | cat\n\t$HOME `a` \\ @\n\tEND\ncat <<\"B\"\n$it's\nB\ncat <<< @",
        "sh -c 'printf %s \"$1\"' - @",
        'echo "${unset:-@}" | sh -c cat',
        'echo "an eval of @, so let @ be"; bash -e /dev/null @',
        "case a in a) printf %s @;; esac; [[ @ != '' ]] && printf %s \\'@",
    ],
)
def test_an_events_text_reaches_a_script_whole_and_never_runs(tmp_path, script):
    def output(text, variables=()):
        environment = dict.fromkeys(variables, HOSTILE) | {"PATH": os.defpath}
        return subprocess.run(["bash", "-c", text], cwd=tmp_path, env=environment, capture_output=True).stdout.decode()

    step = defuse({"run": script.replace("@", TITLE)})
    assert list(step["env"].values()) == [TITLE]
    assert output(step["run"], step["env"]) == output(script.replace("@", "WORD")).replace("WORD", HOSTILE) != ""
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "step",
    [
        {"run": "echo $(( @ + 1 ))"},
        {"run": 'if [[ "@" -gt 1 ]]; then :; fi'},
        {"run": 'true && eval "echo @"'},
        {"run": "sudo bash -ec 'true\necho @'"},
        {"run": "bash -euo pipefail -c 'echo @'"},
        {"run": "x=$(python3 -c \"print('@')\")"},
        {"run": "python3 - <<'END'\nprint('@')\nEND"},
        {"run": "cat <<END | sh\necho @\nEND"},
        {"run": "echo '@' \\\n  | sudo bash -e"},
        {"run": "bash <<< 'echo @'"},
        {"run": "python3 \\\n  -c 'print(\"@\")'"},
        {"run": "python3 - a b <<'END'\nprint('@')\nEND"},
        {"run": "node --eval 'log(\"@\")'"},
        {"run": "echo ${list[@]}"},
        {"run": "echo ${text:0:@}"},
        {"run": "declare -i count=@"},
        {"run": "print('@')", "shell": "python"},
        {"uses": "actions/github-script@v9", "with": {"script": "log(`a @`)"}},
    ],
)
def test_an_events_text_is_refused_where_a_variable_would_run_too(step):
    def holding(expression):
        return json.loads(re.sub("@(?!v9)", expression, json.dumps(step)))

    trusted = holding("${{ github.event.issue.number || github.run_id }}")
    assert defuse(trusted) == trusted
    for each in (TITLE, "${{ toJSON(github) }}", "${{ github['head_ref'] }}", "${{ github.event.inputs.id }}"):
        with pytest.raises(Fault, match="would run as code"):
            defuse(holding(each))


def test_a_variable_stays_in_a_script_only_if_the_author_wrote_its_value():
    step = {"run": "ls ${{ env.FLAGS }} ${{ env.TITLE }} ${{ matrix.a }}", "env": {"TITLE": TITLE}}
    for values, matrix in (([1], "${{ matrix.a }}"), ([TITLE], '"${EXPR_MATRIX_A}"')):
        (made,) = authored.steps([step], {"FLAGS": "-l -a", "TITLE": "none"}, {"strategy": {"matrix": {"a": values}}})
        assert made["run"] == 'ls ${{ env.FLAGS }} "${EXPR_ENV_TITLE}" ' + matrix


def test_a_variable_that_another_step_exports_is_not_the_authors_own(repository):
    steps = "pre-steps: [{run: echo NAME=$1 >> $GITHUB_ENV}]\nsteps: [{run: 'ls ${{ env.NAME }} ${{ env.FLAGS }}'}]\n"
    job = repository.jobs(PLAIN + "env: {NAME: none, FLAGS: -l}\n" + steps)["agent"]
    assert 'ls "${EXPR_ENV_NAME}" ${{ env.FLAGS }}' in [step.get("run") for step in job["steps"]]


def test_an_events_text_reaches_javascript_as_a_variable():
    step = defuse({"uses": "actions/github-script@v9", "with": {"script": f"log('{TITLE}')"}})
    assert step["with"]["script"] == f"log(process.env.{next(iter(step['env']))})"


AWKWARD = "on no ~ null 1.20 0o7 1:30 2020-01-01 << = - ? : # ' \" \\ { [ * & ! | > % @ a é".split()
TEXTS = st.lists(st.sampled_from([*AWKWARD, *" \t\n\n\r\x85\u2028\ufeff\x7f🌙"]), max_size=4).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(VALUES)
def test_both_versions_of_yaml_read_back_what_was_written(value):
    text = render({"key": value}, ["a\nb: c"])
    assert load(text) == load(text, (1, 1)) == {"key": value}


@pytest.mark.heavy
@pytest.mark.parametrize("source", [CHECKOUT / "examples/workflows", CORPUS], ids=["ours", "corpus"])
def test_the_linters_accept_every_lock(repository, source):
    if source == CORPUS and not CORPUS.is_dir():
        pytest.skip("the workflows of githubnext/agentics are not beside this checkout")
    shutil.copytree(source, repository.directory, dirs_exist_ok=True)
    if source == CORPUS:
        for own in CORPUS.parent.glob(".github/workflows/*.md"):
            shutil.copy(own, repository.directory / f"own-{own.name}")
    else:
        repository.write(PLAIN)
        repository.write(FULL, "full")
        checks = "  create-pull-request:\n  checks: {a: {run: make test}, b: {rubric: It is clear., llm: openai}}\n"
        repository.write(f"lease: skip\n{FULL}{checks}", "checked")
    done = repository.call()
    assert done.returncode == 0, done.stderr
    locks = sorted(repository.directory.glob("*.lock.yml"))
    assert len(locks) == 54 if source == CORPUS else len(locks) >= 5

    # The permission is newer than actionlint 1.7.12. An empty PATH keeps shellcheck off the authors' own scripts.
    actionlint = [TOOLS / "actionlint", "-oneline", "-ignore", 'unknown permission scope "copilot-requests"', *locks]
    linted = subprocess.run(actionlint, env={"PATH": ""}, capture_output=True, text=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")

    zizmor = [Path(SANDBOXD).with_name("zizmor"), "--offline", "--strict-collection", "--min-severity=medium"]
    audited = subprocess.run(
        [*zizmor, "--format=github", *locks], env={"HOME": str(repository.top)}, capture_output=True
    )
    findings = re.findall(r"title=([\w-]+)::([\w-]+)", audited.stdout.decode())
    # That file's own job checks a wiki out and pushes to it, so it keeps its token.
    assert findings == [("artipacked", "agentic-wiki-writer")] * (source == CORPUS)
    assert findings or audited.returncode == 0, audited.stderr
