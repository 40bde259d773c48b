"""The detector's verdict as a file, and whether it lets these proposals be written."""

import codecs
import hashlib
import json
import re
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from sandboxd.errors import Refusal, explain
from sandboxd.files import open_regular
from sandboxd.outputs.checks.enforcing import act_on
from sandboxd.outputs.checks.finding import Finding
from sandboxd.outputs.detection.files import visible
from sandboxd.outputs.item import Item

if TYPE_CHECKING:
    from sandboxd.outputs.proposals import Vetted

THREATS = ("prompt_injection", "secret_leak", "malicious_patch")
MAX_REASONS, MAX_REASON_LENGTH = 10, 500
MAX_FILE_BYTES = 1 << 20

Conclusion = Literal["clear", "threat", "failed", "timeout", "unreadable"]

# A step may well print the file, or each reason on a line, and the Actions runner obeys both of these.
_WORKFLOW_COMMAND = re.compile(r"(\A\s*:)(?=:)|(#)(?=#\[)")
_AGAIN = "run `sandboxd outputs detect` again"
_OBJECTIONS = {
    "failed": f"the threat detector failed ({{}}); {_AGAIN} once that is mended",
    "timeout": f"the threat detector ran out of time ({{}}); raise threat-detection.timeout and {_AGAIN}",
    "unreadable": f"the threat detector gave no verdict that can be read ({{}}); {_AGAIN}, or with another model",
}


class Verdict(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    version: Literal[1]
    conclusion: Conclusion
    prompt_injection: bool
    secret_leak: bool
    malicious_patch: bool
    reasons: list[str]
    proposals: str  # Vetted.digest
    policy: str  # the digest of its `safe-outputs`, and of the hosts that links may lead to
    items: list[int]  # those that the detector was shown
    memories: list[str] = []  # likewise
    findings: list[Finding] = []  # of the policy's checks
    credits: float = 0  # what the detector and the checks cost

    @property
    def threats(self) -> list[str]:
        return [name for name in THREATS if getattr(self, name)]


def verdict_on(vetted: "Vetted", conclusion: Conclusion, reasons: list[str], threats: tuple[str, ...] = ()) -> Verdict:
    return Verdict(
        version=1,
        conclusion=conclusion,
        **{name: name in threats for name in THREATS},
        reasons=_bounded(reasons),
        proposals=vetted.digest,
        policy=_policy_digest(vetted),
        items=[item.number for item in vetted.approved] if writes(vetted) else [],
        memories=[*vetted.memories],
        findings=[],
    )


def writes(vetted: "Vetted") -> list[Item]:
    """The approved items that go further than the job's summary."""
    settings = vetted.policy.settings
    jobs = {name.replace("-", "_") for name in settings.general.jobs}

    def is_written(item: Item) -> bool:
        as_an_issue = any(getattr(item.options, key, False) for key in ("create_issue", "report_as_issue"))
        return bool(item.type.permissions or as_an_issue or item.type.name in jobs) and not settings.is_staged(
            item.options
        )

    return [item for item in vetted.approved if is_written(item)]


def save(verdict: Verdict, path: str) -> None:
    try:
        with open_regular(path, "wb") as file:
            file.write(msgspec.json.encode(verdict) + b"\n")
    except OSError as error:
        raise Refusal(f"cannot write the verdict: {explain(error)}") from None


def objection(path: str | None, vetted: "Vetted") -> str | None:
    """Why nothing may be written, with the fix."""
    return found if isinstance(found := _standing(path, vetted), str) else None


def enforce(path: str | None, vetted: "Vetted") -> str | None:
    """The objection. If there is none, the items that failed a check are rejected or flagged."""
    if isinstance(found := _standing(path, vetted), str):
        return found
    act_on(found, vetted)
    return None


def _standing(path: str | None, vetted: "Vetted") -> str | list[Finding]:
    """The objection, or else the findings."""
    if vetted.policy.settings.detection is None:
        if not vetted.policy.settings.general.checks:
            return []
        if path is None:
            return "the policy has checks, and no verdict was given; run them with `sandboxd outputs detect`"
    if path is None:
        return (
            "threat detection is on, and no verdict was given; make one with `sandboxd outputs detect`, "
            "or write `threat-detection: false` under safe-outputs"
        )
    try:
        with open_regular(path) as file:
            verdict = msgspec.json.decode(file.read(MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8), type=Verdict)
    except OSError as error:
        return f"cannot read the verdict: {explain(error)}; make it with `sandboxd outputs detect`"
    except (ValueError, RecursionError):
        return f"{path} is not a verdict of this version of sandboxd; {_AGAIN}"
    if verdict.proposals != vetted.digest:
        return f"the verdict is for other proposals; {_AGAIN}, on these"
    if verdict.policy != _policy_digest(vetted):
        return f"the verdict was given under another `safe-outputs` or `network.allowed`; {_AGAIN}, with this policy"
    reasons = "; ".join(_bounded(verdict.reasons)) or "no reason was given"
    if verdict.threats or verdict.conclusion == "threat":
        found = " and ".join(verdict.threats).replace("_", " ") or "a threat"
        return f"the threat detector found {found} ({reasons}); read the run's record with `sandboxd report`"
    if verdict.conclusion != "clear":
        return _OBJECTIONS[verdict.conclusion].format(reasons)
    # The same bytes can fare otherwise in another job: a gate that could not run there may pass here.
    if unseen := {item.number for item in writes(vetted)}.difference(verdict.items):
        return f"item {min(unseen)} was rejected where the detector ran, so it was not examined; {_AGAIN}"
    return verdict.findings


def _policy_digest(vetted: "Vetted") -> str:
    """With the hosts, since a link that was cleaned away where the detector ran must not come back."""
    policy = [vetted.policy.run.safe_outputs, sorted(vetted.policy.hosts)]
    return hashlib.sha256(json.dumps(policy, sort_keys=True, default=str).encode()).hexdigest()


def defused(line: str) -> str:
    return _WORKFLOW_COMMAND.sub(r"\1\2 ", line)


def _bounded(reasons: list[str]) -> list[str]:
    lines = [defused(visible(" ".join(reason.split()))) for reason in reasons[:MAX_REASONS]]
    return [line if len(line) <= MAX_REASON_LENGTH else line[: MAX_REASON_LENGTH - 1] + "…" for line in lines]
