"""Reading a workflow: its frontmatter, its imports, and the policy that it stands for."""

import base64
import json
import re
import subprocess
from copy import deepcopy
from pathlib import Path
from urllib.parse import parse_qs

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.internet import Reply
from lab.places import CHECKOUT, SANDBOXD
from sandboxd.errors import Refusal
from sandboxd.policy.canaries import Canaries
from sandboxd.policy.environment import select
from sandboxd.policy.file import read_policy
from sandboxd.policy.model import NO_CAP, Policy, convert
from sandboxd.policy.toolbox import Toolbox
from sandboxd.workflows import admission, advice, expressions, keys, lock, prompt, reading, source
from sandboxd.workflows.model import Skipped, Workflow
from sandboxd.workflows.occasion import Occasion

CORPUS = CHECKOUT.parent / "shared/corpus/agentics/workflows"
SCHEMA = CHECKOUT / "docs/workflow.schema.json"
COMMIT = "a" * 40

WIDE = """\
on: {issues: {types: [opened]}}
name: Café
if: github.actor != 'nobody'
strict: false
permissions: {issues: read, id-token: write}
engine: {id: claude, max-turns: 7}
models: {allowed: [claude-*]}
max-ai-credits: 1.5K
max-daily-ai-credits: -1
timeout-minutes: ${{ inputs.minutes || 9 }}
user-rate-limit: {max-runs-per-window: 2}
env: {LEVEL: 3.10, DEPLOY_KEY: "${{ secrets.DEPLOY_KEY }}"}
network:
  allowed: [python, "https://docs.example.com", "*.cdn.example.com"]
  blocked: [ads.example.com]
  firewall: {ssl-bump: true, allow-urls: ["https://code.example.com/acme/*"]}
sandbox: {agent: {id: awf, memory: 2G, mounts: ["/opt/data:/data:ro"]}}
services:
  db: {image: postgres, ports: ["15432:5432"]}
tools:
  github: {toolsets: [issues], github-token: "${{ secrets.READER || secrets.GITHUB_TOKEN }}"}
  cache-memory:
mcp-servers:
  tracker:
    command: npx
    args: [tracker, "${{ github.workspace }}"]
    env: {TOKEN: "${{ secrets.TRACKER_TOKEN }}", SITE: "${{ secrets.LANG }}"}
mcp-scripts:
  notes:
    description: Notes
    inputs: {tag: {type: string}}
    run: |
      git log "$INPUT_TAG"
safe-outputs:
  environment: review
  github-token: ${{ secrets.GH_AW_GITHUB_TOKEN }}
  add-comment: {max: "${{ needs.count.outputs.n }}", issues: false}
  push-to-pull-request-branch: {title-prefix: "[bot] ", max: -1, staged: true}
  jobs:
    tell:
      inputs: {text: {required: true}}
      steps: [{run: ./tell, env: {HOOK: "${{ secrets.HOOK }}"}}]
checkout: [{fetch-depth: 0, fetch: ["*"]}, {repository: acme/lib, path: lib}]
runtimes: {python: {version: 3.10}}
concurrency: {group: one}
steps: [{run: make}]
jobs:
  count: {steps: [{run: echo}]}
"""


class Repository:
    def __init__(self, root):
        self.root, self.workflows = root, root / ".github/workflows"
        self.workflows.mkdir(parents=True)

    def write(self, name, frontmatter="", body="Do it.\n"):
        (path := self.workflows / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"---\n{frontmatter.rstrip()}\n---\n{body}")
        return str(path)

    def read(self, frontmatter="", body="Do it.\n", **options):
        on = "" if re.search("(?m)^on:", frontmatter) else "on: workflow_dispatch\n"
        return reading.read(self.write("main.md", on + frontmatter, body), **options)

    def refusal(self, *arguments, **options):
        with pytest.raises(Refusal) as caught:
            self.read(*arguments, **options)
        return str(caught.value).replace(f"{self.workflows}/", "").replace(".github/workflows/", "")

    def run_of(self, workflow, **environment):
        """The policy as `sandboxd run` reads it."""
        made, _ = prompt.prepare(workflow, self.root, environment, {})
        (path := self.root / "policy.json").write_text(json.dumps(made))
        return convert(read_policy(str(path)), Policy)


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Repository(tmp_path)


def text_of(workflow):
    return " ".join(" ".join(passage.text for passage in workflow.prompt).split())


def test_the_least_workflow_has_the_formats_defaults(repo):
    workflow = repo.read(body="# Tidy up\nDo it.")

    assert (workflow.name, workflow.path, workflow.warnings) == ("Tidy up", ".github/workflows/main.md", [])
    assert (workflow.permissions, workflow.writing, workflow.runs_on) == ({"contents": "read"}, {}, "self-hosted")
    assert workflow.policy == {
        "llm": ["copilot"],
        "max-ai-credits": 1000,
        "max-daily-ai-credits": 5000,
        "max-turns": 500,
        "timeout": "20m",
        "network": {"allowed": ["defaults", "github.com", "raw.githubusercontent.com"]},
        "tools": {"github": {}},
    }
    assert repo.read("network: {}").policy["network"] == {"allowed": []}
    assert "defaults" not in repo.read("network: {allowed: [node]}").policy["network"]["allowed"]
    assert "tools" not in repo.read("tools: {github: false}").policy


def test_no_limit_on_credits_is_not_left_to_the_runs_default(repo):
    assert repo.read("max-ai-credits: -1").policy["max-ai-credits"] == NO_CAP


def test_a_wide_workflow_becomes_a_policy_that_a_run_takes(repo):
    workflow = repo.read(WIDE)
    run = repo.run_of(workflow, SANDBOXD_NEEDS='{"count": {"outputs": {"n": "4"}}}')

    assert (run.max_ai_credits, run.max_daily_ai_credits, run.max_turns, run.timeout) == (1500, None, 7, "9m")
    assert run.network.allowed[:3] == ["python", "docs.example.com:443", "*.cdn.example.com"]
    assert (run.network.blocked, run.network.allow_host_ports) == (["ads.example.com"], [15432])
    assert (run.network.allow_urls, run.memory) == (["https://code.example.com/acme/*"], "2G")
    assert run.mcp_servers["tracker"].args == ["tracker", "${GITHUB_WORKSPACE}"]
    assert run.mcp_servers["tracker"].network.allowed == [*run.network.allowed, "node"]
    assert run.safe_outputs["add-comment"]["max"] == "4"
    assert run.safe_outputs["push-to-pull-request-branch"]["required-title-prefix"] == "[bot] "
    assert (workflow.writing, workflow.needed_by_prompt) == ({"pull-requests": "write"}, ["count"])
    assert workflow.permissions == {"contents": "read", "issues": "read", "id-token": "write"}
    assert workflow.runtimes == {"python": {"version": "3.10"}}
    assert [(each.inputs.get("path"), each.fetch) for each in workflow.checkouts] == [(None, ["*"]), ("lib", [])]
    assert "HOOK" in str(workflow.output_jobs["tell"]) and "HOOK" not in str(workflow.policy)


def test_each_secret_goes_to_its_tool_and_none_to_the_jail(repo):
    names = "DEPLOY_KEY READER TRACKER_TOKEN LANG ANTHROPIC_API_KEY GH_AW_GITHUB_TOKEN".split()
    secrets = {name: f"made-up-{name.lower()}" for name in names}
    # A step's own variable would replace the harmless value, and be passed on under its name.
    workflow = repo.read(WIDE.replace("LEVEL: 3.10", "LEVEL: 3.10, ANTHROPIC_API_KEY: none, TRACKER_TOKEN: none"))
    step = workflow.top_keys["env"] | workflow.engine.secrets | workflow.secrets["agent"]
    step = {name: expressions.fill(text, {"secrets": secrets}) for name, text in step.items()}
    run = repo.run_of(workflow, SANDBOXD_NEEDS='{"count": {}}')

    jail = select(run, step, [])
    assert jail.chosen == {"LEVEL": "3.10", "TRACKER_TOKEN": "none"}
    assert "made-up" not in str([jail.inherited, jail.chosen])
    toolbox = Toolbox(run, step | {"GITHUB_WORKSPACE": "/w"}, Canaries(), True)
    assert toolbox.jobs["mcp-servers.tracker"].env == {"TOKEN": "made-up-tracker_token", "SITE": "made-up-lang"}
    assert toolbox.github.token == "made-up-reader"
    # The writer's token is not in the agent's job, nor under the name that every type would take.
    assert secrets["GH_AW_GITHUB_TOKEN"] not in step.values()
    assert "GH_AW_GITHUB_TOKEN" not in workflow.secrets["apply"]


def test_a_tool_with_the_agents_rules_is_a_public_place_only_if_it_holds_a_secret(repo):
    def sinks(more):
        run = repo.run_of(repo.read(f"mcp-scripts: {{notes: {{description: N, run: date, {more}}}}}"))
        return Toolbox(
            run, {"GITHUB_TOKEN": "made-up-job", "A_TOKEN": "made-up-token"}, Canaries(), True
        ).flow.public_sinks

    assert not sinks("env: {A: b}")
    assert sinks("env: {A: '${{ secrets.A_TOKEN }}'}")
    assert sinks("network: {allowed: [paste.example.com]}")


def test_a_detector_or_an_enclave_gets_the_key_of_its_own_provider(repo):
    enclave = "enclaves: [{agent: {model: m, engine: gemini}, repos: [{repo: acme/vault, sensitivity: internal}]}]"
    workflow = repo.read(
        f"{enclave}\nsafe-outputs: {{threat-detection: {{engine: claude}}}}\nenv: {{GEMINI_API_KEY: x}}"
    )

    assert {"ANTHROPIC_API_KEY", "GEMINI_API_KEY"} <= workflow.engine.secrets.keys() - repo.read().engine.secrets.keys()
    assert "GH_TOKEN" in workflow.secrets["agent"] and "env" not in workflow.policy


APP = "github-app: {client-id: '${{ vars.ID }}', private-key: '${{ secrets.PEM }}'}"


def test_an_apps_token_has_only_its_jobs_permissions(repo):
    workflow = repo.read(f"{APP}\npermissions: {{issues: read, id-token: write}}\nsafe-outputs: {{create-issue: }}")
    jobs = lock.build(workflow)["jobs"]

    for job, stage, level in (("agent", "agent", "read"), ("safe_outputs", "apply", "write")):
        steps = {step.get("id"): step for step in jobs[job]["steps"]}
        granted = {key: each for key, each in steps["sandboxd-app"]["with"].items() if key.startswith("permission-")}
        assert granted == {"permission-contents": "read", "permission-issues": level}
        assert [*steps].index("sandboxd-app") < [*steps].index(stage)
        assert "steps.sandboxd-app.outputs.token" in str(steps[stage]["env"]) and "PEM" not in str(steps[stage])


PAT = "github-token: '${{ secrets.PAT }}'"


@pytest.mark.parametrize(
    ("wrong", "right", "said"),
    [
        ("permissions: {issues: write}", "permissions: {issues: read}", "cannot write; use `read`"),
        ("permissions: write-all\nstrict: false", "permissions: read-all", "cannot write"),
        ("permissions: {isues: read}", "permissions: {members: read}", "the nearest is issues"),
        ("timeout-minute: 3", "timeout-minutes: 3", "the nearest is timeout-minutes"),
        ("timeout-minutes: 0", "timeout-minutes: 1", "from 1 to 7200"),
        ("max-ai-credits: lots", "max-ai-credits: 2M", "such as 500 or 2K"),
        ("tracker-id: short", "tracker-id: long-enough", "tracker-id"),
        ("if: !cancelled()", "if: '!cancelled()'", "put the value in quotes"),
        ("if: a ==", "if: github.actor == 'a'", "if: "),
        ("network: {allowed: [pyhton]}", "network: {allowed: [python, localhost]}", "the nearest is python"),
        ("network: {allowed: ['*']}\nstrict: false", "network: defaults", "no rule covers every host"),
        ("network: {firewall: false}", "network: {firewall: true}", "always runs in a jail"),
        ("sandbox: {agent: false}\nstrict: false", "sandbox: {agent: awf}", "always runs in a jail"),
        ("sandbox: {agent: {runtime: gvisor}}", "sandbox: {agent: {id: awf}}", "shares the runner's kernel"),
        ("sandbox: {agent: {memory: much}}", "sandbox: {agent: {memory: 1G}}", "sandbox.agent.memory"),
        ("container: node", "container:", "remove the key"),
        ("runs-on: macos-15", "runs-on: [self-hosted, linux]", "only on Linux"),
        ("env: {A: '${{ secrets.A }}'}", "env: {A: '${{ vars.A }}'}", "the agent would see this secret"),
        ("env: {A: \"${{ github['token'] }}\"}", "env: {A: '${{ github.sha }}'}", "would see this secret"),
        ("env: {A: '${{ toJSON(secrets) }}'}", "env: {A: secrets}", "would see this secret"),
        ("env: {CFLAGS: '${{ secrets.A }}'}\nstrict: false", "env: {CFLAGS: -O}", "every jail gets"),
        (f"env: {{A: ghp_{'x' * 36}}}", "env: {A: ghp}", "the agent can read this file"),
        ("tools: {github: {github-token: made-up}}", f"tools: {{github: {{{PAT}}}}}", "secrets.NAME"),
        ("tools: {github: {read-only: false}}", "tools: {github: {read-only: true}}", "only read"),
        ("tools: {github: {private-to-public-flows: allow}}", "tools: {github: }", "strict: false"),
        ("tools: {web_fetch: }", "tools: {web-fetch: }", "the nearest is web-fetch"),
        ("tools: {notion: {command: x}}", "mcp-servers: {notion: {command: x}}", "move it under `mcp-servers`"),
        (
            "mcp-servers: {a: {url: 'https://a.example', headers: {X-Api-Key: made-up-key}}}",
            "mcp-servers: {a: {url: 'https://a.example', headers: {X-Api-Key: '${{ secrets.KEY }}'}}}",
            "holds a credential",
        ),
        (
            "mcp-scripts: {a: {description: A, run: 'echo ${{ github.event.issue.title }}'}}",
            "mcp-scripts: {a: {description: A, run: echo, env: {T: '${{ github.event.issue.title }}'}}}",
            "set a variable in `env`",
        ),
        (
            "safe-outputs: {create-issue: {title-prefix: '${{ secrets.A }}'}}",
            "safe-outputs: {create-issue: {title-prefix: '${{ vars.A }}'}}",
            "a secret can go only",
        ),
        ("max-turns: ${{ steps.a.outputs.n }}", "max-turns: ${{ inputs.n }}", "use inputs, vars or needs"),
        (f"safe-outputs: {{create-pull-request: {{{PAT}}}}}", f"safe-outputs: {{add-comment: {{{PAT}}}}}", "start CI"),
        (
            f"safe-outputs: {{push-to-pull-request-branch: , {PAT}}}",
            f"safe-outputs: {{push-to-pull-request-branch: , {PAT}, environment: review}}",
            "start CI",
        ),
        (
            f"safe-outputs: {{create-pull-request: }}\n{PAT}",
            "safe-outputs: {create-pull-request: }\ngithub-token: ${{ secrets.GITHUB_TOKEN }}",
            "start CI",
        ),
        (
            "safe-outputs: {create-pull-request: , env: {GH_AW_GITHUB_TOKEN: '${{ secrets.PAT }}'}}",
            "safe-outputs: {create-pull-request: , env: {OTHER: '${{ secrets.PAT }}'}}",
            "start CI",
        ),
        ("safe-outputs: {update-project: }", "safe-outputs: {update-project: false}", "safe-outputs.jobs"),
        ("safe-outputs: {merge-pull-request: }", "safe-outputs: {add-comment: }", "that is for a person"),
        (f"safe-outputs: {{create-pull-request: }}\n{APP}", f"safe-outputs: {{add-comment: }}\n{APP}", "start CI"),
        ("github-app: {client-id: a, private-key: made-up}", APP, "the agent can read this file"),
        (f"checkout: {{{APP}}}", "checkout: {path: a}", "name it as `github-token`"),
        ("skills: [acme/skills/tdd@main]", "skills: [.github/skills/tdd]", "commit the skill"),
        (
            "tools: {github: {allowed-repos: []}}",
            "tools: {github: {allowed-repos: ['${{ github.repository }}']}}",
            "one or more",
        ),
        ("tools: {github: {tolsets: '${{ vars.A }}'}}", "tools: {github: {toolsets: '${{ vars.A }}'}}", "is toolsets"),
        ("safe-outputs: {add-comment: {mx: '${{ vars.A }}'}}", "safe-outputs: {upload-assets: }", "nearest is max"),
        ("safe-outputs: {needs: [absent]}", "safe-outputs: {urls: allowed-only}", "no job is named absent"),
        (
            "safe-outputs: {create-issue: {close-older-key: '${{ inputs.team }}'}}",
            "safe-outputs: {create-issue: {close-older-key: report}}",
            "would be closed",
        ),
        (
            "safe-outputs: {dismiss-pull-request-review: }",
            "safe-outputs: {submit-pull-request-review: {supersede-older-reviews: true},"
            " resolve-pull-request-review-thread: {max: 10}}",
            "does not make this kind of write",
        ),
        ("safe-outputs: {close-issue: {allow-body: false}}", "safe-outputs: {close-issue: {allow-body: true}}", "only"),
        ("imports: [acme/agents@main]", "runner: {topology: arc-dind}", "a whole repository"),
        ("enclaves: [{agent: {github: {cli: issues-read-v1}}}]", "enclaves:", "only its repositories' files"),
        ("steps: [{name: Nothing}]", "steps: [{run: date}]", "exactly one of `run` and `uses`"),
        ("jobs: {detection: {steps: [{run: x}]}}", "jobs: {mine: {steps: [{run: x}]}}", "only sandboxd runs"),
        ("name: a\nname: b", "name: a", "given twice"),
        ("name: [", "name: '['", "not valid YAML"),
        ('name: "\\ud83d"', 'name: "\\U0001F600"', "half of a character"),
        ("name: " + "[" * 30 + "]" * 30, "name: a", "nested 20 deep"),
        ("metadata: &a [*a]", "metadata: &a [1]\nlabels: *a", "nested 20 deep"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_its_twin_is_read(repo, wrong, right, said):
    assert isinstance(repo.read(right), Workflow)
    refusal = repo.refusal(wrong)
    assert re.match(r"main\.md:[34]: ", refusal) and said in refusal


def test_the_browsers_hosts_join_the_allowlist(repo):
    keys = "tools: {{playwright: {{allowed_domains: [localhost, '127.0.0.1:*', {}]}}}}\n".format
    usual, workflow = repo.read().policy["network"]["allowed"], repo.read(keys("'*.a.test', https://b.test"))
    assert workflow.policy["network"] == {"allowed": [*usual, "*.a.test", "b.test:443"]}
    assert "share one allowlist" in workflow.warnings[0]
    assert repo.read(keys("localhost:3000") + "network: {}").policy["network"] == {"allowed": []}
    assert "allows none" in repo.refusal(keys("a.test") + "network: {}")
    assert re.match("main.md:3: .*no rule covers every host", repo.refusal(keys("'*'")))


def test_strict_mode_can_be_turned_off(repo):
    for loose in ("on: {workflow_run: {workflows: [CI]}}", "env: {A: '${{ secrets.A }}'}"):
        assert repo.refusal(loose)
        assert len(repo.read(f"{loose}\nstrict: false").warnings) == 1


def test_what_changes_nothing_draws_a_warning_and_older_names_work(repo):
    workflow = repo.read(
        "on: issues\nroles: [admin]\ntimeout_minutes: 3\nobservability: {}\nemoji: x\n"
        "checkout: {ref: '${{ github.head_ref }}'}\ncache: {key: k, path: p}\n"
        "tools: {github: {lockdown: true, min-integrity: none}}"
    )

    lines = sorted(int(re.search(r"main.md:(\d+): warning", each)[1]) for each in workflow.warnings)
    assert lines == [3, 4, 5, 7, 8, 9]
    assert (workflow.on.roles, workflow.timeout_minutes) == (["admin"], 3)
    assert workflow.checkouts[0].inputs == {} and workflow.policy["tools"]["github"] == {"lockdown": True}
    assert workflow.steps[0]["uses"] == "actions/cache/restore"
    assert "main.md:3: on.roles" in repo.refusal("on: issues\nroles: [boss]")


def test_other_spellings_from_the_field_keep_their_meaning(repo):
    workflow = repo.read(
        "on: {workflow_dispatch: }\nconcurrency: {job-discriminator: '${{ inputs.id }}'}\n"
        "safe-outputs: {add-reviewer: {reviewers: ada, team-reviewers: [acme/web]}, report-missing-tool: false}\n"
        "post-steps:\n- run: test -s $GH_AW_SAFE_OUTPUTS\n"
        "- {run: cat $F, env: {F: '${{ steps.set-runtime-paths.outputs.GH_AW_SAFE_OUTPUTS }}'}}"
    )

    assert workflow.policy["safe-outputs"] == {
        "add-reviewer": {"allowed-reviewers": ["ada", "web"]},
        "missing-tool": False,
    }
    assert workflow.top_keys["concurrency"] == {"group": "sandboxd-main-${{ inputs.id }}"}
    proposals = "/tmp/gh-aw/safeoutputs/outputs.jsonl"
    assert [step["env"] for step in workflow.post_steps] == [{"GH_AW_SAFE_OUTPUTS": proposals}, {"F": proposals}]
    assert repo.read("on: {issues: {types: labeled}, labels: go}").on == (
        repo.read("on: {issues: {types: labeled, names: go}}").on
    )


def test_the_authors_jobs_hold_back_the_stage_that_names_them(repo):
    made = lock.build(
        repo.read(
            "on: {push: , needs: first}\nif: needs.filter.outputs.go\nsafe-outputs: {add-comment: , needs: vet}\njobs:\n"
            "  first: {steps: [{run: a}]}\n  fetch: {needs: activation, steps: [{run: a}]}\n"
            "  filter: {needs: fetch, steps: [{run: a}]}\n  vet: {needs: agent, steps: [{run: a}]}"
        )
    )["jobs"]

    assert "first" in made["activation"]["needs"] and "filter" in made["agent"]["needs"]
    # With no status function in its `if`, Actions skips a job unless all that it needs succeeded.
    assert "vet" in made["safe_outputs"]["needs"] and "()" not in made["safe_outputs"]["if"]
    for activated, go in (("true", "yes"), ("true", ""), ("false", "yes")):
        needs = {"activation": {"outputs": {"activated": activated}}, "filter": {"outputs": {"go": go}}}
        assert expressions.is_true(made["agent"]["if"], {"needs": needs}) == ((activated, go) == ("true", "yes"))


def test_a_job_that_a_setting_names_runs_first_but_never_before_an_approval(repo):
    rest = "safe-outputs: {add-comment: {target: '${{ needs.pick.outputs.n }}'}}\n"
    rest += "jobs: {pick: {needs: activation, steps: [{run: a}]}}"

    assert lock.build(repo.read(rest))["jobs"]["pick"]["needs"] == ["pre_activation"]
    assert repo.read(f"on: {{push: , manual-approval: review}}\n{rest}").jobs["pick"]["needs"] == "activation"


def test_a_workflow_of_actions_is_imported_as_steps_or_jobs_and_never_as_text(repo):
    for name in ("copilot-setup-steps", "lint"):
        (repo.workflows / f"{name}.yml").write_text(f"on: push\njobs:\n  {name}:\n    steps:\n    - run: make\n")
    workflow = repo.read("imports: [copilot-setup-steps.yml, lint.yml]")

    assert (workflow.steps, [*workflow.jobs], text_of(workflow)) == ([{"run": "make"}], ["lint"], "Do it.")
    (repo.workflows / "copilot-setup-steps.yml").write_text("jobs:\n  copilot-setup-steps:\n    steps:\n    - id: a\n")
    assert repo.refusal("imports: [copilot-setup-steps.yml]").startswith("copilot-setup-steps.yml:4: ")


def test_what_would_go_wrong_in_a_prompt_is_said_before_a_run(repo):
    (repo.workflows / "a.md").write_bytes("{{#import a.md}}\r\n${{ secrets.KEY }}".encode("utf-16"))
    repo.write("b.md", body="{{#import b.md}}${{ steps.sanitized.outputs.text }}")
    body = (
        "{{#import a.md}}{{#import b.md}}{{#import? c.md}}\n{{#import d.md}}\n${{ steps.a.outputs.b }}\n## agent: `e`"
    )

    said = advice.about_prompt(repo.read(body=body).prompt, repo.root)
    assert sorted(re.search(r"\w+\.md:\d+: warning", each)[0][:-9] for each in said) == [
        "a.md:2",
        *(f"main.md:{line}" for line in (5, 6, 7)),
    ]
    assert "without /tmp/gh-aw" in repo.read("mcp-scripts: {a: {description: A, run: ls /tmp/gh-aw}}").warnings[0]


def test_fragments_and_stubs_are_told_from_workflows(repo):
    assert "fragment" in reading.read(repo.write("a.md", "tools: {edit: }")).why
    assert "fragment" in reading.read(repo.write("a.md", "on: {skip-bots: [a]}")).why
    assert "acme/app/b.md@main" in reading.read(repo.write("a.md", "redirect: acme/app/b.md@main")).why
    assert isinstance(repo.read("redirect: acme/app/b.md@main"), Workflow)
    assert "there is no prompt" in repo.refusal(body="\n")
    for content, said in (
        (b"---\non: push\nDo it", "a.md:1: the frontmatter is never closed"),
        (b"---\ntrue: push\n---\nDo it", "a.md:2: true: the key for a workflow's triggers is `on`"),
        (b"---\non: push\n---\nCaf\xe9", "a.md:4: this is not UTF-8"),
        (b"x" * (source.MAX_FILE_BYTES + 1), "at most 1 MiB"),
    ):
        (path := repo.workflows / "a.md").write_bytes(content)
        with pytest.raises(Refusal, match=said):
            reading.read(str(path))


def test_files_as_editors_save_them_give_the_same_workflow(repo):
    repo.write("é/más.md", "tools: {web-fetch: }", "Más\n")
    clean = repo.read(f"{WIDE}imports: [é/más.md]", "# Résumé\n\nDo it.\n")
    texts = {path: path.read_text() for path in repo.workflows.rglob("*.md")}
    for encoding, ending in (("utf-8-sig", "\r\n"), ("utf-8", " \t\n"), ("utf-16", "  \r\n")):
        for path, text in texts.items():
            path.write_bytes(text.replace("\n", ending).encode(encoding))
        assert reading.read(str(repo.workflows / "main.md")) == clean


def test_the_digest_follows_the_keys_and_not_the_wording(repo):
    repo.write("a.md", "network: {allowed: [node]}")
    first = repo.read("imports: [a.md]").digest

    assert repo.read("# A comment\nimports: [a.md]", "Do it well.").digest == first
    assert repo.read("imports: [a.md]", "${{ needs.count.outputs.n }}").digest != first
    repo.write("a.md", "network: {allowed: [go]}")
    assert repo.read("imports: [a.md]").digest != first


def test_imports_merge_by_the_formats_rules(repo):
    repo.write(
        "shared/a.md",
        """
imports: [b.md]
name: Not this
runs-on: other
tools: {github: {toolsets: [labels], min-integrity: none}, bash: [jq]}
network: {allowed: [node]}
mcp-servers: {docs: {url: "https://a.example"}}
safe-outputs: {add-comment: {max: 9}, add-labels: }
env: {A: a, B: a}
steps: [{run: a}]
post-steps: [{run: a}]
""",
        "A",
    )
    repo.write("shared/b.md", "steps: [{run: b}]\nmcp-servers: {docs: {url: 'https://b.example'}}", "B")
    repo.write("../agents/c.md", "name: C\ntools: [read]", "C")
    repo.write("d.md", "", "# One\n1\n```\n# no\n```\n## Deeper\n2\n# Two\n3")
    repo.write("e.md", "runtimes: {node: 22}", "E")
    workflow = repo.read(
        """\
imports: [shared/a.md, shared/b.md, .github/agents/c.md, d.md#One, absent.md?]
tools: {github: {toolsets: [issues], min-integrity: merged}, bash: [yq]}
mcp-servers: {docs: {url: "https://main.example"}}
safe-outputs: {add-comment: {max: 2}}
env: {A: main}
steps: [{run: main}]
post-steps: [{run: main}]
""",
        "Main\n@include e.md\nEnd",
    )

    assert text_of(workflow) == "B A C # One 1 ``` # no ``` ## Deeper 2 Main E End"
    assert workflow.policy["tools"]["github"] == {"toolsets": ["issues", "labels"], "min-integrity": "merged"}
    assert workflow.policy["network"]["allowed"][:2] == ["defaults", "node"] and "jq" in workflow.engine.bash
    assert workflow.policy["mcp-servers"] == {"docs": {"url": "https://a.example"}}
    assert workflow.policy["safe-outputs"] == {"add-comment": {"max": 2}, "add-labels": None}
    assert workflow.top_keys["env"] == {"A": "main", "B": "a"} and workflow.runtimes == {"node": {"version": "22"}}
    assert [step["run"] for step in workflow.steps + workflow.post_steps] == ["b", "a", "main", "main", "a"]
    assert (workflow.name, workflow.runs_on) == ("main", "self-hosted")
    assert [each.partition(": only")[0] for each in workflow.warnings] == [
        ".github/workflows/shared/a.md:5: warning: runs-on"
    ]


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        ("env: {X: a}", "env: {X: b}", "b.md:2: env.X: a.md has it too"),
        ("safe-outputs: {add-comment: }", "safe-outputs: {add-comment: {max: 2}}", "b.md:2: safe-outputs.add-comment"),
        (
            "imports: [b.md]",
            "imports: [a.md]",
            "b.md:2: imports: these import each other: main.md > a.md > b.md > a.md",
        ),
        ("imports: [{uses: b.md, with: {n: 1}}]", "", "main.md:3: imports: b.md is imported twice"),
        ("permissions: {issues: read}", "", "a.md:2 needs `issues: read`"),
        ("network: {allowed: [go]}", "network:\n  allowed:\n    - go\n    - nod", "b.md:5: network.allowed: 'nod'"),
        ("steps: [{run: a}]", "steps:\n  - run: b\n  - rn: c", "b.md:4: steps.rn: unknown key"),
        ("", "plugins: [acme/x@v1]", "b.md:2: plugins"),
        ("imports: [c.md]", "", "a.md:2: imports: c.md: there is no such file"),
        ("imports: [b.md#None]", "", "has no heading 'None'"),
        ("imports: [../../private.md]", "", "must be in .github"),
        ("imports: [link.md]", "", "must be in .github"),
    ],
)
def test_a_mistake_in_an_import_names_its_own_file(repo, a, b, said):
    (repo.root / "private.md").write_text("Private")
    (repo.workflows / "link.md").symlink_to(repo.root / "private.md")
    repo.write("a.md", a), repo.write("b.md", b)

    assert said in repo.refusal("imports: [a.md, b.md]")


def test_an_imports_inputs_are_typed_and_stay_values(repo):
    repo.write(
        "a.md",
        """\
import-schema:
  hosts: {type: array, items: {type: string}, required: true}
  most: {type: number, default: 3}
  mode: {type: choice, options: [quick, full], default: quick}
  who: {type: object, properties: {name: {type: string}}}
network: {allowed: [go, "${{ github.aw.import-inputs.hosts }}"]}
safe-outputs:
  create-issue:
    max: ${{ github.aw.import-inputs.most }}
    title-prefix: By ${{ github.aw.import-inputs.who.name }}
""",
        "${{ github.aw.import-inputs.hosts }} {{#if github.aw.import-inputs.mode == 'quick'}}Hurry{{/if}}",
    )
    imports = "imports:\n  - uses: a.md\n    with:\n      {}".format
    workflow = repo.read(imports('{hosts: [a.example], who: {name: "x\\nstaged: true"}}'))

    assert workflow.policy["network"]["allowed"][:3] == ["defaults", "go", "a.example"]
    assert workflow.policy["safe-outputs"] == {"create-issue": {"max": 3, "title-prefix": "By x\nstaged: true"}}
    assert '["a.example"] Hurry' in prompt.prepare(workflow, repo.root, {}, {})[1]
    assert "main.md:5: imports.with.hosts: the import needs" in repo.refusal(imports("{}"))
    assert "main.md:6: imports.with.mode: choose from" in repo.refusal(imports("{hosts: [], mode: slow}"))
    assert "of the type string" in repo.refusal(imports("{hosts: [1]}"))
    assert "no such input" in repo.refusal(imports("{hosts: [], other: 1}"))


@pytest.fixture
def api(internet, monkeypatch):
    """Answers each path in it, and notes each request's target under `asked`."""
    answers = {"asked": []}

    def serve(request):
        answers["asked"].append(request.target)
        found = answers.get(request.target.partition("?")[0])
        return Reply(json.dumps(found or {}).encode(), 200 if found else 404, {"Content-Type": "application/json"})

    internet.site("api.github.com", serve)
    monkeypatch.setenv("SSL_CERT_FILE", internet.trust_variables()["SSL_CERT_FILE"])
    for name in ("GH_TOKEN", "GITHUB_TOKEN", "GITHUB_API_URL", "GITHUB_SERVER_URL"):
        monkeypatch.delenv(name, raising=False)
    return answers


def test_a_remote_import_is_fetched_once_and_then_stays_at_its_commit(repo, api):
    for ref in ("main", COMMIT):
        api[f"/repos/acme/lib/commits/{ref}"] = {"sha": COMMIT}
    for name, text in (("a", "---\nimports: [b.md]\ntools: {web-fetch: }\n---\nA"), ("b", "B")):
        api[f"/repos/acme/lib/contents/shared/{name}.md"] = {"content": base64.b64encode(text.encode()).decode()}
    imports, cache = "imports: [acme/lib/shared/a.md@main]", repo.root / ".github/aw/imports/acme/lib"

    assert "run `sandboxd compile`" in repo.refusal(imports, may_fetch=False) and not api["asked"]
    workflow = repo.read(imports)
    assert text_of(workflow) == "B A Do it." and workflow.engine.web_fetch
    assert sorted(path.name for path in (cache / COMMIT).iterdir()) == ["shared_a.md", "shared_b.md"]
    assert all(target.endswith(f"?ref={COMMIT}") for target in api["asked"] if "/contents/" in target)

    api["asked"].clear()
    assert repo.read(imports) == workflow
    (cache / "refs/main").unlink(), (cache / "refs").rmdir()  # as gh-aw leaves it
    assert repo.read(imports) == workflow and not api["asked"]
    assert "main.md:3: imports: acme/lib/c.md@main: GitHub answered 404" in repo.refusal(
        "imports: [acme/lib/c.md@main]"
    )
    assert text_of(repo.read("imports: ['acme/lib/c.md@main?']")) == "Do it."


def test_a_users_runs_are_limited(repo, api):
    on = repo.read("on: {workflow_dispatch: , roles: all}\nuser-rate-limit: {max-runs-per-window: 2}").on
    environment = {
        "GITHUB_EVENT_NAME": "workflow_dispatch",
        "GITHUB_ACTOR": "mona",
        "GITHUB_TOKEN": "made-up",
        "GITHUB_REPOSITORY": "acme/app",
        "GITHUB_RUN_ID": "9",
        "GITHUB_WORKFLOW_REF": "acme/app/.github/workflows/main.lock.yml@refs/heads/main",
    }

    def decide(role, *runs):
        runs = [{"id": number, "conclusion": conclusion, "event": "issues"} for number, conclusion in runs]
        api["/repos/acme/app/collaborators/mona/permission"] = {"role_name": role, "permission": role}
        api["/repos/acme/app/actions/workflows/main.lock.yml/runs"] = {"total_count": len(runs), "workflow_runs": runs}
        with Occasion(environment) as occasion:
            return admission.decide(on, occasion)

    assert on.permissions["actions"] == "read"
    assert decide("read", (10, None), (9, None), (8, "skipped"), (7, "success"))
    assert parse_qs(api["asked"][-1].partition("?")[2]).keys() >= {"actor", "created"}
    assert "user-rate-limit" in decide("read", (8, None), (7, "success")).refusal
    assert decide("write", (8, None), (7, "success"))


def places(value, at=()):
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*at, key)
        yield from places(each, (*at, key))


def test_any_value_under_any_key_is_read_or_refused_with_a_line(repo):
    whole = source.load(Path(repo.write("wide.md", WIDE)), repo.root).keys
    odd = [None, True, 0, -1, 1.5, "", "x", "${{", "${{ needs }}", "${{ secrets.X }}", [], [None], [{}], {"a": [1]}]

    @settings(max_examples=100, deadline=None, derandomize=True, database=None)
    @given(st.sampled_from([*places(whole)]), st.sampled_from(odd), st.booleans())
    def check(at, value, is_imported):
        holder = changed = {at[0]: deepcopy(whole[at[0]])}
        for key in at[:-1]:
            holder = holder[key]
        holder[at[-1]] = value
        repo.write("a.md", json.dumps(changed if is_imported else {}))
        main = {"on": whole["on"], "imports": ["a.md"], at[0]: whole[at[0]]} | ({} if is_imported else changed)
        try:
            reading.read(repo.write("main.md", json.dumps(main)))
        except Refusal as error:
            assert re.search(r"\.md:\d+: ", str(error))

    check()


def test_the_published_schema_is_current_and_judges_as_the_reader_does(repo):
    printed = subprocess.run([SANDBOXD, "workflow", "schema"], capture_output=True, text=True, check=True).stdout
    assert SCHEMA.read_text() == printed, "run: sandboxd workflow schema > docs/workflow.schema.json"
    validator = jsonschema.Draft7Validator(json.loads(printed))

    def is_valid(frontmatter):
        return validator.is_valid(source.load(Path(repo.write("a.md", frontmatter)), repo.root).keys)

    assert is_valid(WIDE)
    for wrong in ("tols: {}", "permissions: {issues: write}", "safe-outputs: {add-comment: {mx: 1}}", "steps: [1]"):
        assert not is_valid(wrong)


def test_every_top_level_key_is_on_the_page():
    page = (CHECKOUT / "docs/workflow-keys.md").read_text()
    named = {*json.loads(SCHEMA.read_text())["properties"], *keys.REFUSED}
    assert [key for key in sorted(named) if f"`{key}`" not in page] == []


@pytest.mark.skipif(not CORPUS.is_dir(), reason="githubnext/agentics is not beside the checkout")
def test_the_corpus_is_read_and_fits_the_schema():
    validator = jsonschema.Draft7Validator(json.loads(SCHEMA.read_text()))
    for path in CORPUS.rglob("*.md"):
        has_triggers = re.search("(?m)^on:", path.read_text().partition("\n---")[0])
        assert isinstance(reading.read(str(path), may_fetch=False), Workflow if has_triggers else Skipped)
        validator.validate(source.load(path, CORPUS).keys)
