"""Stand-in package registries. Each serves one package, `tiny`, whose one function answers 42."""

import base64
import hashlib
import io
import json
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import unquote

from lab.internet import Reply, Request, Responder, files

GO_MODULE = "modules.test/tiny"
DEBIANS_MAVEN_REPOSITORY = Path("/usr/share/maven-repo")


def python_index() -> Responder:
    """The index is at /simple."""
    wheel = _zip(
        {
            "tiny.py": "def answer():\n    return 42\n",
            "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
            "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "tiny-1.dist-info/RECORD": "",
        }
    )
    name = "tiny-1-py3-none-any.whl"
    page = f'<!DOCTYPE html><a href="/files/{name}#sha256={hashlib.sha256(wheel).hexdigest()}">{name}</a>'
    return _pages(
        {"/simple/tiny/": Reply(page.encode(), headers={"Content-Type": "text/html"}), f"/files/{name}": Reply(wheel)}
    )


def npm_registry(url: str, name: str = "tiny") -> Responder:
    """`url` is the registry's own, such as https://registry.test. The name may have a scope."""
    return _npm_package(url, {"name": name, "version": "1.0.0"}, {"index.js": "exports.answer = () => 42"})


def npm_program(url: str, name: str, version: str, command: str, program: str, postinstall: str) -> Responder:
    """A registry whose one package is a command."""
    manifest = {"name": name, "version": version, "bin": {command: "run"}, "scripts": {"postinstall": postinstall}}
    return _npm_package(url, manifest, {"run": program})


def _npm_package(url: str, manifest: dict, contents: dict[str, str]) -> Responder:
    name, version = manifest["name"], manifest["version"]
    contents = {"package.json": json.dumps(manifest)} | contents
    archive, path = _tar({f"package/{file}": text for file, text in contents.items()}), f"/{name}/-/tiny-{version}.tgz"
    dist = {"tarball": url + path, "integrity": "sha512-" + base64.b64encode(hashlib.sha512(archive).digest()).decode()}
    versions = {"name": name, "dist-tags": {"latest": version}, "versions": {version: manifest | {"dist": dist}}}
    return _pages({f"/{name}": _json(versions), path: Reply(archive)})


def cargo_registry(url: str) -> Responder:
    """The index is sparse+URL/."""
    crate = _tar(
        {
            "tiny-1.0.0/Cargo.toml": '[package]\nname = "tiny"\nversion = "1.0.0"\nedition = "2021"\n',
            "tiny-1.0.0/src/lib.rs": "pub fn answer() -> u32 { 42 }\n",
        }
    )
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": hashlib.sha256(crate).hexdigest()}
    return _pages(
        {
            "/config.json": _json({"dl": f"{url}/crates"}),
            "/ti/ny/tiny": _json(entry),
            "/crates/tiny/1.0.0/download": Reply(crate),
        }
    )


def go_proxy() -> Responder:
    """It has no checksum database, so a client needs GONOSUMDB or GOSUMDB=off."""
    module = {"go.mod": f"module {GO_MODULE}\n", "tiny.go": "package tiny\n\nfunc Answer() int { return 42 }\n"}
    versions = f"/{GO_MODULE}/@v"
    return _pages(
        {
            f"{versions}/list": Reply(b"v1.0.0\n"),
            f"{versions}/v1.0.0.info": _json({"Version": "v1.0.0"}),
            f"{versions}/v1.0.0.mod": Reply(module["go.mod"].encode()),
            f"{versions}/v1.0.0.zip": Reply(_zip({f"{GO_MODULE}@v1.0.0/{n}": text for n, text in module.items()})),
        }
    )


def maven_repository() -> Responder:
    """Serves test.lab:tiny:1, and Maven's own plugins and JUnit as Debian packages them."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "Tiny.java")
        source.write_text("package tiny; public class Tiny { public static int answer() { return 42; } }")
        subprocess.run(["javac", "--release", "11", source], check=True)
        jar = _zip({"tiny/Tiny.class": source.with_suffix(".class").read_bytes()})
    pom = b"""<project><modelVersion>4.0.0</modelVersion>
        <groupId>test.lab</groupId><artifactId>tiny</artifactId><version>1</version></project>"""
    own = {"/test/lab/tiny/1/tiny-1.jar": Reply(jar), "/test/lab/tiny/1/tiny-1.pom": Reply(pom)}
    debians = files(DEBIANS_MAVEN_REPOSITORY)

    def respond(request: Request) -> Reply:
        path = request.target.removesuffix(".sha1")
        reply = own.get(path) or debians(Request(request.method, path, request.headers, b""))
        is_checksum = path != request.target and reply.status == 200
        return Reply(hashlib.sha1(reply.body).hexdigest().encode()) if is_checksum else reply

    return respond


def _pages(replies: dict[str, Reply]) -> Responder:
    return lambda request: replies.get(unquote(request.target.partition("?")[0]), Reply(status=404))


def _json(value: object) -> Reply:
    return Reply(json.dumps(value).encode(), headers={"Content-Type": "application/json"})


def _zip(contents: dict[str, str] | dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in contents.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def _tar(contents: dict[str, str]) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()
