"""A request that the proxy answers itself."""

from http import HTTPStatus

from proxy.llm.events import BudgetName


class Refused(Exception):
    kind: str | None = None  # in place of the provider's own type of error

    def __init__(
        self,
        status: HTTPStatus,
        reason: str,
        fix: str | None = None,
        budget: BudgetName | None = None,
        retry_after: int | None = None,
    ) -> None:
        self.status, self.reason, self.fix, self.budget, self.retry_after = status, reason, fix, budget, retry_after

    def __str__(self) -> str:
        return self.reason + (f" (to allow it: {self.fix})" if self.fix else "")


def malformed(reason: str) -> Refused:
    return Refused(HTTPStatus.BAD_REQUEST, reason)
