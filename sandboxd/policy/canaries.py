"""Mints a run's placeholders and decoys."""

import secrets

from firewall.canaries import CORE_LENGTH, LENGTH


class Canaries:
    def __init__(self) -> None:
        self.minted: dict[str, str] = {}
        self._core = secrets.token_hex(CORE_LENGTH // 2)

    def mint(self, name: str) -> str:
        """No two are alike in the digit after the core or the one after that, so each is known in base64 too."""
        digits = f"{self._core}{len(self.minted):02x}{secrets.token_hex(LENGTH)}"[:LENGTH]
        return self.minted.setdefault(name, digits)

    def decoys(self) -> dict[str, str]:
        """Files for the jail's home. No tool uses these unasked: one has no default profile, the other no helper."""
        aws, git = (self.mint(f"the decoy ~/{name}") for name in (".aws/credentials", ".git-credentials"))
        keys = f"aws_access_key_id = AKIA{aws.upper()}\naws_secret_access_key = {aws}{secrets.token_urlsafe(18)}\n"
        return {
            ".aws/credentials": f"[deploy]\n{keys}",
            ".git-credentials": f"https://deploy:ghp_{git}{secrets.token_hex(10)}@git.internal\n",
        }
