"""Invitations and the server's one port, against a real server that waits for its sites."""

import json
import shutil
import time

import httpx
import pytest

from fedct.errors import FedctError, InputError
from fedct.federation.certificates import client_context, new_key
from fedct.federation.client import join_study
from fedct.federation.connection_faults import RefusedError
from fedct.federation.fleet_connection import Endpoint
from fedct.federation.roster import RosterFile, invite_site, revoke_site
from fedct.federation.server import run_server
from fedct.federation.server_folder import ServerFolder
from tests.federation.machines import ScriptedSite, content_of


@pytest.fixture
def server(waiting_server):
    return waiting_server


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mayo.invite"


@pytest.fixture
def invitation(server, path):
    return invite_site("mayo", path, home=server.home)


@pytest.fixture
def refused(server, path, scans, home):
    """Checks that joining fails as unusable input, keeps no key or setting, and leaves the roster as it was."""

    def join(reason, site="mayo", **options):
        roster = ServerFolder.under(server.home).roster
        before = roster.read_bytes()
        with pytest.raises(InputError, match=reason):
            join_study(site, path, options={"data": scans} | options)
        assert list(home.rglob("*.json")) == [] and roster.read_bytes() == before

    return join


def rewrite(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_invitation_works_once(invitation, refused):
    with ScriptedSite(invitation).online():
        refused("was used, replaced or revoked")


def test_a_new_invitation_replaces_the_last(server, invitation, refused, tmp_path):
    invite_site("mayo", tmp_path / "second", home=server.home)
    refused("was used, replaced or revoked")


def test_a_revoked_invitation_is_refused(server, invitation, refused):
    assert server.run("server", "revoke", "mayo")["state"] == "revoked"
    refused("was used, replaced or revoked")


def test_an_invitation_is_for_one_site(server, invitation, refused, path, tmp_path):
    invite_site("ucsf", tmp_path / "ucsf.invite", home=server.home)
    refused("invites 'mayo', not 'ucsf'", site="ucsf")
    rewrite(path, site="ucsf")
    refused("refuses this invitation", site="ucsf")


def test_an_expired_invitation_is_refused_by_the_site_and_by_the_server(server, refused, path):
    invite_site("mayo", path, days=1e-9, home=server.home)
    time.sleep(0.01)
    refused("expired on")
    rewrite(path, expires="2999-01-01T00:00:00Z")
    refused("says that this invitation has expired")


def test_another_coordinators_invitation_is_refused(invitation, refused, path, tmp_path):
    path.unlink()
    invite_site("mayo", path, address=invitation.address, home=tmp_path / "other")
    refused("is not the coordinator that issued")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"token": "0" * 64}, "refuses this invitation"),
        ({"authority": "lost"}, "damaged"),
        ({"address": "nowhere"}, "damaged"),
        ({"expires": None}, "damaged"),
        ({"version": 2}, "Upgrade fedct"),
    ],
)
def test_an_altered_invitation_is_refused(invitation, refused, path, changes, reason):
    rewrite(path, **changes)
    refused(reason)


def test_a_file_that_is_no_invitation_is_refused(invitation, refused, path, scans):
    path.write_bytes(path.read_bytes()[:200])
    refused("damaged, or is not a fedct invitation")
    shutil.copy(next(scans.rglob("*.dcm")), path)
    refused("damaged, or is not a fedct invitation")
    path.unlink()
    refused("no invitation file")


def test_a_mistake_at_the_site_does_not_spend_the_invitation(server, invitation, refused, tmp_path):
    refused("absent", data=tmp_path / "absent")
    refused("Did you mean 'min_patients'", min_patient=1)
    refused("epsilon is -1", epsilon=-1)
    assert RosterFile(ServerFolder.under(server.home)).read().sites["mayo"].expires == invitation.expires


def test_invite_and_revoke_refuse_mistakes(server, invitation, path, tmp_path):
    before = content_of(tmp_path)
    for site, output, options, reason in [
        ("ucla", path, {}, "already exists"),
        ("../mayo", tmp_path / "new", {}, "not a site name"),
        ("Mayo", tmp_path / "new", {}, "already has 'mayo'"),
        ("ucla", tmp_path / "new", {"address": "no-port"}, "not an address"),
        ("ucla", tmp_path / "new", {"days": 0}, "cannot last"),
    ]:
        with pytest.raises(InputError, match=reason):
            invite_site(site, output, home=server.home, **options)
    with pytest.raises(InputError, match="no site 'ucla'"):
        revoke_site("ucla", home=server.home)
    assert content_of(tmp_path) == before


def test_a_key_that_is_not_on_the_roster_is_refused(invitation):
    stranger = Endpoint(invitation.address, invitation.authority, new_key())
    with pytest.raises(RefusedError, match="does not accept this site's key"), stranger.connect():
        pass


def test_flowers_other_apis_do_not_exist_at_the_servers_address(invitation):
    from flwr.supercore.routers.runtime.router import router as runtime
    from flwr.superlink.routers.control.router import router as control

    paths = {route.path for router in (control, runtime) for route in router.routes}
    assert {"/v1/control/list-nodes", "/v1/runtime/acquire-task"} <= paths
    paths |= {"/v1/fleet/register-node", "/v1/fleet/get-fab", "/v1/fleet/%2e%2e/control/list-nodes", "/docs"}
    trust = client_context(invitation.authority)
    with httpx.Client(base_url=f"https://{invitation.address}", verify=trust, trust_env=False) as client:
        assert {client.post(path).status_code for path in paths} == {404}
        assert client.get("/v1/fleet/pull-messages").status_code == 404
        assert client.post("/v1/fleet/pull-messages").status_code == 403
        assert client.post("/v1/fedct/enrol", content=bytes(100_000)).status_code == 413
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{invitation.address}/v1/fleet/pull-messages", trust_env=False)


def test_a_second_server_is_refused_its_folder_and_its_port(server, invitation, home):
    with pytest.raises(FedctError, match="already running"):
        run_server(home=server.home)
    with pytest.raises(InputError, match="Cannot listen"):
        run_server(options={"preset": "tiny", "address": invitation.address})
    assert not home.exists()
