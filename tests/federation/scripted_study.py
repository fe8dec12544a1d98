"""A real server in a thread of the test, for sites whose answers are known."""

import threading
from contextlib import ExitStack
from pathlib import Path

import torch

from fedct.federation.messages import Delivery
from fedct.federation.roster import invite_site
from fedct.federation.server import run_server
from fedct.federation.server_status import server_status
from fedct.federation.study import Event
from fedct.federation.weights import flatten
from fedct.storage.model_file import load_model
from tests.federation.machines import PATIENCE_S, ScriptedSite, free_address, wait_for


class ScriptedStudy(ExitStack):
    def __init__(self, home):
        super().__init__()
        self.home, self.address = home, free_address()

    def start(self, new=False, **settings):
        plain = {"methods": ["corediff"], "preset": "tiny", "strategy": "fedavg", "gather_s": 0}
        recipes = {"corediff": {"training": {"average_steps": 0}}}
        options = plain | {"recipes": recipes, "address": self.address} | settings
        arguments = {"options": options, "new": new, "exit_when_done": True, "home": self.home}
        self._server = threading.Thread(target=run_server, kwargs=arguments, daemon=True)
        self._server.start()

    def join(self, name, address=None):
        invitation = invite_site(name, self.home / name, address=address or self.address, home=self.home)
        site = self.enter_context(ScriptedSite(invitation).online())
        wait_for(lambda: self.status()["sites"][name]["state"] == "online")
        return site

    def status(self):
        return server_status(home=self.home)

    def end(self, *sites):
        """Let these sites take the final model. Returns its weights, and the rounds."""
        delivered = [site.answer() for site in sites]
        self._server.join(PATIENCE_S)
        status = self.status()
        final = flatten(load_model(Path(status["model"])).method.learned_state())
        for task, values in delivered:
            assert isinstance(task.work, Delivery) and torch.equal(values, final)
        events = Event.read_journal(Path(status["study"]) / "history.jsonl")
        return final, [event for event in events if event.kind == "round"]
