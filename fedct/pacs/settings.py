"""Where the service listens, whom it accepts and where it forwards."""

import ipaddress
import re
import socket
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedct.core.limits import require_within
from fedct.errors import InputError

_TITLE = r"[!-?A-\[\]-~](?:[ -?A-\[\]-~]{0,14}[!-?A-\[\]-~])?"  # printable, without '@' and '\'


@dataclass(frozen=True)
class PacsSettings:
    port: int
    forward: str  # AET@HOST:PORT
    host: str = "127.0.0.1"
    title: str = "FEDCT"  # this service's own AE title
    allow: tuple[str, ...] = ()  # each AET, AET@ADDRESS or AET@NETWORK; * is any title
    wait_s: float = 5.0  # without a new instance, before a series counts as complete
    keep_days: float = 7.0
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None  # callers must show a certificate that it has signed
    forward_ca: Path | None = None  # forward over TLS, to a destination that it has certified

    def __post_init__(self) -> None:
        try:
            require_within(1, 65535, port=self.port)
            require_within(0, 3600, wait=self.wait_s)
            require_within(0, 3650, keep_days=self.keep_days)
        except ValueError as error:
            raise InputError(f"The {error}.") from None
        if not re.fullmatch(_TITLE, self.title):
            raise InputError(f"{self.title!r} is not an AE title. Use up to 16 plain characters.")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_ca and not self.tls_cert):
            raise InputError("TLS needs both --tls-cert and --tls-key.")


@dataclass(frozen=True)
class Destination:
    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, words: str) -> Destination:
        match = re.fullmatch(rf"({_TITLE})@(?:\[([\w:.%]+)\]|([\w.-]+)):(\d{{1,5}})", words, re.ASCII)
        if not match or not 0 < int(match[4]) < 65536:
            raise InputError(
                f"Cannot forward to {words!r}. Expected AET@HOST:PORT, such as PACS@10.0.0.5:104."
            )
        return cls(match[1], match[2] or match[3], int(match[4]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class AllowList:
    """Without entries it admits everyone, which is safe only on loopback."""

    def __init__(self, settings: PacsSettings) -> None:
        self._entries = [_caller(words) for words in settings.allow]
        if not self._entries and not all(
            address.is_loopback for address in _addresses(settings.host or "0.0.0.0")
        ):
            raise InputError(
                f"On {settings.host or 'every address'}, other machines can send images. "
                "Name each that may with --allow AET@ADDRESS."
            )

    def admits(self, title: str, address: str) -> bool:
        caller = ipaddress.ip_address(address.partition("%")[0])
        caller = getattr(caller, "ipv4_mapped", None) or caller
        return not self._entries or any(
            allowed in ("*", title.strip()) and (not networks or any(caller in one for one in networks))
            for allowed, networks in self._entries
        )


def _caller(words: str) -> tuple[str, list[Any]]:
    title, at, host = words.partition("@")
    if not re.fullmatch(_TITLE, title) or (at and not host) or words == "*":
        raise InputError(
            f"Cannot allow {words!r}. Expected AET, AET@ADDRESS or AET@NETWORK, such as CT1@10.0.0.7."
        )
    try:
        return title, [ipaddress.ip_network(host)] if host else []
    except ValueError:
        return title, [ipaddress.ip_network(address) for address in _addresses(host)]


def _addresses(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except OSError, UnicodeError:
        raise InputError(f"{host!r} is neither an address nor a name that this machine knows.") from None


class _ServerContext(ssl.SSLContext):
    def wrap_socket(self, sock: socket.socket, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        """pynetdicom wraps in the thread that accepts, where one silent caller would block all others."""
        sock.settimeout(30)
        return super().wrap_socket(sock, server_side=True, do_handshake_on_connect=False)


def tls_contexts(settings: PacsSettings) -> tuple[ssl.SSLContext | None, ssl.SSLContext | None]:
    """For receiving, and for forwarding."""
    receiving = forwarding = None
    try:
        if settings.forward_ca:
            # Not the default context, which refuses an authority made with openssl's own defaults.
            forwarding = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            forwarding.load_verify_locations(settings.forward_ca)
        if settings.tls_cert:
            receiving = _ServerContext(ssl.PROTOCOL_TLS_SERVER)
            for context in filter(None, (receiving, forwarding)):
                context.load_cert_chain(settings.tls_cert, settings.tls_key, password=lambda: b"")
            if settings.tls_ca:
                receiving.load_verify_locations(settings.tls_ca)
                receiving.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        files = (settings.tls_cert, settings.tls_key, settings.tls_ca, settings.forward_ca)
        raise InputError(
            f"Cannot use {', '.join(str(file) for file in files if file)} for TLS: {error}. "
            "Expected PEM files, with a key that has no password and fits its certificate."
        ) from None
    return receiving, forwarding
