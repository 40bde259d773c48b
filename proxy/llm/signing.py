"""AWS Signature Version 4. botocore is slow to import, so only a proxy for Bedrock loads this."""

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from proxy.llm.providers import Settings, aws_region


def sign(settings: Settings, method: str, url: str, body: bytes) -> dict[str, str]:
    """The headers to add. The client's own are not signed, and need not be."""
    keys = settings["AWS_ACCESS_KEY_ID"], settings["AWS_SECRET_ACCESS_KEY"], settings.get("AWS_SESSION_TOKEN")
    request = AWSRequest(method, url, data=body)
    SigV4Auth(Credentials(*keys), "bedrock", aws_region(settings)).add_auth(request)
    return dict(request.headers.items())
