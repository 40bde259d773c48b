"""The lab's internet, one daemon, and callers who use it through the installed command."""

import json
import os
import shutil
import subprocess
import tempfile
import urllib.request
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from lab.daemon import Daemon
from lab.internet import Internet
from lab.places import AGENTS, scratch
from lab.system import own_etc
from sandboxd.store.database import Database
from tests.caller import ALICE, BOB, Caller

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--claims", help="Run only the files that no other lab has claimed in this directory.")


@cache
def _is_claimed_here(claim):
    with suppress(FileExistsError):
        claim.mkdir()
        return True
    return False


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    claims = item.config.getoption("--claims")
    return True if claims and not _is_claimed_here(Path(claims, item.path.name)) else None


@pytest.fixture(scope="session")
def _internet():
    return Internet(scratch() / "internet")


@pytest.fixture
def internet(_internet):
    urllib.request.install_opener(None)  # it keeps the roots that an earlier test trusted
    yield _internet
    _internet.reset()


@pytest.fixture(scope="session")
def daemon(_internet):
    daemon = Daemon(scratch() / "daemon", _internet.trust_variables())
    yield daemon
    assert daemon.stop() == ""


@pytest.fixture(scope="session")
def _postgres():
    from lab.postgres import Postgres

    with closing(Postgres()) as server:
        yield server


@pytest.fixture
def postgres(_postgres):
    """For heavy tests. `postgres.new_database()` gives a URL for the operator's `store`."""
    yield _postgres
    _postgres.start()


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.heavy)])
def database(request, tmp_path):
    """An empty store, on each engine."""
    is_file = request.param == "sqlite"
    place = str(tmp_path / "store") if is_file else request.getfixturevalue("postgres").new_database()
    with closing(Database(place)) as database:
        yield database


@pytest.fixture
def public():
    """A directory of the host that anyone may read and that no cover hides."""
    directory = Path(tempfile.mkdtemp(dir=os.environ["LAB_PUBLIC"]))
    directory.chmod(0o755)
    yield directory
    shutil.rmtree(directory)


@pytest.fixture
def etc(internet, daemon):
    """An /etc for the test to change, whose store of roots holds the lab's CA."""
    with own_etc(internet.authority.file) as path:
        yield path


@pytest.fixture
def new_caller(daemon, internet):
    def make(uid):
        top = Path(tempfile.mkdtemp())
        return Caller(uid, top, {"SANDBOXD_SOCKET": str(daemon.socket), **internet.trust_variables()})

    return make


@pytest.fixture
def operate(internet):
    """Gives callers a daemon of their own, under an operator's file."""
    daemons = []

    def start(settings, *callers, wrapper=()):
        top = Path(tempfile.mkdtemp())
        top.chmod(0o755)
        (config := top / "config.yaml").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        config.chmod(0o600)
        daemons.append(daemon := Daemon(top, {"SANDBOXD_CONFIG": str(config), **internet.trust_variables()}, wrapper))
        for caller in callers:
            caller.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
        return daemon

    yield start
    assert [daemon.stop() for daemon in daemons] == [""] * len(daemons)


@pytest.fixture(scope="module")
def agents():
    """Where any jail can read them, even with the checkout in /tmp. Read-only, so no clean-up reaches the real ones."""
    (place := Path(os.environ["LAB_PUBLIC"], "agents/node_modules")).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-o", "bind,ro", AGENTS, place], check=True)
    yield place
    subprocess.run(["umount", "--lazy", place], check=True)


@pytest.fixture
def root(new_caller):
    return new_caller(0)


@pytest.fixture
def alice(new_caller):
    return new_caller(ALICE)


@pytest.fixture
def bob(new_caller):
    return new_caller(BOB)


@pytest.fixture(params=[0, ALICE], ids=["root", "alice"])
def anyone(request, new_caller):
    return new_caller(request.param)
