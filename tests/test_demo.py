import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from fedct.demo.commands import Commands
from fedct.demo.study import run_demo
from fedct.dicom.read_series import find_series
from fedct.errors import FedctError, InputError
from fedct.federation.server_status import server_status
from fedct.workflows.phantoms import write_phantom_site

# The command itself, with fewer and smaller generated patients.
SMALL_DEMO = """
from fedct.cli.main import main
from fedct.demo import sites

write = sites.write_phantom_site
sites.write_phantom_site = lambda folder, **usual: write(folder, **usual | dict(patients=4, slices=4, size_px=192))
main()
"""


def test_the_demo_runs_a_whole_study(tmp_path, home):
    command = [sys.executable, "-c", SMALL_DEMO, "demo", "--preset", "tiny", "--compare", "--json"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert finished.returncode == 0, finished.stderr
    demo = json.loads(finished.stdout)
    status = server_status(home=Path(demo["home"]))
    assert (status["state"], status["running"], status["model"]) == ("complete", False, demo["model"])
    assert [site["dose"] for site in demo["sites"].values()] == [0.05, 0.1, 0.25]
    for name, site in demo["sites"].items():
        assert min(site["global_psnr"], site["calibrated_psnr"]) > site["input_psnr"] + 2
        assert status["sites"][name]["scores"]["corediff"]["calibrated_psnr"] == site["calibrated_psnr"]
        assert find_series(Path(site["denoised"])).series[0].denoised
    compared = json.loads(Path(demo["comparison"]).with_name("scores.json").read_text())["methods"][
        "corediff"
    ]
    for name, site in compared["sites"].items():
        assert site["models"]["federated"]["psnr"] == demo["sites"][name]["global_psnr"]
        assert site["models_of_others"].keys() == demo["sites"].keys() - {name}
    assert len(compared["sites"]) == 3
    assert Image.open(demo["picture"]).width == 3 * 512
    assert "lowers min_patients to 1" in finished.stderr and not home.exists()


def test_the_demo_runs_diffuce(tmp_path):
    write_phantom_site(tmp_path / "data" / "only", patients=3, slices=3, size_px=128)
    demo = run_demo(tmp_path / "data", tmp_path / "out", method="diffuce", preset="tiny", rounds=10)
    site = demo.sites["only"]
    assert site.dose is None and min(site.global_psnr, site.calibrated_psnr) > site.input_psnr
    (series,) = find_series(site.denoised).series
    assert series.denoised and series.protocol.cone_beam


def test_a_site_needs_a_patient_to_score(tmp_path):
    write_phantom_site(tmp_path / "data" / "small", patients=1)
    with pytest.raises(InputError, match="holds one patient"):
        run_demo(tmp_path / "data", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_failed_command_is_quoted_and_leaves_nothing(tmp_path, monkeypatch):
    write_phantom_site(tmp_path / "data" / "small", patients=2)
    start = Commands.start
    monkeypatch.setattr(Commands, "start", lambda self, *words: start(self, *words, "--misspelt"))
    with pytest.raises(FedctError, match=r"(?s)failed.*--misspelt"):
        run_demo(tmp_path / "data", tmp_path / "out")
    assert not (tmp_path / "out").exists()
