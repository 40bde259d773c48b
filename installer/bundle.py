"""`PYTHON installer/bundle.py DIRECTORY` writes there a bundle for that Python and this kind of processor.

The bundle holds the packages as they will lie, with their bytecode, so installing needs neither pip nor a network.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import distributions
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent


def build(directory: Path, scratch: Path) -> Path:
    packages = _install_packages(scratch / "venv")
    [own] = distributions(name="sandboxd", path=[str(packages)])
    python, machine = f"{sys.version_info[0]}.{sys.version_info[1]}", platform.machine()
    top = scratch / f"sandboxd-{own.version}-python{python}-{machine}"
    shutil.copytree(CHECKOUT / "systemd", top / "systemd")
    for name in ("install", "setup.py", "config.yaml", "environment"):
        shutil.copy(HERE / name, top)
    about = {"version": own.version, "python": python, "machine": machine, "glibc": _least_glibc(packages)}
    (top / "bundle.json").write_text(json.dumps(about) + "\n")
    packages.rename(top / "packages")
    directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path := directory / f"{top.name}.tar.gz", "w:gz", compresslevel=4) as archive:
        archive.add(top, top.name, filter=_as_roots)
    return path


def _install_packages(venv: Path) -> Path:
    """pip stays among them: sandboxd asks it for its default index."""
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip: list[str | Path] = [venv / "bin/python", "-m", "pip", "--disable-pip-version-check"]
    pip += [] if sys.stderr.isatty() else ["--quiet"]  # this can take minutes, so a person sees it move
    wanted = ["-r", CHECKOUT / "requirements/base.txt", CHECKOUT]
    subprocess.run([*pip, "install", "--no-deps", *map(str, wanted)], stdout=sys.stderr, check=True)
    [packages] = venv.glob("lib/python*/site-packages")
    if (packages / "setuptools").exists():  # Python 3.11 adds it, and it slows every start
        subprocess.run([*pip, "uninstall", "--yes", "setuptools"], stdout=sys.stderr, check=True)
    for origin in packages.glob("sandboxd-*.dist-info/direct_url.json"):
        origin.unlink()
    return packages


def _least_glibc(packages: Path) -> str:
    """Each wheel's tags say what it runs on. One that was compiled here needs what this machine has."""
    needs = []
    for wheel in packages.glob("*.dist-info/WHEEL"):
        tags = wheel.read_text()
        if minors := re.findall(r"manylinux_2_(\d+)", tags):
            needs.append(min(map(int, minors)))
        elif "-linux_" in tags and platform.libc_ver()[0] == "glibc":
            needs.append(int(platform.libc_ver()[1].split(".")[1]))
    return f"2.{max(needs)}" if needs else ""


def _as_roots(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    member.mtime = int(member.mtime)  # a fraction takes a header of its own
    return member


def main() -> None:
    os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            print(build(Path(sys.argv[1]), Path(scratch)))
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(f"sandboxd: cannot build the bundle: {error}")


if __name__ == "__main__":
    main()
