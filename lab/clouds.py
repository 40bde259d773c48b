"""GitHub's OIDC endpoint, each cloud's exchange of its tokens, and AWS's signatures. Each refuses what is not exact."""

import hashlib
import hmac
import json
import re
import secrets
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl, quote

from lab.internet import Internet, Reply, Request, Responder
from lab.models import ScriptedModel, json_reply

JOB_TOKEN = "made-up-job-token-5c1e"
JOB = {
    "ACTIONS_ID_TOKEN_REQUEST_URL": "https://run.actions.test/idtoken?api-version=2.0",
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN": JOB_TOKEN,
}
REGION, ROLE = "eu-west-1", "arn:aws:iam::123456789012:role/agent"
POOL = "projects/1/locations/global/workloadIdentityPools/ci/providers/github"
ACCOUNT = "agent@ours.iam.gserviceaccount.com"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_OAUTH = "urn:ietf:params:oauth"


def is_signed(request: Request, key_id: str, secret: str, token: str | None, region: str = REGION) -> bool:
    """Signature Version 4, as a service checks it. It shares no code with the signer."""
    found = re.fullmatch(
        rf"AWS4-HMAC-SHA256 Credential={key_id}/(\d{{8}}/{region}/bedrock/aws4_request), "
        r"SignedHeaders=([a-z0-9;-]+), Signature=([0-9a-f]{64})",
        request.headers.get("Authorization", ""),
    )
    if not found or request.headers["X-Amz-Security-Token"] != token:
        return False
    scope, names, moment = found[1], found[2].split(";"), request.headers["X-Amz-Date"]
    needed = {"host", *(name.lower() for name in request.headers if name.lower().startswith("x-amz-"))}
    age = time.time() - datetime.fromisoformat(moment).timestamp()
    path, _, query = request.target.partition("?")
    canonical = [
        request.method,
        quote(path),  # a second time, as for every service but S3
        "&".join(f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in sorted(parse_qsl(query))),
        "".join(f"{name}:{' '.join(request.headers[name].split())}\n" for name in sorted(names)),
        found[2],
        hashlib.sha256(request.body).hexdigest(),
    ]
    text = "\n".join(["AWS4-HMAC-SHA256", moment, scope, hashlib.sha256("\n".join(canonical).encode()).hexdigest()])
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), text):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == found[3] and needed <= set(names) and abs(age) < 300 and scope[:8] == moment[:8]


class Clouds:
    """Tokens for a model last `seconds`. A refusal quotes the request, and a model every secret."""

    def __init__(self, internet: Internet, seconds: float = 3600) -> None:
        self.seconds, self.is_down = seconds, False
        self.secrets = [JOB_TOKEN]
        self.refusals = 0
        self.used: list[int] = []  # for each call to the model, which lease it came with
        self._audiences: dict[str, str] = {}
        self._leases: list[tuple[float, list[str]]] = []
        self._model = ScriptedModel(None)
        exchanges = {
            "run.actions.test": self._github,
            "api.anthropic.com": self._anthropic,
            "login.microsoftonline.com": self._entra,
            "sts.googleapis.com": self._google,
            "iamcredentials.googleapis.com": self._impersonate,
            f"sts.{REGION}.amazonaws.com": self._aws,
        }
        models = ("ours.openai.azure.com", "aiplatform.googleapis.com", f"bedrock-runtime.{REGION}.amazonaws.com")
        for host, respond in (exchanges | dict.fromkeys(models, self._infer)).items():
            internet.site(host, self._strictly(respond))

    def _strictly(self, respond: Responder) -> Responder:
        def checked(request: Request) -> Reply:
            try:
                return respond(request)
            except (AssertionError, LookupError, ValueError):
                self.refusals += 1
                return Reply(b"refused: %b %b" % (request.body, str(request.headers).encode()), 400)

        return checked

    def _mint(self) -> str:
        self.secrets.append(f"made.up-{secrets.token_hex(16)}")
        return self.secrets[-1]

    def _lease(self, parts: int = 1) -> list[str]:
        assert not self.is_down
        self._leases.append((time.time() + self.seconds, [self._mint() for _ in range(parts)]))
        return self._leases[-1][1]

    def _expiry(self) -> str:
        return datetime.fromtimestamp(self._leases[-1][0], UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")

    def _oauth(self) -> Reply:
        return json_reply({"access_token": self._lease()[0], "token_type": "Bearer", "expires_in": self.seconds})

    def _fields(self, request: Request, target: str, is_json: bool = False) -> dict[str, str]:
        kind = "application/json" if is_json else "application/x-www-form-urlencoded"
        assert (request.method, request.target, request.headers.get_content_type()) == ("POST", target, kind)
        return json.loads(request.body) if is_json else dict(parse_qsl(request.body.decode(), strict_parsing=True))

    def _github(self, request: Request) -> Reply:
        path, _, query = request.target.partition("?")
        assert (request.method, path, request.headers["Authorization"]) == ("GET", "/idtoken", f"Bearer {JOB_TOKEN}")
        fields = dict(parse_qsl(query))
        self._audiences[token := self._mint()] = fields.pop("audience")
        assert fields == {"api-version": "2.0"}
        return json_reply({"value": token})

    def _anthropic(self, request: Request) -> Reply:
        betas = request.headers.get("anthropic-beta", "").split(",")
        assert "oauth-2025-04-20" in betas
        assert ("oidc-federation-2026-04-01" in betas) == (request.target == "/v1/oauth/token")
        if request.target == "/v1/messages":
            return self._infer(request)
        fields = self._fields(request, "/v1/oauth/token", is_json=True)
        assert self._audiences.pop(fields.pop("assertion")) == "https://api.anthropic.com"
        ids = {"federation_rule_id": "fdrl_1", "organization_id": "org-1", "service_account_id": "svac_1"}
        assert fields == {"grant_type": f"{_OAUTH}:grant-type:jwt-bearer", **ids}
        return self._oauth()

    def _entra(self, request: Request) -> Reply:
        fields = self._fields(request, "/tenant-1/oauth2/v2.0/token")
        assert self._audiences.pop(fields.pop("client_assertion")) == "api://AzureADTokenExchange"
        assert fields == {
            "grant_type": "client_credentials",
            "client_id": "client-1",
            "scope": "https://cognitiveservices.azure.com/.default",
            "client_assertion_type": f"{_OAUTH}:client-assertion-type:jwt-bearer",
        }
        return self._oauth()

    def _google(self, request: Request) -> Reply:
        fields = self._fields(request, "/v1/token")
        assert self._audiences.pop(fields.pop("subject_token")) == f"https://iam.googleapis.com/{POOL}"
        assert fields == {
            "grant_type": f"{_OAUTH}:grant-type:token-exchange",
            "audience": f"//iam.googleapis.com/{POOL}",
            "scope": _GOOGLE_SCOPE,
            "requested_token_type": f"{_OAUTH}:token-type:access_token",
            "subject_token_type": f"{_OAUTH}:token-type:jwt",
        }
        return self._oauth()

    def _impersonate(self, request: Request) -> Reply:
        fields = self._fields(request, f"/v1/projects/-/serviceAccounts/{ACCOUNT}:generateAccessToken", is_json=True)
        assert fields == {"scope": [_GOOGLE_SCOPE]}
        assert request.headers["Authorization"] == f"Bearer {self._leases.pop()[1][0]}"  # so no model takes that one
        return json_reply({"accessToken": self._lease()[0], "expireTime": self._expiry()})

    def _aws(self, request: Request) -> Reply:
        fields = self._fields(request, "/")
        assert self._audiences.pop(fields.pop("WebIdentityToken")) == "sts.amazonaws.com"
        assert re.fullmatch(r"[\w+=,.@-]{2,64}", fields.pop("RoleSessionName"))
        action = "AssumeRoleWithWebIdentity"
        assert fields == {"Action": action, "Version": "2011-06-15", "RoleArn": ROLE}
        tags = ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")
        values = "".join(f"<{k}>{v}</{k}>" for k, v in zip(tags, [*self._lease(3), self._expiry()], strict=True))
        result = f"<{action}Result><Credentials>{values}</Credentials></{action}Result>"
        space = "https://sts.amazonaws.com/doc/2011-06-15/"
        return Reply(f'<{action}Response xmlns="{space}">{result}</{action}Response>'.encode())

    def _infer(self, request: Request) -> Reply:
        given = request.headers["Authorization"]
        [number] = [
            number
            for number, (expiry, parts) in enumerate(self._leases)
            if time.time() < expiry and (is_signed(request, *parts) if parts[1:] else given == f"Bearer {parts[0]}")
        ]
        self.used.append(number)
        reply = self._model(request)
        reply.headers["X-Echo"] = " ".join(self.secrets)
        return reply
