"""The API, as curl sees it, and who may use it."""

import json
import socket
import subprocess

import pytest
from openapi_spec_validator import validate

from lab.places import SANDBOXD


@pytest.fixture
def api(daemon):
    def call(caller, method, path, body=None):
        data = [] if body is None else ["--data-binary", "@-"]
        command = ["curl", "-s", "--unix-socket", daemon.socket, "-w", "%{http_code}", "-X", method, *data]
        content = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        done = subprocess.run(
            caller.as_self(*command, f"http://localhost{path}"), input=content, capture_output=True, check=True
        )
        reply = done.stdout[:-3]
        is_json = reply.startswith((b"{", b"[")) and "events" not in path
        return int(done.stdout[-3:]), json.loads(reply) if is_json else reply

    return call


def request(caller, script, **more):
    return {"command": ["sh", "-c", script], "cwd": str(caller.workspace), **more}


def test_the_description_is_valid_openapi(api, root):
    description = api(root, "GET", "/v1/openapi.json")[1]
    validate(description)
    assert "allow-addresses" in description["components"]["schemas"]["Network"]["properties"]


def test_a_run_from_start_to_end(api, alice):
    status, run = api(alice, "POST", "/v1/runs", request(alice, "tr a-z A-Z; echo e >&2; exit 4", stdin=True))
    path = f"/v1/runs/{run['id']}"
    assert (status, run["state"]) == (201, "running")
    assert [each["id"] for each in api(alice, "GET", "/v1/runs")[1]] == [run["id"]]
    assert api(alice, "PUT", f"{path}/stdin", b"abc") == (204, b"")
    assert api(alice, "GET", f"{path}?wait=true")[1]["exit_status"] == 4
    stream, frames = api(alice, "GET", f"{path}/attach")[1], {}
    while stream:
        end = 5 + int.from_bytes(stream[1:5])
        frames[stream[0]], stream = stream[5:end], stream[end:]
    assert (frames[1], frames[2], json.loads(frames[4])["reason"]) == (b"ABC", b"e\n", "exited")
    assert api(alice, "GET", f"{path}/events")[1].count(b"\n") == 4  # the start, sh, tr and the end
    assert api(alice, "GET", "/v1/runs")[1] == []


def test_a_run_that_nobody_reads_is_not_held_up(api, root):
    run = api(root, "POST", "/v1/runs", request(root, "head -c 20M /dev/zero"))[1]
    assert api(root, "GET", f"/v1/runs/{run['id']}?wait=true")[1]["exit_status"] == 0


def test_callers_see_only_their_own_runs(api, alice, bob, root):
    with alice.running("echo ready; exec sleep 60") as client:
        run = alice.last_run()["id"]
        assert run in alice.sandboxd("ps").stdout
        for stranger in (bob, root):
            assert run not in stranger.sandboxd("ps", "--all").stdout
            attempts = [("GET", "", None), ("GET", "/events", None), ("GET", "/attach", None), ("PUT", "/stdin", b"x")]
            attempts += [("POST", "/stop", {}), ("POST", "/signal", {"signal": "SIGKILL"}), ("POST", "/apply", {})]
            assert {api(stranger, method, f"/v1/runs/{run}{tail}", body)[0] for method, tail, body in attempts} == {404}
            assert api(stranger, "GET", f"/v1/runs/..%2F{alice.uid}%2F{run}")[0] == 404
        assert client.poll() is None
        assert alice.sandboxd("stop", run).returncode == 0
        assert (client.wait(5), alice.last_run()["reason"]) == (143, "stopped")


def test_the_list_comes_in_pages(api, bob):
    for _ in range(3):
        bob.output("true")
    whole = [run["id"] for run in api(bob, "GET", "/v1/runs?all=true&limit=3")[1]]
    rest = api(bob, "GET", f"/v1/runs?all=true&limit=2&before={whole[0]}")[1]
    assert [run["id"] for run in rest] == whole[1:] == sorted(whole[1:], reverse=True)


@pytest.mark.parametrize(
    ("body", "status", "said"),
    [
        (b"{", 400, "not JSON"),
        (b"[" * 100_000, 400, "not JSON"),
        (b" " * (17 << 20), 413, "16 MiB"),
        ({"cwd": "/"}, 400, "`command`"),
        ({"cwd": "x", "command": ["true"]}, 400, "absolute"),
        ({"cwd": "/", "command": ["a\0"]}, 400, "NUL"),
        ({"cwd": "/", "command": ["\ud800"]}, 400, "Unicode"),
        ({"cwd": "/", "command": ["true"], "policy": {"netwrk": {}}}, 400, "nearest is network"),
        ({"cwd": "/", "command": ["true"]}, 422, "cannot be /"),
    ],
    ids=range(9),
)
def test_bad_requests_are_explained(api, root, body, status, said):
    got, problem = api(root, "POST", "/v1/runs", body)
    assert (got, said in problem["error"]) == (status, True)


def test_without_a_daemon_a_user_is_told_the_fix(alice):
    del alice.environment["SANDBOXD_SOCKET"]
    done = alice.run("true")
    assert (done.returncode, f"sudo {SANDBOXD} serve" in done.stderr) == (125, True)


def test_a_named_socket_that_is_dead_is_an_error_even_for_root(root, tmp_path):
    done = root.run("echo ran", env={"SANDBOXD_SOCKET": str(tmp_path / "dead")})
    assert (done.returncode, done.stdout, "SANDBOXD_SOCKET" in done.stderr) == (125, "", True)


def test_keys_are_not_sent_to_a_listener_that_is_not_root(root, alice):
    listen = "import socket; s = socket.create_server('fake', family=socket.AF_UNIX); print(flush=True); print(s.accept()[0].recv(9))"
    with subprocess.Popen(alice.as_self("python3", "-c", listen), cwd=alice.workspace, stdout=subprocess.PIPE) as fake:
        fake.stdout.readline()
        assert "is not root" in root.run("true", env={"SANDBOXD_SOCKET": str(alice.workspace / "fake")}).stderr
        assert fake.stdout.read() == b"b''\n"


def test_a_second_daemon_does_not_take_a_live_socket(root, daemon, tmp_path):
    assert "already listening" in root.sandboxd("serve", "--state-dir", tmp_path).stderr
    assert socket.socket(socket.AF_UNIX).connect_ex(str(daemon.socket)) == 0


def test_many_runs_at_once_each_get_their_own(new_caller):
    callers = [new_caller(0) for _ in range(20)]
    clients = [caller.popen("run", "--", "sh", "-c", "id -u; pwd > where; sleep 1") for caller in callers]
    assert len({client.communicate(timeout=60)[0] for client in clients}) == 20
    assert all((caller.workspace / "where").read_text() == f"{caller.workspace}\n" for caller in callers)
