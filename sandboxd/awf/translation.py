"""From settings to a policy and a command."""

from sandboxd.awf import models, network, places, variables
from sandboxd.awf.call import Call
from sandboxd.awf.table import REFUSED, SETTINGS
from sandboxd.errors import Refusal

_REFLECT = "curl -fsS http://api-proxy:10000/reflect && echo"


def translate(call: Call) -> None:
    settings = call.settings
    for setting in SETTINGS:
        value = settings.get(setting.name)
        if value is None or value is False or value in ("", [], {}):
            continue
        if setting.fate == REFUSED and value not in setting.harmless:
            raise Refusal(f"{settings.origins[setting.name]} is refused: {setting.note}")
        if setting.warns:
            call.warn(setting.name, f"does nothing: {setting.note}")
        if setting.spelling is not None:
            call.put(setting.target, setting.spelling.format(value) if setting.spelling else value)
    in_file, chosen = variables.read_given(call)
    network.translate(call)
    models.translate(call)
    variables.translate(call, in_file, chosen)
    places.translate(call)
    # Both are rare, and slow to load.
    if settings.get("enclaves"):
        from sandboxd.awf import enclaves

        enclaves.translate(call)
    if settings.get("apiProxy.providers") or settings.get("apiProxy.defaultAiCreditsPricing"):
        from sandboxd.awf import prices

        prices.check(call)


def command(call: Call) -> list[str]:
    """One word is shell text. Several are arguments, which bash still runs, so a built-in works."""
    words = call.settings.command
    if call.settings.get("--reflect"):
        if words:
            raise Refusal("--reflect takes no command")
        words = [_REFLECT]
    if not "".join(words).strip():
        raise Refusal("there is no command; give one after `--`, as in: awf -d github.com -- curl https://github.com")
    if len(words) == 1:
        return ["/bin/bash", "-c", "--", *words]
    # A path is no built-in, and compiled workflows name bash itself.
    return words if "/" in words[0] else ["/bin/bash", "-c", '"$@"', "bash", *words]
