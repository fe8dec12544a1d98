"""MLflow's page on the coordinator's own store: read-only, and opening on the newest study."""

import os
import socket
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import uvicorn

from fedct.errors import FedctError, InputError
from fedct.federation.server_folder import ServerFolder
from fedct.tracking import TRAINING_VIEW, open_store, run_page, store_uri

_ENTRANCE = "/study"
# MLflow opens its assistant over the results at a first visit, unless it finds this note in the browser.
_ENTRANCE_HTML = """<script>
localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
location.replace("/{page}");
</script>"""
_DATABASES = ("postgresql", "mysql", "mssql", "sqlite")
_QUERIES = ("/search", "/search-datasets", "/graphql")  # reads that the page makes by POST


def serve_results(
    listener: socket.socket,
    on_ready: Callable[[str], object],
    database: str | None = None,
    *,
    home: Path | None = None,
) -> None:
    """Serve from this process until it is interrupted. `on_ready` gets the address to open.

    `database` is the URI of a store to show in place of this machine's SQLite file.
    """
    server = ServerFolder.under(home)
    own = server.tracking_store
    if database is None and not own.exists():
        raise InputError(
            f"There are no results yet: {own} does not exist. Run 'fedct server start' here first."
        )
    if database is not None and not database.startswith(_DATABASES):
        raise InputError(
            "The store must be a database's URI, such as postgresql+psycopg2://db.example.org/fedct."
        )
    try:
        client, experiment_id = open_store(store := database or own, server.artifacts)
    except Exception as error:  # its text may hold the URI's password
        raise FedctError(
            f"Cannot open MLflow's store ({type(error).__name__}). Check its URI, and that its database runs and "
            "its driver is installed."
        ) from None

    def newest_study() -> str:
        for run in client.search_runs([experiment_id], "tags.`fedct.site` IS NULL", max_results=1):
            return run_page(experiment_id, run.info.run_id)
        return f"#/experiments/{experiment_id}/runs?{TRAINING_VIEW}"

    # `mlflow server` hands these to a child process, which a kill would leave behind.
    os.environ.update(
        _MLFLOW_SERVER_FILE_STORE=store_uri(store),
        _MLFLOW_SERVER_ARTIFACT_ROOT=server.artifacts.as_uri(),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
        MLFLOW_ENABLE_AI_GATEWAY="false",
    )
    warnings.filterwarnings("ignore", module="mlflow")
    # The tracking app alone: MLflow's full server adds an assistant that runs shell commands for its callers.
    from mlflow.server import app

    config = uvicorn.Config(
        _guarded(app, newest_study),
        interface="wsgi",
        ws="none",
        log_level="error",
        timeout_graceful_shutdown=3,
    )
    host, port = listener.getsockname()
    on_ready(f"http://{host}:{port}{_ENTRANCE}")
    uvicorn.Server(config).run([listener])


def _guarded(app: WSGIApplication, first_page: Callable[[], str]) -> WSGIApplication:
    """The page has no login, so nobody may use it to alter a study or to point a run at other files."""

    def answer(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        if request["PATH_INFO"] == _ENTRANCE:
            respond("200 OK", [("content-type", "text/html"), ("cache-control", "no-store")])
            return [_ENTRANCE_HTML.format(page=first_page()).encode()]
        if request["REQUEST_METHOD"] == "GET" or (
            request["REQUEST_METHOD"] == "POST" and request["PATH_INFO"].endswith(_QUERIES)
        ):
            return app(request, respond)
        if request["PATH_INFO"].endswith(
            "/presigned-download-url"
        ):  # the page then fetches the file from here
            respond("501 Not Implemented", [("content-type", "application/json")])
            return [b'{"error_code": "NOT_IMPLEMENTED", "message": "fedct ui serves its own files."}']
        respond("403 Forbidden", [("content-type", "application/json")])
        return [b'{"error_code": "PERMISSION_DENIED", "message": "fedct ui is read-only."}']

    return answer
