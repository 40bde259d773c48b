"""Proposed commits, from real git's repository to the data that is pushed."""

import base64
import hashlib
import os
import random
import subprocess
import time
import zlib

import pytest

from sandboxd.outputs import sanitise, settings
from sandboxd.outputs.attachments import Files, Inline
from sandboxd.outputs.changes import EXECUTABLE, LINK, REGULAR, SUBMODULE, Changes, Commit, FileChange
from sandboxd.outputs.code import packing
from sandboxd.outputs.code.reading import read_bundle
from sandboxd.outputs.code.rules import check_changes
from sandboxd.outputs.item import Item, Rejected

TEXT = b"".join(b"line %d of a text\n" % number for number in range(2000))
WHO = {f"GIT_{role}_{key}": "a@b.test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **WHO}


class Checkout:
    def __init__(self, path):
        self.path = path

    def output(self, *words):
        return subprocess.run(["git", *words], cwd=self.path, env=ENVIRONMENT, check=True, capture_output=True).stdout

    def git(self, line):
        return self.output(*line.split()).decode().strip()

    def commit(self, files, message="Change"):
        for name, content in files.items():
            if content is None:
                self.output("rm", "-r", name)
            else:
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).write_bytes(content)
        self.git("add -A")
        self.output("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse HEAD")

    def clone(self, options=""):
        self.git(f"clone {options} file://{self.path} ../clone")
        return Checkout(self.path.parent / "clone")

    def pack(self, branch=None, start=None, onto=None, is_new=True):
        given = packing.request(branch, start, onto, is_new)
        return subprocess.run(packing.COMMAND, input=given, cwd=self.path, env=ENVIRONMENT, capture_output=True)

    def proposed(self, **asked):
        done = self.pack(**asked)
        assert done.returncode == 0, done.stderr
        return read_bundle(done.stdout)

    def complaint(self, **asked):
        done = self.pack(**asked)
        assert (done.returncode, done.stdout) == (1, b"")
        return done.stderr.decode()


@pytest.fixture
def origin(tmp_path):
    (origin := Checkout(tmp_path / "origin")).path.mkdir()
    origin.git("init -b main --template=")
    origin.commit({"src/a.py": TEXT, "src/deep/b.py": b"b\n", "package.json": b"{}\n"})
    origin.base = origin.commit({"other/big": random.randbytes(100_000)})
    return origin


def outline(changes):
    return changes.base, [[file.path for file in commit.files] for commit in changes.commits]


def test_a_bundle_has_the_commits_whole_and_little_else(origin):
    work = origin.clone()
    work.git("switch -c fix")
    work.commit({"src/a.py": TEXT + b"more\n", "доки/a b.bin": b"\0\1"}, "First\n\nWhy.")
    (work.path / "src/a.py").chmod(0o755)
    work.commit({"src/deep/b.py": None, "src/deep": b"now a file"}, "Second")
    work.git("switch main")

    bundle = work.pack("fix", origin.base, "main").stdout
    first = [FileChange("src/a.py", TEXT, TEXT + b"more\n"), FileChange("доки/a b.bin", None, b"\0\1", old_mode=0)]
    second = [
        FileChange("src/a.py", TEXT + b"more\n", TEXT + b"more\n", REGULAR, EXECUTABLE),
        FileChange("src/deep", None, b"now a file", old_mode=0),
        FileChange("src/deep/b.py", b"b\n", None, new_mode=0),
    ]
    expected = Changes(origin.base, [Commit("First\n\nWhy.\n", first), Commit("Second\n", second)])
    assert Inline().changes({"bundle": base64.b64encode(bundle).decode()}) == expected
    assert len(bundle) < 10_000


@pytest.mark.parametrize("depth", [1, 2])
def test_a_detached_shallow_checkout_with_no_refs_builds_on_its_start(origin, depth):
    origin.commit({"later": b""})
    work = origin.clone(f"--depth {depth}")
    work.git("switch --detach")
    work.git("remote remove origin")
    start = packing.start_of(str(work.path))
    work.commit({"new": b""})
    assert outline(work.proposed(start=start, onto="main")) == (origin.git("rev-parse HEAD"), [["new"]])


@pytest.mark.parametrize("source", ["topic:refs/remotes/origin/topic", "refs/pull/1/head:topic", "topic"])
def test_only_new_commits_are_added_to_a_branch_that_was_fetched_in_the_run(origin, source):
    work = origin.clone("--single-branch")
    origin.git("switch -c topic")
    head = origin.commit({"theirs": b""})
    origin.git("update-ref refs/pull/1/head HEAD")
    work.git(f"fetch origin {source}")
    work.git("switch --detach FETCH_HEAD")
    if ":" in source:
        work.git("fetch origin main")
    work.commit({"ours": b""})
    assert outline(work.proposed(start=origin.base, onto="main", is_new=False)) == (head, [["ours"]])
    assert outline(work.proposed(start=head, onto="main")) == (origin.base, [["theirs"], ["ours"]])


def test_the_agent_is_told_what_to_put_right(origin, tmp_path):
    work = origin.clone()
    assert "not a git checkout" in Checkout(tmp_path).complaint()
    assert "Nothing is committed" in work.complaint()
    assert "no local branch $(id)" in work.complaint(branch="$(id)")
    (work.path / "new").touch()
    assert "not committed" in work.complaint()
    work.commit({})
    origin.commit({"theirs": b""})
    work.git("pull --no-rebase --no-edit")
    assert "is a merge commit" in work.complaint(onto="main")
    work.git("rebase origin/main")
    assert outline(work.proposed(onto="main")) == (origin.git("rev-parse HEAD"), [["new"]])
    work.git("update-ref refs/remotes/pull/1/merge HEAD^")
    assert "trial merge" in work.complaint(is_new=False)
    work.git("switch --orphan alone")
    work.commit({"new": b""})
    assert "shares no history" in work.complaint(onto="main")


def test_the_start_is_read_from_gits_files(origin, tmp_path):
    assert packing.start_of(str(origin.path)) == origin.base
    origin.git("worktree add -b side ../side HEAD^")
    origin.git("pack-refs --all")
    assert packing.start_of(str(origin.path)) == origin.base
    assert packing.start_of(str(tmp_path / "side")) == origin.git("rev-parse side")
    origin.git("switch --orphan unborn")
    os.mkfifo(tmp_path / ".git")
    assert packing.start_of(str(origin.path)) is packing.start_of(str(tmp_path)) is None


class Forged:
    """A bundle of objects that git would not make."""

    def __init__(self):
        self.entries = []
        self.base = self.commit(self.tree())
        self.blob = self.add("blob", b"text")

    def entry(self, code, content, size=None, base=b""):
        size = len(content) if size is None else size
        head = [code << 4 | size & 15, *(size >> shift & 127 for shift in range(4, size.bit_length(), 7))]
        self.entries.append(bytes([*(each | 128 for each in head[:-1]), head[-1]]) + base + zlib.compress(content, 1))

    def add(self, kind, content):
        self.entry(["commit", "tree", "blob"].index(kind) + 1, content)
        return hashlib.sha1(f"{kind} {len(content)}\0".encode() + content).hexdigest()

    def tree(self, *entries):
        return self.add("tree", b"".join(b"%o %b\0%b" % (mode, name, bytes.fromhex(id)) for mode, name, id in entries))

    def commit(self, tree, *parents):
        return self.add("commit", f"tree {tree}\n{''.join(f'parent {each}{chr(10)}' for each in parents)}\nm".encode())

    def bundle(self, tip=None, count=None):
        tip = tip or self.commit(self.tree((REGULAR, b"a", self.blob)), self.base)
        pack = b"PACK\0\0\0\2" + (count or len(self.entries)).to_bytes(4) + b"".join(self.entries)
        return f"# v2 git bundle\n-{self.base}\n{tip} HEAD\n\n".encode() + pack + hashlib.sha1(pack).digest()

    def read(self, *entries):
        return read_bundle(self.bundle(self.commit(self.tree(*entries), self.base)))


@pytest.mark.parametrize(
    "name",
    [
        *(b"..", b".", b"", b".git", b".GIT", b"GIT~1", b".git. ", b".git::$INDEX_ALLOCATION", b"a\\.git", b"..\\a"),
        *(".g\u200cit".encode(), "a\u202eb".encode(), b"\xff", b"a\nb", b"a\x1bb", b"a/b", b"a" * 1025),
    ],
    ids=lambda name: repr(name[:30]),
)
def test_a_bad_path_is_refused(name):
    forged = Forged()
    inner = forged.tree((REGULAR, b"config", forged.blob))
    assert forged.read((0o40000, b".gitx", inner)).files[0].path == ".gitx/config"
    with pytest.raises(Rejected, match=r"path|slash"):
        forged.read((0o40000, name, inner))


def test_a_history_must_be_plain_and_true():
    forged = Forged()
    file = (REGULAR, b"a", forged.blob)
    with pytest.raises(Rejected, match="name twice"):
        forged.read(file, (0o40000, b"a", forged.tree()))
    with pytest.raises(Rejected, match="damaged"):
        forged.read((0o104755, b"a", forged.blob))
    with pytest.raises(Rejected, match="missing"):
        forged.read((REGULAR, b"a", forged.tree()))
    line = [forged.base]
    for _ in range(101):
        line.append(forged.commit(forged.tree(file), line[-1]))
    assert len(read_bundle(forged.bundle(line[100])).commits) == 100
    with pytest.raises(Rejected, match="over 100 commits"):
        read_bundle(forged.bundle(line[101]))
    with pytest.raises(Rejected, match="is a merge"):
        read_bundle(forged.bundle(forged.commit(forged.tree(), *line[:2])))
    forged.entries.pop(2)
    forged.add("blob", b"another text")
    with pytest.raises(Rejected, match=r"blob \w+ is missing"):
        forged.read(file)


def test_bombs_are_refused_quickly():
    def refused(reason, prepare):
        forged = Forged()
        assert read_bundle(forged.bundle()).files
        bundle = prepare(forged) or forged.bundle()
        began = time.process_time()
        with pytest.raises(Rejected, match=reason):
            read_bundle(bundle)
        assert time.process_time() - began < 2

    def delta(forged, size, times):
        base = bytes.fromhex(forged.add("blob", bytes(1 << 16)))
        for _ in range(times):
            forged.entry(7, b"\x80\x80\x04" + b"\x80\x80\x80" + bytes([size >> 21]) + b"\x80" * (size >> 16), base=base)

    def repeated(forged, content, levels):
        entry = REGULAR, forged.add("blob", content)
        for _ in range(levels):
            entry = 0o40000, forged.tree((entry[0], b"a", entry[1]), (entry[0], b"b", entry[1]))
        return forged.bundle(forged.commit(entry[1], forged.base))

    refused("over 32 MiB", lambda forged: forged.entry(3, bytes(33 << 20)))
    refused("damaged", lambda forged: forged.entry(3, bytes(1 << 20), size=5))
    refused("over 32 MiB", lambda forged: delta(forged, 64 << 20, 1))
    refused("once unpacked", lambda forged: delta(forged, 30 << 20, 5))
    refused("100,000 objects", lambda forged: forged.bundle(count=1 << 31))
    refused("30,000 changes", lambda forged: repeated(forged, b"", 16))
    refused("bytes in changed files", lambda forged: repeated(forged, bytes(1 << 20), 8))


def test_damage_is_only_ever_a_rejection(origin):
    origin.commit({"src/a.py": TEXT[:-5]})
    bundle, chance = origin.pack(start=origin.base).stdout, random.Random(0)
    with pytest.raises(Rejected, match="checksum"):
        read_bundle(bundle[:-1])
    for _ in range(1000):
        damaged = bytearray(bundle[:-20])
        damaged[chance.randrange(900)] = chance.randrange(256)
        try:
            changes = read_bundle(bytes(damaged) + hashlib.sha1(damaged.partition(b"\n\n")[2]).digest())
        except Rejected:
            continue
        assert changes == read_bundle(bundle)


def adding(*names, content=b"text\n", message="Change"):
    return Commit(message, [FileChange(name, None, content, old_mode=0) for name in names])


def vetted(*commits, changes=None, **options):
    policy = settings.parse({"create-pull-request": {key.replace("_", "-"): value for key, value in options.items()}})
    item = Item(1, *policy.types["create_pull_request"], {}, changes or Changes("", [*commits]))
    check_changes(item, policy.general, sanitise.Rules())
    return item


@pytest.mark.parametrize(
    "path",
    [
        ".github/workflows/ci.yml",
        ".Claude/a",
        "web/Package.JSON",
        "CLAUDE.md",
        "a/gemini.md",
        "go.mod.",
        "g\u200co.mod",
    ],
)
def test_a_protected_file_is_blocked_though_a_later_commit_takes_it_back(path):
    commits = adding(path), Commit("Undo", [FileChange(path, b"text\n", None, new_mode=0)])
    with pytest.raises(Rejected, match="protected-files is blocked"):
        vetted(*commits)
    assert vetted(*commits, protected_files="allowed").protected == []
    assert vetted(*commits, protected_files="fallback-to-issue").protected == [path]


def test_protection_has_exceptions_and_no_workflow_is_pushed_for_review():
    plain = ["src/.hidden/a", ".gitignore", "my-package.json"]
    excepted = ["web/package.json", ".changeset/a.txt", ".github/workflows/a.md"]
    still = [".changeset/go.mod", ".husky/package.json", ".github/a.md:b.yml"]
    setting = {"policy": "request-review", "exclude": ["package.json", ".changeset/", ".github/**/*.md"]}
    assert vetted(adding(*plain, *excepted, *still), protected_files=setting).protected == sorted(still)
    for path in (".github/workflows/a.yml", ".github/actions/a/action.yml"):
        with pytest.raises(Rejected, match="before anyone reviews it"):
            vetted(adding(path), protected_files=setting)


def test_files_are_excluded_first_and_then_must_be_allowed():
    options = {"excluded_files": ["*.lock", "dist/"], "allowed_files": ["src/*.py", "**/*.txt"]}
    item = vetted(adding("a/uv.lock"), adding("src/a.py", "dist/a/b", "a.txt", "a/b/c.txt"), **options)
    assert outline(item.changes) == ("", [["src/a.py", "a.txt", "a/b/c.txt"]])
    with pytest.raises(Rejected, match=r"'src/a/b\.py': not among the allowed-files"):
        vetted(adding("src/a/b.py"), **options)
    with pytest.raises(Rejected, match="protected"):
        vetted(adding("requirements.txt"), **options)

    item = vetted(adding("uv.lock"), **options)
    assert (item.changes.commits, item.notes[-1]) == ([], "there are no changes, so nothing is pushed")
    with pytest.raises(Rejected, match="if-no-changes"):
        vetted(adding("uv.lock"), if_no_changes="error", **options)


@pytest.mark.parametrize("pattern", ["build", "/build", "/build/", "build/*", "bu*"])
def test_a_directory_is_excluded_however_it_is_spelt(pattern):
    item = vetted(adding("build/a/b.log", "src/a"), excluded_files=[pattern])
    assert outline(item.changes) == ("", [["src/a"]])


def test_the_size_is_that_of_the_diff():
    edit = Commit("Edit", [FileChange("a", TEXT, b"first\n" + TEXT + b"last\n")])
    rename = Commit("Rename", [FileChange("a", TEXT, None), FileChange("b", None, TEXT)])
    vetted(edit, rename, max_patch_size=1, max_patch_files=2)
    with pytest.raises(Rejected, match="max-patch-files is 1"):
        vetted(rename, max_patch_files=1)
    with pytest.raises(Rejected, match="max-patch-size is 1;"):
        vetted(Commit("Copy", [*rename.files, FileChange("c", None, TEXT)]), max_patch_size=1)
    reordered = b"".join(reversed(TEXT.splitlines(keepends=True)))
    for old, new in ((None, TEXT), (TEXT, None), (TEXT, reordered), (b"\0" + TEXT, b"\0" + TEXT + b"1")):
        with pytest.raises(Rejected, match="max-patch-size is 1;"):
            vetted(Commit("Edit", [FileChange("a", old, new)]), max_patch_size=1)
    large = bytes(17 << 20)
    vetted(chmod := Commit("Mode", [FileChange("a", large, large, REGULAR, EXECUTABLE)]))
    with pytest.raises(Rejected, match="taken whole"):
        vetted(chmod, chmod)


def test_links_and_submodules_are_rejected(origin):
    (origin.path / "link").symlink_to("src")
    origin.git("add link")
    origin.git(f"update-index --add --cacheinfo 160000,{'1' * 40},module")
    origin.git("commit -m Special")
    changes = origin.proposed(start=origin.base)
    assert [file.new_mode for file in changes.files] == [LINK, SUBMODULE]
    for excluded, reason in (("module", "a symbolic link"), ("link", "a submodule")):
        with pytest.raises(Rejected, match=reason):
            vetted(changes=changes, excluded_files=[excluded])
    vetted(changes=changes, excluded_files=["link", "module"])


def test_a_message_is_sanitised_and_names_no_requester():
    def message(text):
        return vetted(adding("a", message=text)).changes.commits[0].message

    assert message("Fix\n\nWhy.\n\nsandboxd-requester: ben\nCo-authored-by: ben <2+ben@b.test>\n") == "Fix\n\nWhy."
    assert "evil.test/x" not in message("See https://evil.test/x")
    assert message("") == "Apply the proposed changes"
    with pytest.raises(Rejected, match="disguised"):
        message("Fix\n\nSand\u200bboxd-Requester: ben")


@pytest.fixture
def files(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    return Files(str(tmp_path / "out"), hashlib.sha256())


@pytest.mark.parametrize("form", ["bundle", "mbox", "diff"])
def test_gh_aws_files_are_read_with_none_of_the_checkouts_configuration(origin, files, tmp_path, monkeypatch, form):
    work = origin.clone("--depth 1")
    origin.commit(
        {"src/a.py": TEXT + b"dos \r\n", "bin": b"\0\1", ".gitattributes": b"* filter=f\n"}, "[fix] Été\n\nWhy."
    )
    origin.commit({"src/deep/b.py": None, "moved.py": b"b\n"})
    span = f"{origin.base}..main"
    command = {
        "bundle": f"bundle create - {span}",
        "mbox": f"format-patch --stdout {span}",
        "diff": f"diff --binary {span}",
    }
    (tmp_path / "out/aw-1").write_bytes(origin.output(*command[form].split()))
    record = {"bundle_path" if form == "bundle" else "patch_path": "/tmp/gh-aw/aw-1", "title": "Title"}
    with pytest.raises(Rejected, match="top of a checkout"):
        vetted(changes=files.changes(record))

    for key in ("core.fsmonitor", "filter.f.clean", "filter.f.smudge"):
        work.output("config", key, f"touch {tmp_path}/ran")
    work.git("config apply.whitespace fix")
    work.git("config i18n.commitEncoding latin1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(work.path / ".git/config"))
    monkeypatch.chdir(work.path)
    before = {path: path.is_file() and path.read_bytes() for path in work.path.rglob("*")}
    changes, expected = files.changes(record), origin.proposed(start=origin.base)

    assert (changes.base, set(changes.files)) == (origin.base, set(expected.files))
    messages = ["Title"] if form == "diff" else ["[fix] Été\n\nWhy.", "Change"]
    assert [commit.message.strip() for commit in changes.commits] == messages
    assert before == {path: path.is_file() and path.read_bytes() for path in work.path.rglob("*")}
    assert not (tmp_path / "ran").exists()


def test_a_patch_is_judged_with_no_checkout(files, tmp_path):
    def patched(text, **more):
        name = hashlib.sha1(text.encode()).hexdigest()
        (tmp_path / "out" / name).write_text(text)
        return vetted(changes=files.changes({"bundle_path": "absent", "patch_path": name, **more})).changes

    add = "--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+new\n".format
    assert outline(patched(add("a/b"))) == ("", [["a/b"]])
    assert outline(patched(add("a"), base_commit="1" * 40)) == ("1" * 40, [["a"]])
    assert patched("").commits == []
    for start in ("\ufeff", "\n"):
        assert patched(f"{start}From: a <a@b.test>\nSubject: Kept\n\n---\n{add('a')}").commits[0].message == "Kept"
    for text, reason in (
        (add(".github/workflows/a.yml"), "protected"),
        ("--- a/package.json\n+++ b/package.json\n@@ -1 +1 @@\n-old\n+new\n", "protected"),
        ("diff --git a/go.mod b/x\nsimilarity index 100%\nrename from go.mod\nrename to x\n", "protected"),
        (add("../escaped"), "out of the checkout"),
        (add(".git/config"), "into .git"),
        ("no patch", "cannot read the patch"),
    ):
        with pytest.raises(Rejected, match=reason):
            patched(text)
    with pytest.raises(Rejected, match="base_commit"):
        patched(add("a"), base_commit="--help")


def test_a_record_names_only_regular_files_beside_it(files, tmp_path):
    out = tmp_path / "out"
    (out / "in").mkdir()
    for path in (out / "a.png", out / "in/b.png", tmp_path / "private"):
        path.write_text(path.name)
    (out / "link").symlink_to(tmp_path / "private")
    (out / "up").symlink_to(tmp_path)
    os.mkfifo(out / "pipe")
    with open(out / "huge", "wb") as huge:
        huge.truncate(33 << 20)

    empty = files.digest.hexdigest()
    for name in (
        "../private",
        str(tmp_path / "private"),
        "link",
        "up/private",
        "pipe",
        "in",
        "huge",
        "a\0",
        "/",
        5,
        None,
    ):
        with pytest.raises(Rejected):
            files.content({"path": name})
    with pytest.raises(Rejected, match="must end as path does"):
        files.content({"path": "absent.jpg", "fileName": "a.png"})
    assert files.digest.hexdigest() == empty
    assert files.content({"path": "in/b.png"}) == b"b.png"
    assert files.content({"path": "/elsewhere/shot.png", "fileName": "a.png"}) == b"a.png"
    assert files.digest.hexdigest() != empty
    (out / "a.png").write_text("changed")
    assert files.content({"path": "./a.png"}) == b"a.png"

    assert files.content({"path": "link", "content": "aGk="}) == b"hi"
    for record in ({"path": "a.png"}, {"content": "é"}, {"content": 5}):
        with pytest.raises(Rejected):
            Inline().content(record)


def test_commits_are_packed_in_a_jail(alice):
    script = """
        git init -qb main && git config user.name a && git config user.email a@b.test && git commit -qm Base --allow-empty
        start=$(git rev-parse HEAD) && echo text >new && git add new && git commit -qm New
        printf '\\0%s\\0main\\0yes\\0' "$start" | "$@" | base64 -w0
    """
    done = alice.sandboxd("run", "--", "bash", "-c", script, "bash", *packing.COMMAND)
    assert Inline().changes({"bundle": done.stdout}).commits == [adding("new", message="New\n")]
