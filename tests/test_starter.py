"""The packaged model, by its name."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fedct.cli.main import main
from fedct.config import build_method, load_recipe
from fedct.core.inference import Restorer
from fedct.core.physics.phantoms import generate_phantom
from fedct.errors import InputError
from fedct.federation.server_folder import ServerFolder
from fedct.federation.study_settings import choose_study
from fedct.settings import read_settings
from fedct.storage.model_file import load_model, located, model_bytes
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.model_card import Evidence, ModelFacts, model_card
from fedct.workflows.train import train

PATH = located(Path("starter"))


def test_it_is_small_and_is_what_its_recipe_and_its_card_describe():
    config, model = read_settings(Path(__file__).parents[1] / "configs/starter.yaml"), load_model(PATH)
    recipe = load_recipe("corediff", config["preset"], {key: config[key] for key in ("model", "training")})
    assert PATH.stat().st_size < 5e6 and model.id in PATH.with_name("README.md").read_text()
    assert (
        model.provenance["training"] == asdict(recipe.training)
        and model.provenance["credits"] == config["credits"]
        and model.method.settings == build_method("corediff", recipe.model).settings
    )


def test_it_is_never_chosen_silently(phantom_site, tmp_path):
    with pytest.raises(InputError, match="--model starter"):
        denoise(phantom_site, tmp_path / "out")


def test_a_file_of_that_name_is_still_that_file(identity_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("starter").write_bytes(identity_model.read_bytes())
    assert load_model(Path("starter")).id == load_model(identity_model).id


def test_a_path_that_ends_in_its_name_is_never_taken_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    codes = [
        CliRunner().invoke(main, ["model", "info", name]).exit_code
        for name in ("starter", "./starter", "starter/")
    ]
    assert codes == [0, 2, 2]


def test_training_and_studies_start_from_it_and_keep_its_credits(phantom_site, tmp_path):
    train(phantom_site, tmp_path / "tuned", init="starter", steps=2)
    assert "qxk2-qg03" in model_card(ModelFacts.read(tmp_path / "tuned"), Evidence())
    _, study, _ = choose_study(ServerFolder.under(), None, {"init": "starter"}, new=False)
    assert study.plan.methods["corediff"].initial_model == load_model(PATH).id


def test_soft_tissue_keeps_its_mean_even_where_the_network_shifts_it():
    clean_hu, method = generate_phantom(3, 1, 256).scan.hu[0], load_model(PATH).method
    noise_hu = 160 * np.random.default_rng(0).standard_normal(clean_hu.shape, np.float32)
    noisy_hu = np.maximum(clean_hu + noise_hu, -1024)
    method.network.output.bias.data += 10 / method.settings.output_unit_hu

    def shift_hu():
        (restored_hu,) = Restorer(method).restore(lambda _: noisy_hu, (False,))
        return abs((restored_hu - noisy_hu)[np.abs(clean_hu) < 200].mean())

    assert shift_hu() < 2
    method.settings = replace(method.settings, keep_levels=False)
    assert shift_hu() > 4


def test_its_settings_leave_the_files_of_other_models_as_they_were(identity_model):
    content = model_bytes(load_model(identity_model).method, {})
    assert not any(name in content for name in (b"keep_levels", b"level_cell_px", b"input_share"))


@pytest.mark.parametrize(("patient", "non_local_means_db"), [("L096", 4.5), ("L143", 3.8)])
def test_it_beats_non_local_means_on_real_pairs(shared, tmp_path, patient, non_local_means_db):
    low, normal = (shared / "data/mayo" / patient / dose for dose in ("quarter", "full"))
    denoise(low, tmp_path / "out", model="starter")
    assert (
        evaluate(tmp_path / "out", normal).scores.psnr
        > evaluate(low, normal).scores.psnr + non_local_means_db
    )
