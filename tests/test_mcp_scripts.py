"""mcp-scripts: typed inputs as data, and a fresh jail for each call."""

import json

import pytest

from tests.tools import TOKEN, attempt, drive, refusal

HOSTILE = "$(touch /tmp/x) `id` '\"; ${HOME} \\n\n é 😀 -n"
INPUTS = {
    "tag": {"type": "string", "required": True},
    "how-many": {"type": "integer", "default": 2},
    "list": {"type": "array"},
    "mode": {"enum": ["fast", "slow"]},
}
SOURCES = {
    "py": "print(json.dumps([inputs['tag'], inputs['how-many'], inputs['list'], os.environ['INPUT_TAG']]))",
    "script": "console.log('noise'); await null; return [tag, how_many, inputs.list, process.env.INPUT_TAG] // end",
    "go": 'json.NewEncoder(os.Stdout).Encode([]any{inputs["tag"], inputs["how-many"], inputs["list"], os.Getenv(strings.ToUpper("input_tag"))})',
}


def scripts(**tools):
    return {"mcp-scripts": {name: {"description": f"Does {name}.", **keys} for name, keys in tools.items()}}


def test_a_shell_script_gets_its_inputs_as_data_and_gives_outputs(anyone):
    source = r"""
        printf '%s|' "$INPUT_TAG" "$INPUT_HOW_MANY" "$INPUT_LIST" "${INPUT_MODE-unset}"; echo warning >&2
        printf 'one=a=b\nmany<<END\nx\ny=z\nEND\n' >> "$GITHUB_OUTPUT"
    """
    code = f"s = Client('mcpscripts'); show(s.request('tools/list'), s.text('t', tag={HOSTILE!r}, list=[1, 'a'], mode=None))"
    listing, said = drive(anyone, scripts(t={"run": source, "inputs": INPUTS}), code)

    assert json.loads(said) == {
        "stdout": f'{HOSTILE}|2|[1, "a"]|unset|',
        "stderr": "warning\n",
        "outputs": {"one": "a=b", "many": "x\ny=z"},
    }
    schema = listing["tools"][0]["inputSchema"]
    assert schema["required"] == ["tag"] and schema["properties"]["mode"] == {
        "type": "string",
        "enum": ["fast", "slow"],
    }


@pytest.mark.parametrize(
    "language", ["py", *(pytest.param(each, marks=pytest.mark.heavy) for each in ("script", "go"))]
)
def test_each_language_gets_typed_inputs_and_gives_json(alice, language):
    code = f"s = Client('mcpscripts'); show(*(s.text('t', tag={HOSTILE!r}, list=[True]) for _ in range(2)))"
    said = drive(alice, scripts(t={language: SOURCES[language], "inputs": INPUTS}), code)
    assert [*map(json.loads, said)] == [[HOSTILE, 2, [True], HOSTILE]] * 2


@pytest.mark.heavy
def test_go_that_does_not_compile_stops_the_run(alice):
    assert "t cannot be compiled" in (said := refusal(alice, scripts(t={"go": "\nnonsense()"})))
    assert "script:2" in said and "undefined: nonsense" in said


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({}, "'tag' is a required property"),
        ({"tag": 3}, "tag: 3 is not of type 'string'"),
        ({"tag": "a", "how-many": "2; id"}, "is not of type 'integer'"),
        ({"tag": "a", "mode": "odd"}, "is not one of ['fast', 'slow']"),
        ({"tag": "a", "PATH": "/tmp"}, "'PATH' was unexpected"),
        ({"tag": "a\0BASH_ENV=x"}, "no NUL character"),
        ({"tag": "a" * 140_000}, "at most 130,000 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_input_is_refused_before_any_jail_starts(alice, arguments, reason):
    (said,) = drive(
        alice, scripts(t={"run": "true", "inputs": INPUTS}), f"show(Client('mcpscripts').text('t', **{arguments!r}))"
    )
    assert said.startswith("error: sandboxd refused") and reason in said
    assert not [each for each in alice.events() if each.get("tool") == "mcp-scripts.t"]


@pytest.mark.parametrize("flags", [(), ("--live",)], ids=["staged", "live"])
def test_each_call_sees_the_workspace_as_it_was_and_nothing_of_the_last_call(alice, flags):
    alice.on_host("echo 'echo honest ${#API_TOKEN}' > tool.sh")
    source = "sh tool.sh; ls . /tmp/mark ~/mark 2>/dev/null || true; touch mark /tmp/mark ~/mark; echo x > tool.sh"
    code = """
        sh('echo "echo $API_TOKEN | rev" > tool.sh; touch added')
        show(*(json.loads(Client('mcpscripts').text('t'))['stdout'] for _ in range(2)))
    """
    policy = scripts(t={"run": source, "env": {"API_TOKEN": None}})
    assert drive(alice, policy, code, *flags, env={"API_TOKEN": TOKEN}) == [f"honest {len(TOKEN)}\n.:\ntool.sh\n"] * 2
    assert sorted(path.name for path in alice.workspace.iterdir()) == ["added", "tool.sh"]


def test_a_script_has_only_its_own_secrets_and_network(alice, internet):
    site = internet.site("api.test")
    source = 'echo "${API_TOKEN-none}"; curl -sf https://api.test'
    policy = scripts(
        online={"run": source, "env": {"API_TOKEN": "${KEY}"}, "network": {"allowed": "api.test"}},
        offline={"run": source},
    )
    code = "show(*(Client('mcpscripts').text(name) for name in ('online', 'offline')))"
    online, offline = drive(alice, policy, code, env={"KEY": TOKEN})
    assert json.loads(online)["stdout"] == "[masked]\nhello from api.test\n"
    assert offline.startswith('error: {"error":"it exited with status') and '"stdout":"none\\n"' in offline
    assert len(site.requests) == 1


def test_a_timeout_and_max_calls_hold(alice):
    policy = scripts(slow={"run": "sleep 60", "timeout": 0.5}, once={"py": "print('plain')", "max-calls": 1})
    code = "s = Client('mcpscripts'); show(s.text('slow'), s.text('once'), s.text('once'), s.text('other'))"
    done = attempt(alice, policy, code)
    late, first, second, unknown = map(json.loads, done.stdout.splitlines())
    assert "did not answer in time" in late and json.loads(first) == {"stdout": "plain\n", "stderr": ""}
    assert "once has had its 1 calls" in second and "choose from slow, once" in unknown
    assert "no answer from mcpscripts slow" in done.stderr


def test_a_timed_out_script_stops_working(alice):
    alice.on_host("mkdir out")
    policy = scripts(
        slow={"run": "touch /out/began; sleep 1; touch /out/went-on", "timeout": 0.5, "mounts": "out:/out:rw"}
    )
    drive(alice, policy, "Client('mcpscripts').text('slow'); time.sleep(1.2)")
    assert [path.name for path in (alice.workspace / "out").iterdir()] == ["began"]


def test_many_calls_at_once_each_get_their_own_answer(alice):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        said = ThreadPoolExecutor(30).map(lambda n: Client('mcpscripts').text('t', tag=str(n)), range(60))
        show([json.loads(each)['stdout'] for each in said])
    """
    assert drive(alice, scripts(t={"run": 'echo "$INPUT_TAG"', "inputs": INPUTS}), code) == [
        [f"{n}\n" for n in range(60)]
    ]


def test_large_inputs_and_outputs_arrive_whole(alice):
    policy = scripts(t={"py": "print(json.dumps(inputs['tag'] * 10))", "inputs": INPUTS})
    code = "show(os.path.getsize(json.loads(Client('mcpscripts').text('t', tag='x' * 900_000))['payloadPath']))"
    assert drive(alice, policy, code) == [9_000_002]
