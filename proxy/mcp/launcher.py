"""How a script and its inputs reach a jail: on standard input, as data, to a launcher whose text never changes."""

import json
from typing import Any, Literal

from proxy.mcp.guard import Denied
from proxy.mcp.policy import Language, script_variable

MAX_VARIABLE_BYTES = 130_000  # Linux takes 128 KiB for one, with its name
MAX_INPUT_BYTES = 1 << 20
OUTPUTS_FOLLOW = b"\0outputs\0"  # on standard error

_LAUNCHER = r"""
own=/var/tmp
take() { dd of="$1" bs="$2" count=1 iflag=fullblock status=none; }
read -r kind file variables size && take $own/.inputs "$variables" && take "$own/$file" "$size" || exit 125
mapfile -d '' -t inputs <$own/.inputs && export "${inputs[@]}"
case $kind in
run)
    GITHUB_OUTPUT=$own/.outputs bash -eo pipefail "$own/$file" </dev/null
    status=$?
    printf '\0outputs\0' >&2
    [ ! -e $own/.outputs ] || cat $own/.outputs >&2
    exit "$status" ;;
py) exec python3 "$own/$file" ;;
script) exec node "$own/$file" ;;
build) cd $own && go build -o .built "$file" >&2 && exec cat .built ;;
go) chmod +x "$own/$file" && exec "$own/$file" ;;
esac
"""
COMMAND = ["bash", "-c", _LAUNCHER, "launcher"]

_PYTHON = """\
import json, os, sys
inputs = json.load(sys.stdin)
sys.path[0] = os.getcwd()
exec(compile({source!r}, "<script>", "exec"))
"""
# Standard output carries the value that is returned, so the console writes to standard error.
_JAVASCRIPT = """\
const inputs = JSON.parse(require("fs").readFileSync(0, "utf8"));
const locals = Object.fromEntries({names}.map(name => [name.replaceAll("-", "_"), inputs[name]]));
const fromWorkspace = require("module").createRequire(process.cwd() + "/");
globalThis.console = new console.Console(process.stderr);
const AsyncFunction = (async () => {{}}).constructor;
const body = new AsyncFunction("inputs", "require", "__locals", "with (__locals) {{" + {source} + "\\n}}");
body(inputs, fromWorkspace, locals).then(
  value => process.stdout.write(JSON.stringify(value ?? null), () => process.exit(0)),
  error => process.stderr.write(`${{error?.stack ?? error}}\\n`, () => process.exit(1)),
);
"""
_GO = """\
package main
import ({imports})
var _ = []any{{{uses}}}
func main() {{
	var inputs map[string]any
	if err := json.NewDecoder(os.Stdin).Decode(&inputs); err != nil {{ panic(err) }}
//line script:1
{source}
}}
"""
# A body cannot import, so it gets those that it seems to use. Go refuses one that goes unused, hence the names.
_GO_PACKAGES = """
    encoding/json.Marshal os.Args fmt.Sprint io.EOF bufio.NewReader bytes.Equal errors.New math.Pi regexp.Compile
    sort.Ints strconv.Itoa strings.Join time.Now encoding/base64.StdEncoding encoding/hex.Dump crypto/sha256.New
    net/http.Get net/url.Parse os/exec.Command path/filepath.Join
""".split()
_FILES = {"run": "script.sh", "py": ".script.py", "script": "script.cjs", "build": "script.go", "go": "script"}


def program(language: Language, source: str, names: list[str]) -> bytes:
    """`names` are those of the inputs."""
    if language == "py":
        source = _PYTHON.format(source=source)
    elif language == "script":
        source = _JAVASCRIPT.format(source=json.dumps(source), names=json.dumps(names))
    elif language == "go":
        uses = {entry.partition(".")[0]: entry.rpartition("/")[2] for entry in _GO_PACKAGES}
        uses = {path: use for path, use in uses.items() if f"{path.rpartition('/')[2]}." in _GO + source}
        source = _GO.format(imports=";".join(map(json.dumps, uses)), uses=",".join(uses.values()), source=source)
    return source.encode()


def feed(kind: Language | Literal["build"], code: bytes, inputs: dict[str, Any]) -> bytes:
    """What the launcher reads: a line of sizes, the variables, the code, and last the inputs as JSON."""
    if len(document := json.dumps(inputs, ensure_ascii=False).encode()) > MAX_INPUT_BYTES:
        raise Denied(f"the inputs are over {MAX_INPUT_BYTES >> 20} MiB")
    variables = b"SANDBOXD_SCRIPT=1\0"
    for name, value in inputs.items():
        text = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode()
        if len(text) <= MAX_VARIABLE_BYTES and b"\0" not in text:
            variables += b"%b=%b\0" % (script_variable(name).encode(), text)
        elif kind == "run":
            raise Denied(f"{name} must fit a variable: at most {MAX_VARIABLE_BYTES:,} bytes, and no NUL character")
    return f"{kind} {_FILES[kind]} {len(variables)} {len(code)}\n".encode() + variables + code + document
