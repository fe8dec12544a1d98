import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU
from fedct.core.methods.diffuce.alignment import bridge_shifts
from fedct.core.physics.phantoms import generate_phantom
from fedct.core.protocol import Protocol
from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import write_new
from fedct.errors import InputError
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.calibrate import calibrate
from fedct.workflows.denoise import denoise
from fedct.workflows.evaluate import evaluate
from fedct.workflows.score_site import score_calibrated
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, load_site_data
from fedct.workflows.train import train

CT, OTHER = (generate_phantom(seed, 3, 192).scan for seed in (50, 51))
AXIS = np.linspace(-1, 1, 192, dtype=np.float32)
SHADING_HU = -150 + 120 * AXIS**2 + 100 * AXIS[:, None]


@pytest.fixture(scope="module")
def model(phantom_site, tmp_path_factory):
    path = tmp_path_factory.mktemp("diffuce") / "model"
    return train(phantom_site, path, method="diffuce", preset="tiny", steps=300).model


@pytest.fixture
def untrained(tmp_path):
    """It returns its input, so a result shows the alignment alone."""
    save_model(tmp_path / "untrained", build_method("diffuce", load_recipe("diffuce", "tiny").model), {})
    return tmp_path / "untrained"


@pytest.fixture
def write(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedct"), "propagate", True)

    def series(name, hu, patient="one"):
        (tmp_path / name).mkdir(parents=True)
        volume, protocol = (
            replace(CT, hu=hu.astype(np.float32), adjoins=(False, *[True] * (len(hu) - 1))),
            Protocol("fedct phantom", name[-4:], 120, 3),
        )
        return write_new(volume, tmp_path / name, patient_id=patient, protocol=protocol, description=name)[1]

    return series


def with_shading(hu, shading_hu=SHADING_HU):
    return hu + shading_hu * np.clip((hu + 1000) / 500, 0, 1)


def pixels(folder):
    return find_series(folder).series[0].volume().hu


def mae(images, reference):
    return evaluate(images, reference, body=True).scores.mae


def test_a_trained_model_lowers_the_error_on_new_patients(model, write, tmp_path):
    ct, errors = write("ct", CT.hu).parent, []
    for seed in range(3):
        simulate(ct, tmp_path / f"cbct{seed}", cbct=True, seed=seed)
        denoise(tmp_path / f"cbct{seed}", tmp_path / f"out{seed}", model=model)
        errors.append([mae(tmp_path / f"{name}{seed}", ct) for name in ("cbct", "out")])
    before, after = np.mean(errors, 0)
    assert after < 0.75 * before


def test_metal_padding_and_what_lies_outside_the_field_pass_through(model, write, tmp_path):
    hu = CT.hu[:, :150].copy()
    hu[:, 80:84, 80:84], hu[:, :, :40], hu[:, :10, 100:] = 12000, -1000, np.nan
    denoise(write("cbct", hu).parent, tmp_path / "out", model=model)
    result = pixels(tmp_path / "out")
    assert np.array_equal(np.isnan(result), np.isnan(hu))
    assert (result[:, 80:84, 80:84] == 12000).all() and (result[:, :, :40] == -1000).all()


@pytest.mark.parametrize(
    ("shading_hu", "place"), [(SHADING_HU, "hu_after"), (300 + 800 * AXIS, "hu_before")], ids=["mild", "wide"]
)
def test_a_pair_out_of_register_corrects_shading_and_keeps_a_lesion(
    untrained, write, tmp_path, shading_hu, place
):
    cbct, ct = write("cbct", with_shading(CT.hu, shading_hu)), write("ct", CT.hu)
    (fit,) = calibrate(cbct, write("moved", np.roll(CT.hu, (4, -3), (1, 2))), model=untrained)
    assert (
        place in fit.calibration.blend.alignment
        and fit.calibration.paired
        and "HU correction: kept" in fit.notes[0]
    )
    lesion_hu = np.zeros_like(CT.hu)
    lesion_hu[:, 88:93, 60:65] = 30
    write("lesion_cbct", with_shading(CT.hu, shading_hu) + lesion_hu)
    for name in ("cbct", "lesion_cbct"):
        denoise(tmp_path / name, tmp_path / f"{name}-out", model=untrained)
    assert mae(tmp_path / "cbct-out", ct.parent) < 0.15 * mae(cbct.parent, ct.parent)
    contrast_hu = (pixels(tmp_path / "lesion_cbct-out") - pixels(tmp_path / "cbct-out"))[lesion_hu > 0]
    assert contrast_hu.mean() == pytest.approx(30, abs=2)


def test_with_nothing_to_gain_the_result_is_the_global_models(untrained, write, tmp_path):
    cbct = write("cbct", CT.hu + np.random.default_rng(0).normal(0, 10, CT.hu.shape))
    (fit,) = calibrate(cbct, write("ct", CT.hu), model=untrained)
    assert not fit.calibration.kept and not fit.calibration.blend.alignment
    assert denoise(cbct.parent, tmp_path / "aligned", model=untrained).series[0].calibration == fit.path
    denoise(cbct.parent, tmp_path / "global", model=untrained, calibrated=False)
    assert np.array_equal(pixels(tmp_path / "aligned"), pixels(tmp_path / "global"))


def test_without_a_pair_the_tissue_peaks_correct_an_offset(untrained, write, tmp_path):
    cbct, other = write("cbct", with_shading(CT.hu, -120)), write("other", OTHER.hu.transpose(0, 2, 1), "two")
    with pytest.raises(InputError, match="do not register"):
        calibrate(cbct, other, model=untrained)
    (fit,) = calibrate(cbct, other, model=untrained, unpaired=True)
    assert fit.calibration.kept and not fit.calibration.paired and "unverified" in fit.notes[0]
    denoise(cbct.parent, tmp_path / "out", model=untrained)
    assert mae(tmp_path / "out", write("ct", CT.hu).parent) < 45


@pytest.mark.parametrize("helps", [True, False])
def test_a_latent_alignment_nears_the_cts_latent_and_is_kept_only_if_the_image_gains(model, helps):
    method = load_model(model).method
    for value in method.stages()[4].parameters().values():  # a bridge that was made for another site
        value.data += 0.1 * torch.randn(value.shape, generator=torch.manual_seed(0))
    ct, tried = torch.from_numpy(CT.hu[1]), {}

    def restore(hu, alignment):
        tried.update(alignment)
        return (ct + (0 if helps and "bridge" in alignment else 50)).expand(3, -1, -1)

    assert ("bridge" in method.align(ct + 1, ct, True, 2.0, restore).alignment) == helps
    path, image = method.path, method.overview(ct[None, None])
    before, after = (
        (path.bridged(image, bridge_shifts(path, one)) - path.encode(image)).norm() for one in ({}, tried)
    )
    assert after < 0.8 * before
    results = [
        method.candidates(ct[None, None], method.schedule(), one) for one in ({}, {"bridge": tried["bridge"]})
    ]
    assert not torch.equal(*results)


def test_a_site_with_both_methods_uses_the_one_that_fits(untrained, trained_model, write, tmp_path):
    site = SiteFolder.named("mayo")
    site.model("diffuce").parent.mkdir(parents=True)
    shutil.copy(untrained, site.model("diffuce"))
    shutil.copy(trained_model, site.model("corediff"))
    cbct, ct = write("scans/cbct", with_shading(CT.hu)), write("ct", CT.hu)
    simulate(ct.parent, low := tmp_path / "scans/low", 0.1)
    assert [fit.calibration.method for fit in calibrate(cbct, ct)] == ["diffuce"]
    assert [fit.calibration.method for fit in calibrate(low / ct.name, ct)] == ["corediff", "diffuce"]
    assert [denoise(x, tmp_path / f"out-{x.name}").method for x in (cbct.parent, low)] == [
        "diffuce",
        "corediff",
    ]
    assert calibrate(low / ct.name, ct, output=tmp_path / "fit.json")[0].calibration.method == "corediff"
    assert [one.method for one in denoise(tmp_path / "scans", tmp_path / "both").series] == [
        "diffuce",
        "corediff",
    ]
    with pytest.raises(InputError, match="must be a CT"):
        calibrate(ct, cbct)


def test_registered_scans_train_as_pairs_and_are_never_a_reference(write, tmp_path, caplog):
    write("site/ct", CT.hu), write("site/cbct", with_shading(CT.hu))
    write("site/two/ct", OTHER.hu, "two"), write("site/two/cbct", OTHER.hu.transpose(0, 2, 1), "two")
    settings = DataSettings(held_out_share=0)
    training = load_site_data(tmp_path / "site", settings, "cone_beam").training_series
    assert sorted(one.simulated for one in training) == [False, True] and "no CT on its grid" in caplog.text
    real = next(one.load() for one in training if not one.simulated)
    assert float(real.noise_hu[1, 96, 96]) == pytest.approx(SHADING_HU[96, 96], abs=1)
    assert [one.simulated for one in load_site_data(tmp_path / "site", settings).training_series] == [
        True,
        True,
    ]
    with pytest.raises(InputError, match="only cone-beam"):
        load_site_data(tmp_path / "site/cbct", settings)


def test_an_alignment_to_a_pair_serves_its_own_patient_alone(untrained, write, tmp_path, caplog):
    site = SiteFolder.named("mayo")
    site.model("diffuce").parent.mkdir(parents=True)
    shutil.copy(untrained, site.model("diffuce"))
    first, second = write("a/cbct", with_shading(CT.hu)), write("b/cbct", with_shading(OTHER.hu, 90), "two")
    (own,) = calibrate(first, write("a/ct", CT.hu))
    assert denoise(second.parent, tmp_path / "other").series[0].calibration is None
    assert np.array_equal(pixels(tmp_path / "other"), pixels(second.parent))
    calibrate(second, write("b/ct", OTHER.hu, "two"))
    assert not calibrate(write("c/cbct", OTHER.hu + 1, "five"), write("c/ct", OTHER.hu, "five"))[
        0
    ].calibration.kept
    assert denoise(first.parent, tmp_path / "own").series[0].calibration == own.path
    denoise(second.parent, tmp_path / "forced", calibration=own.path)
    assert "another patient's shading" in caplog.text

    write("third/ct", OTHER.hu, "three"), write("third/4/ct", CT.hu, "four")
    held_out = load_site_data(tmp_path / "third", DataSettings(), "cone_beam").held_out
    scores = score_calibrated(site, load_model(untrained), held_out, CPU)
    assert scores.calibrated == scores.uncalibrated


def test_a_ct_slice_from_another_place_is_refused_and_the_right_one_named(untrained, write):
    tall = np.concatenate([CT.hu, CT.hu[..., ::-1]]).clip(max=-1000 + 1000 * (CT.hu[:1] > -500))
    cbct, ct = write("cbct", tall + 200 * np.sin(np.arange(192) / 2) * (tall > -500)), write("ct", tall)
    with pytest.raises(InputError, match=f"do not register.*which is {ct}"):
        calibrate(cbct, ct.with_name("00006.dcm"), model=untrained)


def test_a_slice_of_air_is_refused(untrained, write, home):
    with pytest.raises(InputError, match="nothing but air"):
        calibrate(write("cbct", 0 * CT.hu - 1000), write("ct", CT.hu), model=untrained, unpaired=True)
    assert not home.exists()


def test_where_organs_have_moved_only_the_shading_is_learnt(write, tmp_path):
    body = CT.hu > -500
    other_organs_hu = 80 * np.sin(np.arange(192) / 2) * body
    ct_hu = np.where(body, 40, CT.hu)
    write("site/ct", ct_hu), write("site/cbct", ct_hu + other_organs_hu - 200 * body)
    (pair,) = load_site_data(tmp_path / "site", DataSettings(), "cone_beam").training_series
    error_hu = pair.load().noise_hu.float().numpy()[body]
    assert not pair.simulated and np.median(error_hu) == pytest.approx(-200, abs=25)
    assert abs(np.corrcoef(error_hu, other_organs_hu[body])[0, 1]) < 0.2
