"""A workflow's lock, as data: the jobs of Actions that call each stage, with what that stage needs and no more."""

import json
import posixpath
import re
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter

from sandboxd.workflows import authored, detector
from sandboxd.workflows.authored import ACTIVATED, TEMPORARY, TOKEN, all_of
from sandboxd.workflows.basics import Json
from sandboxd.workflows.inert import Fault
from sandboxd.workflows.memory.settings import Memory
from sandboxd.workflows.model import Workflow
from sandboxd.workflows.pins import pin

STAGE_JOBS = ("pre_activation", "activation", "agent", "detection", "safe_outputs", "conclusion")
SOURCE = "sandboxd-source"  # in the workspace: the trusted copy of the workflow

_ADMITTED = "needs.pre_activation.outputs.activated == 'true'"
_SEALED = {"SANDBOXD_ACTIVATION": "${{ needs.activation.outputs.seal }}"}
_READ = {"contents": "read"}
_ACTIONS_MINUTES = 360  # a job's limit, unless it names another
# What makes two runs the same work, by how the event's name starts. Actions drops all but the newest run that waits
# in a group, so each command, label and finished run has a group of its own.
_SUBJECTS = {
    ("issue_comment", "discussion_comment", "pull_request_review_comment"): "github.event.comment.id",
    ("issues",): "github.event.issue.number",
    ("pull_request",): "github.event.pull_request.number",
    ("discussion",): "github.event.discussion.number",
    ("workflow_run",): "github.event.workflow_run.id",
    ("push",): "github.ref",
}


def build(workflow: Workflow, compiled: str | None = None) -> Json:
    """Its jobs are in an order in which they can run. A relative stop-after counts from `compiled`, or from now."""
    made = _Jobs(workflow, compiled or datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")).all()
    top = {"name": workflow.name, "on": workflow.on.events, "permissions": {}, "concurrency": _concurrency(workflow)}
    return top | workflow.top_keys | {"jobs": made}


def source_directories(workflow: Workflow) -> list[str]:
    """Those that hold it and its imports."""
    usual, own = [".github", ".agents"], posixpath.dirname(workflow.path)
    return usual if own.partition("/")[0] in ("", *usual) else [*usual, own]


class _Jobs:
    def __init__(self, workflow: Workflow, compiled: str) -> None:
        self.workflow, self.compiled = workflow, compiled
        self.variables: Json = workflow.top_keys.get("env") or {}
        self.staged = (workflow.policy.get("safe-outputs") or {}).get("staged")  # perhaps an expression
        self.may_skip = (workflow.policy.get("lease") or {}).get("if-held", "wait") != "wait"
        self.additions = workflow.jobs.get("pre_activation", {})
        self.written = {name: job for name, job in workflow.jobs.items() if name != "pre_activation"}
        for name in (*self.written, *workflow.output_jobs):
            if name in STAGE_JOBS or (name in self.written and name in workflow.output_jobs):
                raise Fault(f"{name}:", f"the lock already has a job named {name}; choose another name")
        self.awaited = set(workflow.needed_by_prompt) - {"activation"} | _named(workflow.condition)  # by activation
        self.early = {each for name in self.awaited for each in self._with_ancestors(name)} & set(self.written)
        self.has_pulls = any(event.startswith(("pull_request", "workflow_call")) for event in workflow.on.events)

    def all(self) -> Json:
        workflow = self.workflow
        jobs = {name: self._authors(name, job) for name, job in self.written.items()}
        jobs |= {"agent": self._agent(), "detection": self._detection(), "safe_outputs": self._safe_outputs()}
        jobs |= {name: self._output_job(name, job) for name, job in workflow.output_jobs.items()}
        used = str(jobs)
        has_gate = bool(workflow.on.steps or self.additions or self.awaited or "needs.pre_activation." in used)
        jobs = {"activation": self._activation(has_gate, used)} | jobs
        if has_gate:
            jobs = {"pre_activation": self._pre_activation()} | jobs
        jobs["conclusion"] = self._conclusion([name for name in jobs if "conclusion" not in self._with_ancestors(name)])
        return _in_order(jobs)

    def _with_ancestors(self, name: str) -> set[str]:
        found, waiting = set(), [name]
        while waiting:
            if (each := waiting.pop()) not in found:
                found.add(each)
                waiting += _needs(self.written.get(each) or self.workflow.output_jobs.get(each, {}))
        return found

    def _pre_activation(self) -> Json:
        workflow, condition = self.workflow, self.workflow.condition
        outputs, steps = _outputs("admit", "activated", "matched_command"), []
        written = [*workflow.on.steps, *self.additions.get("steps", [])]
        for step in self._reading_steps(written, written):
            step = step | {"if": all_of("steps.admit.outputs.activated == 'true'", step.get("if"))}
            if "id" in step:
                outputs[f"{step['id']}_result"] = f"${{{{ steps.{step['id']}.outcome }}}}"
                if f".{step['id']}_result" in (condition or ""):  # its failure is an answer
                    step = {**step, "continue-on-error": step.get("continue-on-error", True)}
            steps.append(step)
        return {
            "if": all_of(workflow.on.filter, None if _named(condition) else condition),
            "runs-on": workflow.runs_on_slim,
            "permissions": _union(_READ, workflow.on.permissions, workflow.on.step_permissions),
            "outputs": self.additions.get("outputs", {}) | outputs,
            "steps": [self._source(), _stage("admit", self._admission()), *steps],
        }

    def _activation(self, has_gate: bool, used: str) -> Json:
        workflow = self.workflow
        wanted = re.findall(r"needs\.activation\.outputs\.((?:matched|label|slash)_command|text|title|body)\b", used)
        needs = {"SANDBOXD_NEEDS": "${{ toJSON(needs) }}"} if workflow.needed_by_prompt and has_gate else {}
        return {
            "needs": sorted({"pre_activation", *self.awaited}) if has_gate else None,
            "if": all_of(_ADMITTED if has_gate else workflow.on.filter, workflow.condition),
            "runs-on": workflow.runs_on_slim,
            "environment": workflow.on.environment,
            "timeout-minutes": 15,
            "permissions": _union(_READ, workflow.on.permissions, workflow.on.signalling),
            "outputs": _outputs("activate", "activated", "seal", "signals", *sorted(set(wanted))),
            "steps": [
                self._source(),
                _stage("activate", self._admission() | needs),
                _upload("activation", "steps.activate.outputs.activated == 'true'"),
            ],
        }

    def _source(self) -> Json:
        return self._checkout({"path": SOURCE, "sparse-checkout": "\n".join(source_directories(self.workflow))})

    def _admission(self) -> Json:
        workflow = self.workflow
        variables = {"SANDBOXD_WORKFLOW": f"{SOURCE}/{workflow.path}", "SANDBOXD_DIGEST": workflow.digest}
        if (workflow.on.stop_after or "").startswith("+"):
            variables["SANDBOXD_COMPILED"] = self.compiled
        if re.search(r"\bvars\b", str(workflow.policy)):
            variables["SANDBOXD_VARS"] = "${{ toJSON(vars) }}"
        if "workflow_call" in workflow.on.events:  # its event is the caller's, which does not hold them
            variables["SANDBOXD_INPUTS"] = "${{ toJSON(inputs) }}"
        return variables | {"GITHUB_TOKEN": TOKEN} | workflow.on.secrets

    def _authors(self, name: str, written: Json) -> Json:
        """No job of the author's runs for an event that was not admitted."""
        gate, passed = ("pre_activation", _ADMITTED) if name in self.early else ("activation", ACTIVATED)
        job = self._own_job(written)
        return job | {"needs": sorted({gate, *_needs(job)}), "if": all_of(passed, job.get("if"))}

    def _own_job(self, written: Json) -> Json:
        job = authored.job(written, self.variables, self.workflow.runs_on)
        return job | {"steps": [*map(authored.at_base, job["steps"])]} if self.has_pulls and "steps" in job else job

    def _reading_steps(self, written: list[Json], of_the_job: list[Json]) -> list[Json]:
        """The author's, in a job of ours."""
        steps = authored.steps(written, self.variables, {"steps": of_the_job})
        steps = [authored.with_token_for_gh(step, self.variables) for step in steps]
        return [self._guarded(step) if authored.is_checkout(step) else step for step in steps]

    def _guarded(self, checkout: Json) -> Json:
        """The workspace has the scripts of steps and tools, so it never holds a pull request's code."""
        if authored.is_head_in_workspace(inputs := checkout.get("with") or {}):
            inputs = {key: value for key, value in inputs.items() if key not in ("ref", "repository")}
        checkout = checkout | {"with": inputs | {"persist-credentials": False}}
        return authored.at_base(checkout) if self.has_pulls else checkout

    def _checkout(self, inputs: Json) -> Json:
        return self._guarded({"uses": pin("actions/checkout"), "with": inputs})

    def _runtimes(self) -> list[Json]:
        return [authored.runtime(name, settings) for name, settings in self.workflow.runtimes.items()]

    def _agent(self) -> Json:
        workflow = self.workflow
        before = [
            name for name in self.written if not self._with_ancestors(name) & {*STAGE_JOBS[2:], *workflow.output_jobs}
        ]
        keys = workflow.engine.secrets | workflow.secrets.get("agent", {})
        written = [*workflow.pre_steps, *workflow.steps, *workflow.post_steps]
        steps = [
            *self._reading_steps(workflow.pre_steps, written),
            _download("activation"),
            *(self._checkout(checkout.inputs) for checkout in workflow.checkouts),
            *(_cache("restore", each) for each in workflow.memories if each.kind == "cache"),
            _stage("prepare", _SEALED | {"GITHUB_TOKEN": TOKEN}),
            *self._runtimes(),
            *self._reading_steps(workflow.steps, written),
            _stage("agent", _SEALED | {"GITHUB_TOKEN": TOKEN} | keys),
            _upload("agent", "always()"),
            *self._reading_steps(workflow.post_steps, written),
        ]
        minutes = workflow.timeout_minutes + 60 if isinstance(workflow.timeout_minutes, int) else 0
        return {
            "needs": ["activation", *sorted({*before, *_named([steps, workflow.agent_keys])} - {"activation"})],
            "if": ACTIVATED,
            "runs-on": workflow.runs_on,
            "timeout-minutes": minutes if minutes > _ACTIONS_MINUTES else None,
            "permissions": _union(_READ, workflow.permissions, workflow.engine.permissions),
            **workflow.agent_keys,
            "outputs": _outputs("agent", "seal", *["skipped"] * self.may_skip),
            "steps": steps,
        }

    def _detection(self) -> Json:
        workflow = self.workflow
        seals = _SEALED | {"SANDBOXD_AGENT": "${{ needs.agent.outputs.seal }}"}
        checks = ((workflow.policy.get("safe-outputs") or {}).get("checks") or {}).values()
        # A check's command needs the commit that a proposal follows, and the agent's toolchains.
        tools = [self._checkout({}), *self._runtimes()] if any(each.get("run") for each in checks) else []
        return {
            "needs": ["activation", "agent"],
            "if": "needs.agent.outputs.skipped != 'true'" if self.may_skip else None,
            "runs-on": workflow.runs_on,
            "timeout-minutes": None if checks else 30,  # each check has its own
            "permissions": _union(_READ, workflow.engine.permissions),
            "outputs": _outputs("detect", "passed", "verdict", "seal"),
            "steps": [
                _download("activation"),
                _download("agent"),
                *tools,
                # What earlier runs left has been examined, so only what differs from it is.
                *(_cache("restore", each) for each in workflow.memories if each.kind == "cache" and each.is_saved),
                _stage("detect", seals | {"GITHUB_TOKEN": TOKEN} | detector.secrets_of(workflow)),
            ],
        }

    def _safe_outputs(self) -> Json:
        workflow = self.workflow
        saved = [memory for memory in workflow.memories if memory.is_saved and self.staged is not True]
        pushing = {"contents": "write"} if any(memory.kind == "repo" for memory in saved) else {}
        variables = _SEALED | {
            "SANDBOXD_AGENT": "${{ needs.detection.outputs.seal }}",
            "SANDBOXD_VERDICT": "${{ needs.detection.outputs.verdict }}",
            "GITHUB_TOKEN": TOKEN,
        }
        variables |= workflow.secrets.get("apply", {})
        return {
            "needs": sorted({"activation", "detection", *_named([variables, workflow.apply_keys])}),
            "if": "needs.detection.outputs.passed == 'true'",
            "runs-on": workflow.runs_on_slim,
            "timeout-minutes": 45,
            "permissions": _union(workflow.writing, pushing),
            **workflow.apply_keys,
            "outputs": _outputs("apply", "types") if workflow.output_jobs else None,
            "steps": [
                _download("activation"),
                _download("agent"),
                *workflow.apply_steps,
                _stage("apply", variables),
                *(_cache("save", memory) for memory in saved if memory.kind == "cache"),
                *([_upload("items")] if workflow.output_jobs else []),
            ],
        }

    def _output_job(self, name: str, written: Json) -> Json:
        job = self._own_job(written)
        if "uses" in job or any(isinstance(step.get("env"), str) for step in job["steps"]):
            fix = "give it `steps`, and write each one's `env` as a mapping"
            raise Fault(f"{name}:", f"the agent's calls cannot be handed to the job {name}; {fix}")
        items = {"GH_AW_AGENT_OUTPUT": f"{TEMPORARY}/sandboxd/items/agent_output.json"}
        if self.staged:
            items["GH_AW_SAFE_OUTPUTS_STAGED"] = "true" if self.staged is True else self.staged
        steps = [step | {"env": items | (step.get("env") or {})} for step in job["steps"]]
        # Searched as text: after a skipped job the output is empty, which would be an error to fromJSON.
        is_called = f"contains(needs.safe_outputs.outputs.types, '{json.dumps(name.replace('-', '_'))}')"
        return job | {
            "needs": sorted({"safe_outputs", *_needs(job)}),
            "if": all_of(is_called, job.get("if")),
            "steps": [_download("items"), *steps],
        }

    def _conclusion(self, needs: list[str]) -> Json:
        on, needs = self.workflow.on, [name for name in needs if name != "pre_activation"]
        # A reaction and a label are not touched again.
        places = {*on.status_comment, *(["issues"] if on.locks_on else [])}
        writing = {place: level for place, level in on.signalling.items() if place in places}
        variables = _SEALED | {
            # Not toJSON(needs): with the jobs' outputs, it can be more than the kernel lets a variable hold.
            "SANDBOXD_NEEDS": json.dumps({name: {"result": f"${{{{ needs.{name}.result }}}}"} for name in needs}),
            "SANDBOXD_SIGNALS": "${{ needs.activation.outputs.signals }}",
            "GITHUB_TOKEN": TOKEN,
        }
        return {
            "needs": needs,
            "if": f"always() && {ACTIVATED}",
            "runs-on": self.workflow.runs_on_slim,
            "timeout-minutes": 15,
            "permissions": writing,
            "steps": [
                _download("activation") | {"continue-on-error": True},  # unlocking needs no artifact
                _stage("conclude", variables | (on.secrets if writing else {})),
            ],
        }


def _concurrency(workflow: Workflow) -> Json:
    events = workflow.on.events
    subjects = [subject for starts, subject in _SUBJECTS.items() if any(name.startswith(starts) for name in events)]
    if "item_number" in ((events.get("workflow_dispatch") or {}).get("inputs") or {}):
        subjects.append("inputs.item_number")
    group = f"sandboxd-{workflow.id}" + (f"-${{{{ {' || '.join(subjects)} }}}}" if subjects else "")
    if any("labeled" in event.get("types", ()) for event in events.values() if isinstance(event, dict)):
        group += "-${{ github.event.label.id }}"
    return {"group": group}


def _in_order(jobs: Json) -> Json:
    for name, job in jobs.items():
        for missing in sorted(set(job.get("needs") or ()) - set(jobs)):
            raise Fault(missing, f"the job {name} needs {missing}, and no job has that name; add it under `jobs`")
        ids = [step["id"] for step in job.get("steps", ()) if "id" in step]
        for twice in (each for each in ids if ids.count(each) > 1):
            raise Fault(f"id: {twice}", f"the job {name} already has a step with the id {twice}; choose another")
    try:
        order = list(TopologicalSorter({name: job.get("needs") or () for name, job in jobs.items()}).static_order())
    except CycleError as error:
        circle = error.args[1][::-1]
        fix = "a job that the prompt or `if` names runs before `activation`, and the author's others after it"
        own = next((f"{name}:" for name in circle if name not in STAGE_JOBS), f"needs.{circle[0]}")
        raise Fault(own, f"these jobs wait for each other: {' needs '.join(circle)}; {fix}") from None
    first = ("name", "needs", "if")
    ordered = {name: dict.fromkeys(first) | jobs[name] for name in order}
    return {name: {key: value for key, value in job.items() if value is not None} for name, job in ordered.items()}


def _named(node: object) -> set[str]:
    """The jobs whose results or outputs it reads."""
    return set(re.findall(r"(?<![\w.])needs\.([\w-]+)\.(?:outputs|result)\b", str(node).replace("\\n", " ")))


def _needs(job: Json) -> list[str]:
    listed = job.get("needs") or []
    return sorted({*([listed] if isinstance(listed, str) else listed), *_named(job)})


def _union(*grants: dict[str, str]) -> dict[str, str]:
    """`write` sorts after `read`, so it wins."""
    return dict(sorted((scope, level) for grant in grants for scope, level in grant.items() if level != "none"))


def _outputs(step: str, *names: str) -> Json:
    return {name: f"${{{{ steps.{step}.outputs.{name} }}}}" for name in names}


def _stage(name: str, variables: Json) -> Json:
    return {"id": name, "run": f"sandboxd stage {name}", "env": variables}


def _download(name: str) -> Json:
    return {"uses": pin("actions/download-artifact"), "with": {"name": name, "path": f"{TEMPORARY}/sandboxd/{name}"}}


def _upload(name: str, condition: str | None = None) -> Json:
    """A seal covers hidden files too, and a job that is run again replaces its artifact."""
    inputs = {"name": name, "path": f"{TEMPORARY}/sandboxd/{name}", "include-hidden-files": True, "overwrite": True}
    return ({"if": condition} if condition else {}) | {"uses": pin("actions/upload-artifact"), "with": inputs}


def _cache(verb: str, memory: Memory) -> Json:
    """A cache cannot be replaced, so each run saves its own and restores the newest."""
    key = memory.key + "${{ github.run_id }}-${{ github.run_attempt }}"
    inputs = {"path": f"{TEMPORARY}/gh-aw/{memory.directory}", "key": key}
    if verb == "restore":
        return {"uses": pin("actions/cache/restore"), "with": inputs | {"restore-keys": memory.key}}
    saving = f"${{{{ !cancelled() && steps.apply.outputs.{memory.name} == 'true' }}}}"
    return {"if": saving, "uses": pin("actions/cache/save"), "with": inputs}
