import csv
import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from fedct.cli.main import main
from fedct.core.inference import Blend
from fedct.core.protocol import Protocol
from fedct.core.volume import Volume
from fedct.dicom.read_series import find_series
from fedct.dicom.write_series import write_new
from fedct.federation.site_state import Preferences, SiteState
from fedct.metrics.acceptance.targets import radii_mm
from fedct.storage.calibration_file import Calibration, save_calibration
from fedct.storage.home import SiteFolder
from fedct.storage.model_file import load_model, save_model

PROTOCOL = Protocol("<b>Scanner", "B30", 120, 3, 50)


@pytest.fixture
def qa(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate", "level"):  # the command sets these for its process
        monkeypatch.setattr(logging.getLogger("fedct"), name, getattr(logging.getLogger("fedct"), name))
    words = ["qa", "--repeats", "6", "--precision", "float32"]
    return lambda *more: CliRunner().invoke(main, [*words, *map(str, more)], catch_exceptions=False)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A water phantom at two doses, under a name that must stay out of reports."""
    folder = tmp_path_factory.mktemp("Doe-Jane")
    for name, noise_hu in (("low", 30), ("normal", 15)):
        noise = noise_hu * np.random.default_rng(noise_hu).standard_normal((8, 161, 161))
        hu = (np.where(radii_mm(161, 1.4) < 100, 0, -1000) + noise).astype(np.float32)
        (folder / name).mkdir()
        volume = Volume(hu, (1.4, 1.4), (False, *[True] * 7))
        write_new(volume, folder / name, patient_id="Doe-Jane", protocol=PROTOCOL, description="Doe-Jane")
    return folder


@pytest.fixture(scope="module")
def offset_model(identity_model, tmp_path_factory):
    """A real CoreDiff whose only effect is to raise every pixel by 20 HU."""
    method = load_model(identity_model).method
    bias = method.network.output.bias.data.fill_(1)
    bias *= 20 / method.candidates(torch.zeros(1, 3, 32, 32), method.schedule())[0, -1].mean().item()
    save_model(path := tmp_path_factory.mktemp("model") / "offset.safetensors", method, {})
    return path


def calibrate_away(site, model, protocol):
    """Store a calibration that gives all weight to the input."""
    loaded = load_model(model)
    blend = Blend(loaded.method.schedule(), (1.0, 0.0, 0.0))
    one = Calibration("corediff", loaded.id, protocol, blend, "fidelity", True, True, 2, 1, (), "2026-01-01")
    save_calibration(site.calibrations / "Doe-Jane.json", one)


def test_a_model_with_an_offset_fails_on_a_scanned_phantom(qa, scans, offset_model, phantom_site, tmp_path):
    calibrate_away(SiteFolder.local(), offset_model, replace(PROTOCOL, kernel="another"))
    (tmp_path / "limits.yaml").write_text("bias_share: 0.03")
    result = qa(
        *("--model", offset_model, "--data", phantom_site, "-o", "report", "--tolerances", "limits.yaml"),
        *("--phantom", scans / "low", "--normal-phantom", scans / "normal", "--json"),
    )
    summary = json.loads(result.stdout)
    checks = summary["checks"]
    assert (result.exit_code, summary["verdict"]) == (1, "fail") and "1 stored" in summary["calibration"]
    assert checks["hu_fat"]["value"] == pytest.approx(20, abs=0.1)
    assert (checks["hu_fat"]["verdict"], checks["hu_bone"]["verdict"]) == ("fail", "pass")  # 3% of 900 HU
    assert (checks["noise"]["input"], checks["noise"]["normal"]) == pytest.approx((30, 15), rel=0.02)

    files = {path.name: path.read_text("utf-8-sig") for path in (tmp_path / "report").iterdir()}
    assert json.loads(files["report.json"])["checks"] == checks
    rows = csv.DictReader(files["checks.csv"].splitlines())
    assert {row["check"]: float(row["value"]) for row in rows} == {k: v["value"] for k, v in checks.items()}
    assert "FAIL: 6 of 16" in files["report.html"] and "&lt;b&gt;Scanner" in files["report.html"]
    assert not any(
        word in text for word in ("Doe-Jane", "phantom-7", str(phantom_site)) for text in files.values()
    )


def test_with_no_option_it_tests_the_sites_model_calibration_dose_and_patients(
    qa, offset_model, phantom_site
):
    site = SiteFolder.named("mayo")
    site.model("corediff").parent.mkdir(parents=True)
    shutil.copy(offset_model, site.model("corediff"))
    Preferences(given={"data": str(phantom_site), "dose_fraction": 0.1}).write(SiteState(site).preferences)
    calibrate_away(site, offset_model, find_series(phantom_site).series[0].protocol.at_dose(0.1))
    result = qa()
    assert result.exit_code == 0
    for words in ("calibrated for fidelity", "1 held-out patient", "10% dose", "PASS: all 16"):
        assert words in result.stdout
    assert len(list(site.path.glob("qa/*/report.html"))) == 1 and not site.split.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--dose 25", "a quarter is 0.25"),
        ("--repeats 2", "from 6 to 100"),
        ("-o limits.yaml", "already exists"),
        ("--tolerances limits.yaml", "Did you mean 'bias_hu'"),
        ("--normal-phantom LOW", "Name that with --phantom"),
        ("--phantom BOTH", "holds 2 series"),
        ("--phantom PATIENT", "6 are not uniform"),
        ("--phantom NORMAL --normal-phantom LOW", "Swap"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(
    qa, scans, identity_model, phantom_site, tmp_path, words, message
):
    (tmp_path / "limits.yaml").write_text("bias_h: 3")
    paths = {
        "BOTH": scans,
        "LOW": scans / "low",
        "NORMAL": scans / "normal",
        "PATIENT": phantom_site / "phantom-7-0",
    }
    result = qa("--model", identity_model, *(paths.get(word, word) for word in words.split()))
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["limits.yaml"]
