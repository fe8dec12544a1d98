"""A real study of two plain sites, a private one and one that only evaluates, and what they learn of it."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from fedct.cli.main import main
from fedct.comparison.at_site import compare_site
from fedct.comparison.of_study import compare
from fedct.comparison.travel import Travel, withdraw_models
from fedct.core.hardware import CPU
from fedct.dicom.read_series import find_series
from fedct.errors import InputError
from fedct.federation.client import join_study
from fedct.federation.connection_faults import RefusedError, UnreachableError
from fedct.federation.messages import Comparison, Enquiry, Offer
from fedct.federation.report import report_scores
from fedct.federation.roster import invite_site, revoke_site
from fedct.federation.server_status import server_status
from fedct.federation.site_personal import personalise_site, remove_personal
from fedct.federation.site_state import SiteState
from fedct.federation.site_status import site_status
from fedct.federation.weights import flatten
from fedct.progress import silent
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model
from fedct.storage.privacy_ledger import Ledgers
from fedct.workflows.calibrate import calibrate
from fedct.workflows.denoise import denoise
from fedct.workflows.personalise import Personalised
from fedct.workflows.score_site import score_model
from fedct.workflows.simulate import simulate
from tests.federation.machines import Machine, content_of, free_address, wait_for
from tests.privacy.oracle import outside_epsilon

PLAIN = {"min_patients": 1, "held_out_share": 0.4}
SITES = {
    "east": PLAIN | {"dose_fraction": 0.05},
    "west": PLAIN,
    "vault": {
        "privacy": {"epsilon": 8, "study_epsilon": 5, "steps": 30, "sample_rate": 0.5, "directions": 8}
    },
    "guest": {"evaluate_only": True},
}


@pytest.fixture(scope="module")
def study(tmp_path_factory, scans, with_empty_store, with_public_base):
    """The sites share a home. The tests go through the study's life in order."""
    folder, address = tmp_path_factory.mktemp("comparison"), free_address()
    with Machine(folder / "server") as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCT_HOME", str(folder / "sites"))
        with_empty_store(server.home)
        with_public_base(server.home), with_public_base(folder / "sites")
        for name in SITES:
            invite_site(name, folder / name, address=address, home=server.home)
        words = (
            "--preset",
            "tiny",
            "--method",
            "corediff",
            "--rounds",
            2,
            "--min-sites",
            3,
            "--address",
            address,
        )
        process = server.start("server", "start", *words)
        with ThreadPoolExecutor(len(SITES)) as pool:
            list(
                pool.map(
                    lambda name: join_study(name, folder / name, None, SITES[name] | {"data": scans}), SITES
                )
            )
        yield SimpleNamespace(server=server, process=process, home=folder / "sites")


@pytest.fixture(autouse=True)
def at_the_sites(study, home, monkeypatch):
    monkeypatch.setenv("FEDCT_HOME", str(study.home))


def state(name):
    return SiteState(SiteFolder.named(name))


def travel(name):
    site = state(name)
    return Travel(site.endpoint(site.settings()[0]), name, site.study_models()[0])


def sent_weights(name, kind):
    return [one for one in state(name).sent.read() if one.kind == kind and one.weights]


def compared(study, ready, output=None):
    """MLflow follows the coordinator by a moment."""
    wait_for(lambda: ready(compare(home=study.server.home).as_json()["methods"]["corediff"]["sites"]))
    return compare(output, home=study.server.home)


def test_a_site_that_only_evaluates_scores_all_its_patients_and_sends_no_weights(study):
    status = server_status(home=study.server.home)["sites"]
    assert [status[name]["rounds"] for name in SITES] == [2, 2, 2, 0]
    assert (
        not any(one.weights for one in state("guest").sent.read())
        and not state("guest").folder.split.exists()
    )
    result = compared(study, lambda sites: len(sites) == 4 and sites["guest"]["patients"])
    sites = result.as_json()["methods"]["corediff"]["sites"]
    assert (sites["guest"]["patients"], sites["guest"]["trained"], sites["east"]["trained"]) == (
        5,
        False,
        True,
    )
    assert sites["vault"]["models"] == {}
    assert sites["east"]["models"]["federated"]["psnr"] == status["east"]["scores"]["corediff"]["psnr"]
    with pytest.raises(InputError, match="no model to share"):
        compare_site("guest", share_model=True)


def test_a_site_that_has_trained_never_evaluates_on_those_patients(study):
    settings, _ = state("west").settings(options={"evaluate_only": True})
    data = state("west").data(settings, "low_dose", CPU, silent)
    assert not data.training and len({one.patient for one in data.held_out}) == 2


def test_without_consent_no_model_leaves(study):
    result = compare_site("west")
    assert result.status == {"corediff": "sent"} and "alone" in result.methods["corediff"].scores
    assert not sent_weights("west", "offer") and not list(study.server.home.rglob("west.safetensors"))
    assert travel("guest").offers().awaited == ("east", "vault")


def test_alone_a_site_begins_where_the_study_began(study):
    (base,) = study.server.home.rglob("corediff-base.safetensors")
    (path,) = (state("west").folder.path / "models/alone").iterdir()
    first, alone = (flatten(load_model(one).method.learned_state()) for one in (base, path))
    assert torch.equal(flatten(travel("west").initial_model().learned_state()), first)
    assert torch.cosine_similarity(first, alone, 0) > 0.9 and not torch.equal(first, alone)


def test_a_private_sites_model_is_paid_for_once_and_its_scores_stay(study):
    ledger = Ledgers(state("vault").folder)
    before = ledger.read("default")
    for _ in range(2):
        assert compare_site("vault", share_model=True).status == {"corediff": "withheld"}
    after, (offer,) = ledger.read("default"), sent_weights("vault", "offer")
    assert len(after.charges) == len(before.charges) + 1 and before.epsilon < after.epsilon <= 8
    history = [(one.noise_multiplier, one.sample_rate, one.steps) for one in after.charges]
    assert offer.fields["privacy"]["epsilon"] == pytest.approx(outside_epsilon(history), rel=0.03)
    (travelled,) = study.server.home.rglob("vault.safetensors")
    (private,) = state("vault").folder.path.rglob("*-private.safetensors")
    assert load_model(travelled).id == load_model(private).id
    assert "comparison" not in site_status("vault")["sent"]["messages"]
    assert site_status("vault")["unprotected_updates"] == 0


def test_personalising_changes_what_the_site_applies_and_sends_nothing(study, scans, tmp_path, monkeypatch):
    log, federated = state("east").sent.path.read_bytes(), state("east").study_models()[0]
    with pytest.raises(InputError, match="it takes 6"):
        personalise_site("east")
    monkeypatch.setattr("fedct.workflows.personalise.FEWEST_PATIENTS", 2)
    monkeypatch.setattr(Personalised, "helps", False)
    assert personalise_site("east", steps=2)["corediff"]["model"] is None
    assert not site_status("east")["personalised"]
    monkeypatch.setattr(Personalised, "helps", True)
    personal = load_model(personalise_site("east", steps=20)["corediff"]["model"])
    assert personal.id != federated.id and state("east").sent.path.read_bytes() == log

    trained = json.loads(state("east").folder.split.read_text())["training"]
    series = next(one for one in find_series(scans).series if one.patient in trained)
    simulate(series, tmp_path / "low", 0.05)
    (fit,) = calibrate(find_series(tmp_path / "low").series[0].paths[1], series.paths[1], site="east")
    applied = denoise(tmp_path / "low", tmp_path / "a", site="east")
    assert fit.calibration.model_id == applied.model_id == personal.id
    assert report_scores("east")["corediff"]["status"] == "sent"


def test_every_score_is_that_of_its_model_on_the_held_out_patients(study, tmp_path, marker):
    compare_site("west", share_model=True)
    result = compare_site("east", share_model=True, wait_s=60, output=tmp_path / "east.html")
    compare_site("guest"), compare_site("west")
    assert "data:image/png" in result.report.read_text() and marker not in result.report.read_text()

    ready = lambda sites: len(sites["west"]["models_of_others"]) == 2  # noqa: E731
    sites = compared(study, ready, tmp_path / "out").as_json()["methods"]["corediff"]["sites"]
    assert list(sites["east"]["models"]) == ["input", "alone", "federated", "personalised", "calibrated"]
    assert list(sites["guest"]["models"]) == ["input", "federated"]
    assert list(sites["guest"]["models_of_others"]) == ["east", "vault", "west"]
    (path,) = (state("west").folder.path / "models/alone").iterdir()
    for name, found in (("east", "models_of_others"), ("west", "models")):
        held_out = state(name).data(state(name).settings()[0], "low_dose", CPU, silent).held_out
        scores = score_model(load_model(path).method, held_out, CPU)
        assert sites[name][found].get("west", sites[name][found].get("alone"))["psnr"] == scores.restored.psnr
        assert sites[name]["models"]["input"]["psnr"] == scores.input.psnr

    rows = list(csv.DictReader((tmp_path / "out/scores.csv").open(encoding="utf-8-sig")))
    (row,) = (row for row in rows if (row["site"], row["model"]) == ("west", "federated"))
    gain = sites["west"]["models"]["federated"]["gain_db"]["alone"]
    assert (float(row["gain_over_alone_db"]), float(row["margin_to_alone_db"])) == (
        gain["mean"],
        gain["margin"],
    )
    assert (tmp_path / "out/report.html").read_text().count("<img") == 1  # the chart, and no patient
    assert not any(marker.encode() in content for content in content_of(study.server.home).values())


def test_the_command_prints_the_tables_and_logs_the_report(study, monkeypatch):
    monkeypatch.setenv("FEDCT_HOME", str(study.server.home))
    printed = CliRunner().invoke(main, ["compare", "--study", "1"]).stdout
    assert all(
        words in printed for words in ("[-1000, 1000] HU", "guest (did not train)", "at guest", "Worst site")
    )
    run_id = json.loads(CliRunner().invoke(main, ["compare", "--json"]).stdout)["run_id"]
    logged = {
        path.name
        for path in (study.server.home / "server/artifacts" / run_id / "artifacts/comparison").iterdir()
    }
    assert logged == {"report.html", "scores.csv", "scores.json", "corediff.png"}
    assert CliRunner().invoke(main, ["compare", "--study", "7"]).exit_code == 2


def test_the_coordinator_refuses_what_is_no_model_of_this_study(study):
    site, federated = state("west"), state("west").study_models()[0]
    endpoint, weights = site.endpoint(site.settings()[0]), flatten(federated.method.learned_state())
    before, offer = travel("guest").offers(), Offer(model_id=federated.id)
    empty = Comparison(model_id=federated.id, patients=3, window_hu=(0, 1), scores={}, visitors={})
    for message in [
        (offer, weights[1:]),
        (offer, weights * torch.nan),
        (Offer(model_id="ab"), weights),
        (empty,),
    ]:
        with pytest.raises(RefusedError):
            endpoint.post(*message)
    with pytest.raises(UnreachableError):
        endpoint.post(offer, weights.repeat(3))
    with pytest.raises(RefusedError, match="only if that site trained"):
        travel("guest").offer(pytest.fail)  # before any privacy could be spent
    assert travel("guest").offers() == before


def test_a_withdrawn_or_revoked_model_is_handed_out_no_more(study):
    withdraw_models("west")
    revoke_site("vault", home=study.server.home)
    assert list(travel("guest").offers().models) == ["east"]
    assert [path.name for path in study.server.home.glob("**/own-models/*/*.safetensors")] == [
        "east.safetensors"
    ]
    site = state("guest")
    with pytest.raises(RefusedError, match="no longer has"):
        site.endpoint(site.settings()[0]).post(Enquiry(model_id=site.study_models()[0].id, site="vault"))
    compare_site("guest")
    compared(study, lambda sites: list(sites["guest"]["models_of_others"]) == ["east"])


def test_no_patient_is_singled_out_by_the_difference_of_two_means(study, scans, tmp_path):
    """The study has the guest's mean over five patients. Calibrating on one of them leaves four to score."""
    series, log = find_series(scans).series[0], state("guest").sent
    simulate(series, tmp_path / "low", 0.25)
    calibrate(find_series(tmp_path / "low").series[0].paths[1], series.paths[1], site="guest")
    before, report = len(log.read()), report_scores("guest")["corediff"]
    assert (report["status"], report["patients"]) == ("withheld", 4) and len(log.read()) == before
    result = compare_site("guest")
    assert (result.status["corediff"], result.methods["corediff"].patients) == ("withheld", 4)
    assert report_scores("guest", {"min_patients": 1})["corediff"]["status"] == "sent"


def test_without_the_coordinator_a_site_still_gets_its_answer(study):
    study.process.kill(), study.process.wait()
    assert remove_personal("east") == ["corediff"]
    result = compare_site("east", share_model=True)
    assert list(result.methods["corediff"].scores) == ["input", "alone", "federated"]
    assert result.status == {"corediff": "kept"} and "Cannot reach" in result.problems[0]
    assert site_status("east")["kept_reports"] == ["corediff-comparison"]
