"""What is read in private must not be written in public. No I/O."""

from msgspec import Struct

from proxy.mcp.guard import Denied


def output_sink(repository: str) -> str:
    return f"{repository} by safe-outputs, which are public unless they say `visibility: private`"


class Flow(Struct, frozen=True):
    public_sinks: list[str] = []  # each as a phrase
    private_sources: list[str] = []  # servers, less those that the policy lets flow
    github_may_flow: bool = False
    repositories: list[str] = []  # that outputs go to, each a sink unless GitHub says that it is private

    def check(self) -> None:
        if self.public_sinks and self.private_sources:
            raise self.denial(f"the server {self.private_sources[0]}", self.private_sources[0])

    def denial(self, source: str, server: str) -> Denied:
        return Denied(
            f"{source} is private, and this run can write to {self.public_sinks[0]}",
            "ask through an enclave, which bounds what can leak, "
            f"or accept the risk with `private-to-public-flows: [{server}]`",
        )
