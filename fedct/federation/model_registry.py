"""A study's final models in MLflow's registry: one version each, with its file and its card."""

import logging
from collections.abc import Container
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from fedct.errors import FedctError
from fedct.federation.evidence import study_evidence
from fedct.federation.run_files import store_files
from fedct.federation.server_folder import StudyFolder
from fedct.federation.study import Study
from fedct.tracking import EXPERIMENT
from fedct.workflows.model_card import ModelFacts, model_card

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)

CARD_FILE = "README.md"
_DESCRIPTION_CHARACTERS = 5000  # MLflow's column


class ModelRegistry:
    """MLflow itself tells what is registered, so no kill can make that happen twice."""

    def __init__(self, folder: StudyFolder, study: Study, finished: Container[str], artifacts: Path) -> None:
        """`finished` gains each method as its model is saved. `artifacts` is for a store that is a database."""
        self._folder, self._study, self._finished, self._artifacts = folder, study, finished, artifacts
        self._cards: dict[str, str] = {}  # as MLflow has them
        self._failing: set[str] = set()

    def update(self, client: MlflowClient, run_id: str) -> None:
        """Register what has finished, and renew the cards that have gained scores. A failure only warns."""
        for method in filter(self._finished.__contains__, self._study.plan.methods):
            try:
                facts = ModelFacts.read(self._folder.model(method))
                card = model_card(facts, study_evidence(self._folder, method))
                if card != self._cards.get(method):
                    self._register(client, run_id, facts, card)
                    self._cards[method] = card
                self._failing.discard(method)
            except Exception as error:
                if method not in self._failing:
                    log.warning(
                        "MLflow is not taking the final %s (%s). The study goes on, and keeps trying, also at its "
                        "next start.",
                        method,
                        # A library's text may hold the URI's password.
                        error if isinstance(error, FedctError) else type(error).__name__,
                    )
                self._failing.add(method)

    def _register(self, client: MlflowClient, run_id: str, facts: ModelFacts, card: str) -> None:
        """The files come first, so that a version never lacks them."""
        name, tags = f"{EXPERIMENT}-{facts.method}", {"fedct.study": self._study.id, "fedct.model": facts.id}
        versions = client.search_model_versions(f"name = '{name}' AND run_id = '{run_id}'")
        version = next((one for one in versions if tags.items() <= one.tags.items()), None)
        paths = [] if version else [self._folder.model(facts.method)]
        with TemporaryDirectory() as drafts:
            (card_path := Path(drafts, CARD_FILE)).write_bytes(card.encode())
            source = store_files(client, self._artifacts, run_id, facts.method, [*paths, card_path])
        if version:
            client.update_model_version(name, version.version, _description(card))
            return
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name, description=f"Each study's final {facts.method}.")
        version = client.create_model_version(name, source, run_id, tags, description=_description(card))
        log.info("The final %s is version %s of %s in MLflow.", facts.method, version.version, name)


def _description(card: str) -> str:
    card = card.replace(" |", "&emsp;|")  # MLflow pads no cell
    if len(card) <= _DESCRIPTION_CHARACTERS:
        return card
    ending = f"\n\nThe rest is in this version's {CARD_FILE}."
    return card[: _DESCRIPTION_CHARACTERS - len(ending)].rpartition("\n")[0] + ending
