import signal

from fedct.federation.roster import invite_site
from fedct.federation.server_status import server_status
from fedct.federation.study import Event
from fedct.tracking import open_store
from tests.federation.machines import ScriptedSite, free_address, wait_for


def test_a_study_outlives_kills_of_its_server_and_its_site(machine, scans, with_empty_store):
    """The scripted site is needed for each round, so the study stands still wherever the test wants it."""
    server, mayo, address = machine("server"), machine("mayo"), free_address()
    with_empty_store(server.home)
    invite_site("mayo", mayo.folder / "invite", address=address, home=server.home)
    plan = ("--preset", "tiny", "--method", "corediff", "--rounds", 4, "--min-sites", 2)
    serving = server.start("server", "start", *plan)
    join = ("client", "join", "--site", "mayo", "--invite", "invite", "--data", scans, "--min-patients", 1)
    joined = mayo.start(*join)
    pacer = ScriptedSite(invite_site("pacer", server.folder / "invite", home=server.home))

    def finish_round(number):
        assert pacer.answer()[0].work.round == number
        wait_for(lambda: server_status(home=server.home)["round"] == number)

    with pacer.online():
        finish_round(1)
        wait_for(lambda: "Round 2/4: trained" in mayo.log)
        serving.kill()
        serving.wait()
    serving = server.start("server", "start", "--exit-when-done")
    with pacer.online():
        finish_round(2)  # mayo has come back by itself
        joined.kill()
        joined.wait()
        connections = mayo.log.count("is connected")
        joined = mayo.start(*join)  # with its spent invitation
        wait_for(lambda: mayo.log.count("is connected") > connections or joined.poll())
        finish_round(3)
        joined.send_signal(signal.SIGINT)
        mayo.finish(joined, exit_code=1)
        joined = mayo.start("client", "join", "--site", "mayo")
        finish_round(4)
        pacer.answer()
    mayo.finish(joined)
    server.finish(serving)

    events = Event.read_journal(server.home / "server/studies/001/history.jsonl")
    rounds = [(event.step, event.sites) for event in events if event.kind == "round"]
    assert rounds == [(step, ("mayo", "pacer")) for step in range(4)]
    client, experiment = open_store(server.home / "server/mlflow.db")
    runs = client.search_runs([experiment])
    assert sorted(run.info.run_name for run in runs) == ["mayo", "pacer", "study 001"]
    (run,) = (run for run in runs if run.info.run_name == "mayo")
    steps = [metric.step for metric in client.get_metric_history(run.info.run_id, "corediff/psnr")]
    assert sorted(steps) == [0, 1, 2, 3, 4]
