"""A study between machines that share no loopback: network namespaces, joined by virtual cables."""

import os
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status

SERVER, PROXY = "10.213.1.1:8470", "10.213.3.1:3128"
# Each cable is a subnet of its own. Nothing routes between them, so the walled site cannot reach the server.
CABLES = [("server", "direct"), ("server", "proxy"), ("proxy", "walled")]


@pytest.fixture
def inside():
    """The words that run a command inside each namespace."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, for network namespaces")
    prefix = f"fedct-{secrets.token_hex(3)}-"

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    with ExitStack() as stack:
        for name in {name for cable in CABLES for name in cable}:
            if subprocess.run(["ip", "netns", "add", prefix + name]).returncode:
                pytest.skip("needs the right to make network namespaces")
            stack.callback(ip, f"netns delete {prefix}{name}")
        for number, (one, other) in enumerate(CABLES, 1):
            ip(
                f"-n {prefix}{one} link add cable{number} type veth peer name cable{number} netns {prefix}{other}"
            )
            for end, name in enumerate((one, other), 1):
                ip(f"-n {prefix}{name} address add 10.213.{number}.{end}/24 dev cable{number}")
                ip(f"-n {prefix}{name} link set cable{number} up")
        yield lambda name: ("ip", "netns", "exec", prefix + name)


def test_a_study_crosses_networks_directly_and_through_a_proxy(
    inside, machine, scans, with_empty_store, request
):
    server = machine("server", wrapper=inside("server"), hosts=["0.0.0.0"])
    direct = machine("direct", wrapper=inside("direct"), hosts=["10.213.1.1"])
    walled = machine(
        "walled",
        wrapper=inside("walled"),
        hosts=["10.213.3.1"],
        environment={"HTTPS_PROXY": f"http://{PROXY}"},
    )
    relay = Path(__file__).with_name("relay.py")
    proxy = subprocess.Popen([*inside("proxy"), sys.executable, relay, PROXY, "10.213.2.1:8470"])
    request.addfinalizer(lambda: (proxy.kill(), proxy.wait()))
    with_empty_store(server.home)
    invite_site("direct", direct.folder / "invite", address=SERVER, home=server.home)
    invite_site("walled", walled.folder / "invite", address="coordinator.test:8470", home=server.home)

    plan = ("--preset", "tiny", "--method", "corediff", "--rounds", 2, "--min-sites", 2, "--exit-when-done")
    processes = {server: server.start("server", "start", *plan)}
    for site in (direct, walled):
        words = ("--site", site.folder.name, "--invite", "invite", "--data", scans)
        processes[site] = site.start("client", "join", *words)
    for one, process in processes.items():
        one.finish(process)

    status = server_status(home=server.home)
    assert [(site["rounds"], site["final"]) for site in status["sites"].values()] == [(2, ["corediff"])] * 2
    for one, calls in ((server, set()), (direct, {SERVER}), (walled, {PROXY})):
        assert one.addresses("connect") | one.addresses("getaddrinfo") == calls
