"""Exchanging a job's GitHub OIDC token for a provider's short-lived credential."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from xml.etree import ElementPath, ElementTree  # noqa: F401  the first is otherwise imported on use

from proxy.client import Fetch
from proxy.llm.policy import Upstream
from proxy.llm.providers import OIDC_VARIABLES, aws_url

_FORM = {"Content-Type": "application/x-www-form-urlencoded"}
_JSON = {"Content-Type": "application/json"}
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
ANTHROPIC_OAUTH_BETA = "oauth-2025-04-20"


class ExchangeFailed(Exception):
    pass


@dataclass(frozen=True)
class Lease:
    settings: dict[str, str]  # to use as if the caller had given them
    seconds: float


class Exchange:
    def __init__(self, upstream: Upstream, fetch: Fetch, keep_secret: Callable[[str], None]) -> None:
        self._upstream, self._settings = upstream, upstream.settings
        self._fetch, self._keep_secret = fetch, keep_secret

    async def lease(self) -> Lease:
        exchanges: dict[str, Callable[[], Awaitable[Lease]]] = {
            "anthropic": self._anthropic,
            "azure": self._azure,
            "bedrock": self._aws,
            "vertex": self._google,
        }
        try:
            return await exchanges[self._upstream.provider]()
        except (KeyError, TypeError, ValueError, ElementTree.ParseError):
            raise ExchangeFailed("a reply did not hold a token") from None

    async def _github_token(self, audience: str) -> str:
        url, bearer = (self._settings[name] for name in OIDC_VARIABLES)
        url += f"{'&' if '?' in url else '?'}{urlencode({'audience': audience})}"
        return self._secret(json.loads(await self._ask("GET", url, {"Authorization": f"Bearer {bearer}"}))["value"])

    async def _anthropic(self) -> Lease:
        request = {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "assertion": await self._github_token("https://api.anthropic.com"),
        }
        for field in ("federation_rule_id", "organization_id", "service_account_id", "workspace_id"):
            if value := self._settings.get(f"ANTHROPIC_{field.upper()}"):
                request[field] = value
        headers = _JSON | {"anthropic-beta": f"{ANTHROPIC_OAUTH_BETA},oidc-federation-2026-04-01"}
        url = f"{self._upstream.base_url.removesuffix('/v1')}/v1/oauth/token"
        return self._oauth("ANTHROPIC_AUTH_TOKEN", await self._ask("POST", url, headers, json.dumps(request)))

    async def _azure(self) -> Lease:
        authority = self._settings.get("AZURE_AUTHORITY_HOST", "login.microsoftonline.com").removeprefix("https://")
        cloud = {"us": "us", "cn": "cn"}.get(authority.rstrip("/").rpartition(".")[2], "com")
        audience = "api://AzureADTokenExchange" + {"us": "USGov", "cn": "China"}.get(cloud, "")
        request = {
            "grant_type": "client_credentials",
            "client_id": self._settings["AZURE_CLIENT_ID"],
            "scope": f"https://cognitiveservices.azure.{cloud}/.default",
            "client_assertion_type": "urn:ietf:params:oauth:client-assertion-type:jwt-bearer",
            "client_assertion": await self._github_token(audience),
        }
        url = f"https://{authority.rstrip('/')}/{quote(self._settings['AZURE_TENANT_ID'], safe='')}/oauth2/v2.0/token"
        return self._oauth("AZURE_OPENAI_AD_TOKEN", await self._ask("POST", url, _FORM, urlencode(request)))

    async def _google(self) -> Lease:
        pool = "iam.googleapis.com/" + self._settings["GOOGLE_WORKLOAD_IDENTITY_PROVIDER"].rpartition(".com/")[2]
        request = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "audience": f"//{pool}",
            "scope": _GOOGLE_SCOPE,
            "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "subject_token": await self._github_token(f"https://{pool}"),
        }
        name = "GOOGLE_OAUTH_ACCESS_TOKEN"
        lease = self._oauth(
            name, await self._ask("POST", "https://sts.googleapis.com/v1/token", _FORM, urlencode(request))
        )
        if not (account := self._settings.get("GOOGLE_SERVICE_ACCOUNT")):
            return lease
        url = f"https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/{quote(account, safe='@')}"
        headers = _JSON | {"Authorization": f"Bearer {lease.settings[name]}"}
        reply = json.loads(
            await self._ask("POST", f"{url}:generateAccessToken", headers, json.dumps({"scope": [_GOOGLE_SCOPE]}))
        )
        return Lease({name: self._secret(reply["accessToken"])}, _seconds_until(reply["expireTime"]))

    async def _aws(self) -> Lease:
        request = {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": self._settings["AWS_ROLE_ARN"],
            "RoleSessionName": "sandboxd",
            "WebIdentityToken": await self._github_token("sts.amazonaws.com"),
        }
        url = aws_url("sts", self._settings) + "/"
        reply = ElementTree.fromstring(await self._ask("POST", url, _FORM, urlencode(request)))
        found = {child.tag.rpartition("}")[2]: child.text for child in reply.iterfind(".//{*}Credentials/*")}
        names = {
            "AWS_ACCESS_KEY_ID": "AccessKeyId",
            "AWS_SECRET_ACCESS_KEY": "SecretAccessKey",
            "AWS_SESSION_TOKEN": "SessionToken",
        }
        return Lease(
            {name: self._secret(found[tag]) for name, tag in names.items()}, _seconds_until(found["Expiration"])
        )

    def _oauth(self, name: str, reply: bytes) -> Lease:
        fields = json.loads(reply)
        return Lease({name: self._secret(fields["access_token"])}, float(fields.get("expires_in", 3600)))

    def _secret(self, value: Any) -> str:
        if not isinstance(value, str) or not value.isascii() or not value.isprintable() or len(value) < 8:
            raise ValueError
        self._keep_secret(value)
        return value

    async def _ask(self, method: str, url: str, headers: dict[str, str], body: str | None = None) -> bytes:
        status, reply = await self._fetch(method, url, headers, body)
        if status != 200:
            raise ExchangeFailed(f"{urlsplit(url).hostname} answered {status}: {reply.decode(errors='replace')}")
        return reply


def _seconds_until(moment: Any) -> float:
    return datetime.fromisoformat(moment).timestamp() - time.time()
