"""The caller's tools that lie in hidden places, shown without their credentials."""

import fnmatch
import glob
import os
import re
import stat
from collections.abc import Iterator

from sandboxd.jail import host
from sandboxd.jail.layout import Access, Grant
from sandboxd.jail.site import Site
from sandboxd.paths import ancestors, is_within, nearest_above
from sandboxd.policy.environment import TOOLCHAIN_VARIABLES, TRUST_VARIABLES
from sandboxd.workspace.git_config import read_small_file

_IN_THE_HOME = """
    .asdf .bun .cargo .deno .dotnet .gem .ghcup .gradle .ivy2 .m2 .nodenv .npm .npm-global .nuget/packages .nvm
    .opam .pyenv .rbenv .rustup .rvm .sdkman .volta go/bin go/pkg miniconda3 miniforge3 .claude/local
    .npm-packages .yarn .config/yarn/global .linuxbrew
    .cache/go-build .cache/ms-playwright .cache/node .cache/pip .cache/pre-commit .cache/uv .cache/yarn
    .local/lib .local/pipx .local/share/claude .local/share/fnm .local/share/mise .local/share/pipx
    .local/share/pnpm .local/share/uv/python .local/share/uv/tools
""".split()
# Each names a directory that its tool makes on first use.
_CACHE_VARIABLES = """
    CARGO_HOME DENO_DIR GEM_HOME GOCACHE GOMODCACHE GRADLE_USER_HOME PIPX_HOME PLAYWRIGHT_BROWSERS_PATH UV_CACHE_DIR
""".split()

# Patterns below a toolchain: files that hold credentials, and settings that are hidden if they hold one.
_DOTFILES = [".credentials", ".env", ".netrc", ".npmrc", ".pypirc"]
_CREDENTIALS = """
    credentials credentials.toml auth.json settings.xml settings-security.xml NuGet.Config _logs corefx daemon
    develocity/keys.properties enterprise/keys.properties
""".split()
_SETTINGS = """
    config config.toml conf/settings.xml settings*.xml* candidates/maven/*/conf/settings.xml pip.conf .condarc condarc
    condarc.d/* etc/npmrc versions/*/etc/npmrc versions/node/*/etc/npmrc installs/*/*/etc/npmrc node/*/*/etc/npmrc
    node-versions/*/installation/etc/npmrc versions/*/pip.conf
""".split()
# A build names its own properties, and a script needs no `=`.
_GRADLES = ["gradle.properties", "init.gradle", "init.gradle.kts", "init.d/*"]
_GRADLES_SECRET = re.compile(rb"(?i)(?:passw(?:or)?d|passphrase|secret|token|key)[ \t]*(?:[=:][ \t]*\S|\(?[\"'])")


def grants(site: Site, shown: set[str]) -> Iterator[Grant]:
    """Toolchains, then whatever else on PATH, or in a trust variable, would be out of sight."""
    shown = set(shown)
    wanted: list[tuple[list[str], Access, str]] = [
        (_toolchains(site), "copy-on-write", "a toolchain"),
        (_out_of_sight(site), "read", "named by PATH or a trust variable"),
    ]
    for paths, access, why in wanted:
        for at, source in sorted({(site.place(path), host.real_path(path)) for path in paths}):
            is_toolchain, is_in_workspace = access != "read", is_within(source, site.workspace)
            if not site.may_show_unasked(source) or source == site.workspace or (is_in_workspace and not is_toolchain):
                continue
            site.hide(_credentials_in(source, is_toolchain), "credentials")
            if at not in shown and not nearest_above(at, shown) and not is_in_workspace:
                shown.add(at)
                yield Grant(source, at, why, access, site.owner(source), optional=True)


def missing_caches(site: Site, shown: set[str]) -> Iterator[str]:
    """Where a tool would make its cache, if the jail would find that place read-only."""
    for path in (*(site.environment.get(name, "") for name in _CACHE_VARIABLES), *_go_directories(site)):
        if path.startswith("/") and not os.path.lexists(path):
            at = site.place(path)
            is_under_a_file = any(map(os.path.isfile, ancestors(at)))
            if site.may_show_unasked(at) and not nearest_above(at, shown) and not is_under_a_file:
                yield at


def _go_directories(site: Site) -> list[str]:
    # Beside these two lies `src`, with other checkouts.
    return [f"{top}/{name}" for top in site.environment.get("GOPATH", "").split(":") if top for name in ("bin", "pkg")]


def _toolchains(site: Site) -> list[str]:
    paths = [f"{site.home}/{name}" for name in _IN_THE_HOME]
    paths += (site.environment.get(name, "") for name in TOOLCHAIN_VARIABLES if name != "GOPATH")
    paths += _go_directories(site)
    return [path for path in paths if path.startswith("/") and os.access(f"{path}/.", os.F_OK)]


def _out_of_sight(site: Site) -> list[str]:
    def is_out_of_sight(source: str) -> bool:
        if not os.path.isdir(source) and not os.path.isfile(source):
            return False
        is_public = (os.stat(directory).st_mode & stat.S_IXOTH for directory in ancestors(source))
        return bool(nearest_above(source, site.hidden)) or not all(is_public)

    named = {
        *site.environment.get("PATH", "").split(":"),
        *(site.environment.get(name, "") for name in TRUST_VARIABLES),
    }
    return [path for path in named if any(map(is_out_of_sight, host.existing([path])))]


def _credentials_in(directory: str, is_toolchain: bool) -> list[str]:
    present = {os.path.basename(path) for path in host.names_in(directory)}

    def matching(patterns: list[str]) -> Iterator[str]:
        for pattern in patterns:
            if (first := pattern.partition("/")[0]) in present or ("*" in first and fnmatch.filter(present, first)):
                yield from glob.glob(f"{glob.escape(directory)}/{pattern}")

    if not is_toolchain:
        return [*matching(_DOTFILES)]
    return [
        *matching(_DOTFILES + _CREDENTIALS),
        *filter(host.holds_a_password, matching(_SETTINGS + _GRADLES)),
        *(path for path in matching(_GRADLES) if _GRADLES_SECRET.search(read_small_file(path) or b"")),
    ]
