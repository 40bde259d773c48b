"""Compiling workflows, against the command's own start-up and what ruamel.yaml takes for their YAML alone."""

import io
import shutil
import sys
from collections.abc import Iterator

from ruamel.yaml import YAML

from bench.figures import Row, in_turns, milliseconds
from bench.setting import Setting
from lab.places import CHECKOUT, SANDBOXD

CORPUS = CHECKOUT.parent / "shared/corpus/agentics/workflows"
PLAIN = """---
on: {slash_command: dedupe}
permissions: {contents: read, issues: read}
network: {allowed: [defaults, python]}
safe-outputs:
  add-comment:
---
Find duplicates of #${{ github.event.issue.number }}.
"""


def measure(setting: Setting) -> Iterator[Row]:
    (directory := setting.directory / "workflows/.github/workflows").mkdir(parents=True)

    def compiling(*names: str) -> float:
        for lock in directory.glob("*.lock.yml"):  # so that each is written
            lock.unlink()
        return milliseconds(lambda: setting.call(SANDBOXD, "compile", *names, cwd=directory))()

    def one(work: str, name: str) -> Row:
        helping = milliseconds(lambda: setting.call(SANDBOXD, "--help"))
        ms = in_turns({"ours": lambda: compiling(name), "peer": helping}, rounds=10, rest=0)
        return Row(work, "ms", ms["ours"], "`sandboxd --help`", ms["peer"], at_most=4)

    (plain := directory / "dedupe.md").write_text(PLAIN)
    yield one("`sandboxd compile` of a plain workflow", plain.name)
    yield Row("its lock", "KB", plain.with_suffix(".lock.yml").stat().st_size / 1000, at_most=10)
    plain.unlink()
    if not CORPUS.is_dir():
        print(f"The other workflow rows need githubnext/agentics' workflows in {CORPUS}", file=sys.stderr)
        return
    shutil.copytree(CORPUS, directory, dirs_exist_ok=True)
    yield one("`sandboxd compile` of repo-assist.md", "repo-assist.md")

    compiling()
    yaml = YAML()
    locks = {path: yaml.load(path) for path in directory.glob("*.lock.yml")}
    sources = [path.with_name(path.name.replace(".lock.yml", ".md")) for path in locks]

    def yaml_alone() -> None:
        """In a process that has started already, and to memory. Ours is the whole command."""
        for source, lock in zip(sources, locks.values(), strict=True):
            yaml.load(source.read_text().split("\n---")[0])
            yaml.dump(lock, io.StringIO())

    ms = in_turns({"ours": compiling, "peer": milliseconds(yaml_alone)}, rounds=3, rest=0)
    yield Row(f"`sandboxd compile` of {len(locks)} workflows", "ms", ms["ours"], "ruamel.yaml", ms["peer"], at_most=2)
