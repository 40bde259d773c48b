"""The proxy's own answers, in the shape that each provider's clients stop on and print."""

from http import HTTPStatus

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


def error_reply(shape: str, refusal: Refused) -> web.Response:
    status, message = int(refusal.status), f"sandboxd: {refusal}"
    anthropic, openai, google, aws = _NAMES.get(status, _NAMES[400])
    bodies = {
        "anthropic": {"type": "error", "error": {"type": anthropic, "message": message}},
        "openai": {"error": {"message": message, "type": openai, "code": openai}},
        "google": {"error": {"code": status, "message": message, "status": google}},
        "aws": {"message": message},
    }
    headers = {"Content-Type": "application/json"}
    if shape == "aws":
        headers["x-amzn-ErrorType"] = aws
    if refusal.retry_after:
        headers["Retry-After"] = str(refusal.retry_after)
    if status == HTTPStatus.PAYMENT_REQUIRED:
        headers["x-should-retry"] = "false"
    return web.Response(status=status, body=msgspec.json.encode(bodies[shape]), headers=headers)
