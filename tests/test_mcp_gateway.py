"""Servers behind the gateway: what the agent can call, and what comes back."""

import json
import signal

import pytest

from tests.caller import eventually
from tests.tools import TOKEN, attempt, drive, lab_server, policy_file, program, refusal

WITH_TOKEN = {"env": {"API_TOKEN": TOKEN}}


def serving(caller, **keys):
    return {"mcp-servers": {"lab": lab_server(caller, **keys)}}


def test_a_call_is_answered_and_on_record(anyone):
    code = "lab = Client('lab'); show(lab.tools(), lab.text('echo', message='héllo'), lab.text('sh', script='exit 1'))"
    tools, answer, failure = drive(anyone, serving(anyone), code)

    assert len(tools) == 8  # from three pages
    assert (answer, failure) == ("héllo", "error: ")
    first, second = anyone.events("mcp.call")
    assert (first["server"], first["tool"], first["verdict"], second["verdict"]) == ("lab", "echo", "answered", "error")
    assert json.loads(first["arguments"]) == {"message": "héllo"}
    assert first["request_bytes"] == 20 and first["result_bytes"] > 40 and 0 < first["seconds"] < 5
    assert [each["call"] for each in anyone.events("mcp.request")] == [1, 2]
    run = anyone.last_run()
    assert run["tools"]["calls"] == 2
    assert "#1 lab echo: answered" in anyone.sandboxd("logs", run["id"]).stdout
    assert "lab echo" in anyone.sandboxd("report", run["id"]).stdout
    assert anyone.sandboxd("verify", run["id"]).returncode == 0


def test_a_run_without_tools_has_no_gateway(alice):
    script = "echo ${SANDBOXD_MCP_CONFIG-none}; curl -s --noproxy '*' http://127.0.0.1:61004/; echo $?"
    assert alice.output(script) == "none\n7\n"


def test_allowed_limits_listing_and_calling(alice):
    code = """
        lab = Client('lab')
        show(lab.tools(), lab.text('echo', message='hi'), lab.text('sh', script='touch /out/reached'))
        show(lab.request('resources/read', {'uri': 'a:b'}), lab.greeting['capabilities'])
    """
    alice.on_host("mkdir out")
    mounts = ["out:/out:rw"]
    tools, answer, refused, resource, offered = drive(
        alice, serving(alice, allowed=["echo", "la*"], mounts=mounts), code
    )
    assert (tools, answer, offered) == (["echo", "large"], "hi", {"tools": {}})
    assert "not among the allowed tools" in refused and "error" in resource
    assert not (alice.workspace / "out/reached").exists()
    assert [each["verdict"] for each in alice.events("mcp.call")] == ["answered", "denied", "denied"]

    assert "contents" in drive(alice, serving(alice, allowed=["*"], mounts=mounts), code)[3]
    assert (alice.workspace / "out/reached").exists()
    assert drive(alice, serving(alice, allowed=[]), code)[0] == []


def test_max_calls_holds_across_sessions_and_at_once(alice):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        waits = ThreadPoolExecutor(6).map(lambda _: Client('lab').text('wait', seconds=0.2), range(6))
        show([*waits].count('waited'), [Client('lab').text('echo', message='hi')[:5] for _ in range(3)])
    """
    policy = serving(alice, allowed=["echo", {"name": "wait", "max-calls": 2}], **{"max-calls": 4})
    done = attempt(alice, policy, code)
    assert done.stdout == '2\n["hi", "hi", "error"]\n'
    assert "refused lab wait: wait has had its 2 calls (to allow it: raise `max-calls`)" in done.stderr


def test_a_timeout_and_a_cancellation_reach_the_server_and_progress_comes_back(alice):
    code = """
        lab = Client('lab')
        show(lab.text('wait', seconds=30))
        slow = {'name': 'wait', 'arguments': {'seconds': 30}, '_meta': {'progressToken': 'mine'}}
        stream = lab.post({'id': 'slow', 'method': 'tools/call', 'params': slow})
        show([next(stream)['params'] for _ in range(2)])
        lab.notify('notifications/cancelled', {'requestId': 'slow'})
        show([*stream][-1]['error']['code'], lab.text('cancellations'))
    """
    late, progress, code, seen = drive(alice, serving(alice, timeout=1), code)
    assert late == "error: lab gave no result: it did not answer in time"
    assert [(each["progressToken"], each["progress"], each["total"]) for each in progress] == [
        ("mine", 1, 2),
        ("mine", 2, 2),
    ]
    assert (code, seen) == (-32800, "2")
    assert [each["verdict"] for each in alice.events("mcp.call")] == ["timeout", "cancelled", "answered"]


def test_a_call_in_flight_at_the_end_is_on_record_and_does_not_hold_the_run(alice):
    code = """
        slow = {'name': 'wait', 'arguments': {'seconds': 60}, '_meta': {'progressToken': 1}}
        next(Client('lab').post({'id': 9, 'method': 'tools/call', 'params': slow}))
    """
    drive(alice, serving(alice), code)
    (call,) = alice.events("mcp.call")
    assert call["verdict"] == "cancelled" and call["seconds"] < 5


def test_a_large_result_goes_to_a_file_that_the_agent_can_only_read(anyone):
    code = """
        lab = Client('lab')
        pointer = json.loads(lab.text('large', size=5_000_000))
        show(pointer, open(pointer['payloadPath']).read() == 'x' * 5_000_000, len(lab.text('large', size=100_000)))
        show(sh('ln -s /etc/passwd /run/mcp/results/9.txt'))
    """
    pointer, is_whole, small, planted = drive(anyone, serving(anyone), code)
    assert (pointer["originalSize"], pointer["payloadPreview"], is_whole, small) == (
        5_000_000,
        "x" * 500,
        True,
        100_000,
    )
    assert "Read-only" in planted
    assert anyone.events("mcp.call")[0]["file"] == pointer["payloadPath"]


def test_a_message_over_the_limit_ends_the_server_with_that_reason(alice):
    code = "lab = Client('lab'); show(lab.text('large', size=70 << 20), lab.text('echo', message='back'))"
    assert drive(alice, serving(alice), code) == ["error: lab gave no result: it sent a message of over 64 MiB", "back"]


def test_a_crashed_server_gives_a_tool_error_and_is_started_again(alice):
    code = "lab = Client('lab'); show(*(lab.text(tool) for tool in ('crash', 'echo', 'crash', 'torn')))"
    crashed, again, _, torn = drive(alice, serving(alice, env={"API_TOKEN": None}), code, **WITH_TOKEN)
    assert crashed == "error: lab gave no result: it exited with status 3: dying with [masked]"
    assert (again, torn) == ("", "half ?")
    assert [each["state"] for each in alice.events("mcp.server")] == ["started", "stopped"] * 2 + ["started"]


@pytest.mark.parametrize(
    ("server", "reason"),
    [
        ({"command": "no-such-program"}, "no-such-program: command not found"),
        ({"command": "sh", "args": ["-c", "echo bad settings >&2; exit 4"]}, "status 4: bad settings"),
        ({"command": "sleep", "args": [60], "startup-timeout": 0.5}, "startup-timeout of 0.5 s"),
        ({"url": "http://127.0.0.1:9/mcp"}, "cannot reach 127.0.0.1:9"),
    ],
)
def test_a_required_server_that_cannot_start_stops_the_run_and_another_does_not(alice, server, reason):
    said = refusal(alice, {"mcp-servers": {"broken": server}})
    assert "the MCP server broken" in said and reason in said
    assert not [each for each in alice.events("process.started") if "tool" not in each]

    policy = {"mcp-servers": {"broken": server | {"required": False}, "lab": lab_server(alice)}}
    assert drive(alice, policy, "show(Client('lab').text('echo', message='hi'))") == ["hi"]


def test_a_run_can_be_interrupted_while_a_server_starts(alice, daemon):
    path = policy_file(alice, {"mcp-servers": {"slow": {"command": "sleep", "args": [77]}}})

    def is_starting():
        return daemon.named("sleep")

    with alice.popen("run", "--policy", path, "--", "true") as client:
        eventually(is_starting)
        client.send_signal(signal.SIGINT)
        assert client.wait(10)
    eventually(lambda: not is_starting())


def test_a_secret_that_a_server_echoes_is_masked_wherever_it_is(alice):
    code = """
        lab = Client('lab')
        show(lab.call('leak', how='result'), lab.call('leak', how='error'))
        lab.request('tools/call', {'name': 'wait', 'arguments': {'seconds': 0}, '_meta': {'progressToken': 1}})
        show(lab.notices, lab.text('sh', script='printf %s "$API_TOKEN" | base64'))
        path = json.loads(lab.text('sh', script='yes "$API_TOKEN" | head -c 9000000'))['payloadPath']
        show(open(path).read(18))
    """
    secret = f'{TOKEN}"\\quoted{"-and-long" * 6}'
    shown = drive(alice, serving(alice, env={"API_TOKEN": "${{ secrets.MINE }}"}), code, env={"MINE": secret})
    result, error, notices, encoded, in_file = shown
    assert result["structuredContent"] == {"[masked]": ["[masked]"]}
    assert result["content"][0]["text"] == '{"nested": "[masked]"}' and error["error"]["message"] == "[masked]"
    assert len(notices) == 4 and json.dumps(notices).count("[masked]") == 4
    assert encoded.startswith("[masked]") and in_file == "[masked]\n" * 2
    assert TOKEN not in json.dumps([shown, alice.events()])


def test_a_decoy_in_a_call_raises_an_alert(alice):
    done = attempt(alice, serving(alice), "Client('lab').text('echo', message=sh('cat ~/.git-credentials'))")
    assert "ALERT: the decoy ~/.git-credentials was seen in a call to the MCP server lab" in done.stderr


def test_a_strangers_page_and_a_flood_of_bytes_are_refused(alice):
    script = """
        ask() { curl -so /dev/null -w '%{http_code} ' -H content-type:application/json "$@" http://127.0.0.1:61004/mcp/lab; }
        hello='{"jsonrpc":"2.0","id":1,"method":"initialize","params":{}}'
        ask -d "$hello"; ask -d "$hello" -H 'Origin: https://stranger.test'; ask -d "$hello" -H 'Host: stranger.test'
        ask -d '[' ; head -c 17000000 /dev/zero | ask --data-binary @-; ask -d "$hello" -H 'Mcp-Session-Id: gone'
    """
    assert alice.output(script, "--policy", policy_file(alice, serving(alice))) == "200 403 421 400 413 404 "


def test_a_dead_gateway_ends_the_run_and_its_servers(alice, daemon):
    path = policy_file(alice, serving(alice))
    with alice.running(f"python3 - <<'END'\n{program('show(1); time.sleep(60)')}\nEND", "--policy", path) as client:
        for each in daemon.named("sandboxd-mcp"):
            each.kill()
        assert client.wait(20) == 125 and "the MCP gateway died" in client.stderr.read()
    eventually(lambda: not daemon.named("python3"))


def test_cli_proxy_offers_a_server_as_a_command(alice):
    script = """
        lab echo --message '$(reboot) "é"'; echo '{"message": "from json"}' | bash -lc 'lab echo .'
        lab large --size=3; lab large --size 2000000 | wc -c; lab --help | grep echo; lab wait --help | grep -e --sec
        lab sh --script 'echo no; exit 1'; echo $?; lab echo --mesage x; echo $?; lab crash; echo $?; command -v sort
    """
    servers = {"lab": lab_server(alice, allowed=["echo", "large", "wait", "sh"]), "sort": lab_server(alice)}
    done = alice.run(script, "--policy", policy_file(alice, {"mcp-servers": servers, "tools": {"cli-proxy": True}}))
    assert done.stdout.splitlines() == [
        *('$(reboot) "é"', "from json", "xxx", "2000001", "  echo   Does echo.", "  --seconds number"),
        *("1", "2", "1", "/usr/bin/sort"),
    ]
    assert "no\nlab: there is no option 'mesage'; the nearest is message" in done.stderr
    assert [each["verdict"] for each in alice.events("mcp.call")] == [*["answered"] * 4, "error", "denied"]


def test_killing_a_command_cancels_its_call(alice):
    script = "timeout 1 lab wait --seconds 30; sleep 0.3; lab cancellations"
    assert (
        alice.output(script, "--policy", policy_file(alice, serving(alice) | {"tools": {"cli-proxy": True}})) == "1\n"
    )


def test_the_record_has_both_ends_of_long_arguments_and_no_secret_that_the_agent_was_given(alice):
    code = "Client('lab').text('echo', message=os.environ['MY_TOKEN'] + ' ' * 99_000 + 'the point')"
    drive(alice, serving(alice), code, "--env", "MY_TOKEN", env={"MY_TOKEN": TOKEN})
    shown = alice.events("mcp.call")[0]["arguments"]
    assert shown.startswith('{"message":"[masked]  ') and shown.endswith(' the point"}') and len(shown) < 33_000
