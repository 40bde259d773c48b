"""Sends what schemathesis makes of the daemon's description. A 5xx, or a reply that does not fit it, is a finding."""

import copy
import json
import os
import re
import sys
import time
from collections import Counter
from itertools import cycle
from random import Random
from typing import Any

import hypothesis
import requests
import schemathesis
from docker.transport import UnixHTTPAdapter
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.errors import FailureGroup
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from fuzz.inputs import changed
from sandboxd.policy.model import Limits

BASE = "http://sandboxd.invalid"
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
SETTINGS = hypothesis.settings(
    max_examples=10,  # of one operation, before the next has its turn
    phases=[hypothesis.Phase.generate],
    deadline=None,
    database=None,
    suppress_health_check=[*hypothesis.HealthCheck],
    verbosity=hypothesis.Verbosity.quiet,
)
VARIANTS = 6  # of each example, with one value changed
# Half of a character, and other things that JSON can spell and schemathesis does not make.
AWKWARD = ["\ud800", "\udc80", "\0", "a" * 32 + "\n", "..", "nan", "1e999", 10**400, "text"]
ODD_HEADERS = [
    *({"Content-Encoding": coding} for coding in ("gzip", "deflate", "br", "zstd")),
    {"Sandboxd-Version": "\xff"},
    {"Accept": "application/vnd.sandboxd.stream; record=1"},
]
# What of a request for a run is left to the fuzzer. None of these is a command, a path or a host.
FREE_KEYS = {"umask", "stdin", "terminal", "window", "merge-stderr", "trigger", "policy"}
FREE_POLICY_KEYS = {*Limits.__struct_encode_fields__, "budget-key", "budget-warnings", "models", "stage", "transcripts"}


class Confined(UnixHTTPAdapter):
    """The only transport. It reaches one socket, and has the last word on what a run or a plan may be."""

    def __init__(self, socket: str, workspace: str) -> None:
        super().__init__(f"http+unix://{socket}")
        self._fixed = {"command": ["sh", "-c", "echo $$ | tee -a file; sleep 0.1"], "cwd": workspace}

    def send(self, request: Any, **options: Any) -> Any:
        if request.method == "POST" and re.match(r"/v1/(runs|plans)/*(\?|$)", request.path_url):
            try:
                body = json.loads(request.body or "{}")
            except ValueError:
                body = None
            if isinstance(body, dict):
                body = _only(FREE_KEYS, body) | self._fixed
                if isinstance(body.get("policy"), dict):
                    body["policy"] = _only(FREE_POLICY_KEYS, body["policy"])
            request.prepare_body(json.dumps(body).encode(), None)
        return super().send(request, **options)


def _only(keys: set[str], mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key in keys}


class Campaign:
    def __init__(self, socket: str, workspace: str) -> None:
        self._session = session = requests.Session()
        session.trust_env = False
        session.adapters.clear()
        session.mount(BASE, Confined(socket, workspace))
        # A range of surrogates is beyond schemathesis's patterns, and it makes none anyway.
        description = json.loads(session.get(f"{BASE}/v1/openapi.json").text.replace(r"\\ud800-\\udfff", ""))
        # Or most of what is made would be thrown away.
        for name, keys in (("RunRequest", FREE_KEYS | {"command", "cwd"}), ("Policy", FREE_POLICY_KEYS)):
            schema = description["components"]["schemas"][name]
            schema["properties"] = _only(keys, schema["properties"])
        self._operations = [each.ok() for each in schemathesis.openapi.from_dict(description).get_all_operations()]
        self._chance, self.statuses, self.findings = Random(), Counter[tuple[str, int]](), set[str]()
        # Made-up names find nothing, so most are replaced by those of things that exist.
        lesson = session.post(f"{BASE}/v1/lessons", json={"repository": "a/b", "workflow": "c", "text": "d"}).json()
        self._names: dict[str, list[str]] = {"stream": ["stdout", "stderr"], "lesson": [lesson["id"]]}

    def run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for operation, mode in cycle([(each, mode) for mode in GenerationMode for each in self._operations]):
            if time.monotonic() > deadline:
                return
            if operation.path.count("{run}"):
                started = self._session.post(f"{BASE}/v1/runs", json={"stdin": True, "policy": {"stage": True}})
                self._names["run"] = [*self._names.get("run", [])[-2:], started.json()["id"]]
            test = hypothesis.given(case=operation.as_strategy(generation_mode=mode))(lambda case: self._vary(case))
            try:
                SETTINGS(test)()
            except hypothesis.errors.Unsatisfiable:
                assert mode is GenerationMode.NEGATIVE  # it takes nothing that could be wrong

    def _vary(self, case: Any) -> None:
        self._try(case)
        self._try(case, self._chance.choice(ODD_HEADERS))
        if part := "body" if isinstance(case.body, dict) else "query" if case.query else None:
            original = getattr(case, part)
            for _ in range(VARIANTS):
                if isinstance(variant := changed(copy.deepcopy(original), self._chance, AWKWARD), dict):
                    setattr(case, part, variant)
                    self._try(case)

    def _try(self, case: Any, headers: dict[str, str] | None = None) -> None:
        for name in case.path_parameters or ():
            if self._names.get(name) and self._chance.random() < 0.8:
                case.path_parameters[name] = self._chance.choice(self._names[name][-3:])
        label = case.operation.label
        try:
            reply = case.call(base_url=BASE, session=self._session, headers=headers, timeout=60)
            self.statuses[label, reply.status_code] += 1
            case.validate_response(reply, checks=CHECKS)
        except UnicodeEncodeError:
            return None  # a query cannot hold that
        except FailureGroup as group:
            return self._report(f"{label}: {group.exceptions[0].title}", case, group.exceptions[0].message, reply.text)
        if reply.status_code == 201 and (name := {"/v1/lessons": "lesson", "/v1/approvals": "proposal"}.get(case.path)):
            self._names.setdefault(name, []).append(reply.json()["id"])
            if name == "proposal":
                self._names.setdefault("batch", []).append(case.body["batch"])
        return None

    def _report(self, finding: str, case: Any, *details: str) -> None:
        if finding not in self.findings:
            print(f"api: found {finding}", flush=True)
        self.findings.add(finding)
        print(finding, ascii((case.path_parameters, case.query, case.body))[:2000], *details, sep="\n", file=sys.stderr)


def main(socket: str, workspace: str, seconds: str) -> int:
    assert os.geteuid() != 0
    campaign = Campaign(socket, workspace)
    campaign.run(float(seconds))
    for (label, status), count in sorted(campaign.statuses.items()):
        print(label, status, count, file=sys.stderr)
    operations, sent = len({label for label, _ in campaign.statuses}), campaign.statuses.total()
    print(f"api: {sent:,} requests to {operations} operations, {len(campaign.findings)} findings")
    return bool(campaign.findings)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
