"""Tracing takes seconds, so each method is exported once."""

import ast
import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from click.testing import CliRunner

import fedct
from fedct.cli.main import main
from fedct.config import build_method, load_recipe
from fedct.core.inference import Blend, Restoration, Restorer
from fedct.core.protocol import Protocol
from fedct.errors import FedctError, InputError
from fedct.federation.export import export_model
from fedct.storage.calibration_file import Calibration, save_calibration
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.bundle.graph import require_same_hu
from fedct.workflows.bundle.restore import Network, restore_file
from fedct.workflows.denoise import denoise

PATIENT = "5ec2e7a1d0c0ffee"
SCANNER = "$__import__('os') <b>`[x](y)|"


def shaken_model(path, name, **settings):
    method = build_method(name, load_recipe(name, "tiny", {"model": settings}).model)
    for value in method.parameters():
        value.data += 0.05 * torch.randn(value.shape, generator=torch.manual_seed(value.numel()))
    save_model(path, method, {"preset": "@tiny", "note": PATIENT})
    return load_model(path)


def calibration_of(model, blend, paired=False):
    facts = (Protocol(SCANNER), blend, "mse", paired, True, 2.0, 1.0, (PATIENT,), "2026-01-01T00:00:00Z")
    return Calibration(model.method.name, model.id, *facts)


def write_scan(path, shape, axes=(0, 1, 2), steps_mm=(0.7, 0.7, 3), dtype=np.float32):
    """With air, metal, and padding that differs from slice to slice."""
    hu = np.random.default_rng(0).normal(0, 80, shape)
    hu[:3] -= 1000
    hu[-1, -1], hu[:2, :2], hu[4, :, 0], hu[5, 2] = 5000, -2048, -3024, -1450
    affine = np.diag([*steps_mm, 1.0])[:, [*axes, 3]]
    image = nibabel.Nifti1Image(hu.transpose(axes).astype(dtype), affine)
    image.header["descrip"] = image.header["db_name"] = PATIENT
    image.to_filename(path)
    return path


def network_of(bundle):
    config = json.loads((bundle / "configs/inference.json").read_text())
    return Network(bundle / "models/model.pt2", config["network_def"]["sha256"])


def assert_as_fedct(output, scan, **options):
    denoise(scan, wanted := output.with_name("fedct.nii"), precision="float32", **options)
    found, wanted, before = map(nibabel.load, (output, wanted, scan))
    assert np.array_equal(found.affine, before.affine) and found.get_data_dtype() == wanted.get_data_dtype()
    errors_hu = np.abs(found.get_fdata() - wanted.get_fdata())
    # A value that lies halfway may be rounded either way.
    assert errors_hu.max() <= (1 if found.get_data_dtype() == np.int16 else 0.01) and errors_hu.mean() < 0.01
    assert np.abs(found.get_fdata() - before.get_fdata()).mean() > 1
    assert PATIENT.encode() not in found.to_bytes()


def assert_nothing_private(bundle):
    files = [path for path in bundle.rglob("*") if path.is_file()]
    places = (bundle.parent, Path(fedct.__file__).parent, sys.prefix, "site-packages", "stack_trace")
    for text in (PATIENT, *map(str, places)):
        assert [path.name for path in files if text.encode() in path.read_bytes()] == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A calibrated CoreDiff, and its bundle."""
    folder = tmp_path_factory.mktemp("export")
    model = shaken_model(folder / "model", "corediff")
    blend = Blend(model.method.schedule(), (0.1, 0.2, 0.7))
    save_calibration(folder / "calibration", calibration_of(model, blend))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCT_HOME", str(folder / "home"))
        export_model(folder / "model", folder / "bundle", calibration=folder / "calibration")
    return folder


@pytest.fixture(scope="module")
def network(folder):
    return network_of(folder / "bundle")


def test_the_bundles_script_suits_the_oldest_python_that_torch_runs_on(folder):
    tree = ast.parse((folder / "bundle/scripts/restore.py").read_text(), feature_version=(3, 11))
    assert ast.unparse(tree.body[1]) == "from __future__ import annotations"


def test_monai_runs_the_bundle_where_fedct_cannot_be_imported(folder, tmp_path):
    scan = write_scan(tmp_path / "scan.nii.gz", (37, 22, 4), dtype=np.int16)
    script = """
import sys
sys.modules.update(dict.fromkeys(["fedct", "diffusers", "transformers", "mlflow", "pydicom", "itk"]))
import monai.bundle
monai.bundle.run(config_file="configs/inference.json", image=sys.argv[1], output=sys.argv[2])
"""
    command = [sys.executable, "-B", "-c", script, scan, tmp_path / "out.nii.gz"]
    subprocess.run(command, cwd=folder / "bundle", env=os.environ | {"PYTHONPATH": ""}, check=True)
    assert_as_fedct(tmp_path / "out.nii.gz", scan, model=folder / "model", calibration=folder / "calibration")


@pytest.mark.parametrize(
    ("shape", "axes", "steps_mm"),
    [
        ((33, 17, 1), (0, 1, 2), (0.7, 0.7, 3)),
        ((9, 70, 2), (0, 1, 2), (-0.7, 0.7, 3)),
        ((24, 31, 5), (2, 1, 0), (-0.7, -0.7, -3)),
        ((24, 31, 5), (1, 2, 0), (0.7, -0.7, -3)),
        ((8, 19, 20), (0, 1, 2), (3, 0.7, 0.7)),  # sagittal
        ((19, 8, 20), (2, 0, 1), (0.7, 3, -0.7)),  # coronal
    ],
)
def test_any_size_and_orientation_gives_fedcts_hu(folder, network, tmp_path, shape, axes, steps_mm):
    scan = write_scan(tmp_path / "scan.nii", shape, axes, steps_mm)
    restore_file(network.eval(), scan, tmp_path / "out.nii")
    assert_as_fedct(tmp_path / "out.nii", scan, model=folder / "model", calibration=folder / "calibration")


def test_redcnn_through_the_command(tmp_path, monkeypatch):
    for name in ("handlers", "propagate", "level"):  # the command sets these for its process
        monkeypatch.setattr(logging.getLogger("fedct"), name, getattr(logging.getLogger("fedct"), name))
    model, bundle = shaken_model(tmp_path / "model", "redcnn"), tmp_path / "bundle"
    result = CliRunner().invoke(
        main, ["model", "export", str(tmp_path / "model"), "-o", str(bundle), "--json"]
    )
    assert json.loads(result.stdout)["model_id"] == model.id
    restore_file(network_of(bundle), scan := write_scan(tmp_path / "a.nii", (9, 41, 2)), tmp_path / "out.nii")
    assert_as_fedct(tmp_path / "out.nii", scan, model=tmp_path / "model")


def test_diffuce_is_traced_for_slices_above_and_below_its_own_sizes(tmp_path):
    """The export itself reads the graph back, and compares it with fedct at three sizes."""
    shaken_model(tmp_path / "model", "diffuce", control_scales=[], decoder=False, bridge=False)
    assert export_model(tmp_path / "model", tmp_path / "bundle").largest_difference_hu < 0.01
    assert_nothing_private(tmp_path / "bundle")


def test_the_bundle_is_described_and_holds_nothing_private(folder, network):
    bundle = folder / "bundle"
    assert_nothing_private(bundle)
    inputs = json.loads((bundle / "configs/metadata.json").read_text())["network_data_format"]["inputs"]
    assert network(torch.zeros(2, inputs["image"]["num_channels"], 8, 9)).shape == (2, 1, 8, 9)
    network.load_state_dict(torch.load(bundle / "models/model.pt", weights_only=True))
    assert "`$__import__('os') <b> [x](y)`" in (bundle / "docs/README.md").read_text()
    configs = "".join(path.read_text() for path in bundle.glob("configs/*"))
    assert "__import__" not in configs and "@tiny" not in configs


def test_the_bundle_refuses_what_fedct_refuses(folder, network, tmp_path):
    scan, output = write_scan(tmp_path / "scan.nii", (20, 20, 2)), tmp_path / "out.nii"
    restore_file(network, scan, output)
    nibabel.Nifti1Image(np.ones((9, 9, 2), np.int16), np.eye(4)).to_filename(tmp_path / "shifted.nii")
    (tmp_path / "short.nii").write_bytes(scan.read_bytes()[:-9])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for image, target, reason in [
        (scan, scan, "overwrites nothing"),
        (output, tmp_path / "new.nii", "already denoised"),
        (tmp_path / "shifted.nii", tmp_path / "new.nii", "not in HU"),
        (tmp_path / "short.nii", tmp_path / "new.nii", "damaged"),
        (scan, None, "Name a .nii"),
    ]:
        with pytest.raises(InputError, match=reason):
            restore_file(network, image, target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    with pytest.raises(InputError, match="another bundle"):
        Network(folder / "bundle/models/model.pt2", "0" * 64)


def test_a_refused_export_leaves_nothing(folder, tmp_path):
    model = load_model(folder / "model")
    personal = calibration_of(model, Blend(model.method.schedule(), (), {"hu_after": (1.0,)}), paired=True)
    save_calibration(tmp_path / "personal", personal)
    save_calibration(tmp_path / "foreign", replace(personal, paired=False, model_id="ab"))
    for output, options, reason in [
        (folder / "bundle", {}, "overwrites nothing"),
        (tmp_path / "new", {"steps": 11}, "1 to 10 steps"),
        (tmp_path / "new", {"calibration": tmp_path / "personal"}, "one patient's shading"),
        (tmp_path / "new", {"calibration": tmp_path / "foreign"}, "fitted for model ab"),
        (tmp_path / "new", {"calibration": folder / "calibration", "steps": 3}, "fitted on 2 steps"),
    ]:
        with pytest.raises(InputError, match=reason):
            export_model(folder / "model", output, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["foreign", "personal"]


def test_a_graph_with_other_hu_is_caught(folder, network):
    method = load_model(folder / "model").method
    with pytest.raises(FedctError, match="differs from the model"):
        require_same_hu(network, Restorer(method, precision="float32"), Blend(method.schedule()))


def test_a_model_that_overflows_writes_no_image(folder, tmp_path):
    method = load_model(folder / "model").method
    method.network.output.bias.data.fill_(3e38)
    broken = Restoration(method, Blend(method.schedule(1))).requires_grad_(False)
    broken.context_slices = method.context_slices
    with pytest.raises(FedctError, match="not finite"):
        restore_file(broken, write_scan(tmp_path / "scan.nii", (20, 20, 1)), tmp_path / "out.nii")
    assert not (tmp_path / "out.nii").exists()
