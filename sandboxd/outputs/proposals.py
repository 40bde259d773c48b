"""A file of proposals, and what the deterministic gates make of each."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from sandboxd.errors import Refusal
from sandboxd.files import read_whole
from sandboxd.outputs.attachments import Files
from sandboxd.outputs.changes import FileChange
from sandboxd.outputs.context import Context, context_of, read_trigger
from sandboxd.outputs.gates.outside import check_outside
from sandboxd.outputs.gates.secrets import SecretGate, secrets_in
from sandboxd.outputs.item import Item, Json, Rejected, State
from sandboxd.outputs.policy_file import OutputsPolicy, read_outputs_policy
from sandboxd.outputs.vetting import Vetter
from sandboxd.record_files import PROPOSALS

MAX_FILE_BYTES = 1 << 30
MAX_ITEMS = 50_000


@dataclass
class Outcome:
    number: int
    type: str | None
    state: State
    reason: str
    item: Item | None = None  # unless it could not be read, or may not be shown

    def reject(self, reason: str) -> None:
        self.state, self.reason = "rejected", reason

    def shown(self) -> Json:
        """An item's own `reason` becomes `given_reason`."""
        given = self.item.fields if self.item else {}
        fields = {f"given_{k}" if k in ("item", "state", "reason") else k: value for k, value in given.items()}
        if self.item and self.item.changes:
            fields["files"] = sorted({file.path for file in self.item.changes.files})
        if self.item and self.item.findings:
            fields["checks"] = msgspec.to_builtins(self.item.findings)
        return {"item": self.number, "type": self.type, **fields, "state": self.state, "reason": self.reason}


@dataclass
class Vetted:
    policy: OutputsPolicy
    context: Context
    vetter: Vetter
    outcomes: list[Outcome]
    digest: str  # of the file's bytes, and of each file that it names
    memories: dict[str, list[FileChange]] = field(default_factory=dict)  # a workflow's, for the detector to see too

    @property
    def approved(self) -> list[Item]:
        return [each.item for each in self.outcomes if each.item and each.state == "approved"]

    @property
    def handed_on(self) -> Json:
        """The applied items, as custom jobs read them."""
        items = [{"type": e.type, **e.item.fields} for e in self.outcomes if e.item and e.state == "applied"]
        return {"items": items, "errors": []}


def vet(policy_path: str, path: str, environment: Mapping[str, str], is_scanned: bool = False) -> Vetted:
    """`path` is the file, or an --audit-dir that holds it. Each file is read once. Raises Refusal.

    `is_scanned` is for a caller that writes only what an earlier job's scanners passed.
    """
    policy, context = read_outputs_policy(policy_path), context_of(environment, read_trigger(environment))
    path = os.path.join(path, PROPOSALS) if os.path.isdir(path) else path
    content = read_whole(path, MAX_FILE_BYTES, f"{path} is over {MAX_FILE_BYTES >> 30} GiB")
    gates = policy.settings.general.gates
    files = Files(os.path.dirname(os.path.abspath(path)), hashlib.sha256(b"%d\0" % len(content)))
    files.digest.update(content)
    vetter = Vetter(policy.settings, context, policy.hosts, SecretGate(gates, secrets_in(environment)), files)
    try:
        lines = [line for line in content.decode("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text; save it as that") from None
    if len(lines) > MAX_ITEMS:
        raise Refusal(f"{path} has over {MAX_ITEMS:,} items")
    outcomes = [_vet_line(vetter, number, line) for number, line in enumerate(lines, 1)]
    vetted = Vetted(policy, context, vetter, outcomes, files.digest.hexdigest())
    objections = check_outside(vetted.approved, gates, context, environment, None if is_scanned else policy)
    for number, reason in objections.items():
        outcomes[number - 1].reject(reason)
    _reject_dangling(vetted)
    return vetted


def _vet_line(vetter: Vetter, number: int, line: str) -> Outcome:
    outcome = Outcome(number, None, "proposed", "")
    try:
        record = _record(line)
        outcome.type = vetter.type_of(record)
        outcome.item = item = vetter.read(number, record)
        vetter.check(item)
        vetter.admit(item)
        outcome.state, outcome.reason = "approved", "; ".join(item.notes) or "it passed every gate"
    except Rejected as rejection:
        outcome.reject(str(rejection))
    return outcome


def _record(line: str) -> Json:
    try:
        record = json.loads(line)
        if "\\ud" in line or "\\uD" in line:
            json.dumps(record, ensure_ascii=False).encode()  # half an emoji is JSON, but no text
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", type(error).__name__)
        raise Rejected(f"the line is not JSON text: {problem}; give one object a line, each ended by LF") from None
    if not isinstance(record, dict):
        raise Rejected('the line is not an object such as {"type": "noop", "message": "..."}')
    return record


def _reject_dangling(vetted: Vetted) -> None:
    """An item stands only if each that it names by a temporary id does, with no circle among them."""
    unmet, askers = {item.number: item.needs for item in vetted.approved}, defaultdict[str, list[Item]](list)
    for item in vetted.approved:
        for name in unmet[item.number]:
            askers[name].append(item)
    ready = [item for item in vetted.approved if not unmet[item.number]]
    while ready:
        name = ready.pop().fields.get("temporary_id", "")
        for asker in askers.pop(name, ()):
            unmet[asker.number].remove(name)
            ready += [] if unmet[asker.number] else [asker]
    for number, names in unmet.items():
        if names:
            vetted.outcomes[number - 1].reject(f"no approved item that can come first is called {min(names)}")
