"""The code that makes jails as root stays small, and the architecture page lists it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import sandboxd

PACKAGE = Path(sandboxd.__file__).parent
LOADING = """
import json, sys
had = {*sys.modules}
import sandboxd.jail.builder
print(json.dumps({name: getattr(sys.modules[name], "__file__", None) for name in {*sys.modules} - had}))
"""


def test_the_builder_is_small_and_loads_only_what_is_listed():
    loaded = json.loads(subprocess.run([sys.executable, "-Bc", LOADING], capture_output=True, check=True).stdout)
    ours = [Path(file) for name, file in loaded.items() if name.partition(".")[0] == "sandboxd"]
    page = (Path(__file__).parent.parent / "docs/architecture.md").read_text()
    section = page.partition("### The builder")[2].partition("###")[0]

    listed = set(re.findall(r"`((?!tests/)[\w/]+\.py)`", section))
    listed -= {"possessive.py"} if sys.version_info >= (3, 11, 5) else set()
    assert {str(file.relative_to(PACKAGE)) for file in ours if file.name != "__init__.py"} == listed
    assert sum(file.read_text().count("\n") for file in ours) < 1500
    libraries = {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names
    assert libraries - {"typing_extensions"} == {"sandboxd", "msgspec"}  # msgspec loads that one if it is there
