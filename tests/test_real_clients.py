"""Real agents, SDKs and tools, unchanged, against the lab's providers and hosts."""

import os
import shutil
import sys
import sysconfig

import pytest

from lab.models import ScriptedModel, Turn
from lab.places import AGENTS
from lab.registries import python_index
from tests.caller import KEY
from tests.test_firewall_traffic import WITH_AND_WITHOUT_PROXY

pytestmark = pytest.mark.heavy


@pytest.fixture
def python():
    """The flags and the command that give a jail this Python, with the packages installed beside the tests."""
    packages = sysconfig.get_path("purelib")
    flags = ["--mount", f"{packages}:/packages", "--env", "PYTHONPATH=/packages"]
    if not sys.base_prefix.startswith("/usr"):
        flags += ["--mount", sys.base_prefix]
    return flags, os.path.realpath(sys.executable)


def test_claude_code_edits_the_checkout_and_never_holds_the_key(anyone, internet):
    turn = Turn("Fixing.", "echo fixed > tracked && git commit -qam fix && env && curl -s https://docs.python.org")
    provider = internet.site("api.anthropic.com", ScriptedModel(KEY, turn, Turn("All done.")))
    internet.site("docs.python.org")
    anyone.make_repository()
    # Where `npm install --global` puts it under nvm.
    node = anyone.home / ".nvm/versions/node/current"
    shutil.copytree(AGENTS, node / "lib/node_modules", symlinks=True, copy_function=shutil.copy)
    (node / "bin").mkdir()
    (node / "bin/claude").symlink_to("../lib/node_modules/.bin/claude")

    flags = ("--llm", "anthropic", "--allow-domains", "docs.python.org")
    command = ("claude", "-p", "fix the failing test", "--dangerously-skip-permissions")
    environment = {"ANTHROPIC_API_KEY": KEY, "PATH": f"{node}/bin:{os.environ['PATH']}"}
    done = anyone.sandboxd("run", *flags, "--", *command, env=environment)
    shutil.rmtree(node)

    assert (done.returncode, done.stdout) == (0, "All done.\n"), done.stderr
    assert anyone.on_host("git show HEAD:tracked") == "fixed\n"
    _, tool_result = provider.requests
    assert b"hello from docs.python.org" in tool_result.body and b"sandboxd-placeholder" in tool_result.body
    assert KEY.encode() not in tool_result.body
    run = anyone.last_run()
    assert (run["llm"]["calls"], run["llm"]["usage"]["output"], run["network"]["refused"]) == (2, 14, 0)


def test_the_anthropic_and_openai_sdks(root, internet, python):
    internet.site("api.anthropic.com", ScriptedModel(KEY, Turn("Hello.", "ls")))
    internet.site("api.openai.com", ScriptedModel(KEY))
    code = """
import anthropic, openai
ask = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
print(anthropic.Anthropic().messages.create(max_tokens=9, **ask).content[1].input["command"])
with anthropic.Anthropic().messages.stream(max_tokens=9, **ask) as stream:
    print(stream.get_final_message().content[1].input["command"])
print(openai.OpenAI().chat.completions.create(**ask).choices[0].message.content)
print(next(openai.OpenAI().chat.completions.create(stream=True, **ask)).choices[0].delta.content)
print(openai.OpenAI().responses.create(model="m", input="hi").output_text)
print([*openai.OpenAI().responses.create(model="m", input="hi", stream=True)][-1].response.output_text)
"""
    flags, program = python
    keys = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    said = root.output(f"{program} -", *flags, "--llm=anthropic", "--llm=openai", input=code, env=keys)
    assert said.split() == ["ls"] * 2 + ["Hello."] * 4


@WITH_AND_WITHOUT_PROXY
def test_pip_installs(root, internet, python, setup):
    internet.site("packages.test", python_index())
    flags, program = python
    install = f"{program} -m pip -q --disable-pip-version-check install -i https://packages.test/simple -t . tiny"
    script = f"{setup} PIP_CONFIG_FILE=/dev/null {install} && {program} -c 'import tiny; print(tiny.answer())'"
    assert root.output(script, *flags, "--allow-domains", "packages.test") == "42\n"


@pytest.mark.parametrize(
    "setup", ["", "env -i PATH=$PATH NODE_EXTRA_CA_CERTS=$NODE_EXTRA_CA_CERTS"], ids=["proxy", "direct"]
)
def test_nodes_fetch(root, internet, setup):
    internet.site("listed.test")
    fetch = "for (const s of ['http', 'https']) process.stdout.write(await (await fetch(s + '://listed.test')).text())"
    script = f'{setup} node --no-warnings --input-type=module -e "{fetch}"'
    assert root.output(script, "--allow-domains", "listed.test") == "hello from listed.test\n" * 2
