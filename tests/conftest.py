import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the user's own state."""
    monkeypatch.setenv("FEDCT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def seeded_noise(monkeypatch):
    """Private training draws on the operating system, and may by chance judge a step to be all noise."""
    rng = random.Random(0)
    monkeypatch.setattr("fedct.privacy.randomness.os", SimpleNamespace(urandom=rng.randbytes))
    monkeypatch.setattr("fedct.privacy.trainer.secrets", SimpleNamespace(randbits=rng.getrandbits))


@pytest.fixture(scope="session")
def shared():
    """Real CT and reference outputs, which are not part of the project."""
    folder = Path(os.environ.get("FEDCT_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("needs the reference data: set FEDCT_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def phantom_site(tmp_path_factory):
    """Four routine-dose patients of six slices. Read-only."""
    from fedct.workflows.phantoms import write_phantom_site

    folder = tmp_path_factory.mktemp("phantoms")
    write_phantom_site(folder, patients=4, slices=6, size_px=192, seed=7)
    return folder


@pytest.fixture(scope="session")
def trained_model(phantom_site, tmp_path_factory):
    """A tiny CoreDiff that has seen 5% dose alone, so that it smooths cleaner scans too much. Read-only."""
    from fedct.workflows.train import train

    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    config = {"training": {"other_dose_share": 0, "other_kernel_share": 0}}
    train(phantom_site, path, preset="tiny", steps=300, dose_fraction=0.05, config=config)
    return path


@pytest.fixture(scope="session")
def small_vgg():
    """VGG16's layers and tensor names, with few channels and random weights."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for block, depth in enumerate((2, 2, 3, 3)):
        for index in range(depth):
            layers += [nn.Conv2d(8 if block or index else 3, 8, 3, padding=1), nn.ReLU()]
            nn.init.kaiming_normal_(layers[-2].weight)
        layers.append(nn.MaxPool2d(2))
    features = nn.Sequential(*layers)
    return features, features.state_dict(prefix="features.")


@pytest.fixture(scope="session")
def identity_model(tmp_path_factory):
    """Untrained, CoreDiff returns its input. Read-only."""
    from fedct.config import build_method, load_recipe
    from fedct.storage.model_file import save_model

    path = tmp_path_factory.mktemp("model") / "identity.safetensors"
    save_model(path, build_method("corediff", load_recipe("corediff", "tiny").model), {})
    return path


@pytest.fixture(scope="session")
def with_public_base(tmp_path_factory):
    """Gives a home small generated patients and the tiny CoreDiff base, which take seconds to make."""
    import shutil

    from fedct.config import load_recipe
    from fedct.core.hardware import CPU
    from fedct.workflows.phantoms import write_phantom_site
    from fedct.workflows.public_base import public_base

    def smaller(folder, patients, slices, size_px, *rest):
        write_phantom_site(folder, patients, slices // 2, size_px // 2, *rest)

    template = tmp_path_factory.mktemp("public")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDCT_HOME", str(template))
        patch.setattr("fedct.workflows.public_base.write_phantom_site", smaller)
        public_base(load_recipe("corediff", "tiny"), CPU)
    return lambda home: shutil.copytree(template / "bases", home / "bases")
