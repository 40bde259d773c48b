"""`sandboxd logs` and `sandboxd report`: all is shown or counted, and what an agent chose stays text."""

import codecs
import json
import re
import subprocess
import tracemalloc
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from firewall.alerts import Alert
from firewall.events import NetworkVerdict
from lab.daemon import Daemon
from lab.models import ScriptedModel
from lab.places import SANDBOXD
from proxy.llm.events import ModelCallEnded, ModelCallStarted, Usage
from sandboxd.audit.events import CallRefused, FileTouched, ProgramStarted
from sandboxd.cli.reports import gather, timeline
from sandboxd.records.events import FilesChanged, RunEnded
from tests.caller import KEY
from tests.records import write_record

FORMATS = ("text", "markdown", "json", "html")
HOSTILE = (
    "EVIL\x1b[2J\x9b\u202e\r\n```\n# x\n` <script>document.title='ran'</script><img src=x onerror=alert(1)> "
    "[a](http://evil.test) ![b](http://evil.test) @octocat #1 | </style>\"'>\n::error::x ##[error]x ``"
)


def program(*arguments, pid=2):
    return ProgramStarted(pid, 1, "sh", f"/usr/bin/{arguments[0]}", [*arguments])


def connection(host, allowed):
    return NetworkVerdict("connect", host, 443, allowed, "a rule allows it" if allowed else "no rule allows it")


def model_call(seconds, number, model="m"):
    about = number, "anthropic", "POST /v1/messages", model
    ended = ModelCallEnded(*about, 200, 0.1, Usage(input=10, output=5), 0.5)
    return [(seconds, ModelCallStarted(*about, 100)), (seconds + 0.1, ended)]


@pytest.fixture
def reader(alice):
    """No root, and no daemon."""
    del alice.environment["SANDBOXD_SOCKET"]

    def read(*arguments, **options):
        done = alice.sandboxd(*map(str, arguments), **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return read


@pytest.fixture
def varied(tmp_path):
    """Out of order, as batches arrive, and with types that this version does not know."""
    events = [
        (4, connection("api.good.test", True)),
        (5, connection("notgood.test", False)),
        *model_call(1, 1),
        (3, program("curl", "two words")),
        (6, CallRefused("keyctl", 3, "python3")),
        (7, FileTouched("decoy", "/home/a/.netrc", 3, "cat")),
        (8, Alert("canary", "a decoy was sent")),
        (9, FilesChanged("/work", ["a.py"], ["b.py"])),
    ]
    path = write_record(tmp_path, events)
    newer = {"time": "2026-03-01T14:00:02Z", "type": "tool.call", "tool": "search", "allowed": False, "with": {"q": 1}}
    path.write_text(path.read_text() + json.dumps(newer) + "\n")
    return path


@pytest.fixture
def hostile(tmp_path):
    events = [
        *((1, ProgramStarted(2, 1, HOSTILE, HOSTILE, [HOSTILE, str(n)])) for n in range(20)),
        (2, connection(HOSTILE, False)),
        (2, connection(HOSTILE, True)),
        *model_call(3, 1, HOSTILE),
        (4, FileTouched("environ", HOSTILE, 2, HOSTILE)),
        (5, Alert("canary", HOSTILE)),
        (6, FilesChanged(HOSTILE, [HOSTILE])),
    ]
    return write_record(tmp_path, events, [HOSTILE], RunEnded("exited", 1, HOSTILE))


@pytest.mark.parametrize(
    "flags, seconds",
    [
        ("--type network", [4, 5]),
        ("--type llm.call,alert --type tool", [1, 8, 2]),
        ("--type file", [7]),
        ("--verdict denied", [5, 6, 2]),
        ("--verdict allowed --type network", [4]),
        ("--host GOOD.test", [4]),
        ("--since 14:00:04 --until 2026-03-01T15:00:05+01:00", [4, 5]),
        ("--since 1s", []),
        ("--grep NETRC", [7]),
    ],
)
def test_logs_filters(reader, varied, flags, seconds):
    assert [int(line[6:8]) for line in reader("logs", varied, *flags.split()).splitlines()] == seconds


def test_a_followed_log_is_filtered_as_it_comes(root):
    with root.running("echo ready; getent hosts one.test other.test; read x; getent hosts late.one.test") as client:
        follower = root.popen("logs", "-f", "--json", "--host=one.test", "--verdict=denied", root.last_run()["id"])
        assert json.loads(follower.stdout.readline())["host"] == "one.test"
        client.communicate("\n")
    rest = follower.communicate(timeout=10)[0]
    assert {json.loads(line)["host"] for line in rest.splitlines()} - {"one.test"} == {"late.one.test"}


def test_a_real_run_is_reported_in_every_format(alice, bob, internet):
    internet.site("api.anthropic.com", ScriptedModel(KEY))
    script = """curl -s http://$H.test; curl -s $ANTHROPIC_BASE_URL/v1/messages -d '{"model": "m"}'"""
    alice.output(script, "--llm", "anthropic", "--env", "H=unlisted", env={"ANTHROPIC_API_KEY": KEY})
    run = alice.last_run()
    for form in FORMATS:
        said = alice.sandboxd("report", run["id"], "--format", form).stdout
        assert all(word in said for word in (run["id"], "unlisted.test", "llm.call", "exited, status 0"))
    alice.sandboxd("report", run["id"], "-o", "report.json")
    assert json.loads((alice.workspace / "report.json").read_text())["result"] == run | {"signature": None}
    assert "you have no run" in bob.sandboxd("report", run["id"]).stderr


def test_alerts_come_first_and_the_timeline_is_in_order_of_time(reader, varied):
    assert [row["type"] for row in json.loads(reader("report", varied, "--format=json"))["timeline"]] == (
        "run.started llm.request llm.call tool.call process.started network.verdict network.verdict syscall.refused "
        "file.touched alert files.changed run.ended"
    ).split()
    for form in ("text", "markdown", "html"):
        said = reader("report", varied, "--format", form)
        marks = [
            "a decoy was sent",
            "Summary",
            "Timeline",
            "tool=search",
            "/usr/bin/curl ",
            "DENY  keyctl",
            "deleted: b.py",
        ]
        at = 0
        for mark in marks:
            at = said.index(mark, at)
        assert said.index(marks[0]) < said.index("Summary")


def test_a_build_of_5000_programs_fits_a_screen_and_the_odd_one_shows(reader, tmp_path):
    events = [(n / 100, program(("gcc", "cc1", "as")[n % 3], f"file{n}.c", pid=n)) for n in range(5000)]
    path = write_record(tmp_path, [*events, (25, program("curl", "evil.test"))])
    said, report = reader("report", path), json.loads(reader("report", path, "--format=json"))
    assert len(said.splitlines()) < 50 and "/usr/bin/curl evil.test" in said and "1,667 times" in said
    assert sum(row["count"] for row in report["timeline"]) == report["events"] == 5003


def test_a_flood_of_different_programs_does_not_fold_a_denial_away(reader, tmp_path):
    events = [(1, program(f"test{n}")) for n in range(500)] + [(2, connection(f"h{n}.test", False)) for n in range(30)]
    rows = json.loads(reader("report", write_record(tmp_path, events), "--format=json"))["timeline"]
    assert [row["count"] for row in rows if row["level"] == "warning"] == [1] * 30
    assert len(rows) < 140


def test_markdown_fits_a_job_summary_and_counts_what_it_leaves_out(reader, tmp_path):
    events = [(n * 10, program("sh", f"{n}" + "\U0001f600" * 2000)) for n in range(1500)]
    events += [(n, Alert("canary", "\U0001f600" * 2000)) for n in range(300)]
    path = write_record(tmp_path, [*events, (15_000, connection("last.test", False))])
    said = reader("report", path, "--format=markdown")
    assert 900_000 < len(said.encode()) < 1 << 20
    rows = re.findall(r"^[-! ] [\d:.]{12}  [a-z.]+  +(?:(\d+) times)?", said.partition("### Timeline")[2], re.M)
    left_out = int(re.search(r"([\d,]+) events are left out", said)[1].replace(",", ""))
    assert sum(int(count or 1) for count in rows) + left_out == 1803
    assert "run.ended  " in said and "and 200 more" in said


def test_memory_does_not_grow_with_the_record(monkeypatch):
    for module, name in ((timeline, "WINDOW"), (timeline, "MAX_ROWS"), (gather, "MAX_TALLIED")):
        monkeypatch.setattr(module, name, 200)

    def peak(count):
        event = b'{"time":"2026-03-01T%02d:%02d:00Z","type":"process.started","program":"p%d"}\n'
        tracemalloc.start()
        report = gather.gather(event % (*divmod(n // 20, 60), n) for n in range(count))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(row.count for row in report.timeline) + report.left_out == count
        return most

    assert peak(1000) * 1.5 > peak(10_000)


def test_hostile_text_cannot_drive_a_terminal_or_the_runner(reader, hostile):
    for arguments in (["logs"], ["logs", "--json"], *(["report", "--format", form] for form in FORMATS)):
        said = reader(*arguments, hostile, env={"GITHUB_ACTIONS": "true"})
        assert "EVIL" in said and said.replace("\n", "").isprintable()
        assert not re.search(r"^\s*::|##\[", said, re.M)


def test_hostile_text_is_only_ever_code_in_markdown(reader, hostile):
    blocks = MarkdownIt("commonmark").enable("table").parse(reader("report", hostile, "--format=markdown"))
    tokens = [token for block in blocks for token in block.children or [block]]
    assert {token.type for token in tokens if re.search("EVIL|octocat|evil", token.content)} == {"fence", "code_inline"}
    assert not {"link_open", "image", "html_inline", "html_block"} & {token.type for token in tokens}


def test_hostile_text_makes_no_markup_in_html(reader, hostile):
    tags, attributes = set(), set()

    class Parser(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag)
            attributes.update(name for name, _ in pairs)

    Parser().feed(page := reader("report", hostile, "--format=html"))
    assert "&lt;script&gt;" in page and "default-src 'none'" in page and "details" in tags
    assert not tags & {"script", "img", "a", "link"} and not attributes & {"src", "href", "onerror", "style"}


@pytest.mark.heavy
def test_chromium_takes_the_style_and_would_run_no_script(reader, hostile, tmp_path):
    def opened(page):
        (file := tmp_path / "report.html").write_text(page)
        flags = ["--headless", "--no-sandbox", "--enable-logging=stderr", f"--user-data-dir={tmp_path}/profile"]
        done = subprocess.run(["chromium", *flags, "--dump-dom", file], capture_output=True, text=True, check=True)
        return "<title>sandboxd run" in done.stdout, "Content Security Policy" in done.stderr

    page = reader("report", hostile, "--format=html")
    assert opened(page) == (True, False)
    assert opened(page.replace("<main>", "<main><script>document.title='ran'</script>")) == (True, True)


def test_a_copy_that_an_editor_saved_or_a_crash_tore_is_still_reported(reader, varied):
    said, data = reader("report", varied), varied.read_bytes()
    varied.write_bytes(codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n") + b"\r\n")
    assert reader("report", varied) == said
    varied.write_bytes(data + b'[]\n{"time":"2026-03-01T14:00:02","type":"llm.call","usage":7}\n{"v":1,"se\0\0')
    said = reader("report", varied)
    assert "were skipped: 2" in said and "not summed up: 2" in said and "usage=7" in said


def test_bad_input_names_the_cause(alice, varied):
    (wide := alice.workspace / "wide.jsonl").write_text(varied.read_text(), "utf-16")
    for arguments, why in [
        (["report", "no/such.jsonl"], "is no file"),
        (["report", varied.with_name("result.json")], "holds no events"),
        (["report", wide], "UTF-16"),
        (["report", varied, "-o", varied], "the record itself"),
        (["report", varied, "-o", "no/such/file"], "No such file"),
        (["logs", varied, "--since", "noon"], "is not a time"),
        (["logs", varied, "--follow"], "need a run's id"),
    ]:
        done = alice.sandboxd(*arguments)
        assert (done.returncode, why in done.stderr) == (125, True), done.stderr


def test_a_report_is_not_written_through_a_link_that_the_agent_left(alice):
    alice.on_host("echo mine > ~/.profile")
    alice.output("ln -s ~/.profile report.txt")
    run = alice.last_run()["id"]
    done = alice.sandboxd("report", run, "-o", "report.txt")
    assert (done.returncode, "is a link" in done.stderr, alice.on_host("cat ~/.profile")) == (125, True, "mine\n")
    assert alice.sandboxd("report", run, "-o", "other.txt").returncode == 0
    assert f"Run {run}" in alice.on_host(f"{SANDBOXD} report {run} -o /dev/stdout | cat")


def test_direct_writes_and_unlisted_changes_are_counted(reader, tmp_path):
    events = [FileTouched("written", "/m/a"), FilesChanged("/work", ["a"]), FilesChanged("/work", unlisted=7000)]
    path = write_record(tmp_path / "state", [*enumerate(events)])
    assert "1 written, 7,000 more changed but not listed, 1 written in direct mounts" in reader("report", path)
    assert "/work: 7,000 more changed but not listed" in reader("logs", path)


def test_a_followed_log_that_the_daemons_death_cuts_short_says_so(root, tmp_path):
    daemon = Daemon(tmp_path)
    root.environment["SANDBOXD_SOCKET"] = str(daemon.socket)
    with root.running("echo ready; exec sleep 60"), root.popen("logs", "-f", root.last_run()["id"]) as follower:
        assert "run.started" in follower.stdout.readline()
        daemon.process.kill()
        assert ("before the run's end" in follower.communicate(timeout=10)[1], follower.returncode) == (True, 125)
    daemon.stop()
