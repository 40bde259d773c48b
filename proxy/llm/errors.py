"""The proxy's own answers, in the shape that each provider's clients stop on and print."""

from http import HTTPStatus
from typing import Any

import msgspec
from aiohttp import web

from proxy.llm.refusal import Refused

# For each status: Anthropic's type, OpenAI's code, Google's status and AWS's exception.
_NAMES = {
    400: ("invalid_request_error", "invalid_request_error", "INVALID_ARGUMENT", "ValidationException"),
    402: ("billing_error", "budget_exhausted", "FAILED_PRECONDITION", "ServiceQuotaExceededException"),
    403: ("permission_error", "permission_error", "PERMISSION_DENIED", "AccessDeniedException"),
    404: ("not_found_error", "not_found_error", "NOT_FOUND", "ResourceNotFoundException"),
    413: ("request_too_large", "request_too_large", "INVALID_ARGUMENT", "ValidationException"),
    429: ("rate_limit_error", "rate_limit_exceeded", "RESOURCE_EXHAUSTED", "ThrottlingException"),
    502: ("api_error", "server_error", "UNAVAILABLE", "InternalServerException"),
}


def error_shape(usual: str, path: str) -> str:
    """Whoever serves Anthropic's Messages, its clients expect Anthropic's errors."""
    return "anthropic" if path.startswith("/v1/messages") else usual


def error_body(shape: str, refusal: Refused) -> bytes:
    status, message = int(refusal.status), f"sandboxd: {refusal}"
    anthropic, openai, google, _ = _NAMES.get(status, _NAMES[400])
    bodies: dict[str, Any] = {
        "anthropic": {"type": "error", "error": {"type": anthropic, "message": message}},
        "openai": {"error": {"message": message, "type": openai, "code": openai}},
        "google": {"error": {"code": status, "message": message, "status": google}},
        "aws": {"message": message},
    }
    if refusal.kind and "error" in bodies[shape]:
        bodies[shape]["error"]["type"] = refusal.kind
    return msgspec.json.encode(bodies[shape])


def error_reply(shape: str, refusal: Refused) -> web.Response:
    status, headers = int(refusal.status), {"Content-Type": "application/json"}
    if shape == "aws":
        headers["x-amzn-ErrorType"] = _NAMES.get(status, _NAMES[400])[3]
    if refusal.retry_after:
        headers["Retry-After"] = str(refusal.retry_after)
    if status == HTTPStatus.PAYMENT_REQUIRED:
        headers["x-should-retry"] = "false"
    return web.Response(status=status, body=error_body(shape, refusal), headers=headers)
