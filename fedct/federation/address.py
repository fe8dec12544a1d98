"""Where sites reach the coordinator."""

import ipaddress
import re
from dataclasses import dataclass

from fedct.errors import InputError

DEFAULT_ADDRESS = "127.0.0.1:8470"

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
_ADDRESS = re.compile(rf"(?:\[([0-9a-f:.]+)\]|({_LABEL}(?:\.{_LABEL}){{0,20}})):([0-9]{{1,5}})")


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        if match := _ADDRESS.fullmatch(text.lower()):
            address = cls(match[1] or match[2], int(match[3]))
            numeric = match[1] or re.fullmatch(r"[0-9.]+", address.host)
            if 0 < address.port < 65536 and (address.ip is not None or not numeric):
                return address
        raise InputError(
            f"{text!r} is not an address. Give HOST:PORT, such as coordinator.example.org:8470, "
            "with an IPv6 address in square brackets."
        )

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        return self.host == "localhost" if self.ip is None else self.ip.is_loopback

    def listener(self) -> Address:
        """Where to listen so as to be reached here. A public name or address may lead to any interface."""
        if self.is_loopback:
            return Address(str(self.ip or "127.0.0.1"), self.port)
        return Address("::" if ":" in self.host else "0.0.0.0", self.port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
