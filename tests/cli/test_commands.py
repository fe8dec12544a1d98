import json
import logging
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fedct.cli.main import main
from fedct.privacy.settings import PrivacySettings
from fedct.storage.home import SiteFolder
from fedct.workflows.privacy_budget import Budget


@pytest.fixture
def fedct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("handlers", "propagate", "level"):  # the command sets these for its process
        monkeypatch.setattr(logging.getLogger("fedct"), name, getattr(logging.getLogger("fedct"), name))
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_help_loads_nothing_heavy():
    script = "import sys; from fedct.cli.main import main; main(['--help'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "denoise" in loaded and not {"torch", "numpy", "flwr", "mlflow", "pydicom"} & set(loaded)


def test_the_local_path_from_training_to_scores(fedct, phantom_site, tmp_path):
    def result(*words):
        return json.loads(fedct(*words, "--json").stdout)

    full = phantom_site / "phantom-7-0"
    assert (
        result("train", "--data", phantom_site, "-o", "model", "--preset", "tiny")["scores"]["patients"] == 1
    )
    assert result("model", "info", "model")["provenance"]["preset"] == "tiny"
    assert "width: 8" in fedct("model", "info", "model").stdout
    assert result("simulate", full, "-o", "low", "--dose", 0.1)["series"][0]["slices"] == 6
    low_slice, full_slice = (sorted(folder.iterdir())[2] for folder in (tmp_path / "low", full))
    assert (
        "Paired, fidelity"
        in fedct("calibrate", "--ldct", low_slice, "--ndct", full_slice, "--model", "model").stdout
    )
    assert result("denoise", "low", "-o", "out", "--model", "model")["series"][0]["calibration"]
    before, after = (result("evaluate", images, "--reference", full)["psnr"] for images in ("low", "out"))
    assert after > before + 1.5


def test_the_status_shows_a_ledger_that_no_study_has_charged(fedct):
    budget = Budget(site := SiteFolder.named("mayo"), PrivacySettings(8))
    budget.enrol(["one"])
    spent = budget.charge(budget.quote("alone", "corediff", 2, 10)).epsilon
    assert f"default has spent epsilon {spent:.3g} at delta 1e-05" in fedct("client", "status").stdout
    assert json.loads(fedct("client", "status", "--json").stdout)["cohorts"]["default"]["epsilon"] == spent
    (site.path / "ledgers" / "default.json").unlink()
    assert "default has spent an unknown epsilon" in fedct("client", "status").stdout


def test_a_site_elsewhere_is_not_told_the_coordinators_path_of_its_invitation(fedct):
    words = ("server", "invite", "mayo", "--address")
    assert "--invite sent/near --data" in fedct(*words, "localhost:1", "-o", "sent/near").stdout
    assert "--invite far --data" in fedct(*words, "example.org:1", "-o", "sent/far").stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("denoise absent -o out --model MODEL", "absent does not exist"),
        ("denoise note.txt -o out --model MODEL", "note.txt"),
        ("denoise SCANS -o out --model note.txt", "is not a fedct model"),
        ("denoise SCANS -o out --model MODEL --calibration note.txt", "is not a fedct calibration"),
        ("denoise SCANS -o SCANS --model MODEL", "already exists"),
        ("denoise SCANS -o note.txt --model MODEL", "already exists"),
        ("denoise SCANS -o out.dcm --model MODEL", "24 slices"),
        ("denoise SCANS -o out.nii.gz --model MODEL", "has 4 series"),
        ("denoise SCANS -o out.png --model MODEL", "Cannot write out.png"),
        ("calibrate --cbct SCANS --ct SCANS --model MODEL", "Name a diffuce model with --model"),
        ("denoise SCANS -o out --model MODEL --steps 0", "1 to 10 steps"),
        ("denoise SCANS -o out --model MODEL --precision int8", "no precision 'int8'"),
        ("denoise SCANS -o out", "no site yet"),
        ("train --data absent -o out", "absent does not exist"),
        ("train --data SCANS -o out --config note.txt", "Did you mean 'preset'"),
        ("train --data SCANS -o out --dose 25", "dose_fraction is 25"),
        ("model import note.txt -o out", "Expected a state dict"),
        ("demo --data absent --out out", "absent is not a folder"),
        ("demo --data absent -o out", "absent is not a folder"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(fedct, phantom_site, trained_model, tmp_path, words, message):
    (tmp_path / "note.txt").write_text("presett: tiny")
    result = fedct(
        *({"SCANS": phantom_site, "MODEL": trained_model}.get(word, word) for word in words.split())
    )
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["note.txt"]
