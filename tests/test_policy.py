"""Flags and files make one policy, and mistakes in either are named."""

import json
import subprocess
import sys

import pytest
from ruamel.yaml import YAML

from sandboxd.errors import Refusal
from sandboxd.policy.file import read_policy
from sandboxd.policy.values import Duration, Size

POLICY = """\
# A comment, with é.
network:
  allowed: [a.test, "*.b.test"]
  allow-addresses: 10.99.0.0/24
env:
  GREETING: hello
  VERBOSE: true
  PASSED:
timeout-minutes: 5
memory: 1G
"""


def test_flags_add_to_a_files_lists_and_replace_its_values(root):
    (root.top / "policy.yaml").write_text(POLICY)
    flags = ("--policy", "../policy.yaml", "--allow-domains", "c.test, d.test,", "--memory=2G")
    assert root.output("echo $GREETING $VERBOSE $PASSED", *flags, env={"PASSED": "on"}) == "hello true on\n"
    policy = root.events("run.started")[0]["policy"]
    assert policy["network"]["allowed"] == ["a.test", "*.b.test", "c.test", "d.test"]
    assert (policy["timeout"], policy["memory"]) == ("5m", "2G")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "clean").write_text(POLICY)
    (tmp_path / "windows").write_text(f"\n{POLICY}\n\n", encoding, newline="\r\n")
    assert read_policy(str(tmp_path / "windows")) == read_policy(str(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("memory: 1G\nnetwork:\n  alowed: []", ":3: network.alowed: unknown key; the nearest is network.allowed"),
        ("allow-addresses: []", ":1: allow-addresses: unknown key; the nearest is network.allow-addresses"),
        ("Memory: 1G", ":1: Memory: unknown key; the nearest is memory"),
        (
            "network:\n  allow-urls:\n    - a.test/\n    - FETCH b.test/",
            ":4: network.allow-urls: 'FETCH' is not a method",
        ),
        ("network:\n  allowed:\n    - *.a.test", "quote a rule that starts with *"),
        ("\npids: many", ":2: pids: expected a whole number"),
        ("env:\n  A: x\n  PYTHON: 3.10", ":3: env.PYTHON: put the value in quotes"),
        ("memory: 1G\nmemory: 2G", ':2: this is not valid YAML: found duplicate key "memory"'),
        ("- a", "a mapping"),
        ("a: " + "[" * 5000, "nests too deeply"),
        ("a: " + "[" * 50 + "]" * 50, ":1: this YAML nests too deeply: at most 50 levels"),
        ("a: &a [x, x]\nb: &b [*a, *a]\nc: [*b, *b]", "single value"),
        ("stage: true\nlive: true", "exclude each other"),
    ],
    ids=range(13),
)
def test_a_mistake_in_a_file_is_located(tmp_path, text, said):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(Refusal, match=r"p\.yaml") as refusal:
        read_policy(str(tmp_path / "p.yaml"))
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--allow-domains", "a b.test"], "--allow-domains: 'a b.test' is not a host name"),
        (["--allow-domains", "*"], "wildcard"),
        (["--allow-addresses", "10.0.0.1/8"], "--allow-addresses: 10.0.0.1/8 has host bits set"),
        (["--memory", "2X"], "--memory: '2X' is not a size"),
        (["--timeout", "0"], "--timeout: '0' is not a time"),
        (["--cpus", "nan"], "--cpus"),
        (["--llm", "claude"], "choose from anthropic"),
        (["--llm", "anthropic"], "set ANTHROPIC_API_KEY"),
        (["--llm", "openai=https://user:pw@a.test"], "no password"),
        (["--mount", "/no/such"], "No such file"),
        (["--mount", "/usr:relative"], "absolute DST"),
        (["--mount", "/proc/1:/x"], "its own /proc"),
        (["--mount", "..:/x:rw"], "add --live"),
        (["--policy", "/no/such"], "No such file"),
        (["--allow-domain", "a.test"], "--allow-domains"),
    ],
)
def test_a_mistake_in_a_flag_is_named_and_nothing_runs(root, flags, said):
    done = root.run("echo ran", *flags)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (125, "", False)
    assert said in done.stderr


def test_units():
    assert [Duration.parse(text).seconds for text in (90, "1.5m", "1h30m", "250ms")] == [90, 90, 5400, 0.25]
    assert [Size.parse(text).bytes >> 20 for text in ("512m", "1.5G", "2GiB", "2 GB", 1 << 20)] == [
        512,
        1536,
        2048,
        2048,
        1,
    ]


def test_a_plain_run_imports_nothing_slow():
    code = "import sys, sandboxd.cli.run; print({'click', 'msgspec', 'typing', 'asyncio', 'http'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


HOSTS = [f"h{number}.test" for number in range(120)]
BLOCK = "".join(f"    - {host}\n" for host in HOSTS)
FLOW = ", ".join(HOSTS)


@pytest.mark.parametrize(
    "text",
    [
        f"network:\n  allowed:\n    - go\n{BLOCK}    # more\n    - '*.a.test'\n{BLOCK}    - =b.test:22\n  blocked:\n{BLOCK}",
        f"\ufeffnetwork:\n  allowed:\n{BLOCK}".replace("\n", "\r\n"),
        f"network:\n  allowed: [{FLOW}, go, {FLOW}]",
        f"network:\n  allowed: [{FLOW} x]",
        f"network:\n  allowed:\n{BLOCK}      continued",
        json.dumps({"network": {"allowed": [*HOSTS, "*.a.test"]}}, indent=2),
        f"network:\n  allowed: []  # [{FLOW}]",
        f"network:\n  allowed: ['[{FLOW}]']",
        f"env:\n  A: |\n{BLOCK}",
        f"network:\n  no-proxy:\n{BLOCK}",
        f"network:\n  allowed: &hosts\n{BLOCK}  blocked: *hosts",
        f"network:\n  allowed: &hosts\n{BLOCK}  no-proxy: *hosts",
    ],
    ids=range(12),
)
def test_a_long_list_reads_as_the_parser_alone_would_read_it(tmp_path, text):
    (tmp_path / "p.yaml").write_bytes(text.encode())
    policy, parsed = read_policy(str(tmp_path / "p.yaml")), YAML().load(text)
    assert policy == ({"env": [f"A={parsed['env']['A']}"]} if "env" in parsed else parsed)


def test_a_mistake_after_a_long_list_is_located(tmp_path):
    (tmp_path / "p.yaml").write_text(f"network:\n  allowed:\n{BLOCK}pids: many")
    with pytest.raises(Refusal, match=r"p\.yaml:123: pids"):
        read_policy(str(tmp_path / "p.yaml"))
