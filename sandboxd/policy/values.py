"""Values that a policy spells as text. Each is checked once, as it is read."""

import ipaddress
import math
import re
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from firewall.inspection.urls import parse_url_rule
from firewall.names import is_address, parse_authority, parse_host
from firewall.rules import parse_rule
from firewall.upstream_proxy import UpstreamProxy
from proxy.llm.providers import PROVIDERS
from sandboxd.policy.credentials import holds_a_credential

MAX_PATH_LENGTH = 4095
MAX_ALIAS_TARGETS = 200
UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # the other surrogates stand for raw bytes
FEW = Meta(max_length=1000)
CallCount = Annotated[int, Meta(ge=0, le=1_000_000_000)]


class Strict(Struct, frozen=True, forbid_unknown_fields=True, rename="kebab"):
    pass


class CappedTool(Strict, frozen=True):
    name: str
    max_calls: CallCount | None = None


class Text(str):
    """Text that passed its class's `check`, which raises ValueError."""

    schema: ClassVar[dict[str, Any]] = {"type": "string"}

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"expected text, not {'nothing' if value is None else repr(value)[:60]}")
        text = cls(value)
        if UNUSABLE.search(text):
            raise ValueError("it holds a NUL character, or is not Unicode")
        text.check()
        return text

    def check(self) -> None:
        pass


class DomainRule(Text):
    def check(self) -> None:
        parse_rule(str(self))


class UrlRule(Text):
    def check(self) -> None:
        parse_url_rule(str(self))


class CredentialHost(Text):
    """HOST[:PORT]"""

    def check(self) -> None:
        if re.search("[*/=@]", self):
            raise ValueError("a credential goes to one host: give HOST or HOST:PORT, with no wildcard, scheme or path")
        if parse_authority(str(self))[1] == 80:
            raise ValueError("a credential is sent only over TLS, and port 80 has none")


class HeaderName(Text):
    def check(self) -> None:
        is_framing = re.fullmatch(
            r"(?i)host|connection|upgrade|te|expect|range|(content|transfer|accept|proxy)-.*", self
        )
        if is_framing or not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,99}", self):
            raise ValueError("expected the name of a header that takes a credential, such as X-Api-Key")


class Word(Text):
    """A scheme such as Token, or a user's name."""

    def check(self) -> None:
        if not re.fullmatch("[!-9;-~]{1,200}", self):
            raise ValueError("expected one word, with no colon")


class VariableName(Text):
    def check(self) -> None:
        if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]{0,99}", self) or holds_a_credential(self):
            raise ValueError("expected the name of a variable, such as GH_TOKEN, and not its value")


class DevicePattern(Text):
    def check(self) -> None:
        if not re.fullmatch(r"/dev(/(?!\.)[^/]{1,255}){1,5}", self):
            raise ValueError("expected a path below /dev, such as /dev/nvidia0 or /dev/nvidia*")


class AddressRange(Text):
    def check(self) -> None:
        try:
            ipaddress.ip_network(str(self))
        except ValueError as error:
            raise ValueError(f"{error}; give an address or a range such as 10.1.0.0/16") from None


class Address(Text):
    def check(self) -> None:
        ipaddress.ip_address(str(self))


class PortRange(Text):
    """8080 or 8000-8090."""

    schema: ClassVar[dict[str, Any]] = {"type": ["string", "integer"]}

    def check(self) -> None:
        if not re.fullmatch("[0-9]{1,5}(-[0-9]{1,5})?", self) or not 0 < self.ends[0] <= self.ends[1] < 65536:
            raise ValueError(f"{self[:30]!r} is not a port from 1 to 65535, or a range such as 8000-8090")

    @property
    def ends(self) -> tuple[int, int]:
        first, _, last = self.partition("-")
        return int(first), int(last or first)


class ContainerName(Text):
    def check(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", self, re.ASCII) or is_address(parse_host(self)):
            raise ValueError(f"{self[:80]!a} is not a container's name")


class AuthHeader(Text):
    """PROVIDER=HEADER"""

    def check(self) -> None:
        ModelProvider.parse(self.provider)
        HeaderName.parse(self.header)

    @property
    def provider(self) -> str:
        return self.partition("=")[0].lower()

    @property
    def header(self) -> str:
        return self.partition("=")[2]


class HostPath(Text):
    """Relative to the caller's directory, unless it starts with / or ~/."""

    def check(self) -> None:
        if not 0 < len(self) <= MAX_PATH_LENGTH:
            raise ValueError(f"a path has 1 to {MAX_PATH_LENGTH} characters")


class Mount(Text):
    """SRC[:DST][:ro|rw|copy]"""

    def check(self) -> None:
        paths = self._paths()
        if len(paths) > 2 or (len(paths) == 2 and not paths[1].startswith(("/", "~/"))):
            raise ValueError(f"{str(self)!r} is not SRC[:DST][:ro|rw|copy] with an absolute DST")
        for path in paths:
            HostPath.parse(path)

    def _paths(self) -> list[str]:
        return re.sub(r":(ro|rw|copy)\Z", "", self).split(":")

    @property
    def source(self) -> str:
        return self._paths()[0]

    @property
    def target(self) -> str:
        return self._paths()[-1]

    @property
    def writable(self) -> bool:
        return self.endswith(":rw")

    @property
    def mode(self) -> str:
        """With :copy the jail can write there, and what it writes is thrown away."""
        return next((mode for mode in (":rw", ":copy") if self.endswith(mode)), ":ro")


class Variable(Text):
    """NAME, for the caller's value, or NAME=VALUE."""

    def check(self) -> None:
        if not re.fullmatch(r"[A-Za-z_][\w.-]*", self.name, re.ASCII):
            raise ValueError("expected NAME or NAME=VALUE, with a NAME of letters, digits and underscores")

    @property
    def name(self) -> str:
        return str(self).partition("=")[0]

    @property
    def value(self) -> str | None:
        return self.partition("=")[2] if "=" in self else None


class ModelProvider(Text):
    """PROVIDER[=BASE_URL]"""

    def check(self) -> None:
        if self.name not in PROVIDERS:
            raise ValueError(f"{self.name[:30]!r} is not a provider; choose from {', '.join(PROVIDERS)}")
        if self.base_url is not None:
            BaseUrl.parse(self.base_url)

    @property
    def name(self) -> str:
        return self.partition("=")[0].lower()

    @property
    def base_url(self) -> str | None:
        return self.partition("=")[2] if "=" in self else None


class BaseUrl(Text):
    def check(self) -> None:
        url = urlsplit(self)
        is_plain = re.fullmatch(r"[!-~]+", self) and not re.search(r"[@?#\\]", self)
        if not is_plain or url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("a base URL is http(s)://HOST[:PORT][/PATH], with no password and no query")
        parse_host(url.hostname)


class ProxyUrl(Text):
    def check(self) -> None:
        UpstreamProxy.parse(self, [])


class Label(Text):
    """A model's name or pattern, or a budget's key."""

    def check(self) -> None:
        if not 0 < len(self) <= 300 or not self.isprintable():
            raise ValueError("expected 1 to 300 printable characters")


class Alias(Text):
    """NAME=MODEL[,MODEL...]"""

    def check(self) -> None:
        is_named = re.fullmatch(r"[\w.:/@-]{1,300}", self.name, re.ASCII)
        if not is_named or not all(re.fullmatch(r"[\w.:/@*-]{1,300}", each, re.ASCII) for each in self.targets):
            raise ValueError("expected NAME=MODEL[,MODEL...], where only a MODEL may have a *")
        if len(self.targets) > MAX_ALIAS_TARGETS:
            raise ValueError(f"an alias has up to {MAX_ALIAS_TARGETS} models")

    @property
    def name(self) -> str:
        return str(self).partition("=")[0].strip()

    @property
    def targets(self) -> list[str]:
        """Without the settings that gh-aw appends, as in opus?effort=high."""
        return [target.partition("?")[0].strip() for target in self.partition("=")[2].split(",")]


class Duration(Text):
    """90, 90s, 10m or 1h30m."""

    schema: ClassVar[dict[str, Any]] = {"type": ["string", "number"]}
    _UNITS: ClassVar = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600, "d": 86400}
    _PART = r"([0-9]+(?:\.[0-9]+)?)(ms|[smhd]|\Z)"

    most_days: ClassVar = 30

    def check(self) -> None:
        if not re.fullmatch(f"(?:{self._PART}){{1,4}}", self.lower()) or not 0 < self.seconds <= self.most_days * 86400:
            raise ValueError(f"{self[:30]!r} is not a time of up to {self.most_days:,} days, such as 90s, 10m or 1h30m")

    @property
    def seconds(self) -> float:
        return sum(float(number) * self._UNITS[unit] for number, unit in re.findall(self._PART, self.lower()))


class Age(Duration):
    most_days = 36500


class Size(Text):
    """512M or 2G. Units are powers of 1024."""

    schema: ClassVar[dict[str, Any]] = {"type": ["string", "integer"]}
    least: ClassVar = "1M"

    def check(self) -> None:
        if not Size(self.least).bytes <= self.bytes < 1 << 60:
            raise ValueError(f"{self[:30]!r} is not a size of at least {self.least}, such as 512M or 2G")

    @property
    def bytes(self) -> int:
        parts = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", self.lower())
        return math.floor(float(parts[1]) * 1024 ** " kmgt".index(parts[2] or " ")) if parts else 0


class MemorySize(Size):
    least = "16M"  # the jail's init needs a few


class ByteCount(Size):
    least = "1"


def amount(limit: Duration | Size | float) -> float:
    """By which two limits of a kind compare."""
    return limit.seconds if isinstance(limit, Duration) else limit.bytes if isinstance(limit, Size) else limit
