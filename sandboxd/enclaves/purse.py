"""What one run may still ask. No I/O."""

from collections import Counter
from collections.abc import Iterable

from sandboxd.errors import Refusal
from sandboxd.policy.enclave_model import Repository


class Purse:
    def __init__(self, repositories: Iterable[Repository]) -> None:
        self._repositories = {each.name: each for each in repositories}
        self._spent: Counter[str] = Counter()

    def quote(self, name: str, bits: int) -> Repository:
        """Raises Refusal unless this run can pay."""
        if not (repository := self._repositories.get(name.lower())):
            raise Refusal("the policy does not list that repository")
        if (left := self.left(repository)) is not None and bits > left:
            raise Refusal(f"it costs {bits} bits, and this run has {left} left for a {repository.sensitivity} one")
        return repository

    def pay(self, repository: Repository, bits: int) -> None:
        self._spent[self.quote(repository.name, bits).name] += bits

    def left(self, repository: Repository) -> int | None:
        return None if repository.run_bits is None else repository.run_bits - self._spent[repository.name]
