"""Actions' expressions, and what does and does not reach a prompt."""

import json
import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab.internet import Reply
from sandboxd.errors import Refusal
from sandboxd.workflows import expressions, prompt, reading
from sandboxd.workflows.basics import Passage

CONTEXTS = {
    "github": {"event": {"labels": [{"name": "Bug"}, {"name": "docs"}, {}], "count": 7, "empty": []}, "actor": "Ada"},
    "steps": {"cache-key": {"outputs": {"n": "12"}}},
}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'it''s }}'", "it's }}"),
        ("GitHub.ACTOR == 'aDA'", True),
        ("github['event'].labels[1].name", "docs"),
        ("github.event.labels[9].name", None),
        ("github.event.labels.*.name", ["Bug", "docs"]),
        ("contains(github.event.labels.*.name, 'bug')", True),
        ("contains(github.event.labels.*.name, 'bu')", False),
        ("steps.cache-key.outputs.n > 9", True),
        ("steps.cache-key.outputs.n > '9'", False),
        ("null == 0 && '' == false && '0x10' == 16", True),
        ("'abc' == 0 || 'abc' < 1 || 'abc' >= 1", False),
        ("'abc' != 0", True),
        ("github.event.empty && 'kept'", "kept"),
        ("github.nothing || 0 || 'last'", "last"),
        ("true || false && false", True),
        ("!'false' == false", True),
        ("fromJSON('[]') == fromJSON('[]')", False),
        ("fromJSON('{\"a\": [1.5]}').a[0]", 1.5),
        ("format('{{{0}}} {1}{0}', 'a', null)", "{a} a"),
        ("join(github.event.labels.*.name, ' + ')", "Bug + docs"),
        ("startsWith('Hello', 'hE') && endsWith(120, 0)", True),
        ("toJSON(github.event.labels[0])", '{\n  "name": "Bug"\n}'),
        ("case(github.event.count == 1, 'one', github.event.count == 7, 'seven', 'many')", "seven"),
        ("false && fromJSON('never read')", False),
        ("-2.5e1", -25),
    ],
)
def test_an_expression_has_the_value_that_actions_gives_it(text, expected):
    for spelling in (text, f"${{{{ {text} }}}}"):
        value = expressions.evaluate(spelling, CONTEXTS)
        assert (value, isinstance(value, bool)) == (expected, isinstance(expected, bool))


def test_values_become_text_as_in_actions():
    assert expressions.fill("${{ null }}|${{true}}|${{ 1.0 }}|${{ github }}|$", CONTEXTS) == "|true|1|Object|$"
    assert expressions.as_text(math.nan) == "NaN"


def test_a_condition_with_no_status_function_needs_success():
    failed = {"job": {"status": "failure"}}
    conditions = [None, True, "1 == 1", "always()", "${{ !cancelled() }}", "failure() && false"]
    assert [expressions.is_true(each, {}) for each in conditions] == [True, True, True, True, True, False]
    assert [expressions.is_true(each, failed) for each in conditions] == [False, False, False, True, True, False]


def test_references_see_through_any_spelling():
    text = "a ${{ SECRETS['X'] || format('{0}', vars[inputs.name]) }} b ${{ toJSON(github) }} ${{ 'needs.no' }}"
    assert expressions.references(text) == ["secrets.X", "vars.*", "inputs.name", "github"]


@given(
    st.lists(
        st.sampled_from("( ) [ ] . * ! == < && || , ' 'a' 1 1e999 github event format join fromJSON ${{ }}".split())
    )
)
def test_any_text_is_an_expression_or_a_value_error(words):
    try:
        expressions.as_text(expressions.evaluate(" ".join(words), CONTEXTS))
    except ValueError as error:
        assert str(error)


@pytest.mark.parametrize(
    "text", ["(" * 5000, "!" * 5000 + "1", "github" + ".a" * 5000, "1" + " == 1" * 4000, "1" * 22_000]
)
def test_a_huge_expression_is_refused(text):
    with pytest.raises(ValueError, match="at most"):
        expressions.evaluate(text, CONTEXTS)


class Repository:
    def __init__(self, root):
        self.root = root

    def write(self, name, content):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def prepare(self, body, event=None, keys="", **variables):
        workflow = reading.read(str(self.write(".github/workflows/w.md", f"---\non: issues\n{keys}\n---\n{body}")))
        environment = {
            "GITHUB_EVENT_PATH": str(self.write("event.json", json.dumps(event or {}))),
            "GITHUB_EVENT_NAME": "issues",
            "GITHUB_REPOSITORY": "acme/app",
        }
        return prompt.prepare(workflow, self.root, environment | variables, {"matched_command": "ask"})

    def task(self, *arguments, **keys):
        return self.prepare(*arguments, **keys)[1].partition("</preamble>\n\n")[2].removesuffix("\n")


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "app")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("${{ secrets.KEY }}", "is a secret"),
        ("${{ github.actor || SECRETS['KEY'] }}", "is a secret"),
        ("${{ github['token'] }}", "is a secret"),
        ("{{#if secrets.KEY == 'a'}}{{/if}}", "is a secret"),
        ("${{ vars.X }}", "not allowed"),
        ("${{ github[inputs.name] }}", "not allowed"),
        ("${{ github.event.comment.body }}", "steps.sanitized.outputs.text"),
        ("${{ toJSON(needs.a) }}", "no function"),
        ('${{ github.actor == "a" }}', "single quotes"),
        ("${{ github.actor", "never closed"),
        ("{{#if github.actor}}", "never closed"),
        ("{{/if}}", "no open"),
        ("{{#if true}}{{#else}}{{#else}}{{/if}}", "no open"),
        ("{{#if true}}" * 21, "at most 20"),
        ("```\n<!-- ${{ secrets.KEY }} -->\n```", "is a secret"),
    ],
)
def test_a_mistake_in_a_prompt_has_its_file_and_line(text, words):
    allowed = "${{ github.event.release.assets[0].id || 'none' }} <!-- ${{ secrets.KEY }}\n{{/if}} -->\n\n"
    assert prompt.check([Passage("w.md", 10, allowed)]) == []
    with pytest.raises(Refusal, match=f"^w.md:{13 + text.startswith('`')}: .*{words}"):
        prompt.check([Passage("w.md", 10, allowed + text)])


def test_the_jobs_that_a_prompt_waits_for():
    text = "{{#if needs.b.outputs.x}}${{ needs.a.outputs.y }} ${{ needs.activation.outputs.text }}{{/if}}"
    assert prompt.check([Passage("w.md", 1, text)]) == ["a", "b"]


@pytest.mark.parametrize(
    "text", ["{{#if " * 50_000, "{{#if ${{ " * 20_000, "<!--" * 100_000, "<!-- {{ -->\n" * 10_000], ids=len
)
def test_a_long_prompt_is_checked_quickly(text):
    start = time.process_time()
    try:
        prompt.check([Passage("w.md", 1, text)])
    except Refusal as refusal:
        assert str(refusal).startswith("w.md:1: ")
    assert time.process_time() - start < 2


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({"a": "yes", "b": "1"}, "A\nand B\nend"),
        ({"a": "1"}, "A\nend"),
        ({"a": "no", "b": "x"}, "X\nend"),
        ({"a": "0"}, "neither\nend"),
    ],
)
def test_conditionals(repository, inputs, expected):
    body = (
        "{{#if ${{ inputs.a }}}}\nA\n{{#if inputs.b}}\nand B\n{{/if}}\n"
        "{{#elseif ${{ inputs.b == 'x' }} }}\nX\n{{#else}}\nneither\n{{/if}}\nend"
    )
    assert repository.task(body, {"inputs": inputs}) == expected


def test_another_template_language_is_left_as_text(repository):
    assert repository.task(text := "{{if .A}}a{{else}}b{{end}} {{ name }} {{#each x}}") == text


def test_event_text_is_cleaned_and_never_expanded(repository):
    repository.write(".github/private.md", "PRIVATE")
    marks = "${{ env.COLOUR }} {{#runtime-import private.md}} {{/if}}"
    issue = {"number": 4, "title": "Cr\u200bash\U000e0041\ud800", "body": f"Seen<!-- unseen -->.\r\n{marks}"}
    body = "{{#if true}}${{ github.event.issue.title }}|${{ steps.sanitized.outputs.text }}|${{ env.COLOUR }}{{/if}}"
    task = repository.task(body, {"issue": issue}, "env: {COLOUR: red}", COLOUR="red")
    assert task == f"Crash?|Crash?\n\nSeen.\n{marks}|red"


@pytest.mark.parametrize("part", ["comment", "review"])
def test_only_the_comment_of_whoever_set_the_run_off_enters(repository, part):
    def task(author, action):
        remark = {"body": "/ask why", "user": author and {"login": author}}
        event = {"action": action, "sender": {"login": "ada"}, "issue": {"title": "T", "body": "B"}, part: remark}
        return repository.task("[${{ steps.sanitized.outputs.text }}${{ needs.activation.outputs.title }}]", event)

    assert task("ada", "created") == task("ada", "edited") == "[/ask why]"
    assert task("stranger", "edited") == task("stranger", "deleted") == task(None, "edited") == "[]"


def test_a_prompt_reads_only_the_variables_that_the_workflow_sets_with_no_secret(repository):
    keys = "strict: false\nenv: {COLOUR: red, KEY: '${{ secrets.KEY }}'}"
    body = "[${{ env.COLOUR }}|${{ env.KEY }}|${{ env.GITHUB_TOKEN }}|${{ env.OTHER }}]"
    assert repository.task(body, None, keys, COLOUR="red", KEY="k", GITHUB_TOKEN="t", OTHER="o") == "[red|||]"


def test_the_workspace_is_left_for_the_agents_job_and_no_event_can_ask_for_it(repository):
    body, event = "${{ github.workspace }}/docs ${{ github.event.issue.title }}", {"issue": {"title": prompt.WORKSPACE}}
    assert repository.task(body, event, GITHUB_WORKSPACE="/a") == f"{prompt.WORKSPACE}/docs $GITHUB_WORKSPACE"


def test_runtime_imports(repository):
    repository.write(
        ".github/a.md", "---\nkey: 1\n---\nIn ${{ github.repository }}<!-- note -->\n{{#import b.md:2-3}}\n"
    )
    repository.write(".github/workflows/b.md", "1\n2\n3\n4\n")
    repository.write(".agents/c.md", "\ufeffCafé  \r\n{{#if true}} \r\nyes\r\n{{/if}}\r\n")
    body = "{{#runtime-import a.md}}\n{{#runtime-import? none.md}}{{#runtime-import .agents/c.md}}\n"
    assert repository.task(body + "{{#if false}}{{#runtime-import none.md}}{{/if}}") == "In acme/app\n2\n3\nCafé\nyes"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("../outside.md", "w.md:5: .*must be in .github"),
        ("link.md", "must be in .github"),
        ("none.md", "w.md:5: .*no such file"),
        ("loop.md", "loop.md:1: .*import itself"),
        ("secret.md", "secret.md:4: secrets.KEY is a secret"),
        ("secret.md:3-9", "its lines are 1-4"),
        ("late.md", "before the job late runs"),
        ("big.md", "at most 1 MiB"),
        ("many.md", "100 imports"),
        ("http://docs.test/a.md", "https://"),
    ],
)
def test_a_runtime_import_that_is_refused(repository, name, words):
    files = {"loop": "{{#import loop.md}}", "secret": "---\n---\n\n${{ secrets.KEY }}", "big": "x" * (1 << 20) + "x"}
    files |= {"late": "${{ needs.late.outputs.x }}", "many": "{{#import? none.md}}" * 100}
    for stem, content in files.items():
        repository.write(f".github/{stem}.md", content)
    (repository.root / ".github/link.md").symlink_to(repository.write("outside.md", "outside"))
    with pytest.raises(Refusal, match=words):
        repository.task(f"{{{{#runtime-import {name}}}}}")


def test_a_runtime_import_from_the_web(repository, internet, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(internet.authority.file))
    internet.site("docs.test", lambda request: Reply(b"Be brief.") if request.target == "/a.md" else Reply(status=404))
    body = "{{#runtime-import https://docs.test/a.md}}{{#runtime-import? https://docs.test/b.md}}"
    assert repository.task(body) == "Be brief."
    with pytest.raises(Refusal, match="answered 404"):
        repository.task(body.replace("?", ""))


def test_the_preamble_names_the_event_the_memory_and_the_tools(repository):
    keys = "tools: {cache-memory: true, repo-memory: true}\nsafe-outputs: {add-comment: {max: 3}}"
    event = {"action": "created", "issue": {"number": 12, "title": "TITLE", "pull_request": {}}}
    preamble = repository.prepare("Go.", event, keys)[1]
    for words in ("event: issues", "pull request: 12", "/tmp/gh-aw/cache-memory/", "/tmp/gh-aw/repo-memory/default/"):
        assert words in preamble
    assert "add_comment (at most 3)" in preamble and "noop" in preamble
    assert "create_issue" not in preamble and "TITLE" not in preamble


def test_a_policy_has_its_expressions_worked_out_and_no_value_can_name_a_secret(repository):
    keys = """
timeout-minutes: ${{ inputs.minutes }}
safe-outputs:
  create-issue:
    target-repo: ${{ vars.UNSET }}
    labels: ${{ fromJSON(vars.LABELS) }}
    title-prefix: ${{ inputs.a }}${{ inputs.b }}
"""
    event = {"inputs": {"minutes": "7", "a": "${GITHUB_TOKEN} $", "b": "{GITHUB_TOKEN}"}}
    policy, _ = repository.prepare("Go.", event, keys, SANDBOXD_VARS=json.dumps({"LABELS": '["a", "b"]'}))
    assert policy["timeout"] == "7m"
    expected = {"labels": ["a", "b"], "title-prefix": "$ {GITHUB_TOKEN} $ {GITHUB_TOKEN}"}
    assert policy["safe-outputs"]["create-issue"] == expected
