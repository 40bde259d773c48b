"""A jail learns where the caller's packages come from, and none of the credentials kept beside that."""

import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from sandboxd.jail import package_formats as formats
from sandboxd.policy.mirrors import without_credentials
from tests.company import write

# It has no credential's shape, so only a list of what to keep leaves it behind.
SECRET = "canary"
URL, WITH_PASSWORD = "https://mirror.test/x", f"https://me:{SECRET}@mirror.test/x"

NPMRC = (
    f"registry={WITH_PASSWORD}\n@company:registry={URL};{SECRET}\n//mirror.test/:_authToken={SECRET}\notp={SECRET}\n"
)
PIP_CONF = f"[global]\nindex-url = {WITH_PASSWORD}\nclient-cert = {SECRET}\n# {SECRET}\n"
SETTINGS = {
    ".npmrc": NPMRC,
    ".yarnrc": f'registry "{WITH_PASSWORD}" # {SECRET}\n"//mirror.test/:_authToken" "{SECRET}"\n',
    ".yarnrc.yml": f'npmRegistryServer: "{URL}"\nnpmAuthToken: {SECRET}\n',
    ".config/pip/pip.conf": PIP_CONF,
    ".pip/pip.conf": PIP_CONF,
    ".config/uv/uv.toml": f'[[index]]\nurl = "{WITH_PASSWORD}"\n[config-settings]\nx = "{SECRET}"\n',
    ".condarc": f"channels:\n  - https://mirror.test/t/{SECRET}/x\nproxy_servers:\n  https: {SECRET}\n",
    ".config/go/env": f"GOPROXY={WITH_PASSWORD},direct\nGOAUTH={SECRET}\n",
    ".cargo/config.toml": f'[registries.company]\nindex = "sparse+{URL}"\ntoken = "{SECRET}"\n',
    ".m2/settings.xml": f"""<settings><servers><server><password>{SECRET}</password></server></servers>
        <mirrors><mirror><url>{WITH_PASSWORD}</url></mirror></mirrors></settings>""",
    ".nvm/versions/node/v20/etc/npmrc": NPMRC,
}


def files_with(caller, text, *flags, **options):
    return caller.run(f"cd; grep -rlF {text} . | cut -c3-", *flags, **options).stdout.split()


@pytest.mark.parametrize("saved", [str, lambda text: text.replace("\n", "\r\n")], ids=["lf", "crlf"])
def test_each_tools_mirror_arrives_without_its_credentials(anyone, saved):
    write(anyone, anyone.home, {name: saved(text) for name, text in SETTINGS.items()})
    anyone.on_host("chmod -R go= ~")
    assert sorted(files_with(anyone, URL)) == sorted(SETTINGS)
    assert files_with(anyone, SECRET) == []
    anyone.output("for file in .npmrc .m2/settings.xml; do echo changed > ~/$file; done")
    assert anyone.on_host(f"cd; grep -rl {SECRET} . | wc -l") == f"{len(SETTINGS)}\n"


def test_hide_keeps_the_mirror_out_too_and_mount_shows_the_file_whole(alice):
    write(alice, alice.home, {name: SETTINGS[name] for name in (".npmrc", ".m2/settings.xml", ".condarc")})
    assert files_with(alice, URL, "--hide=~/.npmrc", "--hide=~/.m2/settings.xml") == [".condarc"]
    mounts = ("--mount=~/.npmrc", "--mount=~/.m2/settings.xml")
    assert sorted(files_with(alice, SECRET, *mounts)) == [".m2/settings.xml", ".npmrc"]


@pytest.mark.parametrize("flags", [[], ["--env-all"]])
def test_a_file_that_a_variable_names_takes_the_usual_ones_place(alice, public, flags):
    write(alice, alice.home, {".npmrc": "registry=https://unused.test", "xdg/pip/pip.conf": PIP_CONF})
    (public / "npmrc").write_text(NPMRC)
    variables = {"NPM_CONFIG_USERCONFIG": f"{public}/npmrc", "XDG_CONFIG_HOME": f"{alice.home}/xdg"}
    script = f"cat ${{NPM_CONFIG_USERCONFIG:-~/.npmrc}} ${{XDG_CONFIG_HOME:-~/.config}}/pip/pip.conf {public}/npmrc"
    seen = alice.output(script, *flags, env=variables)
    assert (seen.count(URL), SECRET in seen, "unused" in seen) == (5, False, False)


def test_a_system_file_that_holds_a_password_still_gives_its_mirror(alice, etc):
    (etc / "pip.conf").write_text(PIP_CONF)
    (etc / "npmrc").write_text(whole := f"registry={URL}\nfund=false\n")
    assert alice.output("cat /etc/pip.conf /etc/npmrc") == f"[global]\nindex-url = {URL}\n{whole}"


def test_the_authority_that_a_setting_names_comes_without_the_key_beside_it(alice, internet):
    certificate = internet.authority.file.read_text()
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}\n-----END PRIVATE KEY-----\n"
    write(alice, alice.home, {".npmrc": "cafile=~/certs/company.pem\n", "certs/company.pem": key + certificate})
    assert alice.output("cat ~/certs/company.pem") == certificate


def test_variables_keep_their_mirror_and_lose_its_password(alice):
    names = """PIP_INDEX_URL PIP_EXTRA_INDEX_URL UV_INDEX UV_DEFAULT_INDEX NPM_CONFIG_REGISTRY npm_config_registry
        YARN_NPM_REGISTRY_SERVER GOPROXY CARGO_REGISTRIES_COMPANY_INDEX""".split()
    variables = dict.fromkeys(names, WITH_PASSWORD) | {
        "GOPRIVATE": "*.company.test",
        "UV_INDEX_COMPANY_USERNAME": SECRET,
        "CARGO_REGISTRIES_COMPANY_TOKEN": f"{SECRET}-in-a-path",
        "UV_INDEX_URL": f"https://mirror.test/{SECRET}-in-a-path/simple",
        "PIP_FIND_LINKS": f"{URL}?key={SECRET}",
    }
    seen = dict(line.split("=", 1) for line in alice.output("env", env=variables).splitlines())
    expected = dict.fromkeys(names, URL) | {"GOPRIVATE": "*.company.test"}
    assert {name: value for name, value in seen.items() if name in variables} == expected
    assert alice.output("echo $GOPROXY", "--env=GOPROXY", env=variables) == f"{WITH_PASSWORD}\n"


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        ("https://token@a.test https://u:p@ss@b.test:8443/x", "https://a.test https://b.test:8443/x"),
        ("https://u:p@a.test,https://u:p@b.test|direct", "https://a.test,https://b.test|direct"),
        ("company=https://u:p@[2001:db8::1]/simple", "company=https://[2001:db8::1]/simple"),
        ("https://a.test/_packaging/feed@Local/npm/", "https://a.test/_packaging/feed@Local/npm/"),
        ("file:///opt/wheels", "file:///opt/wheels"),
        ("https://u:pass/word@a.test", None),
        ("https://u:123/word@a.test", None),
        ("https://u:pass word@a.test", None),
        ("u:password@a.test", None),
        ("https://a.test/simple?k=1", None),
        ("https://a.test/m4DeUpm4DeUpm4De/simple", None),
        ("https://a.test/" + "0a" * 16, None),
        ("https://a.test/x/ghp_" + "madeup" * 6, None),
    ],
)
def test_a_value_is_cleaned_or_dropped(value, kept):
    assert without_credentials(value) == kept


def test_nested_yaml_keeps_its_meaning():
    text = f"""\ufeff---
npmScopes:
  private:
    npmAuthToken: {SECRET}
  "company":  # {SECRET}
    npmAuthIdent: >-
      {SECRET}
    npmRegistryServer: '{WITH_PASSWORD}'
  inline: {{npmRegistryServer: "{URL}", npmAuthToken: {SECRET}}}
npmRegistries:
  "//mirror.test":
    npmRegistryServer: {SECRET}
unsafeHttpWhitelist:
- a.test
- b.test
channels: [{WITH_PASSWORD}, nodefaults]
custom_channels:
  company: {WITH_PASSWORD}
channel_settings:
  - channel: {SECRET}
""".encode()
    load = YAML(typ="safe").load
    scopes = {"company": {"npmRegistryServer": URL}}
    assert load(formats.yarn(text)) == {"npmScopes": scopes, "unsafeHttpWhitelist": ["a.test", "b.test"]}
    assert load(formats.conda(text)) == {"channels": [URL, "nodefaults"], "custom_channels": {"company": URL}}


def test_an_entry_that_loses_its_url_goes_whole():
    text = f'\ufeff[[index]]\nname = "a"\nurl = "{URL}?k=1"\n[[index]]\nname = "b"\nurl = "{URL}"\ndefault = true\n'
    assert tomllib.loads(formats.uv(text.encode())) == {"index": [{"name": "b", "url": URL, "default": True}]}
    kept = f"<mirror><id>b</id><url>{URL}</url></mirror>"
    text = f"<settings><mirrors><mirror><id>a</id><url>{URL}?k=1</url></mirror>{kept}</mirrors></settings>"
    assert formats.maven(text.encode("utf-16")) == f"<settings><mirrors>{kept}</mirrors></settings>\n"


@given(st.sampled_from([*SETTINGS.values()]), st.integers(0, 200), st.binary(max_size=4))
def test_a_damaged_file_stops_no_run(text, at, damage):
    content = text.encode()[:at] + damage + text.encode()[at:]
    for form in {*formats.BY_FILE_NAME.values(), formats.go, formats.yarn, formats.classic_yarn}:
        assert "_authToken" not in formats.cut_down(content, form).encode().decode()


ASK_NPM = ".npmrc", formats.npm, [shutil.which("npm") or "npm", "config", "get", "registry"]
ASK_PIP = ".config/pip/pip.conf", formats.pip, [sys.executable, "-m", "pip", "config", "list", "--user"]
ASK_GO = ".config/go/env", formats.go, ["go", "env", "GOPROXY", "GOPRIVATE", "GOSUMDB"]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("tool", "text"),
    [
        (ASK_NPM, f"\ufeff registry = {URL} ; why\r\nREGISTRY=https://other.test\r\n"),
        (ASK_NPM, f'registry=https://first.test\r"registry"="{URL}"\n[other]\nregistry=https://other.test\n'),
        (ASK_PIP, f"[global]\r\nIndex_URL: {URL}\r\n[install]\r\n--extra-index-url = {URL}/a%20b\r\n  {URL}/2\r\n"),
        (ASK_PIP, f"[Global]\nindex-url = {URL}\n"),
        (ASK_GO, f"\ufeffGOSUMDB=off\nGOPROXY={URL}\ngoprivate=other.test\n"),
    ],
)
def test_the_tool_reads_the_copy_as_it_read_the_original(root, etc, tool, text):
    name, form, command = tool
    answers = []
    for content in (text.encode(), form(text.encode())):
        write(root, root.home, {name: content})
        environment = {"HOME": root.home, "PATH": os.environ["PATH"]}
        answers.append(subprocess.check_output(command, env=environment, cwd=root.workspace, text=True))
    assert answers[0] == answers[1] and URL in answers[0]
