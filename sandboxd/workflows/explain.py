"""`sandboxd compile --explain`: what each job holds and may do. It is read from the lock, so it cannot differ."""

import re
from collections.abc import Iterator

from sandboxd.workflows.basics import Json
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.pins import tag_of

_STAGES = {
    "admit": "checks the actor, the command and the skip rules",
    "activate": "checks the lock and the actor, signals the start, and makes the prompt and the policy",
    "prepare": "makes the shared directory, restores memory, and installs what is absent",
    "agent": "runs the engine in a jail",
    "detect": "vets the proposals and the memory, examines them for threats, and runs the checks",
    "apply": "vets the proposals again, makes the writes, and saves memory",
    "conclude": "reports how the run ended",
}
_CONTENTS = {
    "activation": "the workflow, its policy and its prompt",
    "agent": "the record, the proposals and the memory; untrusted",
    "items": "the vetted calls of the author's output jobs",
}


def explain(workflow: Workflow, lock: Json) -> Iterator[str]:
    yield f"{workflow.path}: {workflow.name}, on {', '.join(lock['on'])}"
    for name, job in lock["jobs"].items():
        made = [
            f"{artifact} ({_CONTENTS.get(artifact, 'made by a step of the author')}), for "
            + (
                ", ".join(other for other, each in lock["jobs"].items() if artifact in _moved(each, "download"))
                or "no job"
            )
            for artifact in _moved(job, "upload")
        ]
        rows = {
            "after": [", ".join(job.get("needs", ()))],
            "if": [" ".join(str(job.get("if", "")).split())],
            "runs on": [_words(job.get("runs-on", ""))],
            "environment": [_words(job.get("environment", ""))],
            "permissions": [_words(job.get("permissions")) or "none"],
            "secrets": [
                ", ".join(sorted(set(re.findall(r"\bsecrets\.(\w+)", str(job))))) or _words(job.get("secrets"))
            ],
            "components": [line for step in job.get("steps", [job]) for line in _component(step, workflow)],
            "consumes": [", ".join(_moved(job, "download"))],
            "produces": made,
        }
        yield from ("", name)
        for label, lines in rows.items():
            yield from (f"  {'' if index else label:<13}{line}" for index, line in enumerate(lines) if line)
    yield ""


def _moved(job: Json, verb: str) -> list[str]:
    steps = [step for step in job.get("steps", ()) if str(step.get("uses")).startswith(f"actions/{verb}-artifact@")]
    return [str((step.get("with") or {}).get("name", "artifact" if verb == "upload" else "all")) for step in steps]


def _component(step: Json, workflow: Workflow) -> Iterator[str]:
    if uses := step.get("uses"):
        if not re.match("actions/(up|down)load-artifact@", uses):
            yield f"{uses.partition('@')[0]} {tag}" if (tag := tag_of(uses)) else uses
    elif (stage := step.get("id")) in _STAGES and step.get("run") == f"sandboxd stage {stage}":
        yield f"{step['run']}: {_STAGES[stage]}"
        if stage == "agent":
            yield from (f"  {part}: {text}" for part, text in _jail(workflow).items() if text)
    else:
        yield f"the author's script, outside the jail: {step.get('name') or step.get('id') or 'unnamed'}"


def _jail(workflow: Workflow) -> dict[str, str]:
    policy = workflow.policy
    servers = [*policy.get("tools", ()), *policy.get("mcp-servers", ()), *policy.get("mcp-scripts", ())]
    return {
        "engine": f"{workflow.engine.id}, through the LLM proxy for {workflow.engine.provider}",
        "firewall allows": _words((policy.get("network") or {}).get("allowed")) or "nothing",
        "MCP gateway serves": _words([*servers, *(["enclave"] if policy.get("enclaves") else [])]),
        "safe-outputs": _words(list(policy.get("safe-outputs") or ())),
        "memory": _words([memory.directory for memory in workflow.memories]),
    }


def _words(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_words(each)}" for key, each in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value or "")
