"""A run's files go to the coordinator's own folder or to its MLflow server, and nowhere else."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from fedct.errors import FedctError
from fedct.storage.atomic_write import remove_drafts, write_file
from fedct.storage.home import private_folder
from fedct.tracking import is_server

if TYPE_CHECKING:
    from mlflow import MlflowClient


def store_files(
    client: MlflowClient, artifacts: Path, run_id: str, name: str, paths: Collection[Path]
) -> str:
    """Returns the URI of the run's folder `name`. With a database it is in `artifacts`, whatever place that names."""
    if is_server(client.tracking_uri):
        return _upload(client, run_id, name, paths)
    folder = private_folder(private_folder(artifacts) / run_id / "artifacts" / name)
    remove_drafts(folder)
    for path in paths:
        write_file(folder / path.name, path.read_bytes(), replace=True)
    return folder.as_uri()


def _upload(client: MlflowClient, run_id: str, name: str, paths: Collection[Path]) -> str:
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    root = client.get_run(run_id).info.artifact_uri
    if urlsplit(root)[:2] != ("mlflow-artifacts", ""):
        raise FedctError(
            "the run's artifacts belong in another place than the server itself. Start MLflow with "
            "--serve-artifacts and without --default-artifact-root, before the experiment is created"
        )
    repository = MlflowArtifactsRepository(source := f"{root}/{name}", client.tracking_uri)
    # Otherwise the server could hand out another host's address for the upload.
    repository._should_multipart_upload = lambda local_file: False  # type: ignore[method-assign]
    for path in paths:
        repository.log_artifact(str(path))
    # MLflow takes a redirect that it did not follow for success.
    sizes = {one.path: one.file_size for one in repository.list_artifacts()}
    if any(sizes.get(path.name) != path.stat().st_size for path in paths):
        raise FedctError("the server did not keep the files. Give a tracking_uri that does not redirect")
    return source
