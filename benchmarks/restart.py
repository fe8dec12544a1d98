"""Seconds from a killed site's restart until it trains again: python benchmarks/restart.py SCANS"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from round_overhead import TIMEOUT_S, Processes, free_port

from fedct.federation.roster import invite_site

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("scans")
parser.add_argument("--method", default="corediff")
parser.add_argument("--preset", default="compact")
parser.add_argument("--kills", type=int, default=3)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name)) as processes:
    fedct, address = (sys.executable, "-m", "fedct"), f"127.0.0.1:{free_port()}"
    invite_site("mayo", folder / "invite", address=address, home=folder)
    processes.start(*fedct, "server", "start", "--method", arguments.method, "--preset", arguments.preset)
    join = (
        *fedct,
        "client",
        "join",
        "--site",
        "mayo",
        "--invite",
        folder / "invite",
        "--data",
        arguments.scans,
    )

    def wait_for_training(site, rounds=1):
        """Until the site has begun this many more rounds."""
        line, give_up_s = f": training {arguments.method}.", time.monotonic() + TIMEOUT_S
        wanted = processes.log.read_text().count(line) + rounds
        while processes.log.read_text().count(line) < wanted:
            processes.require(site.poll() is None and time.monotonic() < give_up_s)
            time.sleep(0.05)

    wait_for_training(site := processes.start(*join), rounds=2)
    for _ in range(arguments.kills):
        site.kill()
        site.wait()
        started_s = time.monotonic()
        wait_for_training(site := processes.start(*join))
        print(f"{time.monotonic() - started_s:.1f} s", flush=True)
