"""The coordinator's certificate authority, and the keys with which sites sign."""

import base64
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.records import locked
from fedct.presence import is_present
from fedct.storage.atomic_write import write_file

Key = ec.EllipticCurvePrivateKey

_PEM = serialization.Encoding.PEM
_ECDSA = ec.ECDSA(hashes.SHA256())
_AUTHORITY_LIFE = timedelta(days=3650)
_SERVER_LIFE = timedelta(days=30)
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, for which Python has no name


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: Key) -> str:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def load_key(pem: bytes, source: Path) -> Key:
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except ValueError, TypeError:
        key = None
    if not isinstance(key, Key):
        raise InputError(f"{source} holds no usable private key. Restore it from a backup.")
    return key


def sign(key: Key, content: bytes) -> str:
    return base64.b64encode(key.sign(content, _ECDSA)).decode()


def is_signed(public_key_pem: str, content: bytes, signature: str) -> bool:
    try:
        key = serialization.load_pem_public_key(public_key_pem.encode())
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != ec.SECP256R1.name:
            return False
        key.verify(base64.b64decode(signature), content, _ECDSA)
    except ValueError, InvalidSignature, UnsupportedAlgorithm:
        return False
    return True


def client_context(authority_pem: str, *, check_dates: bool = True) -> ssl.SSLContext:
    """TLS that trusts this one authority, and none of the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=authority_pem)
    if not check_dates:
        context.verify_flags |= _NO_CHECK_TIME
    return context


def is_renewal(new_pem: str, old_pem: str) -> bool:
    """Whether it is just one certificate, of the same authority, and lasts longer."""
    try:
        (new,), (old,) = (x509.load_pem_x509_certificates(pem.encode()) for pem in (new_pem, old_pem))
        return new.public_key() == old.public_key() and new.not_valid_after_utc > old.not_valid_after_utc
    except ValueError, UnsupportedAlgorithm:
        return False


class Authority:
    """Signs the server's certificate and nothing else.

    It is created on first use. Past half its life it is renewed with the same key, which sites then pick up.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / "authority.pem"
        with locked(path):
            stored = is_present(path)
            self._key = load_key(path.read_bytes(), path) if stored else new_key()
            if not stored or _read(path).not_valid_after_utc < datetime.now(UTC) + _AUTHORITY_LIFE / 2:
                content = private_pem(self._key) + _certificate(self._key, self._key, hosts=None)
                write_file(path, content, replace=True)
            self.certificate_pem = _read(path).public_bytes(_PEM).decode()

    def server_context(self, hosts: Callable[[], frozenset[str]]) -> ssl.SSLContext:
        """TLS whose certificate is reissued daily, and whenever an invitation names a new host."""
        issued_for = (hosts(), date.today())
        first = current = self._issue(issued_for[0])

        def choose(connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, first: object) -> None:
            nonlocal issued_for, current
            if (wanted := (hosts(), date.today())) != issued_for:
                with suppress(OSError):  # on a full disk the last one serves: it has weeks to run
                    current, issued_for = self._issue(wanted[0]), wanted
            connection.context = current

        first.sni_callback = choose  # called for every handshake, with or without a name
        return first

    def _issue(self, hosts: frozenset[str]) -> ssl.SSLContext:
        key, path = new_key(), self._folder / "server.pem"
        write_file(path, private_pem(key) + _certificate(key, self._key, hosts), replace=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_cert_chain(path)
        return context


def _read(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} holds no usable certificate. Restore it from a backup.") from None


def _certificate(key: Key, authority_key: Key, hosts: Iterable[str] | None) -> bytes:
    """The server's certificate for these hosts or, without hosts, the authority's own."""
    is_authority = hosts is None
    issuer, server = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        for name in ("fedct study authority", "fedct coordinator")
    )
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(issuer if is_authority else server)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + (_AUTHORITY_LIFE if is_authority else _SERVER_LIFE))
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False
        )
    )
    if hosts is not None:
        names = [
            x509.DNSName(host) if (ip := Address(host, 0).ip) is None else x509.IPAddress(ip)
            for host in sorted(hosts)
        ]
        builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    return builder.sign(authority_key, hashes.SHA256()).public_bytes(_PEM)
