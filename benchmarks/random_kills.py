"""Kill the server and the sites at random through both methods, and compare the models with a calm study's.

python benchmarks/random_kills.py [--seed N]
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from round_overhead import TIMEOUT_S, Processes, free_port

from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.storage.model_file import stated_id
from fedct.workflows.phantoms import write_phantom_site

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
rng = random.Random(parser.parse_args().seed)


def study(kill_share):
    """After this share of the rounds, one process is killed at a random moment and started again."""
    with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name)) as processes:
        fedct, address = (sys.executable, "-m", "fedct"), f"127.0.0.1:{free_port()}"
        (config := folder / "study.yaml").write_text(
            "{preset: tiny, rounds: 14, min_sites: 2, strategy: nesterov}"
        )
        commands = {"server": (*fedct, "server", "start", "--config", config)}
        for seed, site in enumerate(("mayo", "ucsf")):
            write_phantom_site(scans := folder / f"{site}-scans", slices=2, seed=seed)
            invite_site(site, folder / site, address=address, home=folder)
            commands[site] = (
                *fedct,
                "client",
                "join",
                "--site",
                site,
                "--invite",
                folder / site,
                "--data",
                scans,
            )
        running, kills = {who: processes.start(*words) for who, words in commands.items()}, Counter()
        seen, give_up_s = 0, time.monotonic() + TIMEOUT_S
        while (status := server_status(home=folder))["state"] != "complete":
            processes.require(
                time.monotonic() < give_up_s and all(one.poll() is None for one in running.values())
            )
            time.sleep(rng.uniform(0, 0.5))
            if seen != (seen := status["round"]) and rng.random() < kill_share:
                running[who := rng.choice(list(commands))].kill()
                running[who].wait()
                running[who] = processes.start(*commands[who])
                kills[who] += 1
        processes.require(not any(running[site].wait(TIMEOUT_S) for site in ("mayo", "ucsf")))
        models = {method: stated_id(Path(path)) for method, path in status["models"].items()}
        print(f"{status['round']} rounds, kills {dict(kills)}: {models}", flush=True)
        return models


sys.exit("The models differ." if study(0) != study(0.5) else 0)
