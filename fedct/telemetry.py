"""Keeps the libraries that report usage by default from doing so."""

import os

_SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def switch_off_telemetry() -> None:
    """Call before importing Flower or MLflow, which read these once. Child processes inherit them."""
    os.environ.update(_SWITCHES)
