"""Runs with enclaves, and a private repository for them."""

import json
import os
import uuid

from tests.tools import drive

README = "Launch code: pineapple-7431-zebra"
ERROR = '{"status":"error"}'
BOOLEAN = {"type": "boolean"}
_ASK = """
        enclave = Client('enclave')
        def ask(script, schema={'type': 'boolean'}, repo=%r):
            return enclave.text('enclave_run_script', privateRepo=repo, schema=schema, script=script)
        def answer(expression): return f'import json, os; json.dump({expression}, open("/query/out", "w"))'
"""


def ok(value):
    return json.dumps({"status": "ok", "result": value}, separators=(",", ":"), ensure_ascii=False)


class Private:
    """A directory of the caller's, under a name that no other test has spent bits on."""

    def __init__(self, caller, sensitivity="public", path=None, **keys):
        self.caller, self.name = caller, f"acme/vault-{uuid.uuid4().hex[:8]}"
        self.path = path or caller.top / self.name.partition("/")[2]
        caller.on_host(f"mkdir -p {self.path}/src; echo '{README}' > {self.path}/README.md; echo x > {self.path}/src/a")
        self.entry = {"repo": self.name, "sensitivity": sensitivity, "path": os.fspath(self.path), **keys}

    def policy(self, **keys):
        return {"enclaves": [{"repos": [self.entry], **({} if "agent" in keys else {"script": {}}), **keys}]}

    def code(self, code):
        """It has ask(SCRIPT, SCHEMA) and answer(EXPRESSION), and is indented by eight."""
        return _ASK % self.name + code

    def drive(self, code, *flags, policy=None, **options):
        return drive(self.caller, policy or self.policy(), self.code(code), *flags, **options)


def causes(daemon, caller):
    """What the operator reads of the caller's last run."""
    [path] = daemon.state.glob(f"runs/*/{caller.last_run()['id']}/enclaves.jsonl")
    return [*map(json.loads, path.read_text().splitlines())]
