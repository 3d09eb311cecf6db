"""Where a server listens, and the token that lets a client in."""

import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote, urlsplit

TOKEN_VARIABLE = "GENLM_TOKEN"
_SCHEMES = "ws://", "wss://", "unix://"
_FORMS = "ws://HOST:PORT, wss://HOST:PORT or unix:///PATH"


def is_address(name: object) -> bool:
    """Raises for a mistyped address with a token, which the errors of a hub would quote."""
    if isinstance(name, str) and name.lower().startswith(_SCHEMES):
        return True
    if "?token=" in str(name) and not str(name).startswith("https://"):  # a model's own URL
        raise ValueError(f"the address is malformed; give a string of the form {_FORMS}")
    return False


@dataclass(frozen=True)
class Address:
    """Its `str` and `repr` leave out the token."""

    scheme: str
    host: str
    port: int
    path: str  # a socket's file, or a URL's path, by which a proxy may route
    token: str = field(repr=False)

    @staticmethod
    def parse(text: str) -> "Address":
        """A token in the text comes before one in the environment. Errors never quote the text."""
        try:
            parts = urlsplit(text)
            port = parts.port
        except ValueError:
            raise ValueError(f"the address is malformed; give {_FORMS}") from None
        is_whole = parts.path and not parts.netloc if parts.scheme == "unix" else parts.hostname
        if not (is_address(text) and is_whole):
            raise ValueError(f"the address is malformed; give {_FORMS}")
        token = token_in(parts.query) or os.environ.get(TOKEN_VARIABLE, "")
        if not (token.isascii() and token.isprintable()) or " " in token:
            raise ValueError("the token must be printable ASCII, with no spaces")
        default_port = 443 if parts.scheme == "wss" else 80
        host, path = parts.hostname or "", parts.path or "/"
        return Address(parts.scheme, host, default_port if port is None else port, path, token)

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.scheme == "unix" or self.host == "localhost"

    def with_token(self) -> str:
        return f"{self}?token={quote(self.token, safe='')}" if self.token else str(self)

    def __str__(self) -> str:
        if self.scheme == "unix":
            return f"unix://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}{self.path}"


def token_in(query: str) -> str:
    return parse_qs(query.replace("+", "%2B")).get("token", [""])[0]
