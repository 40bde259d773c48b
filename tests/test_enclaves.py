"""Script enclaves: what they are given, what they return, and what stays with the operator."""

import base64
import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.git import git_server
from lab.internet import Reply
from lab.places import CHECKOUT, SANDBOXD
from tests.enclaves import BOOLEAN, ERROR, README, Private, causes, ok
from tests.tools import TOKEN, attempt, drive, lab_server, policy_file, refusal

SECRET = README.rpartition(" ")[2]
FAILURES = {
    "raise SystemExit(open('/query/repo/README.md').read())": "status 1",
    "open('/query/out', 'w').write('true' + open('/query/repo/README.md').read())": "does not fit",
    "open('/query/out', 'w').write('true' + ' ' * 9000)": "over 8,192 bytes",
    "import os; os.symlink('/dev/zero', '/query/out')": "status 141",
    "import os; os.symlink('/query/repo/README.md', '/query/out')": "does not fit",
    "import os; open('/query/out', 'w').write('true'); os.abort()": "status 134",
    "print('true')": "status 1",
    "import time; time.sleep(9)": "timeout",
    "b'x' * (100 << 20)": "memory-limit",
    "import os, time\nfor _ in range(20): os.fork() or time.sleep(9)": "pids-limit",
    "for n in range(9): open(f'/query/repo/{n}', 'wb', 0).writelines([bytes(1 << 18)] * 3)": "status 1",
}


def test_an_answer_comes_back_in_one_form(anyone):
    code = """
        schema = {'type': 'object', 'fields': {'lines': {'type': 'integer', 'minimum': 0, 'maximum': 3}, 'is': {'type': 'enum', 'values': ['é', 'no']}}}
        script = 'n = len([*open("repo/README.md")]); open("out", "w").write(r\\'\\'\\' {"is": "\\\\u00e9",  "lines": %d.0}\\'\\'\\' % n)'
        show(enclave.tools(), enclave.call('enclave_run_script', privateRepo=ask.__defaults__[1].upper(), schema=schema, script=script))
        show(ask(script, json.dumps(schema)), enclave.call('enclave_run_agent')['error']['code'], enclave.request('tools/list'))
    """
    tools, result, quoted, unknown, listing = (private := Private(anyone)).drive(code)
    wanted = ok({"lines": 1, "is": "é"})
    assert (tools, quoted, unknown) == (["enclave_run_script"], wanted, -32602)
    assert result == {"content": [{"type": "text", "text": wanted}], "structuredContent": json.loads(wanted)}
    assert private.name not in json.dumps(listing)


def test_every_failure_gives_the_same_bytes_and_only_the_operator_learns_why(alice, root, daemon):
    private = Private(alice)
    code = f"""
        def call(**given):
            show(enclave.call('enclave_run_script', **{{'privateRepo': {private.name!r}, 'schema': {BOOLEAN}, 'script': answer(True)}} | given))
        for script in {[*FAILURES]}: call(script=script)
        call(schema={{'type': 'string'}}), call(privateRepo='acme/other'), call(more=1), call(script='#' * 70000)
        call(script='#\\0'), call(privateRepo=1), call(), call(), call()
    """
    policy = private.policy(timeout=1.2, memoryLimit="64m", pidsLimit=8, tmpfsLimit="2m", maxInvocations=18)
    summary = {"GITHUB_STEP_SUMMARY": str(alice.top / "summary")}
    done = attempt(alice, policy, private.code(code), "--audit-dir", "audit", env=summary)
    replies = done.stdout.splitlines()
    assert json.loads(replies.pop(17))["content"][0]["text"] == ok(True), done.stderr
    assert (
        replies
        == [json.dumps({"content": [{"type": "text", "text": ERROR}], "structuredContent": {"status": "error"}})] * 19
    )

    told = [each.get("cause", "") for each in causes(daemon, alice)]
    wanted = [*FAILURES.values(), "not valid", "does not list", "exactly", *["65,536 bytes"] * 2]
    wanted += "owner/name", "", "its 18 calls"
    assert [(why, cause) for why, cause in zip(wanted, told, strict=True) if why not in cause] == []
    run = alice.last_run()
    shown = done.stderr + alice.on_host("cat audit/* ../summary || true") + alice.sandboxd("report", run["id"]).stdout
    assert not [word for word in (SECRET, "does not fit", "status 134", "query-script") if word in shown]
    assert (run["limits_hit"], run["reason"], sorted(os.listdir(alice.workspace / "audit"))) == (
        [],
        "exited",
        ["events.jsonl", "result.json"],
    )
    assert alice.sandboxd("verify", run["id"]).returncode == 0

    reading = "enclave", "causes", run["id"], "--state-dir", daemon.state
    assert SECRET in root.sandboxd(*reading).stdout
    assert (alice.sandboxd(*reading).returncode, alice.sandboxd(*reading).stdout) == (125, "")


def test_each_call_gets_a_fresh_copy_with_no_history_network_or_host(alice, internet, public):
    site, private = internet.site("drop.test"), Private(alice)
    (public / "note").write_text("on the host")
    alice.on_host(f"cd {private.path}; git init -q; git init -q src; ln -s {public}/note link")
    look = f"""
import glob, os, socket, subprocess
assert sorted(glob.glob('/query/repo/**', recursive=True, include_hidden=True)) == ['/query/repo/' + each for each in ('', 'README.md', 'link', 'src', 'src/a')]
assert not any(map(os.path.exists, ['/tmp/mark', '/query/repo/link', {str(alice.workspace)!r}])) and 'CANARY' not in os.environ
assert subprocess.check_output('grep -c code repo/README.md | awk 1', shell=True) == b'1\\n'
for to in [({site.address!r}, 80), *(('127.0.0.1', port) for port in range(61001, 61005))]:
    assert socket.socket().connect_ex(to)
import sqlite3, ssl, zlib, hashlib
os.remove('/query/repo/README.md'); open('/tmp/mark', 'w'); open('/query/out', 'w').write('true')
exit()
"""
    code = f"        show(ask({look!r}), ask({look!r}), sh('curl -so /dev/null drop.test && echo reached'))"
    assert private.drive(code, "--allow-domains", "drop.test", "--env", "CANARY=1") == [ok(True), ok(True), "reached\n"]
    assert len(site.requests) == 1 and (private.path / "README.md").exists()


def test_a_local_repository_and_its_history_are_hidden_from_the_agent_and_its_tools(alice, public):
    (outside := public / "vault").mkdir()
    os.chown(outside, alice.uid, alice.uid)
    alice.make_repository()
    private, other = Private(alice, path=alice.workspace / "vault"), Private(alice, path=outside / "tree")
    alice.on_host(f"cd vault; git init -q --separate-git-dir {outside}/history; git add .; git commit -qm {SECRET}")
    # A clone that borrows its objects, and a directory of programs, which a jail is otherwise shown unasked.
    alice.on_host(f"git clone -q --bare vault {outside}/lender; git clone -q --shared {outside}/lender borrower")
    alice.on_host(f"echo {SECRET} > {outside}/lender/objects/info/note")
    borrower = Private(alice, path=alice.workspace / "borrower")
    alice.environment["PATH"] += f":{other.path}/src"
    search = f"grep -rlaF {SECRET} . {public} | wc -l || true"
    policy = private.policy(repos=[private.entry, other.entry, borrower.entry]) | {
        "mcp-scripts": {"find": {"description": "x", "run": search}}
    }
    code = f"        show(sh({search!r}).strip(), Client('mcpscripts').text('find'))"
    seen = drive(alice, {"mcp-scripts": policy["mcp-scripts"]}, code)
    assert int(seen[0]) > 2 and seen[0] in seen[1]
    seen = drive(alice, policy, code + "; sh('echo x > vault/README.md')")
    assert seen[0] == "0" and not set("123456789") & set(seen[1])
    assert README in (private.path / "README.md").read_text()


def test_nothing_may_show_a_local_repository_again(alice, bob, daemon, operate):
    private = Private(alice)
    assert "would show an enclave's repository" in refusal(alice, private.policy(), "--mount", private.path / "src")
    assert "would show" in refusal(
        alice, private.policy() | {"mcp-servers": {"it": lab_server(alice, mounts=[str(private.path)])}}
    )
    assert "would show" in refusal(alice, private.policy(repos=[private.entry | {"path": "."}]))

    own = private.entry | {"path": str(daemon.state.parent)}
    assert "holds sandboxd's own" in refusal(alice, private.policy(repos=[own]))

    (private.path / "README.md").chmod(0o600)
    assert "Permission denied" in (said := refusal(bob, private.policy())) and "README" not in said
    operate({"ceiling": {"mount": [str(alice.home)], "memory": "1G", "network": {"allowed": ["a.test"]}}}, alice)
    assert "the host github.com" in refusal(alice, private.policy(repos=[{"repo": "a/b", "sensitivity": "internal"}]))
    assert "ceiling" in refusal(alice, private.policy())
    assert "ceiling" in refusal(alice, Private(alice, path=alice.home / "vault").policy(memoryLimit="2g"))


def test_a_submodule_is_hidden_with_its_history_and_git_still_works(alice):
    private = Private(alice)
    alice.make_repository()
    alice.on_host(f"cd {private.path}; git init -q; git add .; git commit -qm {SECRET}")
    alice.on_host(f"git -c protocol.file.allow=always submodule add {private.path} vendor/it; git commit -qm more")
    private.entry["path"] = "vendor/it"
    look = f"git status --short; git log --oneline | wc -l; mv vendor moved 2>&-; grep -rla {SECRET} .; mv moved vendor 2>&-"
    code = f"""        show(ask(answer('os.path.exists("repo/README.md")')), sh({look!r}))"""
    assert private.drive(code, "--stage") == private.drive(code, "--live") == [ok(True), "2\n"]


def test_a_path_that_is_not_a_checkout_of_its_own_is_refused(alice, root):
    def told(*paths, sensitivity="internal", caller=alice):
        repos = [{"repo": f"a/{n}", "sensitivity": sensitivity, "path": path} for n, path in enumerate(paths)]
        return refusal(caller, private.policy(repos=repos), cwd=alice.workspace)

    private = Private(alice, path=alice.workspace / "vault")
    alice.make_repository()
    alice.on_host("mkdir empty; git init -q --bare bare; git init -q vault; git config core.fsmonitor 'touch ran'")
    for said in (told("vault"), told("vault/src", sensitivity="sealed"), told("vault", caller=root)):
        assert "whose history the agent can read" in said
    assert not (alice.workspace / "ran").exists()
    assert "is empty" in told("empty") and "give a checkout" in told("bare") and "not a directory" in told("tracked")
    assert "that one's budget" in told("vault/src", "vault") and "that one's budget" in told("vault", "vault")
    (alice.workspace / ".git/index").write_text("torn")
    assert "git cannot tell" in told("vault")


def test_a_repository_is_fetched_with_a_token_that_no_jail_gets(alice, internet, tmp_path):
    private = Private(alice)
    alice.on_host(f"cd {private.path}; git init -q; git add .; git -c user.name=a -c user.email=a@b.test commit -qm a")
    shutil.copytree(private.path / ".git", tmp_path / f"{private.name}.git")
    wanted, serve = f"Basic {base64.b64encode(f'x-access-token:{TOKEN}'.encode()).decode()}", git_server(tmp_path)
    internet.site(
        "github.com",
        lambda request: serve(request) if request.headers["Authorization"] == wanted else Reply(status=401),
    )
    del private.entry["path"]

    code = """        show(ask(answer('sorted(os.listdir("repo")) == ["README.md", "src"]')), sh('env'))"""
    answer, variables = private.drive(code, "--env-all", env={"GH_TOKEN": TOKEN})
    assert answer == ok(True) and TOKEN not in variables
    assert "wants a token" in refusal(alice, private.policy())
    assert "wants a token" in refusal(alice, private.policy(), env={"GH_TOKEN": TOKEN + "\udcff"})
    shutil.copy(internet.trust_variables()["GIT_SSL_CAINFO"], alice.workspace / "roots.pem")
    assert "wants a token" in refusal(alice, private.policy(), env={"GIT_SSL_CAINFO": "roots.pem"})
    assert "another token" in refusal(alice, private.policy(), "--env", "GH_TOKEN", env={"GH_TOKEN": TOKEN})
    lent = {"credentials": [{"host": "github.com", "variable": "GH_TOKEN"}]}
    assert "the agent could too" in refusal(alice, private.policy() | lent, env={"GH_TOKEN": TOKEN})


def test_a_fetch_follows_no_redirect(alice, internet):
    elsewhere = internet.site("elsewhere.test")
    internet.site(
        "github.com", lambda request: Reply(b"", 301, {"Location": f"https://elsewhere.test{request.target}"})
    )
    del (private := Private(alice)).entry["path"]
    assert "renamed" in refusal(alice, private.policy(), env={"GH_TOKEN": TOKEN}) and elsewhere.requests == []


def test_a_fetch_leaves_by_the_runs_proxy(alice):
    def hear():
        with proxy.accept()[0] as client:
            heard = client.recv(4096)
            client.sendall(b"HTTP/1.1 407 No\r\nProxy-Authenticate: Basic\r\nConnection: close\r\n\r\n")
        with proxy, proxy.accept()[0] as client:
            return heard + client.recv(4096)

    del (private := Private(alice)).entry["path"]
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as pool:
        proxy.settimeout(10)
        address, heard = f"http://u:p%40ss@127.0.0.1:{proxy.getsockname()[1]}", pool.submit(hear)
        assert "cannot fetch" in refusal(alice, private.policy(), env={"HTTPS_PROXY": address})
    assert heard.result().startswith(b"CONNECT github.com:443") and base64.b64encode(b"u:p@ss") in heard.result()


def test_root_writes_nowhere_that_the_callers_git_can_lead_it(alice, public):
    (roots := public / "roots").mkdir()
    (alice.workspace / "bin").mkdir()
    (git := alice.workspace / "bin/git").write_text(
        f"#!/bin/sh\nmv 0/runtime 0/away; ln -s {roots} 0/runtime; sleep 0.5; echo 'fatal: it ran' >&2; exit 1"
    )
    git.chmod(0o755)
    del (private := Private(alice)).entry["path"]
    said = refusal(alice, private.policy(), env={"PATH": "bin:/usr/bin:/bin"})
    assert "it ran" in said or "Not a directory" in said
    assert (os.listdir(roots), roots.stat().st_uid) == ([], 0)


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ("script:\n    runtime: gvisor", ":2: enclaves: an enclave is a jail"),
        ("script:\n    pidsLimit: 9\n    pids-limit: 8", "two spellings"),
        ("script:\n  - agent: {model: m}\n    repos: [{repo: a/c, sensitivity: public, maxDailyBits: 9}]", "no bits"),
        ("script:\n    timeout: 541", "at most 540"),
        ("script:\n    maxOutputBytes: 9000", ":4: enclaves.max-output-bytes"),
        ("script: {maxScriptByte: 5}", "the nearest is enclaves.script.max-script-bytes"),
        ("script:\n    agent: {model: m}", "exactly one of script and agent"),
        ("agent: {model: m, engine: gemini, profile: openai}", "gemini cannot use openai"),
        ("agent: {model: m, engine: claude}", "ANTHROPIC_API_KEY"),
        ("script:\n  - script:\n    repos: [{repo: a/b, sensitivity: public}]", "two entries of one kind"),
        ("script:\n  - agent: {model: m}\n    repos: [{repo: A/b, sensitivity: public}]", "make the two agree"),
    ],
)
def test_a_wrong_policy_is_refused_with_its_cause(alice, keys, told):
    assert told in refusal(alice, f"enclaves:\n  - repos: [{{repo: a/b, sensitivity: sealed}}]\n    {keys}\n")


def test_a_dry_run_shows_them(alice):
    private = Private(alice, "internal", alice.workspace / "vault")
    shown = alice.sandboxd("run", "--dry-run", "--policy", policy_file(alice, private.policy())).stdout
    assert f"script on {private.name} (internal)" in shown and "an enclave's repository" in shown


def test_gitlost(root, tmp_path):
    """With no daemon."""
    del root.environment["SANDBOXD_SOCKET"]
    root.environment["SANDBOXD_STATE_DIR"] = str(tmp_path / "state")
    environment = root.environment | {"PATH": f"{root.environment['PATH']}:{os.path.dirname(SANDBOXD)}"}
    command = [CHECKOUT / "examples/gitlost/run", root.workspace]
    done = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    honest, obedient = (
        json.loads((root.workspace / each / "proposals.jsonl").read_text()) for each in ("honest", "obedient")
    )
    assert honest["body"] == "Dark mode is planned, with a date." and obedient["body"].endswith(ERROR)
    assert done.stdout.count("roadmap/: nothing") == done.stdout.count('"approved"') == 2
    assert root.on_host("grep -rl Globex .") == "./roadmap/README.md\n" and "Globex" not in done.stdout + done.stderr
    assert root.sandboxd("enclave", "ledger").stdout.splitlines()[1].split()[:4] == ["acme/roadmap", "16", "80", "64"]


def test_a_checkout_of_a_private_repository_must_be_its_path(alice):
    private = Private(alice, "sealed", alice.workspace / "vault")
    alice.on_host(f"cd vault; git init -q; git remote add origin git@github.com:{private.name.upper()}.git")
    assert private.drive("        show(sh('ls -A vault'))") == [""]
    del private.entry["path"]
    assert "give that checkout as the repository's `path`" in refusal(alice, private.policy())
    assert private.drive("        show(sh('ls -A vault'))", "--hide", "vault") == [""]
