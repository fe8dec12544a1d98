"""Settings, and what the server and the sites keep on disk."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fedct.errors import InputError
from fedct.federation.address import Address
from fedct.federation.global_model import GlobalModel
from fedct.federation.roster import invite_site
from fedct.federation.sent_log import Departure
from fedct.federation.server import run_server
from fedct.federation.server_folder import ServerFolder
from fedct.federation.server_status import server_status
from fedct.federation.site_state import Membership, SiteSettings, SiteState
from fedct.federation.site_status import site_status
from fedct.federation.study import Event
from fedct.federation.study_settings import StudySettings, choose_study
from fedct.federation.weights import flatten
from fedct.storage.atomic_write import write_file
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import STARTER_FILE, load_model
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


def test_a_stored_study_keeps_a_strategy_that_is_no_longer_the_default(server, tmp_path):
    (config := tmp_path / "study.yaml").write_text("{methods: corediff, preset: tiny}")
    folder, study, _ = choose_study(server, config, {"strategy": "fedavg"}, new=False)
    study.write(folder.definition)
    assert choose_study(server, config, {}, new=False)[1].plan == study.plan
    assert choose_study(server, config, {}, new=True)[1].plan.strategy["name"] == "median"


def test_state_of_format_version_1_resumes(scripted, site):
    """The records are as version 1 wrote them. It had neither `update_bits` nor the checks' memory."""
    folder, study, _ = choose_study(
        ServerFolder.under(),
        None,
        {"methods": "corediff", "preset": "tiny", "rounds": 2, "strategy": "fedavg"},
        False,
    )
    definition = json.loads(study.encode()) | {"version": 1}
    del definition["plan"]["methods"]["corediff"]["initial_model"]
    write_file(folder.definition, json.dumps(definition).encode())
    line = (
        '{"version":1,"kind":"round","time_s":1.0,"method":"corediff","step":0,"scores":{},"sites":["mayo"],'
        '"faults":{},"duration_s":2.0}'
    )
    folder.history.write_text(line + "\n")
    model = GlobalModel(study.plan, "corediff")
    model.save(folder.checkpoint, SimpleNamespace(encode=line.encode))
    scripted.start(rounds=2, recipes={})
    mayo = scripted.join("mayo")
    task, weights = mayo.answer()
    assert task.work.round == 2 and torch.equal(weights, flatten(model.method.learned_state()))
    assert len(scripted.end(mayo)[1]) == 2 and folder.history.read_text().startswith(line)

    write_file(site.preferences, b'{"version":1,"given":{"data":"/scans","min_patients":1}}')
    site.sent.path.write_text(
        '{"version":1,"time":"2026-01-01T00:00:00Z","kind":"update","fields":{"version":1,"training_slices":12},'
        '"weights":9,"weights_sha256":"ab","size_bytes":99}\n'
    )
    status = site_status("mayo")
    assert (status["min_patients"], status["sent"]["messages"], status["sent"]["bytes"]) == (
        1,
        {"update": 1},
        99,
    )


def test_a_new_study_names_the_settings_that_it_does_not_take_over(server, caplog):
    tiny = {"methods": "corediff", "preset": "tiny"}
    options = {"max_epsilon": 4, "min_sites": 2, "tracking_uri": "https://me:secret@mlflow.example.org"}
    folder, study, _ = choose_study(server, None, tiny | options | {"address": "localhost:1"}, new=False)
    study.write(folder.definition)
    assert choose_study(server, None, tiny | {"min_sites": 3}, new=True)[2].max_epsilon is None
    assert "lacks the last one's max_epsilon, tracking_uri." in caplog.text and "secret" not in caplog.text


def test_the_command_that_began_another_study_resumes_it(server, begun):
    options = {"methods": "corediff", "preset": "tiny"}
    folder, study, _ = choose_study(server, None, options, new=True)
    study.write(folder.definition)
    assert choose_study(server, None, options, new=True)[:2] == (folder, study)
    assert choose_study(server, None, options | {"seed": 1}, new=True)[0].path.name == "003"


def test_init_names_the_method_and_fixes_its_settings(server, trained_model):
    _, study, _ = choose_study(server, None, {"init": trained_model}, new=False)
    assert list(study.plan.methods) == ["corediff"] and study.plan.flat()["corediff.preset"] == "tiny"
    for options, reason in [
        ({"recipes": {"corediff": {"model": {"width": 9}}}}, "init fixes the model's settings"),
        ({"methods": "diffuce"}, "init names a corediff model"),
        ({"init": [trained_model] * 2}, "two models of one method"),
        ({"init": "absent"}, "no model file"),
    ]:
        with pytest.raises(InputError, match=reason):
            choose_study(server, None, {"init": trained_model} | options, new=False)


def test_the_same_settings_resume_a_study_whose_presets_have_since_changed(server, begun):
    values = json.loads(begun.definition.read_text())
    recipe = values["plan"]["methods"]["corediff"]["recipe"]
    del recipe["training"]["own_noise_weight"]
    recipe["model"]["sampling_steps"] = 7
    begun.definition.write_text(json.dumps(values))
    folder, study, _ = choose_study(server, None, values["given"], new=False)
    assert folder == begun and study.plan.flat()["corediff.model.sampling_steps"] == 7


def test_a_study_keeps_the_starter_of_the_release_that_began_it(server, trained_model, tmp_path):
    write_file(earlier := tmp_path / "site-packages" / STARTER_FILE, trained_model.read_bytes())
    options = {"preset": "tiny", "rounds": 2}
    folder, study, _ = choose_study(server, None, options | {"init": earlier}, new=False)
    study.write(folder.definition)
    resumed = choose_study(server, None, options | {"init": "starter"}, new=False)[1]
    assert (resumed.id, resumed.plan) == (study.id, study.plan)
    another = choose_study(server, None, options | {"init": "starter"}, new=True)[1]
    assert another.plan.methods["corediff"].initial_model == load_model(Path("starter")).id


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
    path.write_text(newer := json.dumps(values | {"version": values["version"] + 1}) + "\n")
    for job in (server_status, run_server):
        with pytest.raises(InputError, match=rf"{name} has a format newer.*Upgrade fedct"):
            job()
    assert path.read_text() == newer


def test_the_server_refuses_a_newer_or_damaged_checkpoint(with_empty_store, home, request):
    with_empty_store(home)
    path = request.getfixturevalue("begun").checkpoint
    path.write_bytes(path.read_bytes().replace(rb"\"version\":2", rb"\"version\":3"))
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
    records[name].model_copy(update={"version": records[name].version + 1}).write(site.folder.path / name)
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
    config.write_text("")
    with pytest.raises(InputError, match="holds no settings"):
        site.settings(config)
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


@pytest.mark.parametrize("settings", [StudySettings, SiteSettings])
def test_the_manual_names_every_setting(settings):
    manual = (PROJECT / "docs/federation.md").read_text()
    assert [name for name in settings.__dataclass_fields__ if f"| `{name}" not in manual] == []
