"""A repository of its own on the stand-in GitHub, whose outputs the lab's daemon records."""

import secrets
import time
from contextlib import closing

import pytest

from sandboxd.cli.client import Daemon
from sandboxd.feedback import asking, lessons, syncing
from sandboxd.feedback.recording import Recorder
from sandboxd.outputs import applying
from sandboxd.store.feedback_types import DAY, Output
from tests.test_outputs_apply import Job


class Project(Job):
    def __init__(self, directory, trust):
        super().__init__(directory, trust)
        self.app = self.hub.app = self.hub.repository(f"acme/app-{secrets.token_hex(4)}")
        self.issue = self.app.issue("It crashes", "At start.", "stranger", labels=["bug"])
        self.environment |= self.hub.environment(self.issue)

    def again(self, vetted=None, staged=False, approve=None, journal=None, is_recorded=True):
        vetted = vetted or self.vetted()
        record = Recorder(vetted.context, str(self.directory)).record if is_recorded else None
        options = {"staged": staged, "approve": approve, "journal": journal, "record": record}
        applying.apply(vetted, self.environment, report=lambda _: None, **options)
        return vetted.outcomes

    def says(self, body):
        self.applies({"add-comment": None}, {"type": "add_comment", "body": body})
        return self.issue["_comments"][-1]

    def sync(self, days_later=0, limit=100):
        """Returns its problems."""
        with closing(Daemon()) as daemon, pytest.MonkeyPatch.context() as patch:
            now = time.time() + days_later * DAY
            patch.setattr(syncing, "time", type("Clock", (), {"time": lambda: now}))
            steps = [*syncing.sync(daemon, self.environment, self.app.name, limit)]
        assert self.hub.violations == []
        return [each.problem for each in steps if each.problem]

    def outputs(self):
        """The oldest first."""
        with closing(Daemon()) as daemon:
            found = asking.fetch(daemon, "/v1/outcomes", list[Output], repository=self.app.name)
        return sorted(found, key=lambda each: (each.time, int(each.key.rpartition("-")[2])))

    def fates(self, days_later=0):
        assert self.sync(days_later) == []
        return [" ".join([f"{each.verdict}:", *each.signals]) for each in self.outputs()]

    def lessons(self):
        with closing(Daemon()) as daemon:
            return lessons.listing(daemon, self.app.name)

    def learns(self):
        assert self.sync() == []
        return [each.text for each in reversed(self.lessons())]


@pytest.fixture
def project(internet, daemon, tmp_path, monkeypatch):
    variables = internet.trust_variables() | {"SANDBOXD_SOCKET": str(daemon.socket), "XDG_STATE_HOME": str(tmp_path)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    made = Project(tmp_path / "job", variables)
    internet.site("api.github.com", made.hub)
    return made
