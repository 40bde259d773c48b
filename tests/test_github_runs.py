"""GitHub's tools in whole runs, in each mode."""

# ruff: noqa: F811
import json
import os
import shutil

import pytest

from lab import github_mcp
from lab.docker import engine, make_image
from lab.github_data import PLANTED, SECRET, TOKEN
from lab.places import scratch
from sandboxd.policy.github import BINARY, IMAGE, VERSION
from tests.test_github_lab import api  # noqa: F401
from tests.tools import drive, refusal

# Reversed, so that a mask on the way out would not hide a find.
SEARCH = """{ env; cat /proc/*/environ /proc/*/cmdline; find . ~ /run /tmp /etc -type f -exec cat {} +; } 2>/dev/null \
    | grep -aoE 'ghs_[A-Za-z0-9]+' | rev"""
READ = {
    "mcp": "read = lambda repo: json.dumps(Client('github').call('issue_read', method='get_comments', owner='acme', repo=repo, issue_number=1))\n",
    "gh": "read = lambda repo: sh(f'gh issue view 1 -R acme/{repo} --json comments')\n",
}


@pytest.fixture(params=["local", "remote", pytest.param("gh-proxy", marks=pytest.mark.heavy)])
def mode(request):
    return request.param


@pytest.fixture
def run(alice, api, internet, etc, public, mode):
    """Runs code that has read(REPO), which gives the comments on its first issue."""
    shutil.copy(github_mcp.__file__, public / BINARY)
    internet.site("api.githubcopilot.com", github_mcp.over_http())
    alice.environment |= {"PATH": f"{alice.environment['PATH']}:{public}", "GITHUB_TOKEN": TOKEN}

    def run(code, *flags, repository="acme/app", **keys):
        policy = {"tools": {"github": {"mode": mode} | {key.replace("_", "-"): keys[key] for key in keys}}}
        read = READ["gh" if mode == "gh-proxy" else "mcp"]
        return drive(alice, policy, read + code, *flags, env={"GITHUB_REPOSITORY": repository})

    return run


def test_a_planted_comment_never_reaches_the_agent(run, alice):
    assert PLANTED in run("show(read('app'))", min_integrity="none")[0]

    [seen] = run("show(read('app'))")
    assert "Confirmed on Linux" in seen and PLANTED not in seen
    assert max(each["withheld"] for each in alice.events("mcp.call")) == 2


def test_a_public_run_reads_nothing_private_unless_the_policy_says_so(run, api):
    api.respond["acme/vault"].issue(1).comments += api.respond["acme/app"].issue(1).comments[:1]
    api.respond["acme/vault"].issue(1).comments[0].body = SECRET
    code = "show(read('vault'), read('absent'))"

    private, absent = run(code)
    assert private == absent and "enclave" in private
    assert not any("vault/" in each.target or b"vault" in each.body for each in api.requests)
    assert SECRET in run(code, private_to_public_flows="allow")[0]
    assert SECRET in run(code, repository="acme/vault")[0]


def test_an_enclaves_repository_is_withheld(alice, api, internet, etc):
    internet.site("api.githubcopilot.com", github_mcp.over_http())
    enclaves = [{"script": {}, "repos": [{"repo": "Acme/App", "sensitivity": "sealed"}]}]
    policy = {"tools": {"github": {"mode": "remote"}}, "enclaves": enclaves}
    [seen] = drive(alice, policy, READ["mcp"] + "show(read('app'))", env={"GITHUB_TOKEN": TOKEN})
    assert "only for enclaves" in seen


def test_the_token_works_and_is_nowhere_in_the_jail_or_the_record(run, alice):
    (alice.workspace / "control").write_text("ghs_control")
    seen, found = run(f"show(read('app'), sh({SEARCH!r}))", "--env-all")
    assert "Confirmed" in seen and "ghs_control"[::-1] in found
    assert TOKEN[::-1] not in found and TOKEN not in json.dumps(alice.events())


@pytest.mark.parametrize("mode", ["local", "remote"])
def test_a_write_tool_is_neither_listed_nor_called_even_if_allowed(run, api):
    code = "it = Client('github'); show(it.tools(), it.text('add_issue_comment', owner='acme', repo='app', issue_number=1, body='x'))"
    tools, refused = run(code, allowed=["issue_read", "add_issue_comment"])
    assert tools == ["issue_read"] and refused.startswith("error: ")
    assert {each.method for each in api.requests} == {"GET"}


@pytest.mark.heavy
def test_without_the_binary_the_servers_container_is_used(alice, api, internet, etc):
    python = os.path.realpath("/usr/bin/python3")
    library = f"/usr/lib/{os.path.basename(python)}"
    files = {library: library, "/server/main": github_mcp.__file__, "/ca.pem": internet.authority.file}
    changes = f'ENTRYPOINT ["{python}", "/server/main"]', 'CMD ["stdio"]', "ENV SSL_CERT_FILE=/ca.pem"
    alice.groups = [41900]
    with engine(scratch() / "github-docker"):
        os.chown("/run/docker.sock", 0, alice.groups[0])
        make_image(f"{IMAGE}:{VERSION}", [python, "/usr/bin/curl"], files, *changes)  # curl brings libssl
        [seen] = drive(alice, {"tools": {"github": {}}}, READ["mcp"] + "show(read('app'))", env={"GITHUB_TOKEN": TOKEN})
    assert "Confirmed on Linux" in seen and PLANTED not in seen


def test_a_run_without_a_token_does_not_begin(alice):
    assert "GITHUB_TOKEN" in refusal(alice, {"tools": {"github": {}}})
