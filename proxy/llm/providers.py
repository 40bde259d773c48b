"""Each provider as data. Its settings are the variables that its own SDKs read."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from proxy.llm.dialects.anthropic import MESSAGES
from proxy.llm.dialects.base import Dialect
from proxy.llm.dialects.bedrock import CONVERSE, INVOKE
from proxy.llm.dialects.google import EMBED_CONTENT, GENERATE_CONTENT
from proxy.llm.dialects.openai import CHAT, COMPACTION, EMBEDDINGS, RESPONSES

Settings = Mapping[str, str]
Kind = Literal["turn", "paid", "free"]


@dataclass(frozen=True)
class Endpoint:
    pattern: re.Pattern[str]  # of "METHOD /path"; it may have a group `model`
    dialect: Dialect | None  # None if it takes no body
    kind: Kind


@dataclass(frozen=True)
class Provider:
    name: str
    hosts: tuple[str, ...]  # wherever its API lives; each may have one *
    default_url: Callable[[Settings], str | None]
    url_variable: str
    # The variables that may hold a key, in order of preference, each with the header that carries it.
    keys: Mapping[str, tuple[str, str]]
    endpoints: tuple[Endpoint, ...]
    errors: Literal["anthropic", "openai", "google", "aws"]
    price_lists: tuple[str, ...]  # in genai-prices
    locate: Callable[[str, str, Settings], str]  # a request's URL, from the base URL and its path
    federation: tuple[str, ...] = ()  # the variables that, all set, ask for an exchange of GitHub's OIDC token
    other_variables: tuple[str, ...] = ()
    headers: Callable[[str, Settings], Mapping[str, str]] = field(default=lambda base_url, settings: {})

    @property
    def usual_key(self) -> str:
        return next(name for name in self.keys if name != "COPILOT_PROVIDER_API_KEY")

    @property
    def variables(self) -> tuple[str, ...]:
        return (self.url_variable, *self.keys, *self.federation, *self.other_variables)


def _endpoints(prefix: str, *table: tuple[str, Dialect | None, Kind]) -> tuple[Endpoint, ...]:
    """One with a dialect is a POST, and one without a GET."""
    return tuple(
        Endpoint(re.compile(f"{'POST' if dialect else 'GET'} {prefix}{path}", re.ASCII), dialect, kind)
        for path, dialect, kind in table
    )


def _append(base_url: str, path: str, settings: Settings) -> str:
    """A base URL may already end in the path's first parts, such as /v1 or /openai/v1."""
    parts = path.split("/")
    overlap = max((size for size in (2, 3) if base_url.endswith("/".join(parts[:size]))), default=1)
    return "/".join([base_url, *parts[overlap:]])


def _replace_v1(base_url: str, path: str, settings: Settings) -> str:
    """As to OpenAI's SDKs, a base URL includes the version, if the server has one. A bare origin gets /v1."""
    return base_url + (path if base_url.count("/") == 2 else path.removeprefix("/v1"))


_BEARER = ("Authorization", "Bearer {}")
_NAME = r"[\w-][\w.:@-]*"
_MODELS: tuple[str, Dialect | None, Kind] = (rf"/models(/{_NAME})?", None, "free")
_MESSAGES: tuple[tuple[str, Dialect | None, Kind], ...] = (
    ("/messages", MESSAGES, "turn"),
    ("/messages/count_tokens", MESSAGES, "free"),
)
_OPENAI: tuple[tuple[str, Dialect | None, Kind], ...] = (
    ("/(chat/)?completions", CHAT, "turn"),
    ("/responses", RESPONSES, "turn"),
    ("/responses/compact", COMPACTION, "turn"),
    ("/responses/input_tokens", RESPONSES, "free"),
    ("/embeddings", EMBEDDINGS, "paid"),
    _MODELS,
)
_GOOGLE_MODEL = r"/models/(?P<model>[\w-][\w.@-]*)"
_GOOGLE: tuple[tuple[str, Dialect | None, Kind], ...] = (
    (f"{_GOOGLE_MODEL}:(generateContent|streamGenerateContent)", GENERATE_CONTENT, "turn"),
    (f"{_GOOGLE_MODEL}:countTokens", GENERATE_CONTENT, "free"),
    (f"{_GOOGLE_MODEL}:(embedContent|batchEmbedContents)", EMBED_CONTENT, "paid"),
    _MODELS,
)

ANTHROPIC = Provider(
    name="anthropic",
    hosts=("api.anthropic.com", "aws-external-anthropic.*.api.aws"),
    default_url=lambda settings: "https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    keys={"ANTHROPIC_API_KEY": ("x-api-key", "{}"), "ANTHROPIC_AUTH_TOKEN": _BEARER},
    federation=("ANTHROPIC_FEDERATION_RULE_ID", "ANTHROPIC_ORGANIZATION_ID"),
    other_variables=("ANTHROPIC_SERVICE_ACCOUNT_ID", "ANTHROPIC_WORKSPACE_ID"),
    endpoints=_endpoints("/v1", *_MESSAGES, _MODELS),
    errors="anthropic",
    price_lists=("anthropic",),
    locate=_append,
)

OPENAI = Provider(
    name="openai",
    hosts=("api.openai.com", "*.api.openai.com"),
    default_url=lambda settings: "https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    keys={"OPENAI_API_KEY": _BEARER, "CODEX_API_KEY": _BEARER},
    other_variables=("OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    headers=lambda base_url, settings: {
        header: settings[name]
        for name, header in (("OPENAI_ORG_ID", "OpenAI-Organization"), ("OPENAI_PROJECT_ID", "OpenAI-Project"))
        if name in settings
    },
    endpoints=_endpoints("/v1", *_OPENAI),
    errors="openai",
    price_lists=("openai", "anthropic", "google"),  # a gateway serves them all
    locate=_replace_v1,
)


def _copilot_url(settings: Settings) -> str:
    server = settings.get("GITHUB_SERVER_URL", "https://github.com").partition("://")[2].strip("/").lower()
    if server.endswith(".ghe.com"):
        return f"https://copilot-api.{server}"
    return f"https://api.{'' if server == 'github.com' else 'enterprise.'}githubcopilot.com"


def _copilot_headers(base_url: str, settings: Settings) -> dict[str, str]:
    headers = {"Copilot-Integration-Id": "agentic-workflows"}
    is_enterprise = re.match(r"https://(api\.(enterprise|business)\.githubcopilot|copilot-api\..+\.ghe)\.com", base_url)
    if is_enterprise and "COPILOT_PROVIDER_API_KEY" not in settings:
        headers["Authorization"] = f"token {settings['COPILOT_GITHUB_TOKEN']}"
    return headers


def _locate_copilot(base_url: str, path: str, settings: Settings) -> str:
    """Only its Messages API has a version in the path."""
    return _append(base_url, path, settings) if path.startswith("/v1/messages") else base_url + path.removeprefix("/v1")


COPILOT = Provider(
    name="copilot",
    hosts=("*.githubcopilot.com", "copilot-api.*.ghe.com"),
    default_url=_copilot_url,
    url_variable="COPILOT_API_URL",
    keys={"COPILOT_PROVIDER_API_KEY": _BEARER, "COPILOT_GITHUB_TOKEN": _BEARER},
    other_variables=("GITHUB_SERVER_URL",),
    headers=_copilot_headers,
    endpoints=_endpoints("/v1", *_MESSAGES) + _endpoints("(/v1)?", *_OPENAI),
    errors="openai",
    price_lists=("github-copilot", "openai", "anthropic", "google"),
    locate=_locate_copilot,
)

GEMINI = Provider(
    name="gemini",
    hosts=(
        "generativelanguage.googleapis.com",
        "generativelanguage.mtls.googleapis.com",
        "cloudcode-pa.googleapis.com",
    ),
    default_url=lambda settings: "https://generativelanguage.googleapis.com",
    url_variable="GOOGLE_GEMINI_BASE_URL",
    keys=dict.fromkeys(("GEMINI_API_KEY", "GOOGLE_API_KEY"), ("x-goog-api-key", "{}")),
    endpoints=_endpoints("/v1(alpha|beta)?", *_GOOGLE),
    errors="google",
    price_lists=("google",),
    locate=_append,
)


def _vertex_url(settings: Settings) -> str:
    location = settings.get("GOOGLE_CLOUD_LOCATION", "global")
    if location in ("us", "eu"):
        return f"https://aiplatform.{location}.rep.googleapis.com"
    return f"https://{'' if location == 'global' else f'{location}-'}aiplatform.googleapis.com"


def _locate_vertex(base_url: str, path: str, settings: Settings) -> str:
    """The project is ours to choose: an agent's own could log what it is sent."""
    project, location = settings.get("GOOGLE_CLOUD_PROJECT"), settings.get("GOOGLE_CLOUD_LOCATION", "global")
    scope = f"/projects/{project}/locations/{location}" if project else ""
    root = re.sub("/v1(beta1)?$", "", base_url)
    return f"{root}/{path.split('/')[1]}{scope}{path[path.rindex('/publishers/') :]}"


_VERTEX_SCOPE = rf"/v1(beta1)?(/projects/{_NAME}/locations/{_NAME})?/publishers"
VERTEX = Provider(
    name="vertex",
    hosts=(
        *(f"{region}aiplatform.{mtls}googleapis.com" for region in ("", "*-") for mtls in ("", "mtls.")),
        "aiplatform.*.rep.googleapis.com",
    ),
    default_url=_vertex_url,
    url_variable="GOOGLE_VERTEX_BASE_URL",
    keys={"GOOGLE_API_KEY": ("x-goog-api-key", "{}"), "GOOGLE_OAUTH_ACCESS_TOKEN": _BEARER},
    federation=("GOOGLE_WORKLOAD_IDENTITY_PROVIDER", "GOOGLE_CLOUD_PROJECT"),
    other_variables=("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_CLOUD_LOCATION"),
    endpoints=_endpoints(f"{_VERTEX_SCOPE}/google", *_GOOGLE)
    + _endpoints(
        f"{_VERTEX_SCOPE}/anthropic",
        ("/models/count-tokens:rawPredict", MESSAGES, "free"),
        (rf"(?!/models/count-tokens){_GOOGLE_MODEL}:(rawPredict|streamRawPredict)", MESSAGES, "turn"),
    ),
    errors="google",
    price_lists=("google",),
    locate=_locate_vertex,
)

AZURE = Provider(
    name="azure",
    hosts=(
        *(f"*.{service}.azure.{cloud}" for service in ("openai", "cognitiveservices") for cloud in ("com", "us", "cn")),
        "*.services.ai.azure.com",
    ),
    default_url=lambda settings: None,
    url_variable="AZURE_OPENAI_ENDPOINT",
    keys={"AZURE_OPENAI_API_KEY": ("api-key", "{}"), "AZURE_OPENAI_AD_TOKEN": _BEARER},
    federation=("AZURE_CLIENT_ID", "AZURE_TENANT_ID"),
    other_variables=("AZURE_AUTHORITY_HOST",),
    endpoints=_endpoints(rf"/openai(/v1|/deployments/(?P<model>{_NAME}))?", *_OPENAI),
    errors="openai",
    price_lists=("azure",),
    locate=lambda base_url, path, settings: re.sub("/openai(/v1)?$", "", base_url) + path,
)


def aws_region(settings: Settings) -> str | None:
    return settings.get("AWS_REGION") or settings.get("AWS_DEFAULT_REGION")


_AWS_DOMAINS = {"cn": "amazonaws.com.cn", "eusc": "amazonaws.eu"}  # by the first part of a region's name


def aws_url(service: str, settings: Settings) -> str:
    region = aws_region(settings) or ""
    return f"https://{service}.{region}.{_AWS_DOMAINS.get(region.partition('-')[0], 'amazonaws.com')}"


# A model may be an ARN, percent-encoded. A stored prompt's could bring its own model and tools.
_BEDROCK_MODEL = r"/model/(?!.*(?i:prompt))(?P<model>[\w-](?:[\w.:-]|%3[Aa]|%2[Ff](?!\.))*)"
BEDROCK = Provider(
    name="bedrock",
    hosts=tuple(f"bedrock*.{domain}" for domain in ("amazonaws.com", "api.aws", *_AWS_DOMAINS.values())),
    default_url=lambda settings: aws_url("bedrock-runtime", settings),
    url_variable="AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    keys={"AWS_BEARER_TOKEN_BEDROCK": _BEARER, "AWS_SECRET_ACCESS_KEY": ("", "")},  # the second signs
    federation=("AWS_ROLE_ARN",),
    other_variables=("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"),
    endpoints=_endpoints(
        _BEDROCK_MODEL, ("/invoke(-with-response-stream)?", INVOKE, "turn"), ("/converse(-stream)?", CONVERSE, "turn")
    ),
    errors="aws",
    price_lists=("aws",),
    locate=lambda base_url, path, settings: base_url + path,
)

PROVIDERS = {provider.name: provider for provider in (ANTHROPIC, OPENAI, COPILOT, GEMINI, VERTEX, AZURE, BEDROCK)}

OIDC_VARIABLES = ("ACTIONS_ID_TOKEN_REQUEST_URL", "ACTIONS_ID_TOKEN_REQUEST_TOKEN")
NO_KEY = "none"  # for a server that wants none


def secrets_in(settings: Settings) -> list[str]:
    names = {*(name for each in PROVIDERS.values() for name in each.keys), "AWS_SESSION_TOKEN", OIDC_VARIABLES[1]}
    return [value for name, value in settings.items() if name in names and value != NO_KEY]
