"""The accountant beside Google's, the ledger, the planner, and private training at one site."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import dp_accounting
import pytest
import torch

from fedct.errors import FedctError, InputError
from fedct.privacy.accounting import Steps, epsilon_of
from fedct.privacy.settings import PrivacySettings
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model
from fedct.storage.privacy_ledger import Ledgers
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.plan_privacy import plan_privacy
from fedct.workflows.privacy_budget import Budget, BudgetSpentError
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.split import split_patients
from fedct.workflows.train import train
from tests.privacy.oracle import outside_epsilon

SETTINGS = PrivacySettings(8)


@pytest.fixture
def site():
    return SiteFolder.named("mayo")


@pytest.mark.parametrize(
    "history",
    [
        [(1.5, 0.2, 100)],
        [(8, 0.2, 100)],
        [(19, 1, 1000)],
        [(0.8, 0.01, 5000)],
        [(2, 0.2, 30), (5, 0.5, 70), (2, 0.2, 1)],
    ],
)
def test_epsilon_agrees_with_an_independent_accountant_and_never_understates(history):
    ours = epsilon_of([Steps(*one) for one in history], 1e-5)
    assert ours == pytest.approx(outside_epsilon(history), rel=0.02)
    assert (
        1
        <= ours
        / outside_epsilon(history, dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3))
        < 1.2
    )


@pytest.mark.parametrize("epsilon", [0.5, 8])
def test_a_plan_uses_its_budget_and_no_more(epsilon):
    plan = plan_privacy(patients=300, epsilon=epsilon)
    assert 0.995 * epsilon < plan.epsilon_after <= epsilon and plan.steps == 100
    assert outside_epsilon([(plan.noise_multiplier, plan.sample_rate, 100)]) == pytest.approx(
        epsilon, rel=0.02
    )


def test_with_a_set_noise_a_plan_gives_the_steps_that_fit():
    plan = plan_privacy(patients=300, epsilon=2, noise_multiplier=3)
    assert (
        epsilon_of([Steps(3, 0.2, plan.steps)], 1e-5) <= 2 < epsilon_of([Steps(3, 0.2, plan.steps + 1)], 1e-5)
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"patients": 3, "epsilon": 0.5}, r"hopeless.*3 patient.*takes \d+ who train"),
        ({"patients": 300, "epsilon": 0.001}, "hopeless"),
        ({"patients": 300, "epsilon": 1, "noise_multiplier": 0.3}, "hopeless"),
        ({"patients": 300, "epsilon": 8, "delta": 0.001}, "unprotected"),
        ({"patients": 300, "epsilon": float("nan")}, "epsilon is nan"),
        ({"patients": 300}, "Give --epsilon"),
        ({"patients": 300, "epsilom": 8}, "Did you mean 'epsilon'"),
        ({"epsilon": 8}, "--patients"),
    ],
)
def test_a_hopeless_or_wrong_setting_is_refused_with_its_reason(options, reason):
    with pytest.raises(InputError, match=reason):
        plan_privacy(**options)


def test_charges_add_up_across_methods_studies_and_restarts_until_the_budget_stops_them(site):
    history = []
    with pytest.raises(BudgetSpentError, match="budget is 8"):
        for number in range(99):
            budget = Budget(site, SETTINGS)
            charge = budget.quote(f"study {number // 3}", ("corediff", "diffuce")[number % 2], 1.5, 10)
            spent = budget.charge(charge)
            history.append((1.5, 0.2, 10))
            assert budget.charge(charge) == spent and spent.epsilon == pytest.approx(
                outside_epsilon(history), rel=0.02
            )
    assert spent.study_epsilon < spent.epsilon <= 8 < outside_epsilon([*history, (1.5, 0.2, 10)])


def test_two_processes_cannot_both_spend_the_last_of_it(site):
    first, second = Budget(site, SETTINGS), Budget(site, SETTINGS)
    charges = [one.quote("a", "corediff", 1.6, 100) for one in (first, second)]
    first.charge(charges[0])
    with pytest.raises(BudgetSpentError):
        second.charge(charges[1])


def test_a_study_can_be_held_to_a_part_of_the_budget(site):
    budget = Budget(site, replace(SETTINGS, study_epsilon=3))
    for study in "ab":
        spent = budget.charge(budget.quote(study, "corediff", budget.noise_for(study, 100), 100))
        assert 2.98 < spent.study_epsilon <= 3
    assert 3 < spent.epsilon < 6


@pytest.mark.parametrize(
    ("harm", "fault"),
    [
        (lambda path, _: path.unlink(), "is missing"),
        (lambda path, _: shutil.rmtree(path.parent), "is missing"),
        (lambda path, _: path.write_text(""), "is damaged"),
        (
            lambda path, _: path.write_text(path.read_text().replace('"steps": 10', '"steps": 1')),
            "is damaged",
        ),
        (lambda path, _: path.write_text('{"version": 1}'), "is damaged"),
        (lambda path, earlier: path.write_text(earlier), "is older"),
    ],
)
def test_a_missing_damaged_or_rewound_ledger_stops_the_site(site, harm, fault):
    budget, path = Budget(site, SETTINGS), Ledgers(site).path("default")
    for _ in range(2):
        earlier = path.read_text() if path.exists() else None
        budget.charge(budget.quote("a", "corediff", 2, 10))
    harm(path, earlier)
    with pytest.raises(FedctError, match=fault):
        Budget(site, SETTINGS)


def test_a_ledger_that_cannot_be_reached_is_not_an_empty_one(site):
    site.path.parent.mkdir(parents=True)
    site.path.symlink_to(site.path)  # a fault that root meets too
    with pytest.raises(OSError, match="symbolic links"):
        Ledgers(site).read("default")


def test_a_new_cohort_is_no_new_budget_for_the_same_patients(site):
    Budget(site, SETTINGS).enrol(["a", "b"])
    Budget(site, replace(SETTINGS, cohort="heads")).enrol(["c"])
    with pytest.raises(InputError, match="belong to the cohort 'default'"):
        Budget(site, replace(SETTINGS, cohort="again")).enrol(["b", "d"])


def test_a_site_takes_over_what_its_patients_spent_before_it_existed(site):
    (local := Budget(SiteFolder.local(), SETTINGS)).enrol(["a", "b"])
    spent = local.charge(local.quote("a", "corediff", 2, 100))
    Budget(site, replace(SETTINGS, cohort="others")).enrol(["c"])
    for _ in range(2):
        Budget(site, SETTINGS).enrol(["b"])
    assert [Ledgers(site).read(name).epsilon for name in ("default", "others")] == [spent.epsilon, 0]


def test_no_patient_changes_anothers_side_or_slices(phantom_site, tmp_path):
    everyone = list(map(str, range(60)))
    held_out = set(split_patients(everyone, 0.2, each_alone=True).held_out)
    for absent in everyone:
        assert set(split_patients(set(everyone) - {absent}, 0.2, each_alone=True).held_out) == held_out - {
            absent
        }
    folder, settings = (
        shutil.copytree(phantom_site, tmp_path / "site"),
        DataSettings(held_out_share=0, max_slices=12),
    )
    before = {
        key: one.load().noise_hu
        for key, (one,) in load_site_data(folder, settings, private=True).training.items()
    }
    shutil.rmtree(folder / "phantom-7-0")
    for key, (one,) in load_site_data(folder, settings, private=True).training.items():
        assert torch.equal(one.load().noise_hu, before[key])


def test_private_training_adapts_a_public_base_pays_once_and_names_no_count(tmp_path, home, with_public_base):
    with_public_base(home)
    write_phantom_site(
        scans := tmp_path / "scans", patients=40, slices=1, size_px=64, seed=1, kernel_cutoff=0.8
    )
    (config := tmp_path / "a.yaml").write_text("privacy: {steps: 30, sample_rate: 0.5, directions: 16}")
    words = [
        "train",
        "--data",
        scans,
        "--preset",
        "tiny",
        "--dose",
        "0.05",
        "--epsilon",
        "8",
        "--config",
        config,
    ]
    command = [sys.executable, "-m", "fedct", *words, "--json", "-o"]
    finished = subprocess.run([*command, tmp_path / "a"], capture_output=True, text=True, check=True)
    assert "leaked" not in finished.stderr  # Triton's complaint at exit
    result = json.loads(finished.stdout)
    assert 7.9 < result["epsilon"] <= 8 and result["privacy"]["unit"] == "patient"
    model, (base_path,) = load_model(tmp_path / "a"), home.glob("bases/corediff*")
    assert model.provenance["initial_model"] == load_model(base_path).id != model.id
    assert not {"training_patients", "seed"} & model.provenance.keys()
    with pytest.raises(BudgetSpentError):
        train(scans, tmp_path / "b", preset="tiny", epsilon=8)
    assert not (tmp_path / "b").exists()


def test_every_stage_of_diffuce_trains_privately_for_one_charge(
    phantom_site, tmp_path, home, with_public_base, seeded_noise
):
    from fedct.config import build_method, load_recipe
    from fedct.storage.model_file import save_model

    with_public_base(home)
    base = build_method("diffuce", load_recipe("diffuce", "tiny").model)
    for value in base.parameters():
        value.data += 0.05 * torch.randn(value.shape, generator=torch.manual_seed(value.numel()))
    save_model(tmp_path / "base", base, {"preset": "tiny"})
    privacy = {"epsilon": 1e4, "noise_multiplier": 0.1, "steps": 7, "sample_rate": 1, "directions": 2}
    train(phantom_site, tmp_path / "a", init=tmp_path / "base", config={"privacy": privacy})
    after = dict(load_model(tmp_path / "a").method.named_parameters())
    for stage in base.stages():
        assert any(not torch.equal(after[name], value) for name, value in stage.parameters().items()), (
            stage.name
        )
    (charge,) = Ledgers(SiteFolder(home / "local")).read("default").charges
    assert charge.steps >= 7
