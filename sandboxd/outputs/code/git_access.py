"""The variables with which our own git reads one repository."""

from collections.abc import Mapping

from sandboxd.workspace.git_variables import as_variables, token_header


def git_environment(environment: Mapping[str, str], url: str) -> dict[str, str]:
    """The job's token is in no argument and no file, and goes only to `url`."""
    settings = {"http.followRedirects": "false", "credential.helper": "", "gc.auto": "0", "maintenance.auto": "0"}
    if token := environment.get("GITHUB_TOKEN", "").strip():
        settings[f"http.{url}.extraHeader"] = token_header(token)
    variables = {name: value for name, value in environment.items() if name[:4] != "GIT_" or name[:8] == "GIT_SSL_"}
    return variables | as_variables(settings)
