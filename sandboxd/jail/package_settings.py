"""The caller's settings for package managers, as a jail sees them: the mirrors, and none of the credentials."""

import os
import re
from collections.abc import Iterable, Iterator

from sandboxd.jail import host
from sandboxd.jail import package_formats as formats
from sandboxd.jail.notes import is_in_an_index
from sandboxd.jail.site import Site
from sandboxd.paths import is_below, is_within, relative
from sandboxd.policy.environment import SETTINGS_FILE_VARIABLES
from sandboxd.policy.registries import FILE_VARIABLES, HOME_FILES
from sandboxd.policy.values import Mount
from sandboxd.workspace.git_config import read_small_file

_FORMATS: dict[str, formats.Format] = {
    "npm": formats.npm,
    "classic-yarn": formats.classic_yarn,
    "yarn": formats.yarn,
    "pip": formats.pip,
    "uv": formats.uv,
    "conda": formats.conda,
    "go": formats.go,
}
_TRUST_SETTING = re.compile(r"""(?im)^\W*(?:cafile|cert|\w*cainfo|ssl_verify|\w*CaFilePath)[\s"':=]+([~/][^"'\n]*)""")
_OTHER_SETTINGS = "/etc/pip.conf /etc/xdg/pip/pip.conf /etc/npmrc /etc/gitconfig ~/.cargo/config.toml".split()
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[\sA-Za-z0-9+/=]+-----END \1-----")


def for_home(site: Site) -> dict[str, str]:
    """Each file's text, by its path below the jail's home."""
    files: dict[str, str] = {}
    for tool, form in _FORMATS.items():
        names, variables = HOME_FILES[tool], FILE_VARIABLES.get(tool, [])
        named = next(filter(None, map(site.environment.get, variables)), None)
        sources = {names[0]: site.absolute(named)} if named else {name: _on_host(site, name) for name in names}
        for name, source in sources.items():
            if text := formats.cut_down(_read(site, source), form):
                files[name] = text
                # Also where it was, for a jail that is given the variable that leads there.
                if is_below(place := os.path.normpath(source), site.home):
                    files[relative(place, site.home)] = text
                files.update(_certificates(site, text))
    return files


def named_with_passwords(site: Site, git_dirs: Iterable[str]) -> Iterator[str]:
    """The files of settings and of keys that variables name, wherever those lie, if they must be hidden."""
    named = host.existing(site.environment.get(name, "") for name in SETTINGS_FILE_VARIABLES)
    yield from (path for path in named if not is_within(path, site.workspace) and host.holds_a_password(path))
    is_tool = site.wishes.written_by_others is not None  # which may know its key by another path
    for path in filter(os.path.isfile, map(site.resolve, site.wishes.credential_files)):
        is_given = is_tool and any(is_within(path, site.resolve(Mount(each).source)) for each in site.wishes.mounts)
        # It would look deleted, and git has it anyway.
        is_committed = is_below(path, site.workspace) and is_in_an_index(path, git_dirs)
        if not (is_given or is_committed or any(is_within(path, top) for top in host.KERNEL_DIRECTORIES)):
            yield path


def stand_ins(site: Site) -> dict[str, str]:
    """What to show in place of the system's and the toolchains' files that are hidden for their credentials."""
    return {
        path: text
        for path, why in site.hidden.items()
        if why == "credentials"
        and (form := formats.BY_FILE_NAME.get(os.path.basename(path)))
        and not is_within(path, site.workspace)
        and (text := formats.cut_down(_read(site, path), form))
    }


def _on_host(site: Site, name: str) -> str:
    moved = site.environment.get("XDG_CONFIG_HOME", "")
    if name.startswith(".config/") and moved.startswith("/"):
        return os.path.join(moved, name.removeprefix(".config/"))
    return f"{site.home}/{name}"


def _read(site: Site, path: str) -> bytes:
    if not os.access(path, os.R_OK):
        return b""
    is_hidden = any(is_within(host.real_path(path), hidden) for hidden in site.chosen_hidden)
    return b"" if is_hidden else read_small_file(path) or b""


def _certificates(site: Site, settings: str) -> Iterator[tuple[str, str]]:
    """A mirror's CA often lies in the home too, at times in one file with a client's key."""
    for named in _TRUST_SETTING.findall(settings):
        path = site.place(site.absolute(named))
        if is_below(path, site.home) and (found := certificates_in(site, path)):
            yield relative(path, site.home), "".join(found)


def certificates_in(site: Site, path: str) -> list[str]:
    return [found[0].decode() + "\n" for found in _CERTIFICATE.finditer(_read(site, path))]


def named_bundles(site: Site, home_files: dict[str, str]) -> list[str]:
    """The files of certificates that these settings, and the machine's, tell a tool to trust."""
    texts = [*home_files.values(), *(os.fsdecode(_read(site, site.absolute(path))) for path in _OTHER_SETTINGS)]
    return [site.absolute(named) for text in texts for named in _TRUST_SETTING.findall(text)]
