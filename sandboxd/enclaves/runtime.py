"""An enclave's root: copies of the programs that it runs, each at its own path.

Copies, because whether a shared file's page is cached is a bit that one jail can set and another can read.
"""

import glob
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sandboxd.errors import Refusal
from sandboxd.linux import closing
from sandboxd.paths import ancestors

PROGRAMS = "/enclave/bin"
PATH = f"{PROGRAMS}:/usr/bin:/bin"
_MOUNTPOINTS = "proc sys dev tmp query awf enclave/home etc".split()
_TOOLS = """
    awk base64 basename bash cat chmod cmp cp cut date diff dirname du env false find grep gzip head id jq ln ls mkdir
    mktemp mv nl printf readlink realpath rg rm sed sh sha256sum sleep sort stat tail tar tee test touch tr true uname
    uniq wc which xargs
""".split()
# Beside libc. What an engine unpacks as it starts may load them.
_LOADED_LATE = "libdl.so.2 libgcc_s.so.1 libm.so.6 libpthread.so.0 librt.so.1 libstdc++.so.6 libutil.so.1".split()
# Copilot's CLI does not start without roots, though it makes no TLS connection.
_FILES = "/etc/ld.so.cache /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt".split()
_UNWANTED = "config-* *-packages ensurepip idlelib test tkinter turtledemo *.opt-?.pyc _tkinter* _test*".split()
_NEEDS = "dependencies", "optionalDependencies", "peerDependencies"
_NOT_OF_PYTHON = shutil.ignore_patterns(*_UNWANTED)


class Runtime:
    def __init__(self, root: str) -> None:
        self._root = root
        self._made: set[str] = set()  # directories

    def add_system(self) -> None:
        """sandboxd's own Python, and the machine's basic tools. Root may do this: no caller has a say in it."""
        for directory in (*_MOUNTPOINTS, PROGRAMS):
            os.makedirs(f"{self._root}/{directory}")
        os.chmod(f"{self._root}/tmp", 0o1777)
        open(f"{self._root}/etc/passwd", "x").close()
        python, library = os.path.realpath(sys.executable), sysconfig.get_path("stdlib")
        tools = [path for name in _TOOLS for top in ("/usr/bin", "/bin") if os.path.exists(path := f"{top}/{name}")]
        with ThreadPoolExecutor(1) as beside:
            listing = beside.submit(_libraries_of, {*map(os.path.realpath, tools)})
            libraries = _libraries_of([python], f"{library}/lib-dynload")
            self._add_tree(library, _NOT_OF_PYTHON)
        libraries |= listing.result()
        libc = os.path.dirname(next((each for each in libraries if "/libc.so" in each), "/lib/"))
        for path in (python, *tools, *libraries, *_FILES, *(f"{libc}/{name}" for name in _LOADED_LATE)):
            self._add(path)
        self._add_tree("/usr/lib/locale/C.utf8")
        for name in ("python", "python3"):
            os.symlink(python, f"{self._root}{PROGRAMS}/{name}")

    def add_program(self, name: str, search_path: str) -> None:
        """With its interpreter, its npm packages and its libraries. As the caller, whose PATH it is."""
        if not (found := shutil.which(name, path=search_path)):
            raise Refusal(f"{name} is not on PATH; install it in a step before the run")
        program = _behind_shim(os.path.realpath(found))
        os.symlink(program, f"{self._root}{PROGRAMS}/{name}")
        with open(program, "rb") as file:
            interpreter = re.match(rb"#! *(\S+).*?(\S*)\s*\n", file.readline(256))
        if interpreter and b"node" in (os.path.basename(interpreter[1]), interpreter[2]):
            self.add_program("node", search_path)
            self._add(os.fsdecode(interpreter[1]))
        packages = _packages(program)
        for package in packages:
            self._add_tree(package, shutil.ignore_patterns("node_modules", ".npmrc"))
        self._add(program)
        addons = (path for top in packages for path in glob.glob(f"{glob.escape(top)}/**/*.node", recursive=True))
        for path in _libraries_of([program, *addons]):
            self._add(path)

    def _add(self, path: str) -> None:
        if os.path.isfile(path) and not os.path.exists(copy := self._root + (real := self._lead_to(path))):
            _copy(real, copy)

    def _add_tree(self, path: str, ignore: object = None) -> None:
        if os.path.isdir(path):
            real = self._lead_to(path)
            for directory, below, names in os.walk(real):
                left_out = ignore(directory, below + names) if callable(ignore) else ()
                os.makedirs(self._root + directory, exist_ok=True)
                below[:] = [name for name in below if name not in left_out]
                for each in (f"{directory}/{name}" for name in below + names if name not in left_out):
                    if os.path.islink(each):
                        self._link(each)
                    elif os.path.isfile(each):
                        _copy(each, self._root + each)

    def _lead_to(self, path: str) -> str:
        """Makes the directories and links on the way, and returns where it ends."""
        real = "/"
        for name in path.split("/"):
            if real not in self._made:
                os.makedirs(self._root + real, exist_ok=True)
                self._made.add(real)
            if os.path.islink(real := os.path.normpath(os.path.join(real, name))):
                real = self._lead_to(os.path.join(os.path.dirname(real), self._link(real)))
        return real

    def _link(self, path: str) -> str:
        target = os.readlink(path)
        if not os.path.lexists(self._root + path):
            os.symlink(target, self._root + path)
        return target


def _copy(source: str, target: str) -> None:
    """In half of shutil's system calls."""
    with (
        closing(os.open(source, os.O_RDONLY)) as original,
        closing(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) as copy,
    ):
        status = os.fstat(original)
        while os.sendfile(copy, original, None, 1 << 30):
            pass
        os.chmod(copy, 0o755 if status.st_mode & 0o111 else 0o644)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))  # by which Python trusts its bytecode


def _libraries_of(programs: Iterable[str], modules: str | None = None) -> set[str]:
    """The loader lists them, and runs nothing. ldd does the same, in five times as long.

    With a directory of Python's `modules`, it lists theirs in the same pass.
    """
    with open("/proc/self/maps") as maps:
        loader = next(line.split()[-1] for line in maps if "/ld-linux" in line)
    options: dict[str, Any] = {"env": {"LD_TRACE_LOADED_OBJECTS": "1"}, "stdin": subprocess.DEVNULL}
    if modules and (names := glob.glob("*.so", root_dir=modules)):
        wanted = sorted({*names} - _NOT_OF_PYTHON("", names))
        options["cwd"] = modules  # its path may hold a space
        options["env"]["LD_PRELOAD"] = " ".join(f"./{name}" for name in wanted)
    listings = (subprocess.run([loader, each], capture_output=True, check=False, **options) for each in programs)
    return {
        path for each in listings for path in re.findall(r"(?:\t| => )(/.*?)(?= => | \(0x)", os.fsdecode(each.stdout))
    }


def _behind_shim(program: str) -> str:
    """Where npm makes a link, pnpm writes a shell script."""
    with open(program, "rb") as file:
        target = re.match(rb'(?s)#!/bin/sh\nbasedir=.*"\$basedir/([^"\0]+)" +"\$@"', file.read(1 << 16))
    return os.path.realpath(f"{os.path.dirname(program)}/{os.fsdecode(target[1])}") if target else program


def _packages(program: str) -> list[str]:
    """The npm package that holds it, and all that Node would find for that one."""
    holders = (top for top in ancestors(program) if re.search(r"/node_modules/(@[^/]+/)?[^/@.][^/]*\Z", top))
    found = [*filter(None, [next(holders, None)])]
    for package in found:
        try:
            with open(f"{package}/package.json", "rb") as file:
                manifest = json.load(file)
            names = [name for key in _NEEDS for name in manifest.get(key) or ()]
        except (OSError, ValueError, AttributeError, TypeError):
            raise Refusal(f"cannot read {package}/package.json; install the engine again") from None
        for name in names:
            real = os.path.realpath(package)
            places = (f"{top.rstrip('/')}/node_modules/{name}" for top in (real, *ancestors(real)))
            if (place := next(filter(os.path.isdir, places), None)) and place not in found:
                found.append(place)
    return found
