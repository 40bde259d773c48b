"""Runs with tools, driven by a small client in the jail."""

import json
import shutil
import textwrap

from lab.places import CHECKOUT

TOKEN = "made-up-tool-token-Zq7Xw2Lp9Rk4"
OTHER_TOKEN = "another-made-up-token-Hs5Vb8Nc1"
_PRELUDE = (CHECKOUT / "lab/mcp_client.py").read_text() + (
    "\nimport subprocess, time\n"
    "def show(*values): print(*map(json.dumps, values), sep='\\n', flush=True)\n"
    "def sh(script): return subprocess.run(script, shell=True, text=True, stdout=-1, stderr=-2).stdout\n"
)


def lab_server(caller, **keys):
    """An entry of mcp-servers, whose program lies in the workspace."""
    shutil.chown(shutil.copy(CHECKOUT / "lab/mcp_server.py", caller.workspace / "server.py"), caller.uid, caller.uid)
    return {"command": "python3", "args": ["server.py"], **keys}


def policy_file(caller, policy):
    (path := caller.top / "policy.yaml").write_text(policy if isinstance(policy, str) else json.dumps(policy, indent=1))
    return str(path)


def program(code):
    """It has Client(SERVER), sh(SCRIPT), and show(VALUE...)."""
    return _PRELUDE + textwrap.dedent(code)


def attempt(caller, policy, code="", *flags, **options):
    return caller.run("python3 -", "--policy", policy_file(caller, policy), *flags, input=program(code), **options)


def drive(caller, policy, code, *flags, **options):
    """The values that the code shows."""
    done = attempt(caller, policy, code, *flags, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return [*map(json.loads, done.stdout.splitlines())]


def refusal(caller, policy, *flags, **options):
    """What is said of a run that must not begin."""
    done = attempt(caller, policy, "show('began')", *flags, **options)
    assert (done.returncode, done.stdout) == (125, ""), done.stdout + done.stderr
    assert "Traceback" not in done.stderr and "internal error" not in done.stderr, done.stderr
    return done.stderr
