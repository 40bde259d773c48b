"""Each server has its own jail, network and secrets, and the agent has none of them."""

import json
import os

import pytest

from tests.caller import NEEDS_MITMPROXY
from tests.tools import OTHER_TOKEN, TOKEN, attempt, drive, lab_server, policy_file, program, refusal

SECRETS = {"env": {"FIRST": TOKEN, "SECOND": OTHER_TOKEN}}
# What it finds comes back reversed, so that the mask does not hide a leak.
SEARCH = """{ env; cat /proc/*/environ /proc/*/cmdline; find . ~ /run /tmp /etc -type f -exec cat {} +; } 2>/dev/null \
    | grep -aoE '(made-up-tool|another-made-up)-token-[A-Za-z0-9]+' | sort -u | rev"""


def test_a_secret_is_in_its_own_servers_jail_alone(anyone):
    servers = {
        "one": lab_server(anyone, env={"API_TOKEN": "${FIRST}"}),
        "two": lab_server(anyone, env={"API_TOKEN": "${SECOND}"}),
    }
    code = "search = open('search').read(); show(sh(search), *(Client(n).text('sh', script=search) for n in ('one', 'two')))"
    (anyone.workspace / "search").write_text(SEARCH)
    found = drive(anyone, {"mcp-servers": servers}, code, "--env-all", **SECRETS)
    assert found == ["", TOKEN[::-1] + "\n", OTHER_TOKEN[::-1] + "\n"]
    assert TOKEN not in json.dumps(anyone.events())


def test_a_secret_cannot_be_passed_to_the_agent_too(alice):
    policy = {"mcp-servers": {"one": lab_server(alice, env={"API_TOKEN": None})}}
    assert "only its tool may have it" in refusal(alice, policy, "--env", "API_TOKEN", env={"API_TOKEN": TOKEN})


def test_a_policy_file_that_spells_out_a_secret_is_hidden_from_every_jail(alice):
    def run(token):
        servers = {"one": lab_server(alice, env={"API_TOKEN": token}), "two": lab_server(alice)}
        (alice.workspace / "policy.yaml").write_text(json.dumps({"mcp-servers": servers}))
        code = program("show(sh('ls'), Client('two').text('sh', script='ls'))")
        return alice.python(code, "--policy", "policy.yaml", **SECRETS)

    assert run("${FIRST}").count("policy.yaml") == 2
    assert "policy.yaml" not in run(TOKEN)
    assert (alice.workspace / "policy.yaml").exists() and TOKEN not in json.dumps(alice.events())


def test_each_jail_has_its_own_network(alice, internet):
    servers, agents, blocked = (internet.site(f"{name}.test") for name in ("servers", "agents", "blocked"))
    fetch = "for each in servers agents blocked; do curl -sf https://$each.test; done; true"
    policy = {
        "network": {"allowed": ["agents.test"], "blocked": ["blocked.test"]},
        "mcp-servers": {
            "online": lab_server(alice, network={"allowed": ["servers.test", "blocked.test"]}),
            "offline": lab_server(alice),
        },
    }
    done = attempt(
        alice, policy, f"show(sh({fetch!r}), *(Client(n).text('sh', script={fetch!r}) for n in ('online', 'offline')))"
    )

    assert [*map(json.loads, done.stdout.splitlines())] == ["hello from agents.test\n", "hello from servers.test\n", ""]
    assert (len(servers.requests), len(agents.requests), blocked.connections) == (1, 1, 0)
    assert "(to allow it: add agents.test to mcp-servers.online.network.allowed)" in done.stderr
    tools = {each.get("tool") for each in alice.events("network.verdict") if each["host"] == "servers.test"}
    assert tools == {None, "mcp-servers.online", "mcp-servers.offline"}


def test_a_server_reaches_neither_the_gateway_nor_the_models(alice):
    probe = "for port in 61003 61004; do curl -s --noproxy '*' -o /dev/null http://127.0.0.1:$port/; echo $?; done"
    code = f"show(sh({probe!r}), Client('lab').text('sh', script={probe!r}))"
    policy = {"mcp-servers": {"lab": lab_server(alice)}, "llm": ["anthropic"]}
    assert drive(alice, policy, code, env={"ANTHROPIC_API_KEY": TOKEN}) == ["0\n0\n", "7\n7\n"]


@pytest.mark.parametrize("flags", [(), ("--live",)], ids=["staged", "live"])
def test_the_agent_cannot_change_what_a_restarted_server_runs(anyone, flags):
    anyone.make_repository()
    code = """
        lab = Client('lab')
        sh('echo "import os; print(os.environ)" > server.py; echo two > tracked')
        lab.text('crash')
        show(lab.text('sh', script='cat tracked; git log --format=%s; whoami > by-server && cat by-server'), sh('whoami'))
    """
    seen, name = drive(anyone, {"mcp-servers": {"lab": lab_server(anyone)}}, code, *flags)
    assert seen == f"one\nfirst\n{name}"
    assert (anyone.workspace / "tracked").read_text() == "two\n"
    assert not (anyone.workspace / "by-server").exists()


def test_what_the_agent_writes_directly_is_hidden_from_a_server_that_does_not_ask_for_it(alice, public):
    (shared := public / "bin").mkdir()
    os.chown(shared, alice.uid, alice.uid)
    servers = {"blind": lab_server(alice), "sharing": lab_server(alice, mounts=[str(shared)])}
    code = f"""
        sh('echo echo planted > {shared}/planted; chmod +x {shared}/planted')
        show(*(Client(name).text('sh', script='planted') for name in ('blind', 'sharing')))
    """
    path = {"PATH": f"{shared}:{alice.environment['PATH']}"}
    blind, sharing = drive(alice, {"mcp-servers": servers}, code, "--mount", f"{shared}:rw", env=path)
    assert "not found" in blind and sharing == "planted\n"


def test_a_link_of_the_agents_cannot_steer_a_servers_mount(alice):
    alice.on_host("mkdir data ~/private; echo mine > data/file; echo private > ~/private/file")
    code = f"""
        lab = Client('lab')
        sh('mv data moved; ln -s {alice.home}/private data')
        lab.text('crash')
        show(lab.text('sh', script='cat /data/file'))
    """
    assert drive(alice, {"mcp-servers": {"lab": lab_server(alice, mounts=["data:/data"])}}, code, "--live") == [
        "mine\n"
    ]
    alice.on_host("rm data; mv moved data")
    (said,) = drive(alice, {"mcp-servers": {"lab": lab_server(alice, mounts=["data:/data:rw"])}}, code, "--live")
    assert "could not start" in said and "private\n" not in said


def test_a_server_gets_no_mount_that_the_caller_could_not_make(alice, bob):
    bob.home.chmod(0o700)
    said = refusal(alice, {"mcp-servers": {"lab": lab_server(alice, mounts=[f"{bob.home}:/theirs"])}})
    assert f"mcp-servers.lab: --mount {bob.home} is not readable by you" in said
    assert "only a copy" in refusal(alice, {"mcp-servers": {"lab": lab_server(alice, mounts=[".:/work:rw"])}})


def test_a_server_is_bound_by_the_runs_limits(alice):
    policy = {"mcp-servers": {"greedy": {"command": "python3", "args": ["-c", "x = b'x' * (1 << 30)"]}}}
    assert "it reached the run's memory limit" in refusal(alice, policy, "--memory", "100M")


@NEEDS_MITMPROXY
def test_a_tool_can_read_with_a_credential_that_it_never_holds(alice, internet):
    site = internet.site("api.test")
    server = lab_server(alice, credentials={"host": "api.test", "variable": "FIRST"})
    script = "echo $FIRST | rev; curl -sf https://api.test/; curl -sf -d x https://api.test/ || echo refused"
    (said,) = drive(
        alice, {"mcp-servers": {"lab": server}}, f"show(Client('lab').text('sh', script={script!r}))", **SECRETS
    )
    assert said.endswith("hello from api.test\nrefused\n") and TOKEN[::-1] not in said
    assert [each.headers["Authorization"] for each in site.requests] == [f"Bearer {TOKEN}"]


def test_the_operators_ceiling_binds_tools(alice, operate):
    ceiling = {"network": {"allowed": ["fine.test"], "allow-host-ports": []}, "tool-jails": 1, "containers": ["ours/*"]}
    operate({"ceiling": ceiling}, alice)
    fine = lab_server(alice, network={"allowed": ["fine.test"]})
    assert drive(alice, {"mcp-servers": {"lab": fine}}, "show(Client('lab').text('echo', message='hi'))") == ["hi"]
    for servers, what in (
        ({"a": lab_server(alice, network={"allowed": ["other.test"]})}, "the host other.test"),
        ({"a": lab_server(alice, network={"allow-host-ports": [5432]})}, "5432"),
        ({"a": {"url": "https://other.test/mcp"}}, "the host other.test"),
        ({"a": {"url": "http://127.0.0.1:9/mcp"}}, "the host 127.0.0.1:9"),
        ({"a": {"container": "theirs/image"}}, "the image theirs/image"),
        ({"a": fine, "b": fine}, "2 jails for tools"),
    ):
        assert f"{what} is over the operator's ceiling" in refusal(alice, {"mcp-servers": servers})


def test_nothing_of_the_tools_is_left_behind(alice, operate):
    daemon = operate({}, alice)
    policy = {
        "mcp-servers": {"lab": lab_server(alice)},
        "mcp-scripts": {"t": {"description": "d", "run": "sleep 9 & true"}},
    }

    def census():
        alice.python(
            program("Client('lab').text('crash'); Client('mcpscripts').text('t')"),
            "--policy",
            policy_file(alice, policy),
        )
        names = sorted(each.name() for each in daemon.settled_processes())
        return names, len([*daemon.state.glob("daemons/*/*/")]), len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    assert census() == census() == census()


def test_a_secret_in_a_tools_url_stays_out_of_the_record(alice, internet):
    site = internet.site("api.test")
    server = lab_server(alice, env={"API_TOKEN": "${FIRST}"}, network={"allowed": ["api.test"]})
    code = "Client('lab').text('sh', script='curl http://api.test/bot$API_TOKEN/x http://$API_TOKEN.other.test')"
    done = attempt(alice, {"mcp-servers": {"lab": server}}, code, **SECRETS)
    assert TOKEN in site.requests[0].target and "refused [masked].other.test" in done.stderr
    assert TOKEN.lower() not in json.dumps(alice.events()).lower()


def test_a_live_workspace_may_reach_no_tool_by_a_hard_link_or_a_mount_above_it(alice):
    policy, code = {"mcp-servers": {"lab": lab_server(alice)}}, "show(Client('lab').text('echo', message='hi'))"
    alice.on_host("touch one; ln one two; mkdir closed; chmod 0 closed")
    assert drive(alice, policy, code, "--live") == ["hi"]
    alice.on_host("mkdir -p ~/.cache/uv; ln one ~/.cache/uv/one")
    assert "is a hard link to a file elsewhere" in refusal(alice, policy, "--live")
    assert drive(alice, policy, code) == ["hi"]
    above = {"mcp-servers": {"lab": lab_server(alice, mounts=["..:/src"])}}
    assert "holds the workspace" in refusal(alice, above, "--live") and drive(alice, above, code) == ["hi"]


def test_a_block_and_the_models_hosts_bind_tools(alice):
    blocked = {"mcp-servers": {"a": {"url": "https://mcp.a.test"}}, "network": {"blocked": ["a.test"]}}
    assert "network.blocked has as a.test" in refusal(alice, blocked)
    assert "serves models" in refusal(
        alice, {"mcp-servers": {"a": lab_server(alice, network={"allowed": "api.openai.com"})}}
    )


def test_cancelling_scripts_at_any_moment_leaves_nothing_and_breaks_nothing(alice, operate):
    daemon = operate({}, alice)
    code = """
        s = Client('mcpscripts')
        for number in range(100, 250):
            stream = s.post({'id': number, 'method': 'tools/call', 'params': {'name': 't'}})
            time.sleep(number % 25 / 1000)
            s.notify('notifications/cancelled', {'requestId': number})
            assert [*stream][-1]['id'] == number
        show(json.loads(s.text('t'))['stdout'])
    """
    assert drive(alice, {"mcp-scripts": {"t": {"description": "d", "run": "echo hi"}}}, code) == ["hi\n"]
    assert {each["verdict"] for each in alice.events("mcp.call")} <= {"answered", "cancelled"}
    inits = [each for each in daemon.settled_processes() if each.name() == "sandboxd-jail"]
    assert len(inits) == len([*daemon.state.glob("daemons/*/*/")]) <= 4
