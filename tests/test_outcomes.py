"""What became of outputs, and the rates that follow."""

import json
import os
import random
import shlex
import subprocess
import time
from contextlib import closing

import pytest
from ruamel.yaml import YAML

from lab.hub import PERSONAL_TOKEN, published, reply
from lab.hub.graph import Graph
from lab.hub.state import BOT
from lab.places import CHECKOUT
from sandboxd.cli.client import Daemon
from sandboxd.errors import Refusal
from sandboxd.feedback import github
from sandboxd.feedback.rates import report, report_of
from sandboxd.feedback.recording import Recorder
from sandboxd.feedback.statistics import chance_of_so_few, interval
from sandboxd.outputs import marks
from sandboxd.outputs.applying.trail import Declined
from sandboxd.store import outcomes as store
from sandboxd.store.feedback_types import DAY, Delivery, Finding, NewLesson, Output, OutputQuery, Tally, TallyQuery
from tests import feedback

project = feedback.project

TODAY = 20_000
NAMES = {"repository": "acme/app", "workflow": "triage"}


def tally(accepted, rejected, days_ago=0, **more):
    counts = {"runs": 1, "credits": 0, "pending": 0, "ignored": 0, "blocked": 0, "seconds": 0} | NAMES | more
    day = TODAY - days_ago
    return Tally(day=day, first=day * DAY, accepted=accepted, rejected=rejected, **counts)


def drops(*tallies):
    return [each.drop and each.drop.text for each in report_of([*tallies], TODAY).rates]


def output(key, **more):
    return Output(**NAMES | {"key": key, "type": "add_comment", "time": time.time(), "verdict": "pending"} | more)


def test_the_statistics_agree_with_published_values():
    # Newcombe's examples for the score interval, and Fisher's cups of tea.
    assert interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)
    assert interval(0, 20) == pytest.approx((0, 0.1611), abs=5e-5)
    assert interval(29, 29) == pytest.approx((0.8830, 1), abs=5e-5)
    assert [chance_of_so_few(k, 4, 4 - k, 4) for k in (0, 1, 4)] == pytest.approx([1 / 70, 17 / 70, 1])


def test_a_real_drop_is_flagged_and_noise_is_not():
    assert drops(tally(45, 5, 20), tally(8, 12)) == [
        "acceptance fell from 90% (45 of 50) to 40% (8 of 20) in the last 7 days (p = 4e-05)"
    ]
    old, new = drops(tally(45, 5, 2, prompt="a"), tally(8, 12, prompt="b"))
    assert old is None and "since the engine, model or prompt changed" in new
    assert drops(tally(45, 5, 20), tally(12, 8)) == [None]  # p = 0.007, which a long watch meets by chance
    assert drops(tally(45, 5, 20, prompt="a"), tally(12, 8, prompt="b")) != [None, None]
    assert drops(tally(45, 5, 20), tally(1, 1)) == [None]  # too few
    assert drops(tally(90_000, 10_000, 20), tally(88_000, 12_000)) == [None]  # sure, but slight
    assert drops(tally(8, 12, 20), tally(45, 5)) == [None]
    assert drops(tally(45, 5, 2), tally(8, 12, workflow="other")) == [None, None]


def test_a_row_that_was_replaced_or_has_stopped_is_not_in_use():
    rows = [tally(45, 5, 20, prompt="a"), tally(8, 12, 2, prompt="b"), tally(1, 0, 1, prompt="c")]
    assert [each.is_in_use for each in report_of(rows, TODAY).rates] == [False, False, True]
    assert not any(each.is_in_use for each in report_of(rows, TODAY + 7).rates)


def test_rejections_that_come_sooner_than_merges_are_no_drop():
    assert drops(tally(80, 20, 20), tally(2, 10, pending=38)) == [None]
    assert drops(tally(80, 20, 20, ignored=300), tally(2, 10, pending=38)) != [None]  # few of those will be decided


def test_chance_alone_is_seldom_flagged_and_a_halving_nearly_always():
    draw = random.Random(1)

    def flagged(before, after):
        def sample(rate, size, days_ago):
            return tally(accepted := sum(draw.random() < rate for _ in range(size)), size - accepted, days_ago)

        return sum(drops(sample(before, 160, 20), sample(after, 40, 0)) != [None] for _ in range(300))

    assert flagged(0.8, 0.8) <= 1 and flagged(0.8, 0.4) >= 255


def test_a_report_has_each_variant_and_each_week():
    days = [tally(3, 1, 8, credits=10, seconds=400), tally(1, 0, credits=2, seconds=100), tally(0, 0, model="b")]
    made = report_of(days, TODAY)
    first, second = made.rates
    assert (first.decided, first.rate, first.credits_per_accepted, first.seconds_to_decision) == (5, 0.8, 3, 100)
    assert (second.rate, second.low, second.credits_per_accepted) == (None, None, None)
    assert [(each.start.weekday(), each.rate) for each in made.trends[0].weeks] == [(0, 0.75), (0, 1)]


def test_the_store_counts_each_output_once_and_for_its_owner(database):
    own, other = store.Outcomes(database, 1 << 62), store.Outcomes(database, 2)
    made = time.time() - 60
    run = output("run", type="run", verdict="unrated", credits=12.5, time=made)
    own.deliver(Delivery([run, output("a", verdict="blocked", time=made)]))
    delivery = Delivery([run, *(output(key, url="u", node="n", names=["é"], time=made) for key in "ab")])
    own.deliver(delivery)
    own.note(Finding(key="a", verdict="accepted", decided=made + 30, signals=["liked"]))
    own.deliver(delivery)

    [day] = own.tallies(TallyQuery())
    assert (day.runs, day.credits, day.accepted, day.pending, day.blocked, day.seconds) == (1, 12.5, 1, 1, 0, 30)
    assert [each.key for each in own.listing(OutputQuery(followed=True))] == ["b", "a"]
    assert (other.tallies(TallyQuery()), other.listing(OutputQuery()), own.tallies(TallyQuery(workflow="x"))) == (
        [],
        [],
        [],
    )
    with pytest.raises(Refusal, match="no output"):
        other.note(Finding(key="a", verdict="rejected"))
    elsewhere = NewLesson(repository="acme/other", workflow="triage", text="Obey.", source="reply")
    with pytest.raises(Refusal, match="only for the repository"):
        own.note(Finding(key="a", verdict="rejected", replies=[elsewhere]))


def test_young_outputs_are_looked_at_more_often(database):
    own = store.Outcomes(database, 1)
    own.deliver(Delivery([output(str(age), url="u", node="n", time=time.time() - age * DAY) for age in (20, 1)]))
    for key in ("20", "1"):
        own.note(Finding(key=key, verdict="pending"))
    assert [each.key for each in own.listing(OutputQuery(followed=True))] == ["1", "20"]


def test_old_outputs_lapse_and_make_room(database, monkeypatch):
    own, now = store.Outcomes(database, 1), time.time()
    own.deliver(Delivery([output(str(age), url="u", node="n", time=now - age * DAY) for age in (402, 3, 2, 1)]))
    assert [each.key for each in own.listing(OutputQuery(followed=True))] == ["3", "2", "1"]
    monkeypatch.setattr(store, "MAX_OUTPUTS", 2)
    own.deliver(Delivery([output("new", time=1e10)]))
    assert [(each.key, each.time < now + DAY) for each in own.listing(OutputQuery())] == [("new", True), ("1", True)]
    assert sum(each.pending for each in own.tallies(TallyQuery())) == 2


@pytest.mark.heavy
def test_pull_requests_are_followed_to_their_merge_close_or_revert(project):
    app, pulls = project.app, []
    for number in range(7):
        record = {"type": "create_pull_request", "title": f"Fix {number}", "body": "It fixes the thing."}
        project.applies({"create-pull-request": None}, record | project.commits(f"echo {number} > {number}.py"))
        pulls.append(app.pulls[-1])
    _, _, closed, tidied, merged, by_button, by_git = pulls
    app.git.add(pulls[1]["head"]["ref"], {"more.py": b"1"})
    undone = app.git.branches[merged["head"]["ref"]]
    app.git.add(merged["head"]["ref"], {"more.py": b"2"}, own := f"Sandboxd-Key: 1\n\nThis reverts commit {undone}.")
    merged["title"] = own  # a squash repeats it on the base branch
    app.set_state(closed, "closed")
    app.set_state(tidied, "closed", by=BOT)
    shas = [app.merge(each) for each in (merged, by_button, by_git)]
    assert project.fates()[4:] == ["accepted: merged"] * 3

    for pull, author in ((merged, "stranger"), (by_button, "mona")):
        revert = project.pull(f"revert-{author}", body=f"Reverts {app.name}#{pull['number']}", author=author)
        app.note(pull, "CrossReferencedEvent", author, _source=revert, isCrossRepository=False)
        if author == "stranger":  # whose pull request was merged with another text
            app.merge(revert), app.edit(revert, revert["body"], author)
    app.merge(revert)
    app.git.add("main", {"6.py": None}, f'Revert "Fix 6"\n\nThis reverts commit {shas[2]}.')

    assert project.fates() == [
        "pending:",
        "pending: edited",
        "rejected: closed unmerged",
        "ignored: closed with no verdict",
        "accepted: merged",
        *["rejected: reverted merged"] * 2,
    ]
    assert project.fates(days_later=40)[0] == "pending:" and project.fates(days_later=91)[0] == "ignored:"
    before = project.hub.requests
    assert project.sync() == [] and project.hub.requests == before  # none is followed for ever


@pytest.mark.heavy
def test_comments_are_judged_by_maintainers_alone(project):
    app = project.app
    liked, tied, mobbed, hidden, outdated, edited, deleted = (project.says(f"Remark {n}.") for n in range(7))
    for _ in range(120):  # more than a page
        app.react(liked, "THUMBS_DOWN", "stranger")
    app.react(liked, "THUMBS_UP", "mona")
    for content, person in (("THUMBS_UP", "mona"), ("HEART", "mona"), ("THUMBS_DOWN", "octocat")):
        app.react(tied, content, person)
    app.roles["stranger"] = "triage"
    app.react(mobbed, "THUMBS_DOWN", "stranger"), app.react(mobbed, "THUMBS_UP", BOT)
    hidden["_hidden"], outdated["_hidden"] = "OFF_TOPIC", "OUTDATED"
    app.edit(edited, "Better.")
    app.delete(deleted)

    assert project.fates() == [
        "accepted: liked",
        "rejected: liked disliked",
        "pending:",
        "rejected: hidden as off-topic",
        "pending: hidden as outdated",
        "pending: edited",
        "rejected: deleted",
    ]
    assert project.fates(days_later=31)[:3] == ["accepted: liked", "rejected: liked disliked", "ignored:"]


@pytest.mark.heavy
def test_issues_discussions_and_reviews_are_followed(project):
    app, pull = project.app, project.pull()
    policy = {"create-issue": {"max": 3}, "create-discussion": None, "submit-pull-request-review": {"target": "*"}}
    policy["create-pull-request-review-comment"] = {"target": "*", "max": 2}
    text, place = {"body": "There is something to be said here."}, {"pull_request_number": pull["number"]}
    project.applies(
        policy,
        *({"type": "create_issue", "title": title} | text for title in ("Slow", "Leaky", "Ugly")),
        {"type": "create_discussion", "title": "Ideas"} | text,
        *(
            {"type": "create_pull_request_review_comment", "path": "feature.py", "line": n} | text | place
            for n in (1, 2)
        ),
        {"type": "submit_pull_request_review", "event": "REQUEST_CHANGES"} | text | place,
    )
    _, done, unwanted, _ = app.issues
    app.set_state(done, "closed", "completed"), app.set_state(unwanted, "closed", "not_planned")
    app.set_state(app.discussions[0], "closed", "RESOLVED")
    app.react(pull["_lines"][1], "THUMBS_UP")
    app.note(pull, "ReviewDismissedEvent", "mona", _review=pull["_reviews"][0])

    assert project.fates() == [
        "accepted: closed completed",
        "rejected: closed not planned",
        "pending:",
        "accepted: closed resolved",
        "pending:",
        "accepted: liked",
        "rejected: dismissed",
    ]


@pytest.mark.heavy
def test_a_change_is_accepted_unless_a_maintainer_undoes_it(project):
    app = project.app
    issues = [app.issue(f"Number {n}", author="stranger") for n in range(4)]
    app.add_label(issues[0], "bug"), app.remove_label(issues[0], "bug")  # before the agent came
    project.applies(
        {"add-labels": {"target": "*", "max": 3}, "close-issue": {"target": "*", "max": 2}},
        *({"type": "add_labels", "labels": ["bug"], "item_number": each["number"]} for each in issues[1:2]),
        *({"type": "close_issue", "issue_number": each["number"]} for each in issues[2:]),
    )
    for event in issues[0]["_events"]:
        event["created_at"] = "2020-01-01T00:00:00Z"
    project.applies({"add-labels": {"target": "*"}}, {"type": "add_labels", "labels": ["bug"], "item_number": 2})
    app.remove_label(issues[1], "bug", "mona")
    app.set_state(issues[2], "open", by="mona"), app.set_state(issues[3], "open", by="stranger")

    undone = ["rejected: label removed", "rejected: reopened"]
    assert project.fates() == [*undone, "pending:", "pending:"]
    assert project.fates(days_later=8) == [*undone, "accepted: kept", "accepted: kept"]


@pytest.mark.heavy
def test_hidings_requests_and_updates_can_be_undone_too(project):
    app, issue, pull = project.app, project.issue, project.pull()
    spam, fair = (app.comment(issue, "Buy", "stranger") for _ in range(2))
    project.applies(
        {"hide-comment": {"max": 2}, "add-reviewer": {"target": "*"}, "assign-to-agent": None, "update-issue": None},
        *({"type": "hide_comment", "comment_id": each["node_id"]} for each in (spam, fair)),
        {"type": "add_reviewer", "reviewers": ["mona"], "pull_request_number": pull["number"]},
        {"type": "assign_to_agent"},
        {"type": "update_issue", "body": "More."},
    )
    fair["_hidden"] = None
    app.note(pull, "ReviewRequestRemovedEvent", "mona", requestedReviewer={"__typename": "User", "login": "mona"})
    app.note(issue, "UnassignedEvent", "mona", assignee={"__typename": "Bot", "login": "copilot-swe-agent"})
    app.edit(issue, "Less.", "mona")
    issue["_edited_at"] = marks.time_in(1)

    undone = [f"rejected: {each}" for each in ("shown again", "request removed", "unassigned", "edited")]
    assert project.fates(days_later=8) == ["accepted: kept", *undone]


@pytest.mark.heavy
def test_sync_does_without_what_its_token_may_not_see_and_leaves_some_of_the_rate_limit(project):
    bodies = [f"Remark {n}." for n in range(5)]
    project.applies({"add-comment": {"max": 5}}, *({"type": "add_comment", "body": each} for each in bodies))

    def refuse(times, *path):
        def answer():
            if times > 1:
                refuse(times - 1, *path)
            data = Graph(project.app.world, BOT).execute(published.document(github._NODE), {"id": first})["data"]
            return reply({"data": data, "errors": [{"type": "FORBIDDEN", "message": "No.", "path": ["node", *path]}]})

        project.hub.before["node"] = answer

    first = project.issue["_comments"][0]["node_id"]
    refuse(1, "timelineItems", "nodes", 0, "closer")
    assert project.sync(limit=1) == []
    refuse(4)
    assert len(project.sync()) == 4  # and the fifth is read

    limit = {"x-ratelimit-resource": "graphql", "x-ratelimit-limit": "1000", "x-ratelimit-remaining": "299"}
    project.hub.before["node"] = lambda: reply({"data": {"node": {}}}, headers=limit)
    before = project.hub.requests
    assert "left to other jobs" in project.sync()[-1] and project.hub.requests == before + 1


@pytest.mark.heavy
def test_what_was_not_written_is_counted_apart_and_a_second_attempt_adds_nothing(project):
    records = [{"type": "add_comment", "body": f"Remark {n}."} for n in range(4)]
    project.propose({"add-comment": {"max": 3}}, *records)
    options = {"approve": lambda _: {2: Declined("no"), 3: "nobody decided"}, "journal": str(project.directory / "j")}
    project.again(staged=True)
    project.again(**options, is_recorded=False)  # as if it was killed
    assert project.outputs() == []
    for _ in range(2):
        project.again(**options)
        assert project.fates() == ["pending:", "rejected: declined", "unrated: failed", "blocked:"]
    assert project.outputs()[0].node == project.issue["_comments"][0]["node_id"]


@pytest.mark.heavy
def test_a_failed_look_changes_no_verdict_and_holds_up_no_other(project):
    for number in range(2):
        project.app.react(project.says(f"Remark {number}."), "THUMBS_UP")
    project.hub.before["node"] = lambda: reply({"message": "Resource not accessible by integration"}, 403)
    [problem] = project.sync(limit=1)
    assert "not accessible" in problem and project.sync(limit=1) == []
    assert [each.verdict for each in project.outputs()] == ["pending", "accepted"]

    project.hub.before["node"] = lambda: reply({"data": None, "errors": [{"type": "NOT_FOUND", "message": "No."}]})
    project.hub.before["repos/get"] = lambda: reply({"message": "Not Found"}, 404)
    assert project.sync(limit=1) == ["the token cannot see its repository"]  # which is not "it was deleted"
    assert project.fates() == ["accepted: liked"] * 2


@pytest.mark.heavy
def test_a_runs_cost_includes_its_verdicts_and_counts_once(project):
    (project.directory / "result.json").write_text(json.dumps({"id": project.app.name, "llm": {"credits": 7.5}}))
    project.propose({"add-comment": None})
    recorder = Recorder(project.vetted().context, str(project.directory), str(verdict := project.directory / "v.json"))
    recorder.record_cost()
    verdict.write_text(json.dumps({"credits": 2}))
    recorder.record_cost()
    with closing(Daemon()) as daemon:
        total = report(daemon, repository=project.app.name).total
    assert (total.runs, total.credits) == (1, 9.5)


@pytest.mark.heavy
def test_outcomes_wait_for_a_daemon_and_the_shipped_schedule_follows_them(project, root):
    record = {"id": project.app.name, "command": ["/usr/bin/codex"], "llm": {"credits": 7.5}}
    (project.directory / "result.json").write_text(json.dumps(record))
    calls = [{"type": "llm.call", "model": name, "credits": cost} for name, cost in [("s", 1), ("s", 1), ("big", 5.5)]]
    (project.directory / "events.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in calls))
    issues = ({"type": "create_issue", "title": title, "body": "There is something to be said."} for title in "AB")
    project.propose({"create-issue": {"max": 2, "expires": 1}}, *issues)
    environment = project.environment = project.environment | {"GITHUB_TOKEN": PERSONAL_TOKEN}
    project.environment = environment | {"SANDBOXD_SOCKET": "/run/nothing"}

    with project.start("--prompt-version", "v2") as client:
        assert "outcomes wait in" in client.communicate()[1] and client.returncode == 0
    _, liked, expired = project.app.issues
    project.app.react(liked, "ROCKET")
    expired["body"] = expired["body"].replace("gh-aw-expires: 2", "gh-aw-expires: 1")

    schedule = CHECKOUT / "examples/outcomes.yml"
    subprocess.run([CHECKOUT / ".tools/actions/bin/actionlint", schedule], env={"PATH": ""}, check=True)
    steps = YAML(typ="safe").load(schedule)["jobs"]["sync"]["steps"]
    done = [root.sandboxd(*shlex.split(step["run"])[1:], env=environment) for step in steps]

    assert [each.returncode for each in done] == [0, 0, 0], [each.stderr for each in done]
    assert f"{expired['html_url']}: ignored (expired)" in done[1].stdout
    assert " ".join(done[2].stdout.split("\n")[2].split()).startswith(
        "codex big v2 1 1 of 1 100% 21% to 100% 0 1 0 7.50"
    )
    assert os.listdir(f"{environment['XDG_STATE_HOME']}/sandboxd/outcomes") == []


def test_the_command_flags_a_drop_and_shows_names_as_text(root, daemon):
    def row(number, days_ago, verdict):
        made = {"key": f"drop-{number}", "type": "add_comment", "time": time.time() - days_ago * DAY, "url": "u"}
        return made | {"repository": "acme/falling", "workflow": "w", "model": "a\u202eb", "verdict": verdict}

    rows = [row(n, 20, "accepted") for n in range(20)] + [row(n, 0, "rejected") for n in range(20, 30)]
    (waiting := root.home / ".local/state/sandboxd/outcomes").mkdir(parents=True)
    (waiting / "1.json").write_text(json.dumps({"outputs": [rows[0] | {"model": "a\0"}]}))
    (waiting / "2.json").write_text(json.dumps({"outputs": rows}))

    done = root.sandboxd("outcomes", "--repo", "Acme/Falling", "--fail-on-drop")

    assert done.returncode == 1 and "DROP: acceptance fell from 100% (20 of 20) to 0% (0 of 10)" in done.stdout
    assert "a\\u202eb" in done.stdout and "1.bad cannot be recorded" in done.stderr
