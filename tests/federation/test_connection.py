"""Each way in which a site can fail to connect has its own message, and `--check` finds it."""

import json
import shutil
import socket
import time
from contextlib import closing
from datetime import date, timedelta

import httpx
import pytest
from cryptography import x509

from fedct.errors import FedctError
from fedct.federation import certificates, fleet_connection
from fedct.federation.certificates import Authority, client_context, is_renewal, new_key, private_pem
from fedct.federation.client import join_study
from fedct.federation.connection_faults import RefusedError
from fedct.federation.rate_limit import RateLimit
from fedct.federation.roster import RosterFile, invite_site, revoke_site
from fedct.federation.server_folder import ServerFolder
from fedct.federation.site_check import check_site
from fedct.federation.site_enrolment import Applicant, announce
from fedct.federation.site_state import Membership, SiteSettings, SiteState
from fedct.storage.home import SiteFolder
from tests.federation.machines import ScriptedSite, free_address, wait_for
from tests.federation.relay import Relay


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mayo.invite"


@pytest.fixture
def invitation(waiting_server, path):
    return invite_site("mayo", path, home=waiting_server.home)


@pytest.fixture
def failure(path, tmp_path):
    """The step of the check that fails, with its message. Data that is absent costs no time."""

    def check(**options):
        checks = check_site("mayo", path, options={"data": tmp_path / "absent"} | options).checks
        ((step, detail),) = ((n, c.detail) for n, c in checks.items() if c.result == "failed" and n != "data")
        assert checks["study"].result == "not tested" and checks["data"].result == "failed"
        return f"{step}: {detail}"

    return check


def enrolled(invitation):
    state = SiteState(SiteFolder.named(invitation.site))
    Applicant.of(state, SiteSettings(), invitation).enrol()
    return state


def authority_lasting(days, server, monkeypatch):
    """An earlier certificate of the server's own authority."""
    key = Authority(server.home / "server")._key
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_AUTHORITY_LIFE", timedelta(days=days))
        return certificates._certificate(key, key, hosts=None).decode()


def test_the_check_shows_what_would_leave_and_spends_nothing(
    waiting_server, invitation, machine, path, scans
):
    site = machine("site")
    (site.folder / "site.yaml").write_text("share: [slice_count, final_scores]\nmin_patients: 1")
    words = ("client", "join", "--site", "mayo", "--invite", path, "--data", scans, "--config", "site.yaml")
    result = site.run(*words, "--check")
    assert (
        result["ok"] and {"data", "device", "clock", "certificate", "reachability"} <= result["checks"].keys()
    )
    leaving = "\n".join(result["would_leave"])
    assert "29,257 dense weights" in leaving and "training slices, 12." in leaving
    assert "Each round: no scores" in leaving and "At the end: mean PSNR" in leaving
    folder = site.home / "sites/mayo"
    assert [json.loads(line)["kind"] for line in (folder / "sent.jsonl").read_text().splitlines()] == [
        "greeting"
    ]
    assert list(folder.glob("*.json")) == []
    assert RosterFile(ServerFolder.under(waiting_server.home)).read().sites["mayo"].state == "invited"


def test_a_closed_port(invitation, failure):
    address = free_address()
    assert f"reachability: Cannot reach the coordinator at {address}: port" in failure(address=address)


def test_a_host_name_that_does_not_resolve(invitation, failure, monkeypatch):
    def unknown(*_, **__):  # so that no name server is asked
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("no_proxy", "*")
    assert "the host name cordinator.test is not known" in failure(address="cordinator.test:8470")


def test_a_proxy_and_a_host_name_that_the_certificate_lacks(
    waiting_server, invitation, failure, monkeypatch, tmp_path
):
    with closing(Relay(invitation.address, proxy=True)) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy.address}")
        monkeypatch.setenv("no_proxy", "")
        wrong = failure(address="other.test:8470")
        assert wrong.startswith("certificate:") and "does not name the host other.test" in wrong
        far = invite_site("far", tmp_path / "far", address="coordinator.test:8470", home=waiting_server.home)
        with ScriptedSite(far).online():
            assert proxy.requests[-1] == "CONNECT coordinator.test:8470 HTTP/1.1"
        proxy.down = True
        assert "the proxy does not pass the call on (403" in failure(address="coordinator.test:8470")
    assert "the proxy does not answer" in failure(address="coordinator.test:8470")
    monkeypatch.setenv("https_proxy", "gopher://me:hunter2@127.0.0.1")
    assert "names no HTTP proxy" in (unusable := failure(address="coordinator.test:8470"))
    assert "hunter2" not in unusable


def test_an_expired_certificate(waiting_server, invitation, failure, path, monkeypatch):
    expired = authority_lasting(-0.5, waiting_server, monkeypatch)
    invitation.model_copy(update={"authority": expired}).write(path)
    assert failure().startswith("certificate:") and "(certificate has expired)" in failure()


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_a_skewed_clock_even_if_it_makes_the_certificate_look_expired(
    waiting_server, invitation, machine, scans, path
):
    invite_site("late", path.with_stem("late"), days=365, home=waiting_server.home)
    runs = []
    for name, skew, expected in (("mayo", "+60", "s ahead of"), ("late", "+100d", " clock is 8,6")):
        site = machine(name, wrapper=("faketime", "-f", skew))
        words = (
            "--site",
            name,
            "--invite",
            path.with_stem(name),
            "--data",
            scans,
        )
        runs.append((site, site.start("client", "join", *words), expected))
    for site, process, expected in runs:
        site.finish(process, exit_code=2)
        assert expected in site.log and "Set both clocks by NTP" in site.log


def test_a_clock_that_is_behind(invitation, failure, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time: now() - 3600)
    assert failure().startswith("clock: This machine's clock is 3,") and "s behind" in failure()


def test_a_revoked_key(waiting_server, invitation, failure):
    enrolled(invitation)
    revoke_site("mayo", home=waiting_server.home)
    assert failure().startswith("membership:") and "key: it was revoked" in failure()


@pytest.mark.parametrize(("protocol", "theirs"), [(1, "a newer version"), (3, "an older version")])
def test_a_version_mismatch(invitation, failure, monkeypatch, scans, path, protocol, theirs):
    monkeypatch.setattr(fleet_connection, "PROTOCOL", protocol)
    assert f"runs {theirs} of fedct" in failure()
    with pytest.raises(RefusedError, match=theirs):
        join_study("mayo", path, options={"data": scans})


def test_a_kill_during_enrolment_does_not_waste_the_invitation(invitation, monkeypatch):
    def killed(*_):
        raise FedctError

    with monkeypatch.context() as patch, pytest.raises(FedctError):
        patch.setattr(Membership, "write", killed)
        enrolled(invitation)
    state = enrolled(invitation)
    assert announce(state, SiteSettings()).recipes and not state.pending_key.exists()


def test_a_site_picks_up_the_renewed_authority_and_no_other(
    waiting_server, invitation, monkeypatch, tmp_path
):
    ageing = authority_lasting(3, waiting_server, monkeypatch)
    state = enrolled(invitation.model_copy(update={"authority": ageing}))
    announce(state, SiteSettings())
    assert Membership.read(state.membership).authority == invitation.authority != ageing
    stranger = Authority(tmp_path).certificate_pem
    assert not is_renewal(stranger, ageing) and not is_renewal(invitation.authority + stranger, ageing)


def test_both_certificates_renew_with_the_same_authority(scripted, monkeypatch):
    folder, key = scripted.home / "server", new_key()
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "_AUTHORITY_LIFE", timedelta(days=3))
        ageing = certificates._certificate(key, key, hosts=None)
    (folder / "authority.pem").write_bytes(private_pem(key) + ageing)
    assert is_renewal(Authority(folder).certificate_pem, ageing.decode())
    scripted.start(rounds=1)
    site = scripted.join("mayo")

    def served():
        host, port = scripted.address.split(":")
        with client_context(ageing.decode()).wrap_socket(socket.socket(), server_hostname=host) as line:
            line.connect((host, int(port)))
            return x509.load_der_x509_certificate(line.getpeercert(binary_form=True))

    class Tomorrow(date):
        @classmethod
        def today(cls):
            return date.today() + timedelta(days=1)

    first = served()
    assert served() == first
    monkeypatch.setattr(certificates, "date", Tomorrow)
    assert served() != first
    site.answer()
    scripted.end(site)


def test_a_flood_is_turned_away_while_a_site_at_the_same_address_is_served(invitation):
    site, trust = ScriptedSite(invitation), client_context(invitation.authority)
    with httpx.Client(base_url=f"https://{invitation.address}", verify=trust, trust_env=False) as client:
        wait_for(lambda: any(client.post("/v1/fedct/enrol").status_code == 429 for _ in range(100)))
        with site.endpoint.connect():
            pass
        time.sleep(1)
        assert client.post("/v1/fedct/enrol").status_code == 403


def test_the_rate_limit_refills_and_keeps_callers_apart():
    limit = RateLimit(per_s=2, burst=3)
    assert [limit.allows("a", 0) for _ in range(4)] == [True, True, True, False]
    assert limit.allows("b", 0)
    assert [limit.allows("a", 1) for _ in range(3)] == [True, True, False]
    assert sum(limit.allows("a", 1000) for _ in range(10)) == 3
