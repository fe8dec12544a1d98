"""Settings, and what the server and the sites keep on disk."""

import json
from pathlib import Path

import pytest
import yaml

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.global_model import GlobalModel
from fedct.federation.roster import invite_site
from fedct.federation.server import run_server
from fedct.federation.server_folder import ServerFolder
from fedct.federation.server_status import server_status
from fedct.federation.site_state import Departure, Membership, SiteSettings, SiteState
from fedct.federation.site_status import site_status
from fedct.federation.study import Event
from fedct.federation.study_settings import StudySettings, choose_study
from fedct.storage.home import SiteFolder
from tests.federation.machines import content_of, free_address

PROJECT = Path(__file__).parents[2]
ROUND = Event(kind="round", time_s=1, method="corediff", step=0, scores={}, sites=("mayo",))


@pytest.fixture
def server(home):
    return ServerFolder.under(home)


@pytest.fixture
def site(home):
    return SiteState(SiteFolder.named("mayo", home))


@pytest.fixture
def begun(server, tmp_path):
    """A study of one round whose server stopped just after the checkpoint."""
    invite_site("mayo", tmp_path / "invite", address=free_address())
    options = {"methods": ["corediff"], "preset": "tiny", "rounds": 1, "gather_s": 0}
    folder, study, _ = choose_study(server, None, options, new=False)
    study.write(folder.definition)
    GlobalModel(study.plan, "corediff").save(folder.checkpoint, ROUND)
    return folder


def test_a_round_that_reached_only_the_checkpoint_is_logged_once(with_empty_store, home, request):
    with_empty_store(home)
    folder = request.getfixturevalue("begun")
    folder.history.write_text('{"version":1,"kind":"rou')  # a write that the kill cut short
    for _ in range(2):
        assert run_server(exit_when_done=True)["corediff"].exists()
        assert Event.read_journal(folder.history) == [ROUND]


def test_a_begun_study_keeps_its_plan(server, begun):
    assert choose_study(server, None, {"min_sites": 3, "rounds": 1}, new=False)[0] == begun
    with pytest.raises(InputError, match=r"corediff.rounds = 1, but these settings give 2.*--new"):
        choose_study(server, None, {"rounds": 2}, new=False)
    assert choose_study(server, None, {"preset": "tiny"}, new=True)[0].path.name == "002"


@pytest.mark.parametrize("name", ["roster.json", "study.json", "history.jsonl"])
def test_the_server_refuses_state_of_a_newer_version(server, begun, name):
    ROUND.append_to(begun.history)
    (path,) = server.path.rglob(name)
    values = json.loads(path.read_text())
    assert values["version"] == 1
    path.write_text(newer := json.dumps(values | {"version": 2}) + "\n")
    for job in (server_status, run_server):
        with pytest.raises(InputError, match=rf"{name} has a format newer.*Upgrade fedct"):
            job()
    assert path.read_text() == newer


def test_the_server_refuses_a_newer_or_damaged_checkpoint(with_empty_store, home, request):
    with_empty_store(home)
    path = request.getfixturevalue("begun").checkpoint
    path.write_bytes(path.read_bytes().replace(rb"\"version\":1", rb"\"version\":2"))
    with pytest.raises(InputError, match="Upgrade fedct"):
        run_server()
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(InputError, match="damaged"):
        run_server()


@pytest.mark.parametrize("name", ["membership.json", "settings.json", "sent.jsonl"])
def test_a_site_refuses_state_of_a_newer_version(site, name):
    records = {
        "membership.json": Membership(address="a:1", authority="", private_key="", invitation_sha256=""),
        "settings.json": site.settings()[1],
        "sent.jsonl": Departure(
            time="2026-01-01T00:00Z", kind="report", fields={}, weights=0, weights_sha256=None, size_bytes=1
        ),
    }
    assert json.loads(records[name].encode())["version"] == 1
    records[name].model_copy(update={"version": 2}).write(site.folder.path / name)
    with pytest.raises(InputError, match=rf"{name} has a format newer.*Upgrade fedct"):
        site_status("mayo")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("round: 3", "Did you mean 'rounds'"),
        ("rounds: 0", "rounds is 0"),
        ("preset: huge", "no preset 'huge'"),
        ("methods: unet", "no method 'unet'"),
        ("strategy: fedsgd", "fedavg"),
        ("recipes: {corediff: {training: {learning_rat: 1}}}", "Did you mean 'learning_rate'"),
        ("address: localhost", "not an address"),
        ("tracking_uri: mlflow.db", "must be a URI"),
    ],
)
def test_a_wrong_study_setting_is_explained_and_nothing_is_written(tmp_path, text, reason):
    (config := tmp_path / "study.yaml").write_text(text)
    with pytest.raises(InputError, match=reason):
        run_server(config)
    assert list(content_of(tmp_path)) == [config]


def test_a_site_remembers_its_options_until_a_file_replaces_them(site, tmp_path):
    site.settings(options={"data": tmp_path, "min_patients": 1})[1].write(site.preferences)
    assert site.settings()[0] == SiteSettings(data=tmp_path, min_patients=1)
    (config := tmp_path / "site.yaml").write_text("dose_fraction: 0.1\nmax_slices: 9")
    expected = SiteSettings(data=tmp_path, dose_fraction=0.1, max_slices=7)
    assert site.settings(config, {"max_slices": 7})[0] == expected
    config.write_text("data: scans")
    assert site.settings(config)[0].data == tmp_path / "scans"
    config.write_text('data: ""')
    with pytest.raises(InputError, match="must be a folder's path"):
        site.settings(config)


def test_status_shows_no_password_of_the_tracking_uri(server):
    options = {
        "preset": "tiny",
        "tracking_uri": "postgresql://me:hunter2@db.example.org/runs?password=hunter2",
    }
    folder, study, _ = choose_study(server, None, options, new=False)
    study.write(folder.definition)
    assert server_status()["tracking_uri"] == "postgresql://db.example.org/runs"


@pytest.mark.parametrize(
    ("address", "listener"),
    [("localhost:1", "127.0.0.1:1"), ("[::1]:2", "[::1]:2"), ("Study.Example.org:3", "0.0.0.0:3")],
)
def test_only_a_public_address_opens_the_server_to_the_network(address, listener):
    assert str(Address.parse(address).listener()) == listener


def test_the_kits_settings_load(server, site):
    _, study, settings = choose_study(server, PROJECT / "server/study.yaml", {}, new=False)
    site_settings, _ = site.settings(PROJECT / "client/site.yaml")
    coordinator, hospital = (
        yaml.safe_load((PROJECT / kit / "compose.yaml").read_text())["services"]
        for kit in ("server", "client")
    )
    port = Address.parse(settings.address).port
    assert study.plan.rounds > 0 and coordinator["server"]["ports"] == [f"{port}:{port}"]
    assert "ports" not in hospital["site"]
    assert any(volume.endswith(f":{site_settings.data}:ro") for volume in hospital["site"]["volumes"])
    assert site_settings.min_patients == SiteSettings.min_patients


@pytest.mark.parametrize("settings", [StudySettings, SiteSettings])
def test_the_manual_names_every_setting(settings):
    manual = (PROJECT / "docs/federation.md").read_text()
    assert [name for name in settings.__dataclass_fields__ if f"| `{name}" not in manual] == []
