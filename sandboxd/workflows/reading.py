"""A workflow's file, read with its imports into one checked Workflow."""

import hashlib
import json
import os
import re
from functools import partial
from pathlib import Path

from msgspec.structs import astuple, replace

from sandboxd.errors import Refusal
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows import apps, jobs, keys, merging, permissions, policy, prompt, rate_limit, triggers, writes
from sandboxd.workflows.agent import settings as engine_settings
from sandboxd.workflows.authored import ACTIVATED, all_of, bare
from sandboxd.workflows.basics import SHARED, Json, Passage, Warn, listed
from sandboxd.workflows.choice import AS_WRITTEN, Choice
from sandboxd.workflows.imports import Imports
from sandboxd.workflows.memory import settings as memory_settings
from sandboxd.workflows.model import Skipped, Workflow
from sandboxd.workflows.remote import CACHE
from sandboxd.workflows.source import Source, load, place
from sandboxd.workflows.variables import Variables, paths_in

__all__ = ["Skipped", "read", "root_of"]

_PROPOSALS = f"{SHARED}/safeoutputs/outputs.jsonl"
_PROPOSALS_OUTPUT = re.compile(r"\$\{\{ *(steps\.set-runtime-paths\.outputs|env)\.GH_AW_SAFE_OUTPUTS *\}\}")
# All their runs share one group, in which Actions keeps only the newest that waits.
_WITH_NO_SUBJECT = {"schedule", "workflow_dispatch", "repository_dispatch", "workflow_call"}


def root_of(file: Path) -> Path:
    return next((each for each in file.parents if (each / ".git").exists() or (each / ".github").is_dir()), file.parent)


def read(path: str, may_fetch: bool = True, choice: Choice = AS_WRITTEN) -> Workflow | Skipped:
    """With `may_fetch`, an import from another repository is downloaded if no copy is kept. Raises Refusal."""
    file = Path(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    main = load(file, root := root_of(file), path)
    if not merging.is_workflow(main.keys):
        return _skipped(main)
    if not re.fullmatch(r"[\w .+-]{1,200}", file.stem):
        raise Refusal(f"{path}:1: a workflow's name is letters, digits, spaces and . + - _; rename the file")
    imports, warnings = Imports(main, root, may_fetch), []

    def warn_in(source: Source, location: Location, problem: str) -> None:
        warnings.append(f"{source.place(location)}: warning: {Invalid(location, problem)}")

    def warn(location: Location, problem: str) -> None:
        warnings.append(f"{place(sources, merged, location)}: warning: {Invalid(location, problem)}")

    for source in (sources := [main, *imports.direct]):
        try:
            keys.check(source, partial(warn_in, source))
        except Invalid as error:
            raise source.refusal(error.location, error.problem) from None
    merged = choice.keys(merging.merge(main, imports.direct, imports.sources, warn_in))
    if not imports.prompt:
        raise Refusal(
            f"{path}:{main.body[0].line - 1}: there is no prompt; say below this line what the agent is to do"
        )
    try:
        workflow = _workflow(file.stem, main, merged, imports, warn)
    except Invalid as error:
        raise Refusal(f"{place(sources, merged, error.location)}: {error}") from None
    workflow.prompt.extend(choice.passages(main.path))
    workflow.warnings.extend(dict.fromkeys(warnings))
    return workflow


def _skipped(source: Source) -> Skipped:
    if target := source.keys.get("redirect"):
        return Skipped(f"it is a redirect stub; the workflow has moved to {str(target)[:300]}")
    for key in source.keys:
        if key.lower() in ("on", "true", "trigger", "triggers") and key != "on":  # YAML 1.1's tools rewrite it as true
            raise source.refusal((key,), "the key for a workflow's triggers is `on`; rename it")
    return Skipped("it has no trigger under `on`, so it is a fragment for others to import")


def _workflow(workflow_id: str, main: Source, given: Json, imports: Imports, warn: Warn) -> Workflow:
    """Raises Invalid."""
    name = str(given.get("name") or _heading(main.body[0]) or workflow_id)
    needed = prompt.check(imports.prompt)
    copies = [each.path for each in imports.sources if each.path.startswith(CACHE)]
    digest = hashlib.sha256(json.dumps([workflow_id, name, given, needed, copies]).encode()).hexdigest()

    given, reader, writer = astuple(apps.take(given))
    on = triggers.read(given["on"], workflow_id, warn)
    awaited = listed(given["on"].get("needs")) if isinstance(given["on"], dict) else []
    if limit := rate_limit.read(given.get(rate_limit.KEY)):
        on = replace(on, rate_limit=limit, permissions=on.permissions | {"actions": "read"})
    _check_branches(given, warn)
    _warn_of_switches(given, warn)
    jobs.steps(on.steps, ("on", "steps"), warn)
    granted = permissions.read(given.get("permissions"), warn)
    engine = engine_settings.read(given, warn)
    memories = memory_settings.read(given.get("tools") or {}, workflow_id, warn, given.get("strict", True))
    if any(each.kind == "cache" and each.is_saved for each in memories):
        jobs.warn_of_unsaved_cache(on.events, warn)
    env = {key: "" if value is None else value for key, value in keys.mapping(given, "env").items()}
    for_tools, for_writes = Variables([*env, *engine.secrets]), Variables(env)
    settings = policy.make(given, engine, for_tools, warn)
    outputs = writes.read(given, workflow_id, for_writes, warn)
    if outputs.section is not None:
        settings["safe-outputs"] = outputs.section
    elif any(memory.is_saved for memory in memories):
        settings["transcripts"] = True  # for the detector
    needs = policy.check(settings)
    written, agents = jobs.authors(given)
    if not on.environment:  # whose approval `activation` waits for
        written |= {job: _brought_forward(written[job]) for job in written.keys() & needs.jobs}
    steps = {
        key: jobs.steps(given.get(key), (key,), warn) for key in ("pre-steps", "steps", "pre-agent-steps", "post-steps")
    }
    conditions = [_condition(given.get("if"), ("if",)), _condition(agents.pop("if", None), ("jobs", "agent", "if"))]
    conditions += [f"{keys.result_of(job, given, ('on', 'needs'))} == 'success'" for job in awaited]
    if late := [each for each in conditions if each and _waits_for_activation(each, written)]:
        conditions = [each for each in conditions if each not in late]
        agents["if"] = all_of(ACTIVATED, *late)
    runs_on = _runner(given, "runs-on") or "self-hosted"
    concurrency = _concurrency(given, workflow_id, on.events, warn)
    return Workflow(
        id=workflow_id,
        path=main.path,
        digest=digest,
        name=name,
        description=(given.get("description") or "").strip(),
        tracker_id=given.get("tracker-id"),
        on=on,
        condition=all_of(*conditions),
        permissions={"contents": "read"} | granted | engine.permissions,
        writing=needs.writing,
        runs_on=runs_on,
        runs_on_slim=_runner(given, "runs-on-slim") or runs_on,
        timeout_minutes=policy.timeout_minutes(given),
        takes_lease=given.get("lease") is not False,
        engine=replace(engine, secrets=needs.keys | engine.secrets),
        memories=memories,
        policy=settings,
        secrets={"agent": for_tools.named, "apply": for_writes.named},
        checkouts=jobs.checkouts(given.get("checkout"), warn, on.events),
        runtimes=jobs.runtimes(given, warn),
        pre_steps=[*agents.pop("steps", ()), *steps["pre-steps"]],
        steps=[
            *jobs.caches(given.get("cache"), warn),
            *steps["steps"],
            *steps["pre-agent-steps"],
            *apps.steps(reader, granted),
        ],
        post_steps=[*map(_with_proposals, steps["post-steps"])],
        jobs=written,
        output_jobs=outputs.jobs,
        top_keys=_present({"run-name": given.get("run-name"), "concurrency": concurrency, "env": env}),
        agent_keys=_present({key: given.get(key) for key in ("environment", "services")} | agents),
        apply_keys=outputs.apply_keys,
        apply_steps=apps.steps(writer, needs.writing),
        prompt=imports.prompt,
        needed_by_prompt=sorted({*needed, *needs.jobs}),
    )


def _heading(body: Passage) -> str | None:
    """One with an expression would differ from run to run."""
    found = re.search(r"(?m)^# +(.+)", body.text.partition("```")[0])
    return found[1][:200] if found and "{{" not in found[1] else None


def _check_branches(given: Json, warn: Warn) -> None:
    on, at, problem = given["on"], ("on", "workflow_run"), "a run on any branch would start this; add `branches`"
    if isinstance(on, dict) and at[1] in on and not {"branches", "branches-ignore"} & {*(on[at[1]] or ())}:
        if given.get("strict", True):
            raise Invalid(at, f"{problem}, or set `strict: false`")
        warn(at, problem)


def _warn_of_switches(given: Json, warn: Warn) -> None:
    if given.get("check-for-updates") is False:
        warn(("check-for-updates",), "ignored, since nothing checks for updates")
    for feature, value in keys.mapping(given, "features").items():
        if value and feature not in ("copilot-requests", "cli-proxy"):
            warn(("features", feature), "ignored, since it is one of gh-aw's own switches")


def _condition(given: object, at: Location) -> str | None:
    if given is None or not (condition := bare(given)):
        return None
    paths_in(f"${{{{ {condition} }}}}", at)
    return condition


def _brought_forward(job: Json) -> Json:
    """gh-aw works settings out after `activation`, and we in it. So their job runs first, if it can."""
    others = [name for name in listed(job.get("needs")) if name != "activation"]
    made = job | {"needs": others}
    return job if re.search(r"\bactivation\b", str(made)) else made


def _waits_for_activation(condition: str, written: dict[str, Json]) -> bool:
    """Then it can hold back only the agent."""
    named = re.findall(r"\bneeds\.([\w-]+)\.", condition)
    for name in named:  # what each needs is added as it is found
        named += {*listed(written.get(name, {}).get("needs"))} - {*named}
    return "activation" in named


def _runner(given: Json, key: str) -> object:
    runner = given.get(key)
    labels = listed(runner.get("labels") if isinstance(runner, dict) else runner)
    if any(re.match("(?i)(macos|windows)(-|$)", str(label)) for label in labels):
        raise Invalid((key,), "sandboxd runs only on Linux; name a Linux runner that has it")
    return runner


def _with_proposals(step: Json) -> Json:
    """gh-aw names the file of the agent's proposals in a variable, and in an output of a step that we do not have."""
    made: Json = json.loads(_PROPOSALS_OUTPUT.sub(_PROPOSALS, json.dumps(step)))
    if "GH_AW_SAFE_OUTPUTS" in str(made.get("run")) and isinstance(own := made.get("env", {}), dict):
        made["env"] = {"GH_AW_SAFE_OUTPUTS": _PROPOSALS} | own
    return made


def _concurrency(given: Json, workflow_id: str, events: Json, warn: Warn) -> object:
    if not isinstance(given.get("concurrency"), dict):
        return given.get("concurrency")
    at, section = ("concurrency",), keys.mapping(given, "concurrency")
    if "job-discriminator" in section and "group" not in section and events.keys() <= _WITH_NO_SUBJECT:
        section["group"] = f"sandboxd-{workflow_id}-{section.pop('job-discriminator')}"
    keys.drop(section, at, warn, {"job-discriminator": "no job has a group of its own; put it in `group`"}, {})
    keys.check_known(section, at, "group", "cancel-in-progress", "queue")
    if section and not section.get("group"):
        raise Invalid(at, "this needs a `group`")
    return section


def _present(section: Json) -> Json:
    return {key: value for key, value in section.items() if value}
