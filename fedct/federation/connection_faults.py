"""What went wrong between a site and its coordinator, each in words that say what to do."""

import contextlib
import socket
import ssl
import time
import urllib.request
from collections.abc import Iterator
from datetime import UTC, datetime

import httpx
from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE

from fedct.errors import FedctError, InputError
from fedct.federation.address import Address
from fedct.federation.messages import TIME_HEADER

_REFUSALS = {
    "unknown_invitation": "refuses this invitation: it was used, replaced or revoked. Ask for a new one",
    "expired_invitation": "says that this invitation has expired. Ask for a new one",
    "unknown_site": "does not accept this site's key: it was revoked or replaced. Ask for a new invitation",
    "unknown_model": "runs a study that did not produce this model. Run 'fedct client join' to get its model",
    "unknown_offer": "no longer has that model",
    "not_a_trainer": "takes a site's own model only if that site trained in the study",
    "not_private": "runs a study that takes only models within its max_epsilon",
    "newer_version": "runs an older version of fedct than this site. Install the same version on both",
    "older_version": "runs a newer version of fedct than this site. Install the same version on both",
}
_SETBACKS = {
    401: "has ended this connection",
    409: "has ended this connection",
    429: "limits the rate of requests from this machine",
    507: "has a full disk",
}
# OpenSSL's codes for a certificate that fails its check
_DATE_CODES, _NAME_CODES = (9, 10), (62, 64)


class UnreachableError(FedctError):
    """The coordinator cannot be reached now, or has restarted. Trying again may help."""


class RefusedError(InputError):
    """The coordinator said no."""

    def __init__(self, address: str, code: str) -> None:
        reason = _REFUSALS.get(code, "refused the request. Check that it runs the same version of fedct")
        super().__init__(f"The coordinator at {address} {reason}.")


class DistrustError(InputError):
    """The certificate or a clock is wrong."""


class ClockError(DistrustError):
    """The two machines' clocks disagree."""


class CertificateDatesError(DistrustError):
    """By this machine's clock, the certificate has expired or is not yet valid."""


class WithdrawnError(Exception):
    """The coordinator no longer waits for this task."""


def require_agreeing_clocks(address: str, response: httpx.Response, sent_s: float) -> None:
    """Flower signs the time of each call. The coordinator read its clock between `sent_s` and now."""
    try:
        their_s = float(response.headers[TIME_HEADER])
    except KeyError, ValueError:
        return
    ahead_s, behind_s = sent_s - their_s, their_s - time.time()
    if ahead_s > SYSTEM_TIME_TOLERANCE or behind_s > TIMESTAMP_TOLERANCE:
        skew = f"{ahead_s:,.0f} s ahead of" if ahead_s > 0 else f"{behind_s:,.0f} s behind"
        raise ClockError(
            f"This machine's clock is {skew} the coordinator's at {address}. It may be at most "
            f"{SYSTEM_TIME_TOLERANCE} s ahead or {TIMESTAMP_TOLERANCE} s behind. Set both clocks by NTP."
        )


@contextlib.contextmanager
def explained(address: str) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        if status in (403, 404):  # it has proved who it is, so a path that it lacks is newer than it
            raise RefusedError(address, error.response.text if status == 403 else "newer_version") from None
        if status == 410:
            raise WithdrawnError from None
        if status == 401:
            require_agreeing_clocks(address, error.response, time.time())
        setback = _SETBACKS.get(status, f"answered with HTTP status {status}")
        raise UnreachableError(f"The coordinator at {address} {setback}.") from error
    except httpx.RequestError as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise _distrust(address, cause) from None
        raise UnreachableError(
            f"Cannot reach the coordinator at {address}: {_why(address, causes)}."
        ) from error


def _distrust(address: str, error: ssl.SSLCertVerificationError) -> DistrustError:
    if error.verify_code in _NAME_CODES:
        return DistrustError(
            f"The coordinator's certificate does not name the host {Address.parse(address).host}. Use the "
            "invitation's address, or ask for an invitation with this one."
        )
    if error.verify_code in _DATE_CODES:
        return CertificateDatesError(
            f"The certificate of the coordinator at {address} is out of date ({error.verify_message}) on "
            f"{datetime.now(UTC):%Y-%m-%d}. Ask the coordinator to restart its server, which renews it, and "
            "for a new invitation."
        )
    return DistrustError(
        f"The server at {address} is not the coordinator that issued this site's invitation "
        f"({error.verify_message}). Check the address, and that no proxy inspects TLS, or ask for a new invitation."
    )


def _why(address: str, causes: list[BaseException]) -> str:
    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    target, detail = Address.parse(address), str(causes[0]).rstrip(".") or type(causes[0]).__name__
    if caused_by(httpx.ProxyError):
        return f"the proxy does not pass the call on ({detail}). It must allow CONNECT to that address"
    proxied = (
        not target.is_loopback
        and {"https", "all"} & urllib.request.getproxies().keys()
        and not urllib.request.proxy_bypass(target.host)
    )
    if proxied and (caused_by(socket.gaierror) or caused_by(ConnectionRefusedError)):
        return f"the proxy does not answer ({detail}). Check HTTPS_PROXY"
    if caused_by(socket.gaierror):
        return f"the host name {target.host} is not known here. Check its spelling and the DNS, or set HTTPS_PROXY"
    if caused_by(ConnectionRefusedError):
        return f"port {target.port} is closed. Check that the server runs, and on that port"
    if caused_by(httpx.ConnectTimeout):
        return "nothing answers. Check that the firewalls let this port through, or set HTTPS_PROXY"
    return f"the link broke ({detail})"
