"""The paths of the coordinator's state."""

from dataclasses import dataclass
from pathlib import Path

from fedct.presence import is_present, present_in
from fedct.storage.home import home_folder


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def definition(self) -> Path:
        return self.path / "study.json"

    @property
    def history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    def model(self, method: str) -> Path:
        return self.path / f"{method}.safetensors"

    def own_model(self, method: str, site: str) -> Path:
        """What a site trained alone, and has offered to the others."""
        return self.path / "own-models" / method / f"{site}.safetensors"

    def base_model(self, method: str) -> Path:
        """From generated patients, where private sites needed one."""
        return self.path / "initial" / f"{method}-base.safetensors"

    def initial_model(self, method: str) -> Path:
        """The study's own copy of the model that it starts from."""
        return self.path / "initial" / f"{method}.safetensors"


@dataclass(frozen=True)
class ServerFolder:
    path: Path

    @classmethod
    def under(cls, home: Path | None = None) -> ServerFolder:
        return cls((home or home_folder()).absolute() / "server")

    @property
    def roster(self) -> Path:
        return self.path / "roster.json"

    @property
    def activity(self) -> Path:
        """What a running server is doing now."""
        return self.path / "activity.json"

    @property
    def spool(self) -> Path:
        """Replies on their way into a round. Each start empties it."""
        return self.path / "spool"

    @property
    def tracking_store(self) -> Path:
        return self.path / "mlflow.db"

    @property
    def artifacts(self) -> Path:
        """The files of MLflow's runs, unless a tracking server keeps them."""
        return self.path / "artifacts"

    def studies(self) -> list[StudyFolder]:
        """Studies are numbered, and only the last one runs."""
        numbered = [folder for folder in present_in(self.path / "studies") if folder.name.isdecimal()]
        numbered.sort(key=lambda folder: int(folder.name))
        return [StudyFolder(folder) for folder in numbered if is_present(folder / "study.json")]

    def delete_own_models(self, site: str) -> None:
        """In every study."""
        for study in self.studies():
            for method in present_in(study.path / "own-models"):
                study.own_model(method.name, site).unlink(missing_ok=True)

    def current_study(self) -> StudyFolder | None:
        return next(reversed(self.studies()), None)

    def next_study(self) -> StudyFolder:
        current = self.current_study()
        return StudyFolder(self.path / "studies" / f"{int(current.path.name) + 1 if current else 1:03d}")
