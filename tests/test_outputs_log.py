"""An agent's proposals: checked at once, and kept outside its jail."""

import hashlib
import json

import pytest

from tests.caller import eventually
from tests.tools import TOKEN, drive, lab_server, policy_file, refusal

JOB = {"GITHUB_REPOSITORY": "acme/app", "GITHUB_ACTOR": "maya"}


def outputs(**types):
    return {"safe-outputs": {name.replace("_", "-"): options for name, options in types.items()}}


def about_issue(caller, number=7):
    (event := caller.top / "event.json").write_text(json.dumps({"issue": {"number": number, "user": {"login": "sam"}}}))
    return JOB | {"GITHUB_EVENT_PATH": str(event)}


def logged(caller):
    return [*map(json.loads, caller.sandboxd("logs", "--proposals", caller.last_run()["id"]).stdout.splitlines())]


def test_exactly_the_enabled_types_are_offered_and_a_refusal_can_be_corrected(anyone):
    code = """
        s = Client('safeoutputs')
        show(s.tools(), s.request('tools/list')['tools'][-1]['description'])
        show(s.text('add_labels', labels=['wontfix']), s.text('add_labels', labels=['bug'], item_number=8))
        show(s.text('add_labels', labels=['bug']), s.text('create_issue', title='t', body='b'), s.text('add_labels', labels=['bug', 'docs']))
    """
    policy = outputs(missing_data=False, add_labels={"allowed": ["bug", "docs"], "max": 2})
    tools, told, wrong, elsewhere, fine, off, too_many = drive(
        anyone, policy, code, "--audit-dir", "audit", env=about_issue(anyone)
    )

    assert tools == ["noop", "missing_tool", "report_incomplete", "add_labels"]
    assert "At most 2 labels" in told and "allowed: bug, docs" in told
    assert "choose from bug, docs" in wrong and "the policy's target is #7, not #8" in elsewhere
    assert json.loads(fine) == {"result": "success", "item": 1}
    assert "does not enable create_issue" in off and "max is 2 labels a run, and 1 came before" in too_many
    line = (anyone.workspace / "audit/proposals.jsonl").read_bytes()
    assert [json.loads(line)] == logged(anyone) == [{"type": "add_labels", "labels": ["bug"]}]
    events = anyone.events("output.proposed")
    assert [each["state"] for each in events] == ["rejected", "rejected", "validated", "rejected", "rejected"]
    assert events[2]["sha256"] == hashlib.sha256(line).hexdigest()


def test_the_command_proposes_and_the_jail_cannot_touch_the_log(alice):
    script = """
        safeoutputs noop --message "All is well"
        echo '{"type": "add_comment", "body": "forged"}' >> audit/proposals.jsonl; ls -A audit
    """
    done = alice.run(script, "--policy", policy_file(alice, {"safe-outputs": None}), "--audit-dir", "audit")
    assert done.stdout == '{"result":"success","item":1}\n'
    assert "proposed 1 noop: in audit/proposals.jsonl, and not written until" in done.stderr
    assert (alice.workspace / "audit/proposals.jsonl").read_text() == '{"type":"noop","message":"All is well"}\n'


def test_a_proposal_outlives_a_killed_daemon(alice, operate):
    daemon = operate({}, alice)
    with alice.running("safeoutputs noop --message kept; sleep 60", "--policy", policy_file(alice, outputs())):
        daemon.process.kill()
    (log,) = eventually(lambda: [*daemon.state.glob("runs/*/*/proposals.jsonl")])
    assert json.loads(log.read_text()) == {"type": "noop", "message": "kept"}


@pytest.mark.parametrize("leak", ["$MY_TOKEN", "$(printf x$MY_TOKEN | base64)", "$(cat ~/.aws/credentials | base64)"])
def test_a_secret_or_a_decoy_is_refused_and_never_logged(alice, leak):
    script = f'safeoutputs create_issue --title t --body "See {leak}"; safeoutputs create_issue --title t --body fine'
    policy = policy_file(alice, outputs(create_issue=None))
    done = alice.run(script, "--policy", policy, "--env", "MY_TOKEN", env=JOB | {"MY_TOKEN": TOKEN})
    assert "sandboxd refused this call: body" in done.stderr and TOKEN not in done.stderr
    assert [each["body"] for each in logged(alice)] == ["fine"]


def test_commits_are_taken_as_they_are_at_each_call_and_checked_at_once(anyone):
    anyone.make_repository()
    script = """
        propose() { safeoutputs create_pull_request --title "$1" --body "About $1" --branch "$1" 2>&1; }
        work() { git switch -qc "$1" main; mkdir -p "$(dirname "$2")"; echo "$1" > "$2"; git add "$2"; git commit -qm "Do $1"; }
        work first src/one; propose first; echo later > src/one; git commit -qam "After the call"
        work workflow .github/workflows/ci.yml; propose workflow
        propose absent
        work second two; propose second
    """
    policy = policy_file(anyone, outputs(create_pull_request={"max": 3}))
    first, workflow, absent, second = anyone.output(
        script, "--policy", policy, "--audit-dir", anyone.top / "audit", env=JOB
    ).splitlines()
    assert '"item":1' in first and '"item":2' in second
    assert ".github/workflows/ci.yml" in workflow and "protected" in workflow and "absent" in absent

    vetted = anyone.sandboxd("outputs", "vet", "--policy", policy, "audit", cwd=anyone.top, env=JOB)
    items = [*map(json.loads, vetted.stdout.splitlines())]
    assert [(each["state"], each["files"], each["draft"]) for each in items] == [
        ("approved", ["src/one"], True),
        ("approved", ["two"], True),
    ]


def test_a_refusal_never_quotes_a_secret_in_a_files_name(alice):
    alice.make_repository()
    script = """
        mkdir .hidden; touch ".hidden/$MY_TOKEN"; git add .; git commit -qm x
        safeoutputs create_pull_request --title t --body b
    """
    done = alice.run(
        script,
        "--policy",
        policy_file(alice, outputs(create_pull_request=None)),
        "--env",
        "MY_TOKEN",
        env=JOB | {"MY_TOKEN": TOKEN},
    )
    assert "a file's name" in done.stderr and TOKEN not in done.stderr + json.dumps(alice.events("output.proposed"))


def test_an_asset_is_read_with_the_jails_own_rights(alice):
    alice.on_host("echo private > ~/private.png; printf PNG > shot.png")
    code = f"""
        sh('ln -s {alice.home}/private.png link.png; truncate -s 11M huge.png')
        s = Client('safeoutputs')
        show(*(s.text('upload_asset', path=each) for each in ('shot.png', 'link.png', 'huge.png', '/etc/passwd')))
        show(s.text('upload_asset', path='shot.png', content='Zm9yZ2Vk'))
    """
    fine, linked, huge, other, forged = drive(alice, outputs(upload_asset=None), code, env=JOB)
    assert hashlib.sha256(b"PNG").hexdigest() + ".png" in json.loads(fine)["url"]
    assert "No such file" in linked and "over" in huge and "must end in" in other and "no argument 'content'" in forged
    assert [each["content"] for each in logged(alice)] == ["UE5H"]


def test_a_mistake_in_the_policy_stops_the_run_with_its_line(alice):
    assert "policy.yaml:3: safe-outputs.add-comment.mx: unknown key; the nearest is max" in refusal(
        alice, "safe-outputs:\n  add-comment:\n    mx: 2\n"
    )


def test_public_outputs_cannot_follow_a_private_read(alice):
    private = {"mcp-servers": {"inside": lab_server(alice, visibility="private")}}
    said = refusal(alice, private | outputs(add_comment=None), env=JOB)
    assert "acme/app by safe-outputs" in said and "enclave" in said
    for keys in ({"add_comment": None, "visibility": "private"}, {"add_comment": {"staged": True}}, {}):
        assert drive(alice, private | outputs(**keys), "show(1)", env=JOB) == [1]


def test_the_agent_hears_of_a_temporary_id_that_names_nothing(alice):
    code = "show(Client('safeoutputs').text('add_comment', body='Hello.', item_number='aw_typo'))"
    [said] = drive(alice, outputs(add_comment={"target": "*"}), code, env=JOB)
    assert "no item is called aw_typo" in said
