"""What proves to a provider that a request is ours: a key, a signature, or a token that is renewed in time."""

import asyncio
import math

from firewall.masking import Secrets
from proxy.client import Fetch, Unreachable
from proxy.llm.federation import ANTHROPIC_OAUTH_BETA, Exchange, ExchangeFailed
from proxy.llm.policy import Upstream
from proxy.llm.providers import NO_KEY, PROVIDERS, secrets_in

RENEW_AT = 0.75  # of a token's life
RETRY_SECONDS = 10  # after a renewal that failed


class Credential:
    def __init__(self, upstream: Upstream, fetch: Fetch) -> None:
        self.secrets = Secrets([*secrets_in(upstream.settings), *_password_of(upstream)])
        self._upstream, self._provider = upstream, PROVIDERS[upstream.provider]
        self._leased: dict[str, str] = {}
        is_federated = not any(name in upstream.settings for name in self._provider.keys)
        self._exchange = Exchange(upstream, fetch, self.secrets.add) if is_federated else None
        self._renew_at = self._expires_at = -math.inf if is_federated else math.inf
        self._renewing = asyncio.Lock()

    @property
    def betas(self) -> list[str]:
        """Anthropic accepts a federated token only with this among the request's betas."""
        return [ANTHROPIC_OAUTH_BETA] if self._exchange and self._provider.name == "anthropic" else []

    async def refresh(self) -> None:
        """Raises Unreachable if there is no valid token and none can be had."""
        now = asyncio.get_running_loop().time
        if now() < self._renew_at or not self._exchange:
            return
        if self._renewing.locked() and now() < self._expires_at:
            return  # a slow renewal holds up only the call that began it
        async with self._renewing:
            began = now()
            if began < self._renew_at:
                return
            try:
                lease = await self._exchange.lease()
            except (ExchangeFailed, Unreachable) as error:
                cause = self.secrets.mask_with_excerpts(str(error).encode()).decode(errors="replace")
                # Only the latest secrets are masked, and each attempt adds some.
                for secret in self._leased.values():
                    self.secrets.add(secret)
                if now() < self._expires_at:
                    self._renew_at = min(now() + RETRY_SECONDS, self._expires_at)
                    return
                cause = " ".join(cause.split())[:300]
                raise Unreachable(f"cannot exchange the job's OIDC token for {self._upstream.name}: {cause}") from None
            self._leased = lease.settings
            self._renew_at, self._expires_at = began + lease.seconds * RENEW_AT, began + lease.seconds

    def headers(self, method: str, url: str, body: bytes) -> dict[str, str]:
        settings = self._upstream.settings | self._leased
        variable = next(name for name in self._provider.keys if name in settings)
        header, template = self._provider.keys[variable]
        if settings[variable] == NO_KEY:
            return {}
        if header and self._upstream.auth_header:
            header, template = self._upstream.auth_header, "{}"
        if header:
            return {
                header: template.format(settings[variable]),
                **self._provider.headers(self._upstream.base_url, settings),
            }
        from proxy.llm.signing import sign

        return sign(settings, method, url, body)


def _password_of(upstream: Upstream) -> list[str]:
    """An upstream proxy's error page may quote it."""
    return [value.removeprefix("Basic ") for _, value in upstream.proxy.headers()] if upstream.proxy else []
