"""The key `safe-outputs`: what a policy has of it, and what belongs to the jobs that write."""

from dataclasses import dataclass, field
from typing import Any

from sandboxd.outputs.declaration import OutputType
from sandboxd.outputs.settings import KEY, MESSAGES
from sandboxd.outputs.types import SYSTEM, TYPES
from sandboxd.policy.model import Invalid, Location
from sandboxd.workflows import jobs, reach
from sandboxd.workflows.basics import Json, Warn, listed
from sandboxd.workflows.keys import check_known, drop, mapping, result_of
from sandboxd.workflows.source import texts
from sandboxd.workflows.tools import reference
from sandboxd.workflows.variables import Variables, is_jobs_token

_MOST = 10_000  # of a type's `max`
_DEFAULT_TOKEN = "GH_AW_GITHUB_TOKEN"
_KINDS = {kind.key: kind for kind in TYPES.values()}
_OF_A_TOOL = ("description", "inputs", "output", "max")
OF_THE_JOB = ("runs-on", "environment", "env", "timeout-minutes")
_NO_ISSUE = "a failure is reported by the run itself, and opens no issue"
_ONE_FOOTER = "only `messages.footer` is added to a text"
IGNORED = {
    **dict.fromkeys(
        ("report-failure-as-issue", "report-failed-jobs", "failure-issue-repo", "group-reports"), _NO_ISSUE
    ),
    "activation-comments": "`on.status-comment` decides whether a run comments on its progress",
    "body-footer": _ONE_FOOTER,
    "require-agent-success": "nothing is ever written for an agent that failed",
    "urls": "links are kept only to the hosts in allowed-domains",
    "id-token": "the job that writes runs no step of yours",
}
_REFUSED = {
    **dict.fromkeys(
        ("steps", "actions", "scripts"), "only sandboxd runs in the job that writes; use safe-outputs.jobs"
    ),
    "steer": "no comment reaches an agent that is running; remove this",
    "data": "no structured data is added to a text; remove this, or pass the data to a job under safe-outputs.jobs",
    "token-broker": "no token is brokered; name a secret as `github-token`",
}
_REFUSED |= dict.fromkeys(
    """
    assign-milestone autofix-code-scanning-alert call-workflow create-agent-session create-agent-task create-check-run
    create-project create-project-status-update dismiss-pull-request-review dispatch-repository replace-label
    set-issue-field unassign-from-user update-discussion update-project
    upload-artifact upload-code-coverage set-issue-status create-security-advisory add-security-advisory-comment
    request-continuation
    """.split(),
    "sandboxd does not make this kind of write; remove it, or make the write in a job under safe-outputs.jobs",
)
OTHER_NAMES = {
    "report-missing-tool": "missing-tool",
    "report-missing-data": "missing-data",
    "upload-assets": "upload-asset",
}
WIDER = ("state-reason", "max", "target-repo", "footer", "expires", "deduplicate-by-title", "hide-older-comments")
_OWN_COMMITS = "commits are always rebuilt from what was vetted"
_OPTIONS_IGNORED = {
    "github-token-for-extra-empty-commit": "a person starts CI on an agent's code",
    **dict.fromkeys(("patch-format", "signed-commits", "commit-title-suffix"), _OWN_COMMITS),
    "fallback-as-pull-request": "a push that is refused opens no pull request",
    "check-branch-protection": "GitHub itself refuses a push to a protected branch",
    "close-older-key": "older items are found by the workflow's name",
    "issue-intent": "no reason is attached to a change",
    "auto-close-issue": "no closing keyword is added",
    "allows-comment-ids": "no comment is edited",
    "stacked": "a pull request's base is chosen by base-branch and allowed-base-branches",
    "allowed-fields": "an issue's custom fields cannot be set",
    "normalize-closing-keywords": "closing keywords are defused; see max-bot-mentions",
    "body-footer": _ONE_FOOTER,
    "min-body-length": "a short text is not refused",
    "fallback-labels": "an issue that stands in for a pull request gets no labels of its own",
    "ignore-missing-branch-failure": "a push to a branch that is gone is reported as failed",
    "base-branch": "commits are counted from the pull request's head",
    "sync-stack": "nothing is merged into a pull request",
    "samples": "they are for gh-aw's own tests",
}
_OPTIONS_REFUSED = {
    "recreate-ref": "no branch is ever overwritten; remove this",
    "update-branch": "nothing is merged into a pull request; remove this",
    "allow-empty": "a pull request needs a commit; remove this",
    "allow-workflows": "no token is given the workflows permission; remove this",
    "close-older-pull-requests": "older pull requests stay open; remove this, or use `expires`",
    "create-if-missing": "no label is made beforehand; remove this, and add the labels to the repository",
    "unassign-first": "nobody is unassigned; remove this",
    "item-schema": "an item has only its type's own fields; remove this",
    **dict.fromkeys(
        ("model", "custom-agent", "custom-instructions", "pull-request-repo", "allowed-pull-request-repos"),
        "the agent is assigned with the repository's own settings; remove this",
    ),
    **dict.fromkeys(("head-repo", "head-github-token"), "a branch is pushed to the target repository; remove this"),
}
_DETECTION_IGNORED = {
    "continue-on-error": "a threat, or a detector that fails, always blocks every write",
    "report-as-issue": "a run that is blocked writes nothing",
    "runs-on": "the detector runs where the agent does",
    **dict.fromkeys(("retries", "engine-timeout"), "the detector has its own limits"),
}
_MENTIONS_IGNORED = dict.fromkeys(("allow-team-members", "allowed-collaborators"), "only `allowed` names others")
# gh-aw's older names, for a type that has only the newer.
_RENAMED = {"title-prefix": "required-title-prefix", "labels": "required-labels", "discussion": "discussions"}
# Lists that gh-aw keeps apart, and that are one here.
_JOINED = {
    "reviewers": ("team-reviewers",),
    "allowed-reviewers": ("reviewers", "team-reviewers", "allowed-team-reviewers"),
}
_USUAL_OPTIONS = {"allow-body": True, "operation": "replace"}


@dataclass
class Writes:
    section: Json | None = None  # for the policy
    jobs: dict[str, Json] = field(default_factory=dict)
    apply_keys: Json = field(default_factory=dict)


def read(keys: Json, workflow_id: str, variables: Variables, warn: Warn) -> Writes:
    if KEY not in keys:
        return Writes()
    at, section = (KEY,), mapping(keys, KEY)
    for other in section.keys() & OTHER_NAMES.keys():
        section.setdefault(OTHER_NAMES[other], section.pop(other))
    if section.get("urls") == "allowed-only":
        del section["urls"]
    awaited = listed(section.pop("needs", None))
    # A type is on by being there.
    section |= {key: True for key in section.keys() & _REFUSED.keys() if section[key] in (None, {})}
    drop(section, at, warn, IGNORED, _REFUSED)
    apply_keys = {key: value for key in OF_THE_JOB if (value := section.pop(key, None))}
    if group := section.pop("concurrency-group", None):
        apply_keys["concurrency"] = {"group": group}
    if keys.get("github-token"):
        section.setdefault("github-token", keys["github-token"])
    if _DEFAULT_TOKEN in mapping(keys, "env") | mapping(apply_keys, "env", at):
        # `apply` would take this for its token unasked, so it is judged as one.
        section.setdefault("github-token", f"${{{{ env.{_DEFAULT_TOKEN} }}}}")
    _general(section, warn)
    made = Writes(section, _jobs(section, mapping(apply_keys, "env", at)), apply_keys)
    if awaited:  # a job waits for each job that its settings name, and is skipped unless they all succeed
        results = " ".join(f"${{{{ {result_of(name, keys, (KEY, 'needs'))} }}}}" for name in awaited)
        apply_keys["env"] = mapping(apply_keys, "env", at) | {"SANDBOXD_AWAITED": results}
    asked = [key for key, value in section.items() if key in _KINDS and value is not False]
    if not made.jobs and all(_KINDS[key].name in SYSTEM for key in asked) and "create-issue" not in section:
        warn(at, "with no type named, create-issue is on, as in gh-aw; write `create-issue: false` for no writes")
        section["create-issue"] = {"title-prefix": f"[{workflow_id}] ", "labels": [workflow_id[:50]]}
    for key in asked:
        options = section[key] = _options(key, section[key], warn)
        own = options if isinstance(options, dict) else {}
        _check_token(key, own, section, "environment" in apply_keys, warn)
        if "github-token" in own:
            own["github-token"] = reference(own["github-token"], (KEY, key, "github-token"), variables)
    if section.get("github-token") is not None:
        section["github-token"] = reference(section["github-token"], (KEY, "github-token"), variables)
    return made


def _general(section: Json, warn: Warn) -> None:
    for key, ignored in (("threat-detection", _DETECTION_IGNORED), ("mentions", _MENTIONS_IGNORED)):
        if isinstance(section.get(key), dict):
            section[key] = dict(section[key])
            drop(section[key], (KEY, key), warn, ignored, {})
    if messages := mapping(section, "messages", (KEY,)):
        unused = dict.fromkeys(messages.keys() - MESSAGES, f"the only messages are {', '.join(MESSAGES)}")
        drop(messages, (KEY, "messages"), warn, unused, {})
        section["messages"] = messages
    for at, text in texts(section.get("checks"), (KEY, "checks")):
        if "${{" in text:
            raise Invalid(at, "a check is the same for every run, so it takes no expression; write the value")
    if isinstance(checks := section.get("checks"), dict):
        section["checks"] = {name: _with_rules(each, (KEY, "checks", name), warn) for name, each in checks.items()}
    section |= _with_rules(section, (KEY,), warn)


def _with_rules(keys: Any, at: Location, warn: Warn) -> Any:
    """With its `allowed-domains` in the firewall's spelling."""
    domains = isinstance(keys, dict) and listed(keys.get("allowed-domains"))
    return keys | {"allowed-domains": reach.rules(domains, (*at, "allowed-domains"), warn)} if domains else keys


def _jobs(section: Json, env: Json) -> dict[str, Json]:
    """Takes out of each what only Actions needs, since that may name secrets."""
    made, given = {}, mapping(section, "jobs", (KEY,))
    for name in given:
        at, job = (KEY, "jobs", name), mapping(given, name, (KEY, "jobs"))
        given[name] = {key: job.pop(key) for key in _OF_A_TOOL if key in job}
        if "runner" in job:
            job.setdefault("runs-on", job.pop("runner"))
        job |= {"env": env | mapping(job, "env", at)} if env else {}
        made[name] = jobs.checked(name, job, at)
    section |= {"jobs": given} if given else {}
    return made


def respelled_options(kind: OutputType) -> list[str]:
    """The keys that a workflow may give this type, and a policy may not."""
    renamed = [old for old, new in _RENAMED.items() if new in kind.options]
    renamed += [other for key, others in _JOINED.items() if key in kind.options for other in others]
    ignored = [*_OPTIONS_IGNORED, *_USUAL_OPTIONS] if kind.permissions else []
    return [key for key in (*renamed, *ignored) if key not in kind.options]


def _options(key: str, given: object, warn: Warn) -> object:
    if not isinstance(given, dict):
        return given
    at: Location = (KEY, key)
    options, known = dict(given), _KINDS[key].options
    _check_harmless(key, options)
    drop(
        options, at, warn, {name: why for name, why in _OPTIONS_IGNORED.items() if name not in known}, _OPTIONS_REFUSED
    )
    for old, new in _RENAMED.items():
        if old in options and old not in known and new in known and new not in options:
            options[new] = options.pop(old)
    for name in _JOINED.keys() & known.keys():
        for other in (each for each in _JOINED[name] if each in options):
            more = listed(options.pop(other))
            if "team" in other:  # a team's organisation is the repository's own
                more = ["team/" * (name == "reviewers") + str(team).rpartition("/")[2] for team in more]
            options[name] = [*listed(options.get(name)), *more]
    check_known(options, at, *known)  # also those whose value only a run can work out
    if isinstance(reasons := options.get("state-reason"), list) and reasons:
        options["state-reason"] = reasons[0]
        warn((*at, "state-reason"), "the first is the default, and the agent may give any reason")
    if type(distance := options.get("deduplicate-by-title")) is int:
        options["deduplicate-by-title"] = True
        if distance:
            warn((*at, "deduplicate-by-title"), "only the same title counts as a duplicate")
    if isinstance(hiding := options.get("hide-older-comments"), dict):
        options["hide-older-comments"] = hiding.get("enabled", True)
        if hiding.get("match"):
            warn((*at, "hide-older-comments"), "only this workflow's own comments are hidden")
    if options.get("max") == -1:
        options["max"] = _MOST
    if options.get("target-repo") == "*":
        del options["target-repo"]
        options.setdefault("allowed-repos", ["*/*"])
    if options.get("footer") in ("always", "if-body", "none"):
        options["footer"] = options["footer"] != "none"
    if options.get("expires") == 0:
        options["expires"] = False
    return options


def _check_harmless(key: str, options: Json) -> None:
    """Of the options that change results only with some values. Takes out those that change nothing."""
    for name, usual in _USUAL_OPTIONS.items():
        if options.pop(name, usual) not in (usual, None):
            raise Invalid(
                (KEY, key, name), f"only `{str(usual).lower()}` works; remove this, and tell the agent instead"
            )
    if "${{" in str(options.get("close-older-key")):
        fix = "remove it, or give each key a workflow of its own"
        raise Invalid((KEY, key, "close-older-key"), f"this workflow's items under other keys would be closed; {fix}")
    if key == "assign-to-agent" and options.get("base-branch"):
        raise Invalid((KEY, key, "base-branch"), _OPTIONS_REFUSED["model"])


def _check_token(key: str, options: Json, section: Json, is_approved: bool, warn: Warn) -> None:
    """What the job's own token writes starts no workflow. Any other's push would run CI on the agent's code."""
    at: Location = (KEY, key, "github-token") if "github-token" in options else (KEY, "github-token")
    token = options.get("github-token", section.get("github-token"))
    is_own = token is None or is_jobs_token(str(token))
    is_staged = True in (options.get("staged"), section.get("staged"))
    if _KINDS[key].carries == "commits" and not (is_own or is_approved or is_staged):
        fix = "add `environment: NAME` to safe-outputs, with required reviewers, or remove the token"
        raise Invalid(at, f"with this token, {key} would start CI on the agent's code unapproved; {fix}")
    if key == "assign-to-agent" and is_own:
        warn((KEY, key), "GitHub does not let a job's own token assign an agent; give this type a github-token")
