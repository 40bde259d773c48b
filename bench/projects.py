"""Made-up projects with the shape of real ones. Each is the same on every run."""

import base64
import hashlib
import io
import json
import random
import tarfile
from pathlib import Path

from lab.internet import Reply, Responder

C_FILES, PYTHON_MODULES, TESTS_EACH, NPM_PACKAGES = 100, 60, 20, 400

_MAKEFILE = """\
CFLAGS = -O2 -g -Wall -MMD -Iinclude
OBJECTS = $(patsubst src/%.c,build/%.o,$(wildcard src/*.c))
build/program: $(OBJECTS)
\t$(CC) -o $@ $^
build/%.o: src/%.c
\t@mkdir -p build
\t$(CC) $(CFLAGS) -c -o $@ $<
-include $(OBJECTS:.o=.d)
"""
_SYSTEM_HEADERS = "ctype errno fcntl stdint stdio stdlib string sys/stat time unistd".split()
_C_FUNCTION = """
int {name}(const char *text, char *out, size_t size) {{
    uint32_t hash = {seed};
    size_t used = 0;
    for (const char *at = text; *at && used + 16 < size; at++) {{
        if (isspace((unsigned char)*at))
            used += snprintf(out + used, size - used, "%x ", hash);
        else
            hash = hash * 31 + tolower((unsigned char)*at);
    }}
    return used ? (int)strlen(out) : -EINVAL;
}}
"""
_PYTHON_FUNCTION = """
def count{number}(text):
    words = collections.Counter(re.findall(r"\\w+", text))
    return json.dumps({{"number": {number}, "words": words}})
"""
_TEST = """
def test_count{number}():
    assert json.loads(module.count{number}("a b a " * 50)) == {{"number": {number}, "words": {{"a": 100, "b": 50}}}}
"""
_TEST_WITH_A_FILE = """
def test_count{number}(tmp_path):
    (tmp_path / "text").write_text("a b a")
    assert json.loads(module.count{number}((tmp_path / "text").read_text()))["words"]["a"] == 2
"""


def _write(top: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)


def c_program(top: Path) -> None:
    files = {"Makefile": _MAKEFILE, "src/main.c": "int main(void) { return 0; }\n"}
    for number in range(C_FILES):
        names = [f"part{number}_step{step}" for step in range(10)]
        files[f"include/part{number}.h"] = "".join(f"int {name}(const char *, char *, size_t);\n" for name in names)
        lines = [f"#include <{name}.h>" for name in _SYSTEM_HEADERS]
        lines += [f'#include "part{(number + step) % C_FILES}.h"' for step in range(5)]
        lines += [_C_FUNCTION.format(name=name, seed=seed) for seed, name in enumerate(names)]
        files[f"src/part{number}.c"] = "\n".join(lines)
    _write(top, files)


def python_package(top: Path) -> None:
    files = {"pyproject.toml": "[tool.pytest.ini_options]\n", "package/__init__.py": ""}
    for module in range(PYTHON_MODULES):
        functions = (_PYTHON_FUNCTION.format(number=number) for number in range(TESTS_EACH))
        tests = ((_TEST if number % 10 else _TEST_WITH_A_FILE).format(number=number) for number in range(TESTS_EACH))
        files[f"package/module{module}.py"] = "import collections, json, re\n" + "".join(functions)
        files[f"tests/test_{module}.py"] = f"import json\nfrom package import module{module} as module\n" + "".join(
            tests
        )
    _write(top, files)


def npm_application(top: Path, registry_url: str) -> Responder:
    """Returns the registry. With a lock file, npm asks it only for tarballs."""
    chance, tarballs = random.Random(0), {}
    lines = [f"exports.f{chance.getrandbits(32):x} = (a, b) => a * {n} + b.length;\n" for n in range(5000)]
    names = [f"package{number}" for number in range(NPM_PACKAGES)]
    manifest = {"name": "application", "version": "1.0.0", "dependencies": dict.fromkeys(names, "1.0.0")}
    locked: dict[str, object] = {"": manifest}
    for number, name in enumerate(names):
        about = {"version": "1.0.0"} | ({} if number % 20 else {"bin": {name: "index.js"}})
        files = {"package.json": json.dumps({"name": name} | about), "index.js": lines[number], "README.md": name}
        # Most packages and most files are small, and a few are large.
        for file in range(int(chance.lognormvariate(2.6, 1.2))):
            content = chance.choices(lines, k=1 + int(chance.lognormvariate(3.3, 1.3)))
            files[f"lib/part{file // 10}/file{file}.js"] = "".join(content)
        tarballs[target := f"/{name}/-/{name}-1.0.0.tgz"] = tarball = _tarball(files)
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        locked[f"node_modules/{name}"] = about | {"resolved": registry_url + target, "integrity": integrity}
    lock = {"name": "application", "version": "1.0.0", "lockfileVersion": 3, "packages": locked}
    _write(top, {"package.json": json.dumps(manifest), "package-lock.json": json.dumps(lock)})
    return lambda request: Reply(tarballs[request.target]) if request.target in tarballs else Reply(status=404)


def _tarball(files: dict[str, str]) -> bytes:
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=6) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()
