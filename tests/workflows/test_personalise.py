import pytest

from fedct.config import load_recipe
from fedct.core.hardware import CPU
from fedct.metrics.intervals import estimate
from fedct.storage.model_file import load_model
from fedct.workflows.personalise import Personalised, personalise
from fedct.workflows.phantoms import write_phantom_site
from fedct.workflows.score_site import score_model
from fedct.workflows.site_data import DataSettings, load_site_data


def test_a_model_for_another_dose_gains_on_patients_that_neither_fitted_nor_judged(trained_model, tmp_path):
    write_phantom_site(tmp_path / "site", patients=8, slices=2, size_px=128, seed=5)
    site, method = load_site_data(tmp_path / "site", DataSettings(0.6)), load_model(trained_model).method
    before = score_model(method, site.held_out, CPU).restored.psnr
    own = personalise(method, site, load_recipe("corediff", "tiny").training, CPU, steps=80)
    assert own.helps and own.gain_db.n == 3
    assert score_model(own.method, site.held_out, CPU).restored.psnr > before + 0.5
    assert score_model(method, site.held_out, CPU).restored.psnr == before


@pytest.mark.parametrize(
    ("gains_db", "helps"),
    [([0.2, 0.21, 0.22], True), ([0.02, 0.021, 0.022], False), ([-0.2, 0.5, 1], False), ([3], False)],
)
def test_only_a_clear_gain_counts(gains_db, helps):
    assert Personalised(None, 0, estimate(gains_db)).helps == helps
