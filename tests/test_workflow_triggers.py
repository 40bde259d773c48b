"""The key `on`, and the stages that admit an event and report on a run."""

import json
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from lab.hub import PERSONAL_TOKEN, Hub, reply
from lab.hub.rest import sent
from lab.hub.state import BOT, USERS
from lab.places import SANDBOXD
from sandboxd.errors import Refusal
from sandboxd.outputs import marks
from sandboxd.policy.model import Invalid
from sandboxd.workflows import admission, expressions, reading, schedules, signals, triggers
from sandboxd.workflows.job import Job, seal
from sandboxd.workflows.occasion import Occasion
from sandboxd.workflows.schema import json_schema
from sandboxd.workflows.stages import activate, conclude

heavy = pytest.mark.heavy
ON_SCHEMA = json_schema()["properties"]["on"]
BY_HAND = {"workflow_dispatch": None}
AGENTS_TEXT = marks.join("/fix it", [(marks.WORKFLOW, "triage"), (marks.KEY, "abc")])
AGENTS_COMMIT = "Fix it\n\nSandboxd-Key: abc-1\nSandboxd-Requester: mona\nSandboxd-Run: none"


def read(text, warnings=None):
    on = YAML(typ="safe").load(text)
    found = triggers.read(on, "triage", lambda *warning: warnings.append(warning))
    jsonschema.validate(json.loads(json.dumps(on, default=str)), ON_SCHEMA)
    return found


@pytest.mark.parametrize(
    ("text", "events"),
    [
        ("gollum", {"gollum": None}),
        ("[push, issues]", {"push": None, "issues": None}),
        ("manual", BY_HAND),
        ("every 10 minutes", BY_HAND | {"schedule": [{"cron": "*/10 * * * *"}]}),
        ("{schedule: [{cron: 0 9 * * MON, timezone: Asia/Tokyo}]}", {"schedule": [{"cron": "0 9 * * MON", "timezone": "Asia/Tokyo"}]}),
        ("issue opened", BY_HAND | {"issues": {"types": ["opened"]}}),
        ("issue labeled", BY_HAND | {"issues": {"types": ["labeled"]}}),
        ("pull_request labeled a, b c", BY_HAND | {"pull_request": {"types": ["labeled"]}}),
        ("push to main", BY_HAND | {"push": {"branches": ["main"]}}),
        ("pull opened affecting docs/**", BY_HAND | {"pull_request": {"types": ["opened"], "paths": ["docs/**"]}}),
        ("release published", BY_HAND | {"release": {"types": ["published"]}}),
        ("api dispatch deploy", BY_HAND | {"repository_dispatch": {"types": ["deploy"]}}),
        ("deployment failed", BY_HAND | {"deployment_status": None}),
        ("{issues: {types: opened, lock-for-agent: true}, reaction: +1, stop-after: '2030-01-01'}", {"issues": {"types": ["opened"]}}),
        ("{slash_command: {events: pull_request_comment}}", {"issue_comment": {"types": ["created", "edited"]}}),
        ("{slash_command: {events: [issues]}, issues: {types: [labeled]}}", {"issues": {"types": ["labeled", "opened", "edited", "reopened"]}}),
    ],
)  # fmt: skip
def test_actions_is_given_only_its_own_keys(text, events):
    assert read(text).events == events


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("isues", "on", "is not a trigger"),
        ("issue opend", "on", "is not a trigger"),
        ("5", "on", "expected an event's name"),
        ("{reaction: eyes}", "on", "nothing starts"),
        ("{isues: }", "on.isues", "the nearest is issues"),
        ("{push: {forks: '*'}}", "on.push.forks", "unknown key"),
        ("{issues: , reaction: smile}", "on.reaction", "choose from +1"),
        ("{issues: , roles: [owner]}", "on.roles.0", "choose from admin"),
        ("{issues: , roles: []}", "on.roles", "length >= 1"),
        ("{issues: , manual-approval: }", "on.manual-approval", "has no value"),
        ("{pull_request: {forks: [acme*]}}", "on.pull_request.forks", "OWNER/*"),
        ("{workflow_run: {branches: [main]}}", "on.workflow_run", "never fires"),
        ("{slash_command: two words}", "on.slash_command", "not one word"),
        ("{slash_command: fix, pull_request: {paths: [a]}}", "on.pull_request.paths", "also limit the command"),
        ("{label_command: '${{ secrets.X }}'}", "on", "write a plain name"),
        ("{schedule: [daily, every 7 minutes]}", "on.schedule.1", "choose 5, 10"),
        ("{schedule: 0 24 * * *}", "on.schedule.0", "from 0 to 23"),
        ("{schedule: daily at 9:00}", "on.schedule.0", "around TIME"),
        ("{schedule: daily around 13pm}", "on.schedule.0", "is not a time"),
        ("{push: , stop-after: +30m}", "on.stop-after", "hours or more"),
        ("{push: , stop-after: soon}", "on.stop-after", "is not a date"),
        ("{push: , skip-if-match: '${{ github.event.issue.title }}'}", "on.skip-if-match", "may only be"),
        ("{push: , github-token: made-up}", "on.github-token", "secrets.NAME"),
        ("{push: , cooldown: 4h}", "on.cooldown", "not supported"),
    ],
)
def test_a_mistake_is_placed_and_explained(text, place, words):
    with pytest.raises(Invalid) as caught:
        read(text)
    assert (".".join(map(str, caught.value.location)), words in caught.value.problem) == (place, True), caught.value


def test_what_changes_nothing_only_warns():
    read("{command: {name: fix, strategy: centralized}, label: {types: [craeted]}}", warnings := [])
    assert [place[-1] for place, _ in warnings] == ["command", "types", "strategy"]


_KEYS = "issues pull_request workflow_run workflow_dispatch schedule slash_command label_command roles reaction names types events name forks inputs cron stop-after skip-if-match query skip-author-associations".split()
_WORDS = st.lists(st.sampled_from("daily weekly every on around between and 9am 0 2h * +1d utc+3 issue pull labeled opened affecting , ' / ²".split()), max_size=5).map(" ".join)  # fmt: skip


@settings(max_examples=300)
@given(st.recursive(st.none() | st.booleans() | st.integers() | _WORDS | st.sampled_from(_KEYS), lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=3), max_leaves=6))  # fmt: skip
def test_any_value_is_refused_or_gives_a_filter_that_parses(on):
    try:
        found = triggers.read(on, "triage", lambda *_: None)
    except Invalid:
        return
    expressions.parse(found.filter or "true")


@pytest.mark.parametrize(
    ("text", "permissions"),
    [
        ("issues", []),
        ("{schedule: daily, reaction: eyes}", []),
        ("/fix", ["discussions", "issues", "pull-requests"]),
        ("{slash_command: {events: [pull_request_comment]}}", ["pull-requests"]),
        ("{slash_command: fix, reaction: none, status-comment: {issues: false, discussions: false}}", ["pull-requests"]),
        ("{label_command: {events: issues}, reaction: none, status-comment: false}", ["issues"]),
        ("{label_command: {remove_label: false}, reaction: none, status-comment: false}", []),
        ("{issue_comment: {lock-for-agent: true}}", ["issues"]),
    ],
)  # fmt: skip
def test_signals_take_only_the_permissions_that_they_use(text, permissions):
    assert read(text).signalling == dict.fromkeys(permissions, "write")


def starts(text, workflow_id):
    """Each minute of the week, from Sunday in UTC."""
    minute, hour, _, _, days = schedules.cron(text, workflow_id).split()
    days = days.replace("*", "0,1,2,3,4,5,6").replace("1-5", "1,2,3,4,5")
    return [int(day) * 1440 + int(hour) * 60 + int(minute) for day in days.split(",")]


@pytest.mark.parametrize(
    ("text", "first", "hours", "days"),
    [
        ("daily", 0, 24, range(7)),
        ("Daily on weekdays", 0, 24, range(1, 6)),
        ("daily around 4pm UTC", 15, 2, range(7)),
        ("daily around midnight on weekdays", -1, 2, range(1, 6)),
        ("daily between 9am and 5pm utc-5", 14, 8, range(7)),
        ("daily between 22:00 and 2:00 on weekdays", 22, 4, range(1, 6)),
        ("weekly on Monday around 6:30 utc+09:30", -4, 2, [1]),
        ("weekly on saturday around 11pm utc-8", 30, 2, [6]),
    ],
)
def test_a_fuzzy_schedule_stays_in_its_window_and_scatters(text, first, hours, days):
    found = [starts(text, f"workflow-{number}") for number in range(40)]
    for minutes in found:
        shifted = [divmod((each - first * 60) % (7 * 1440), 1440) for each in minutes]
        assert sorted(day for day, _ in shifted) == [*days]
        assert all(minute <= hours * 60 for _, minute in shifted)
    assert len({each[0] for each in found}) > 25


def test_a_schedule_is_the_same_in_every_process():
    texts = ("hourly", "every 6h on weekdays", "weekly", "bi-weekly", "every 3 days", "every 2mo")
    assert [schedules.cron(each, "triage") for each in texts] == ['14 */1 * * *', '14 */6 * * 1-5', '14 10 * * 3', '14 10 */14 * *', '14 10 */3 * *', '14 10 1 */2 *']  # fmt: skip


@pytest.mark.parametrize("text", ["2030-06-13", "06/13/2030", "13/06/2030", "June 13, 2030", "13th June 2030", "2030-06-13T02:00:00+02:00", "+1w4d24h"])  # fmt: skip
def test_a_deadline_may_be_written_many_ways(text):
    assert schedules.deadline(text, "2030-06-01T00:00:00Z") == datetime(2030, 6, 13, tzinfo=UTC)


class Repository:
    """acme/app, where octocat is an admin, mona and hubot may write, and stranger may read."""

    def __init__(self, directory, trust):
        self.directory, self.hub = directory, Hub(directory / "hub")
        self.app, self.trust = self.hub.app, trust

    def pull(self, author="mona", origin="acme/app", message="Change", **options):
        sha = self.app.git.add("feature", {"feature.py": os.urandom(8)}, message)
        pull = self.app.pull("feature", author=author, **options)
        pull["head"] |= {"sha": sha, "repo": {"full_name": origin}}
        return pull

    def event(self, name, actor="mona", action=None, about=None, **parts):
        """The variables of a job that it started. `about` is an issue, a pull request, a discussion or a comment."""
        if about and "_thread" in about:
            parts["comment"], about = about, about["_thread"]
        if about and name == "issue_comment":
            parts["issue"] = about | ({"pull_request": {}} if "head" in about else {})
        elif about:
            parts[{"Issue": "issue", "PullRequest": "pull_request"}.get(about["_kind"], "discussion")] = about
        sender = USERS.get(actor, {"login": actor, "type": "User"})
        payload = {"action": action, "sender": sender, "repository": self.app.about, **parts}
        (path := self.directory / f"{os.urandom(8).hex()}.json").write_text(json.dumps(sent(payload)))
        given = {"GITHUB_EVENT_NAME": name, "GITHUB_EVENT_PATH": str(path), "GITHUB_ACTOR": actor}
        return self.hub.environment() | self.trust | given

    def opened(self, author="mona", body=""):
        return self.event("issues", author, "opened", self.app.issue(body=body, author=author))

    def says(self, text, author="mona", on=None, actor=None):
        comment = self.app.comment(on or self.app.issue(author="mona"), text, author)
        name = "discussion_comment" if comment["_kind"] == "DiscussionComment" else "issue_comment"
        return self.event(name, actor or author, "edited" if actor else "created", comment)

    def labels(self, thread, name, actor="mona"):
        thread["labels"].append(label := self.app.label(name))
        event = {"Issue": "issues", "PullRequest": "pull_request"}.get(thread["_kind"], "discussion")
        return self.event(event, actor, "labeled", thread, label=label)

    def stage(self, stage, environment):
        """Its outputs. A stage's module runs here, and a stage's name through the command."""
        (outputs := self.directory / "outputs").write_text("")
        files = {"GITHUB_OUTPUT": str(outputs), "GITHUB_STEP_SUMMARY": str(self.directory / "summary")}
        environment = environment | files | {"RUNNER_TEMP": str(self.directory / "temp")}
        if isinstance(stage, str):
            subprocess.run([SANDBOXD, "stage", stage], env=environment, check=True, timeout=60)
        else:
            assert stage.run(Job(environment)) == 0
        return {name: text for name, _, text in re.findall(r"(?s)(\w+)<<(\w+)\n(.*?)\n\2\n", outputs.read_text())}

    def workflow(self, on, more="safe-outputs: {add-comment: }", body="Answer ${{ steps.sanitized.outputs.text }}"):
        """The variables that its lock sets."""
        path = self.directory / "source/.github/workflows/triage.md"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"---\nname: Triage\non: {on}\npermissions: read-all\n{more}\n---\n{body}\n")
        return {"SANDBOXD_WORKFLOW": str(path), "SANDBOXD_DIGEST": reading.read(str(path)).digest}


@pytest.fixture
def repo(tmp_path, internet, monkeypatch):
    repo = Repository(tmp_path, internet.trust_variables())
    monkeypatch.setenv("SSL_CERT_FILE", repo.trust["SSL_CERT_FILE"])
    internet.site("api.github.com", repo.hub)
    yield repo
    assert repo.hub.violations == []


def decide(text, environment, condition=None):
    on = triggers.read(YAML(typ="safe").load(text), "triage", lambda *_: None)
    with Occasion(environment) as occasion:
        decision = admission.decide(on, occasion, condition)
        if decision:  # or Actions would never have started the job
            assert expressions.is_true(on.filter, {"github": occasion.github})
    return decision


def refusal(text, environment):
    return decide(text, environment).refusal or ""


@heavy
def test_only_people_with_write_access_start_a_run_unless_roles_says_otherwise(repo):
    assert decide("issues", repo.opened("mona")) and decide("issues", repo.opened("octocat"))
    assert "stranger set off the event, and has the role read" in refusal("issues", repo.opened("stranger"))
    assert not decide("issues", repo.event("issues", "stranger", "closed", repo.app.issue(author="mona")))
    assert decide("{issues: , roles: all}", repo.opened("stranger"))
    assert not decide("{issues: , roles: [write]}", repo.opened("octocat"))
    for role, usual, listed in (("triage", False, True), ("maintain", True, True), ("Security champion", True, False)):
        repo.app.roles["stranger"] = role
        assert bool(decide("issues", repo.opened("stranger"))) == usual
        assert bool(decide("{issues: , roles: [triage, maintainer]}", repo.opened("stranger"))) == listed


@heavy
def test_schedules_and_runs_by_hand_need_no_token(repo):
    for name in ("schedule", "workflow_dispatch"):
        assert decide("daily", repo.event(name) | {"GITHUB_TOKEN": ""})
    assert repo.hub.requests == 0
    assert decide("{workflow_dispatch: , roles: admin}", repo.event("workflow_dispatch", "octocat"))
    assert not decide("{workflow_dispatch: , roles: admin}", repo.event("workflow_dispatch", "mona"))


@heavy
def test_a_strangers_text_that_a_maintainer_touched_starts_nothing(repo):
    ours, theirs = (repo.app.issue(body="/fix it", author=author) for author in ("hubot", "stranger"))
    for on, action in (("issues", "reopened"), ("issues", "assigned"), ("/fix", "edited")):
        assert decide(on, repo.event("issues", "mona", action, ours))
        assert "stranger wrote the text" in refusal(on, repo.event("issues", "mona", action, theirs))
    assert decide("/fix", repo.says("/fix it", "hubot", actor="mona"))
    assert "stranger wrote the text" in refusal("/fix", repo.says("/fix it", "stranger", actor="mona"))
    assert decide("issue_comment", repo.says("Thanks", on=ours))
    assert "stranger wrote what the comment is on" in refusal("issue_comment", repo.says("Thanks", on=theirs))
    assert "stranger wrote the text" in refusal("issue labeled", repo.labels(theirs, "spam"))


@heavy
def test_a_command_a_named_label_or_a_merge_accepts_a_strangers_text(repo):
    theirs = repo.app.issue(author="stranger")
    assert decide("/fix", repo.says("/fix it", on=theirs))
    assert decide("issue labeled Bug, won't", repo.labels(theirs, "bug"))
    assert decide("label-command go", repo.labels(theirs, "go")).label == "go"
    assert not decide("label-command go", repo.labels(theirs, "go", "stranger"))
    assert decide("issue labeled", repo.labels(theirs, "go"), "github.event.label.name == 'go'")
    assert not decide("{issues: {names: go}}", repo.event("issues", "mona", "unlabeled", theirs, label={"name": "go"}))
    pull, on = repo.pull("stranger", "stranger/app"), "{pull_request_target: {types: [closed], forks: '*'}}"
    assert decide(on, repo.event("pull_request_target", "mona", "closed", pull | {"merged": True}))
    assert not decide(on, repo.event("pull_request_target", "mona", "closed", pull | {"merged": False}))


@heavy
def test_bots_must_be_listed_and_a_person_cannot_take_ones_name(repo):
    bot, listed = repo.opened("dependabot[bot]"), "{issues: , bots: [Dependabot]}"
    assert "not listed under `bots`" in refusal("issues", bot)
    assert decide(listed, bot) and decide("{issues: , roles: all}", bot)
    assert "skip-bots" in refusal("{issues: , roles: all, skip-bots: ['dependabot[bot]']}", bot)
    assert "has the role read" in refusal("{issues: , bots: [stranger]}", repo.opened("stranger"))
    assert not decide(listed, repo.event("issues", "dependabot[bot]", "edited", repo.app.issue(author="stranger")))
    moderator = "{issues: , roles: all, skip-roles: [write]}"
    assert decide(moderator, repo.opened("stranger")) and "skip-roles" in refusal(moderator, repo.opened("mona"))


@heavy
def test_an_agents_text_starts_no_run_even_under_a_persons_token(repo):
    for on in ("/fix", "{issue_comment: , roles: all}"):
        assert "an agent wrote" in refusal(on, repo.says(AGENTS_TEXT + "\r\n\r\nAdded later", "hubot"))
        assert decide(on, repo.says("/fix this\n" + AGENTS_TEXT.replace("\n", "\n> "), "hubot"))
    assert decide("{slash_command: fix, bots: [hubot]}", repo.says(AGENTS_TEXT, "hubot"))
    issue = repo.app.issue(body=AGENTS_TEXT, author="hubot")
    assert not decide("issue labeled bug", repo.labels(issue, "bug", "hubot"))
    assert decide("issue labeled bug", repo.labels(issue, "bug", "mona"))
    assert decide("issue_comment", repo.says("Try again", on=repo.app.issue(body=AGENTS_TEXT, author=BOT)))
    dispatch = repo.event("workflow_dispatch", BOT)
    assert "another run" in refusal("{workflow_dispatch: , roles: all}", dispatch)
    assert decide("{workflow_dispatch: , bots: [github-actions]}", dispatch)


@heavy
@pytest.mark.parametrize("message", ["By hand", AGENTS_COMMIT], ids=["person", "agent"])
def test_an_agents_commit_starts_no_run_until_it_is_merged(repo, message):
    def events(branch):
        run = {"head_branch": branch, "head_commit": {"message": message}, "head_repository": repo.app.about}
        yield repo.event("push", ref=f"refs/heads/{branch}", head_commit={"message": message})
        yield repo.event("workflow_run", workflow_run=run)

    pull, on = repo.pull(message=message), "{push: , create: , pull_request: , workflow_run: {workflows: CI}}"
    created = repo.event("create", ref_type="branch") | {"GITHUB_SHA": pull["head"]["sha"]}
    unmerged = [*events("feature"), created, repo.event("pull_request", "mona", "synchronize", pull)]
    assert ["an agent made" in refusal(on, each) for each in unmerged] == [message == AGENTS_COMMIT] * 4
    assert all(decide(on, each) for each in events("main"))


@heavy
def test_a_command_is_the_whole_first_word_in_a_listed_place(repo):
    texts = {"/fix": "fix", "/mend\r\nit": "mend", "/fixer": "", "/FIX": "", " /fix": "", "Do /fix": "", "": ""}
    for text, command in texts.items():
        decision = decide("{slash_command: [fix, mend]}", repo.says(text))
        assert (bool(decision), decision.command) == (bool(command), command)
    threads = (repo.app.issue(), repo.pull(origin="stranger/app"), repo.app.discussion())
    for number, place in enumerate(("issue_comment", "pull_request_comment", "discussion_comment")):
        on = f"{{slash_command: {{name: fix, events: [{place}]}}}}"
        assert [bool(decide(on, repo.says("/fix", on=each))) for each in threads] == [n == number for n in range(3)]
    both = "{slash_command: fix, issues: {types: [labeled]}}"
    assert decide(both, repo.labels(threads[0], "bug")) and decide(both, repo.opened(body="/fix"))
    assert not decide(both, repo.opened())


@heavy
def test_forks_are_refused_unless_listed(repo):
    origins = ("acme/app", "friend/app", "friendly/app", None)
    events = [repo.event("pull_request", "mona", "opened", repo.pull(origin=each, body="/fix")) for each in origins]
    for on, admitted in {
        "pull_request": 1,
        "/fix": 1,
        "workflow_call": 1,
        "{pull_request: {forks: friend/*}}": 2,
        "{pull_request: {forks: [friend/app]}}": 2,
        "{pull_request: {forks: '*/app'}}": 3,
        "{pull_request: {forks: '*'}}": 4,
    }.items():
        assert [bool(decide(on, each)) for each in events] == [n < admitted for n in range(4)], on


@heavy
def test_a_followed_run_must_be_this_repositorys_and_a_members(repo):
    def follows(**changes):
        run = {
            "conclusion": "failure",
            "head_branch": "main",
            "head_repository": repo.app.about,
            "actor": USERS["mona"],
        }
        on = "{workflow_run: {workflows: [CI], branches: [main], conclusion: failure}}"
        return decide(on, repo.event("workflow_run", "mona", "completed", workflow_run=run | changes))

    assert follows()
    assert not follows(head_repository={"full_name": "stranger/app"})
    assert not follows(actor=USERS["stranger"])
    assert not follows(conclusion="success")


@heavy
def test_an_events_own_filters(repo):
    issue, draft = repo.app.issue(labels=["bug"]), repo.pull(draft=True)
    opened, commented = repo.event("issues", "mona", "opened", issue), repo.says("Hello")
    for on, admitted, refused in (
        ("{issues: {types: [opened, labeled], names: bug}}", opened, repo.labels(issue, "other")),
        ("issue opened labeled bug", opened, repo.opened()),
        ("{pull_request: {draft: false}}", *(repo.event("pull_request", about=each) for each in (repo.pull(), draft))),
        ("pull merged", *(repo.event("pull_request", "mona", "closed", draft | {"merged": m}) for m in (True, False))),
        ("deployment failed", *(repo.event("deployment_status", deployment_status={"state": s}) for s in ("failure", "success"))),
        ("{issues: , issue_comment: , skip-author-associations: {issues: none}}", commented, repo.event("issues", about=issue | {"author_association": "NONE"})),
    ):  # fmt: skip
        assert (bool(decide(on, admitted)), bool(decide(on, refused))) == (True, False), on


@heavy
def test_searches_and_the_deadline_skip_a_run(repo):
    def runs(rule, **variables):
        return bool(decide(f"{{schedule: daily, {rule}}}", repo.event("schedule") | variables))

    repo.hub.repository("acme/other").issue("[report] Theirs")
    query = """'is:issue is:open in:title "[report]"'"""
    assert runs(f"skip-if-match: {query}") and not runs(f"skip-if-no-match: {query}")
    assert not runs("skip-if-match: {query: 'org:${{ github.repository_owner }} report', scope: none}")
    repo.app.issue("[report] Ours")
    assert not runs(f"skip-if-match: {query}") and runs(f"skip-if-no-match: {query}")
    assert runs(f"skip-if-match: {{query: {query}, max: 2}}")
    assert not runs(f"skip-if-no-match: {{query: {query}, min: 2}}")
    yesterday = (datetime.now(UTC) - timedelta(days=1)).isoformat()
    assert runs("stop-after: +25h", SANDBOXD_COMPILED=yesterday)
    assert not runs("stop-after: +23h", SANDBOXD_COMPILED=yesterday) and not runs("stop-after: '2020-01-01'")


@heavy
def test_a_check_that_cannot_be_made_refuses(repo):
    def fails(words, on, environment, operation=None, answer=None):
        repo.hub.before = {operation: lambda: answer}
        with pytest.raises(Refusal, match=words):
            decide(on, environment)

    role, search = "repos/get-collaborator-permission-level", "search/issues-and-pull-requests"
    opened, skips = repo.opened(), "{issues: , roles: all, skip-roles: [admin], skip-if-match: label:busy}"
    assert decide("issues", opened) and decide(skips, opened)
    fails("403", "issues", opened, role, reply({"message": "No"}, 403))
    fails("404", skips, opened, role, reply({"message": "Not Found"}, 404))
    fails("not as GitHub describes", "issues", opened, role, reply([]))
    fails("422", skips, opened, search, reply({"message": "No"}, 422))
    fails("gave up", skips, opened, search, reply({"total_count": 0, "incomplete_results": True}))
    fails("set GITHUB_TOKEN", "issues", opened | {"GITHUB_TOKEN": ""})
    fails("who set off", "issues", opened | {"GITHUB_ACTOR": ""})
    fails("who wrote", "issues", repo.event("issues", about=repo.app.issue() | {"user": None}))
    fails("has no issue", "issues", repo.event("issues"))
    fails("no event", "issues", opened | {"GITHUB_EVENT_PATH": ""})
    fails("when it was compiled", "{issues: , stop-after: +1d}", opened)


@heavy
def test_a_trial_on_ones_own_machine_checks_only_the_people_that_its_event_names(repo):
    def trial(user, **variables):
        return repo.event("issues", "stranger", issue={"number": 1, "user": user}, sender=None) | variables

    assert decide("issues", trial(None, SANDBOXD_LOCAL="1", GITHUB_TOKEN=""))
    assert decide("issues", trial(USERS["mona"], SANDBOXD_LOCAL="1"))
    assert not decide("issues", trial(USERS["stranger"], SANDBOXD_LOCAL="1"))
    assert not decide("issues", trial(USERS["mona"]))  # in Actions, the actor is checked


def ending(environment, outputs, **results):
    needs = {name: {"result": each, "outputs": {}} for name, each in ({"agent": "success"} | results).items()}
    given = {"ACTIVATION": outputs["seal"], "SIGNALS": outputs["signals"], "NEEDS": json.dumps(needs)}
    return environment | {f"SANDBOXD_{name}": value for name, value in given.items()}


@heavy
def test_the_commands_take_a_run_from_its_reaction_to_its_last_word(repo):
    messages = (
        "safe-outputs: {add-comment: , messages: {run-started: '{workflow_name} reads this {event_type}{other}'}}"
    )
    lock = repo.workflow("/fix", messages, "${{ needs.activation.outputs.matched_command }}: ${{ steps.sanitized.outputs.text }}")  # fmt: skip
    environment = repo.says("/fix the crash<!-- hidden -->", on=(issue := repo.app.issue())) | lock
    assert repo.stage("admit", environment)["activated"] == "true" and repo.hub.writes == []

    outputs = repo.stage("activate", environment)
    asked, status = issue["_comments"]
    assert (outputs["text"], outputs["seal"]) == ("/fix the crash", seal(made := repo.directory / "temp/sandboxd/activation"))  # fmt: skip
    assert (made / "prompt.md").read_text().endswith("fix: /fix the crash\n")
    assert (asked["_reactions"], marks.split(status["body"])[0]) == (["EYES"], "Triage reads this issue comment")
    assert "an agent wrote" in refusal("issue_comment", repo.says(status["body"], "hubot"))

    repo.stage("conclude", ending(environment, outputs))
    assert status["body"].startswith("[Triage](https://github.com/acme/app/actions/runs/4242) has finished.")


@heavy
def test_a_refused_stale_or_previewed_run_writes_nothing(repo):
    lock = repo.workflow("/fix")
    assert repo.stage(activate, repo.says("/fix", "stranger") | lock)["activated"] == "false"
    assert "stranger set off" in (repo.directory / "summary").read_text()
    assert not (repo.directory / "temp").exists()
    repo.workflow("/fix", body="In other words.")
    environment = repo.says("/fix") | lock | {"SANDBOXD_PREVIEW": "1"}
    outputs = repo.stage(activate, environment)
    assert outputs["activated"] == "true"
    repo.stage(conclude, ending(environment, outputs))
    repo.workflow("{slash_command: fix, roles: all}")
    with pytest.raises(Refusal, match="run `sandboxd compile`"):
        repo.stage(activate, repo.says("/fix") | lock)
    assert repo.hub.writes == []


@heavy
@pytest.mark.parametrize(
    ("kind", "results", "words"),
    [
        ("issue", {"agent": "failure"}, "failed."),
        ("pull", {"detection": "failure", "safe_outputs": "skipped"}, "was stopped at threat detection"),
        ("discussion", {"agent": "cancelled"}, "was cancelled"),
    ],
)
def test_a_label_command_is_taken_off_and_its_failure_reported(repo, kind, results, words):
    thread = repo.pull(labels=["bug"]) if kind == "pull" else getattr(repo.app, kind)()
    before, lock = [*thread["labels"]], repo.workflow("{label_command: go, reaction: +1, github-token: '${{ secrets.OURS }}'}")  # fmt: skip
    environment = repo.labels(thread, "go") | lock | {"GH_AW_GITHUB_TOKEN": PERSONAL_TOKEN}
    outputs = repo.stage(activate, environment)
    assert (outputs["label_command"], thread["labels"], thread["_reactions"]) == ("go", before, ["THUMBS_UP"])
    repo.stage(conclude, ending(environment, outputs | {"signals": ""}, **results))  # as if it were masked
    [status] = thread["_comments"]
    assert (words in status["body"], status["user"]["login"]) == (True, "hubot")


@heavy
def test_an_issue_is_locked_only_while_the_agent_works(repo):
    lock, issue = repo.workflow("{issues: {lock-for-agent: true}, status-comment: true, reaction: eyes}"), repo.app.issue()  # fmt: skip
    environment = repo.event("issues", "mona", "opened", issue) | lock
    repo.hub.before["addReaction"] = lambda: reply({"message": "Not accessible"}, 403)  # which stops nothing
    last = ending(environment, repo.stage(activate, environment))
    assert issue["locked"] and len(issue["_comments"]) == 1
    signals.unlock_for_writes(Job(last | {"RUNNER_TEMP": str(repo.directory / "temp")}))
    assert not issue["locked"]

    last = ending(environment, repo.stage(activate, environment))
    with pytest.raises(Refusal, match="artifact"):
        repo.stage(conclude, last | {"SANDBOXD_ACTIVATION": "another"})
    assert not issue["locked"]

    repo.hub.before["issues/lock"] = lambda: reply({"message": "Not accessible"}, 403)
    with pytest.raises(Refusal, match="lock-for-agent"):
        repo.stage(activate, environment)
    assert "could not lock" in issue["_comments"][-1]["body"]

    issue["locked"] = True  # by a moderator
    repo.stage(conclude, ending(environment, repo.stage(activate, environment)))
    assert issue["locked"]
