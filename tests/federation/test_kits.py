"""The kits' commands, as the real docker-compose resolves them, run outside containers."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from fedct.federation.address import Address
from fedct.federation.roster import invite_site
from fedct.federation.server_folder import ServerFolder
from fedct.federation.site_state import SiteSettings, SiteState
from fedct.federation.study_settings import choose_study
from fedct.storage.home import SiteFolder
from tests.federation.machines import content_of, free_address, wait_for

PROJECT = Path(__file__).parents[2]
POSTGRES = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
PASSWORD = "only-for-this-test"

needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")


def services(kit, *options):
    variables = {"DB_PASSWORD": PASSWORD, "SITE": "mayo", "SCANS": "/scans"}
    command = ["docker-compose", *options, "config"]
    printed = subprocess.check_output(command, cwd=PROJECT / kit, env=os.environ | variables)
    return yaml.safe_load(printed)["services"]


@contextmanager
def postgres(settings):
    """What the postgres image does with its variables. Yields the port."""
    user, port = "postgres" if os.geteuid() == 0 else None, free_address().split(":")[1]
    with tempfile.TemporaryDirectory() as folder:
        (password := Path(folder, "password")).write_text(settings["POSTGRES_PASSWORD"])
        if user:
            shutil.chown(folder, user)

        def run(program, *words):
            environment = {"PGDATA": f"{folder}/data", "PGPASSWORD": settings["POSTGRES_PASSWORD"]}
            subprocess.run([POSTGRES / program, *words], check=True, user=user, cwd=folder, env=environment)

        run(
            "initdb",
            "-U",
            settings["POSTGRES_USER"],
            "--pwfile",
            password,
            "-A",
            "scram-sha-256",
            "-N",
            "-E",
            "UTF8",
        )
        run("pg_ctl", "start", "-o", f"-p {port} -k {folder} -h 127.0.0.1", "-l", "log")
        try:
            run(
                "createdb", "-h", folder, "-p", port, "-U", settings["POSTGRES_USER"], settings["POSTGRES_DB"]
            )
            yield port
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def test_the_kits_settings_load_and_the_sites_are_the_defaults(home):
    _, study, settings = choose_study(ServerFolder.under(home), PROJECT / "server/study.yaml", {}, new=False)
    port = Address.parse(settings.address).port
    assert study.plan.rounds > 0 and f'"{port}:{port}"' in (PROJECT / "server/compose.yaml").read_text()
    site, _ = SiteState(SiteFolder.named("mayo", home)).settings(PROJECT / "client/site.yaml")
    assert site == SiteSettings(data=Path("/data"))


def test_the_image_gets_the_whole_package_and_drops_root():
    allowed = [line[1:] for line in (PROJECT / ".dockerignore").read_text().splitlines() if line[:1] == "!"]
    sent = {path for pattern in allowed for path in PROJECT.glob(pattern)}
    package = {path for path in (PROJECT / "fedct").rglob("*.*") if path.suffix != ".pyc"}
    dockerfile = (PROJECT / "docker/Dockerfile").read_text()
    copied = {
        PROJECT / name for line in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M) for name in line.split()
    }
    assert package | copied - {PROJECT / "fedct"} <= sent
    assert re.findall(r"^USER (.*)", dockerfile, re.M) == ["10001"]


@needs_compose
def test_the_containers_are_confined():
    coordinator, hospital = services("server"), services("client", "--profile", "cpu")
    for service in [*coordinator.values(), *hospital.values()]:
        assert service["read_only"] and service["cap_drop"] == ["ALL"]
    assert "ports" not in coordinator["postgres"] and "127.0.0.1" in str(coordinator["mlflow"]["ports"])
    assert hospital.keys() == {"site", "site-cpu"} and "gpu" in str(hospital["site"]["deploy"])
    for site in hospital.values():
        (scans,) = (volume for volume in site["volumes"] if "/scans" in str(volume))
        assert "ports" not in site and (scans == "/scans:/data:ro" or scans["read_only"])


@needs_compose
@pytest.mark.skipif(POSTGRES is None, reason="needs Debian's postgresql")
def test_the_kits_commands_run_a_study_with_mlflow_on_postgresql(machine, scans):
    pytest.importorskip("psycopg2")
    kit, site_kit = services("server"), services("client")["site"]
    with postgres(kit["postgres"]["environment"]) as port:
        database = kit["server"]["environment"] | {"PGHOST": "127.0.0.1", "PGPORT": port}
        mlflow, server = (machine(name, environment=database) for name in ("mlflow", "server"))
        site, address = machine("site"), free_address()
        mounts = {
            "/config/study.yaml": PROJECT / "server/study.yaml",
            "/config/site.yaml": PROJECT / "client/site.yaml",
        }
        mounts["/state/invitation"] = site.folder / "invitation"

        def command(service):
            return [mounts.get(word, word) for word in service["command"]]

        # Of an option that is given twice, the last counts.
        page = mlflow.start(*command(kit["mlflow"]), "--host", "127.0.0.1", "--port", 0)
        invite_site("mayo", site.folder / "invitation", address=address, home=server.home)
        joining = site.start(*command(site_kit), "--data", scans, "--min-patients", 1)
        url = page.stdout.readline().strip().removesuffix("/study")
        small = (
            "--address",
            address,
            "--preset",
            "tiny",
            "--rounds",
            2,
            "--min-sites",
            1,
            "--exit-when-done",
        )
        server.finish(server.start(*command(kit["server"]), *small))
        site.finish(joining)

        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            assert wait_for(lambda: client.get("/health")).status_code == 200
            experiment = re.search(r"experiments/(\d+)", client.get("/study").text)[1]
            found = client.post("/ajax-api/2.0/mlflow/runs/search", json={"experiment_ids": [experiment]})
        page.send_signal(signal.SIGINT)
        mlflow.finish(page)
    runs = {run["info"]["run_name"]: run["data"] for run in found.json()["runs"]}
    assert {metric["key"]: metric["step"] for metric in runs["mayo"]["metrics"]}["corediff/psnr"] == 2
    assert not (server.home / "server/mlflow.db").exists()
    assert not any(PASSWORD.encode() in content for content in content_of(server.folder).values())
