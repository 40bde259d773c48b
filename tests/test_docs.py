"""What the docs show is accepted, and their links lead somewhere."""

import re
import shlex
import textwrap
from functools import cache

import click
import pytest
from markdown_it import MarkdownIt
from ruamel.yaml import YAML

from lab.places import CHECKOUT
from sandboxd.awf.logs.commands import logs as awf_logs
from sandboxd.awf.table import BY_FLAG
from sandboxd.cli.commands import sandboxd
from sandboxd.cli.options import OPTIONS, add_to_policy, parse_run
from sandboxd.outputs.policy_file import read_outputs_policy
from sandboxd.policy.file import read_policy
from sandboxd.policy.model import Policy, convert
from sandboxd.policy.operator_file import read_operator
from sandboxd.workflows import lock, reading

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md")), *sorted(CHECKOUT.glob("examples/*/README.md"))]
OPERATORS_KEYS = {"defaults", "ceiling", "providers", "ecosystems", "store", "retention"}
# Where a fragment belongs.
PARENTS = {"protected-files": "safe-outputs.create-pull-request", "validation": "tools.repo-memory"}
# Those of other programs, where the docs name one with no command before it.
FOREIGN_FLAGS = (
    "--allow-all --allow-tool --build-mode --iptables --network --no-sandbox --preserve-env --purge --rootless"
)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text())
    return [
        (each, block.map[0] + 1 if block.map else 0) for block in blocks for each in (block, *(block.children or ()))
    ]


def found(*kinds):
    """Each token of these types or languages, with its page and its place."""
    for page in PAGES:
        for token, line in tokens(page):
            if (token.info if token.type == "fence" else token.type) in kinds:
                yield token, page, f"{page.relative_to(CHECKOUT)}:{line}"


def anchors(page):
    every = [token for token, _ in tokens(page)]
    titles = (every[at + 1].content for at, token in enumerate(every) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere_and_every_page_is_linked():
    broken, reached = [], set()
    for token, page, place in found("link_open", "image"):
        if "://" not in (link := token.attrs.get("href") or token.attrs["src"]):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            reached |= {target} - {page}
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{place}: {link}")
    assert broken == []
    assert {*PAGES[1:]} - reached == set()


def check_workflow(text, directory):
    (workflows := directory / ".github/workflows").mkdir(parents=True)
    for name in re.findall(r"(?:\[|- |uses: )(shared/\w+\.md|\.github/[\w/]+\.md)", text):
        (path := (directory if name[0] == "." else workflows) / name).parent.mkdir(exist_ok=True)
        path.write_text("# Reports\n\nBe brief.\n")
    (workflows / "copilot-setup-steps.yml").write_text("jobs: {copilot-setup-steps: {steps: [{run: make}]}}\n")
    (workflows / "example.md").write_text(re.sub(r".*- acme/flows/.*\n", "", text))  # it would be downloaded
    lock.build(reading.read(str(workflows / "example.md"), may_fetch=False))


@pytest.mark.parametrize(
    ("text", "page"),
    [pytest.param(token.content, page.name, id=place) for token, page, place in found("yaml", "markdown")],
)
def test_an_example_is_accepted(text, page, tmp_path):
    if text.startswith("---\n"):
        return check_workflow(text, tmp_path)
    if "{{#if" in text:
        return check_workflow(f"---\non: {{workflow_dispatch: {{inputs: {{thorough: {{}}}}}}}}\n---\n{text}", tmp_path)
    data = YAML(typ="safe").load(text)
    if isinstance(data, list):  # steps of a job
        [given] = [step["with"] for step in data if "sandboxd" in step["uses"]]
        assert given.keys() <= YAML(typ="safe").load(CHECKOUT / "action.yml")["inputs"].keys()
        return check_run([*given["options"].split(), "true"])
    if "template" in data:  # Helm's
        return None
    for key in reversed(PARENTS.get(next(iter(data)), "").split(".")):
        text = f"{key}:\n{textwrap.indent(text, '  ')}" if key else text
    if page.startswith("workflow"):
        trigger = "" if "on" in data else "on: workflow_dispatch\n"
        return check_workflow(f"---\n{trigger}{text}---\nDo it.\n", tmp_path)
    if data.keys() & OPERATORS_KEYS:
        return check_operators(text, tmp_path)
    (file := tmp_path / "policy.yaml").write_text(text)
    (read_outputs_policy if re.search("(?m)^safe-outputs:", text) else read_policy)(str(file))
    return None


def check_operators(text, directory):
    """With a key and a user that exist here."""
    text = text.replace("/etc/sandboxd/anthropic.key", str(directory / "key")).replace("  runner:", "  root:")
    for name, content in (("key", "made-up-key"), ("config.yaml", text)):
        (directory / name).touch(0o600)
        (directory / name).write_text(content)
    read_operator(str(directory / "config.yaml"))


def check_run(words):
    settings, _ = parse_run(words)
    add_to_policy(policy := {}, settings)
    convert(policy, Policy)


def flags_of(command, with_subcommands=False):
    own = {flag for each in command.params for flag in each.opts} | {"--help", "-h"}
    below = getattr(command, "commands", {}).values() if with_subcommands else ()
    return own.union(*(flags_of(each, True) for each in below))


def calls():
    """The words after each `sandboxd` that starts a command, and whether that is in a block, and so is whole."""
    for token, _, place in found("sh", "console", "code_inline"):
        text = re.sub(r"\\\n| #.*", " ", token.content)
        start = r"(?m)(?:^|\$ |sudo |=\S+ |runner |\$\(gh auth token\) )\"?(?:\S*/bin/)?sandboxd\"? ([a-z-].*)"
        for rest in re.findall(start, text) if text != "sandboxd record 1" else ():  # what a signature starts with
            yield re.split(r" >| \| | &&|;", rest)[0], token.type == "fence", place


def test_every_command_exists_with_its_flags():
    wrong = []
    for text, is_whole, place in calls():
        command, words = sandboxd, shlex.split(text) if is_whole else text.split()
        while isinstance(command, click.Group) and words and words[0][0].islower():
            names = words.pop(0).split("|")
            if not command.commands.keys() >= {*names}:
                wrong.append(f"{place}: {text}")
                break
            command = command.commands[names[0]]
        if not flags_of(command) >= {*FLAG.findall(" ".join(words).partition("-- ")[0])}:
            wrong.append(f"{place}: {text}")
        elif is_whole and command is sandboxd.commands["run"] and "--help" not in words:
            check_run(words)
        elif is_whole and "--help" not in words:
            command.make_context(command.name, words)
    assert wrong == []


def test_every_flag_that_is_named_exists_and_every_flag_is_named():
    ours = flags_of(sandboxd, True)
    known = ours | flags_of(awf_logs, True) | {*BY_FLAG, *FOREIGN_FLAGS.split()}
    alone = ((token.content, place) for token, _, place in found("code_inline") if token.content.startswith("--"))
    assert [(place, flag) for text, place in alone for flag in FLAG.findall(text) if flag not in known] == []
    named = {flag for page in PAGES for flag in FLAG.findall(page.read_text())}
    assert {flag for flag in ours if flag.startswith("--")} - named == set()
    assert {f"--{name}" for name in OPTIONS} <= {*FLAG.findall((CHECKOUT / "docs/cli.md").read_text())}


def test_the_installers_file_is_accepted_with_every_example_switched_on(tmp_path):
    text = re.sub(r"(?m)^# (?=[a-z]+:$|  )", "", (CHECKOUT / "installer/config.yaml").read_text())
    assert "\nceiling:" in text
    check_operators(text, tmp_path)


def test_the_architecture_page_names_only_code_that_exists():
    tops = ("sandboxd", "firewall", "proxy", "installer", "tests")
    paths = [path.as_posix() for top in tops for path in (CHECKOUT / top).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+\.py)`", (CHECKOUT / "docs/architecture.md").read_text()))
    assert len(named) > 50
    assert {name for name in named if not any(path.endswith(f"/{name}") for path in paths)} == set()
