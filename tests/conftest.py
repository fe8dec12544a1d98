import os
from pathlib import Path

import pytest

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1", MLFLOW_DISABLE_TELEMETRY="true")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """No test sees the user's own state."""
    monkeypatch.setenv("FEDCT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def shared():
    """Real CT and reference outputs, which are not part of the project."""
    folder = Path(os.environ.get("FEDCT_TEST_DATA", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip("needs the reference data: set FEDCT_TEST_DATA")
    return folder
