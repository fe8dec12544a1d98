"""Picks the model and the calibration for each series, and applies them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fedct.core.hardware import choose_device, precision_name
from fedct.core.inference import Blend, Restorer
from fedct.core.methods.registry import DEFAULT_METHOD
from fedct.core.protocol import Protocol
from fedct.core.volume import Hu
from fedct.dicom.derivation import Derivation
from fedct.dicom.series import Series
from fedct.errors import InputError
from fedct.progress import Progress, silent, tracked
from fedct.storage.calibration_file import (
    Calibration,
    load_calibration,
    matching_calibration,
    site_calibrations,
)
from fedct.storage.model_file import Model
from fedct.workflows.holdings import choose_models, choose_site, ids_in_use, method_calibrations

log = logging.getLogger(__name__)

_Stored = tuple[Path, Calibration]


@dataclass(frozen=True)
class Applied:
    method: str
    model_id: str
    calibration: Path | None


@dataclass(frozen=True)
class Choice:
    model: Model
    restorer: Restorer
    blend: Blend
    entry: _Stored | None  # the calibration that gave the blend
    stored: list[_Stored]  # those that it was chosen from
    foreign: list[_Stored]  # those of the method's other models, such as the one that this replaced

    def __str__(self) -> str:
        state = "uncalibrated"
        if self.entry and (calibration := self.entry[1]).kept:
            weights = "/".join(f"{weight:.3f}" for weight in self.blend.weights)
            state = (
                f"calibrated for {calibration.objective} ({weights or 'aligned'}) at {calibration.created}"
            )
        return f"{self.model.method.name} model {self.model.id}, {len(self.blend.schedule)} steps, {state}"

    def announce(self, protocol: Protocol, patient: str = "") -> None:
        if self.entry is None:
            if any(one.protocol.matches(protocol) for _, one in self.stored):
                log.info("Using no calibration for %s: its alignments are to other patients.", protocol)
            elif any(one.protocol.matches(protocol) for _, one in self.foreign):
                log.warning(
                    "Using no calibration for %s: another model was calibrated for it, not this one.",
                    protocol,
                )
            else:
                log.info("Using no calibration for %s.", protocol)
            return
        path, calibration = self.entry
        if not calibration.suits(patient):
            log.warning(
                "Using calibration %s, which holds another patient's shading. The HU may be far off.", path
            )
        elif calibration.protocol.matches(protocol):
            log.info("Using calibration %s for %s.", path, protocol)
        else:
            log.warning(
                "Using calibration %s across protocols: made for %s, applied to %s.",
                path,
                calibration.protocol,
                protocol,
            )


class Denoiser:
    """Each series gets the calibration made for its protocol, if there is one and `calibrated` is true.

    A `calibration` file applies to all of them.
    """

    def __init__(
        self,
        *,
        site: str | None = None,
        method: str | None = None,
        model: Path | str | None = None,
        calibration: Path | str | None = None,
        calibrated: bool = True,
        steps: int | None = None,
        precision: str = "auto",
        device: str = "auto",
        progress: Progress = silent,
    ) -> None:
        if calibration is not None and not calibrated:
            raise InputError("--calibration and --uncalibrated contradict each other. Give one of them.")
        self._forced = (
            None if calibration is None else (Path(calibration), load_calibration(Path(calibration)))
        )
        self._site, self._model, self._device = choose_site(site, model), model, choose_device(device)
        self._method = method or (self._forced[1].method if self._forced and model is None else None)
        self._calibrated, self._steps, self._precision, self._progress = (
            calibrated,
            steps,
            precision,
            progress,
        )
        self._loaded: dict[str | None, tuple[Model, Restorer]] = {}
        self.applied: dict[Series, Applied] = {}

    @property
    def precision(self) -> str:
        """Of the first model that was used."""
        return precision_name(next(iter(self._loaded.values()))[1].precision)

    def load(self, series: Series | None = None) -> tuple[Model, Restorer]:
        """The model for a series. Without one, any that the settings allow, which shows that they are sound."""
        loaded = len(self._loaded)
        model, restorer = self._load(series.protocol if series else None)
        if series and len(self._loaded) > loaded:
            log.info("Denoising with %s, model %s.", model.method.name, model.id)
        return model, restorer

    def choose(self, protocol: Protocol | None, patient: str = "") -> Choice:
        """What a patient's scan of this protocol gets. Without a protocol, only a named calibration applies."""
        model, restorer = self._load(protocol)
        schedule = model.method.schedule(self._steps)
        known = method_calibrations(model, self._site) if self._calibrated and not self._forced else []
        stored = [entry for entry in known if entry[1].model_id == model.id]
        foreign = [entry for entry in known if entry[1].model_id != model.id]
        stored = [entry for entry in stored if self._steps is None or entry[1].blend.schedule == schedule]
        entry = self._forced or (matching_calibration(stored, protocol, patient) if protocol else None)
        return Choice(model, restorer, entry[1].blend if entry else Blend(schedule), entry, stored, foreign)

    def derive(self, series: Series) -> tuple[Iterable[Hu], Derivation]:
        model, restorer = self.load(series)
        name, choice = model.method.name, self.choose(series.protocol, series.sure_patient)
        choice.announce(series.protocol, series.sure_patient)
        self.applied[series] = Applied(name, model.id, choice.entry[0] if choice.entry else None)
        if series.protocol.cone_beam and model.method.degradation != "cone_beam":
            log.warning("%s is a cone-beam scan, for which --method diffuce is made.", series.place)
        if model.method.degradation == "cone_beam" and not series.protocol.cone_beam:
            log.warning(
                "Nothing marks %s as a cone-beam scan. On a CT, this model can shift the HU.", series.place
            )
        slices_hu = restorer.restore(series.read, series.adjoins, choice.blend)
        derivation = Derivation(name, f"Denoised by fedct: {choice}")
        return tracked(slices_hu, "Denoising", len(series), self._progress), derivation

    def _load(self, protocol: Protocol | None) -> tuple[Model, Restorer]:
        method = self._method
        if method is None and self._model is None and protocol:
            method = self._calibrated_method(protocol)
        if method not in self._loaded:
            model = choose_models(self._site, self._model, method)[0]
            model.method.schedule(self._steps)
            if self._forced:
                _require_fit(self._forced, model, self._steps)
            self._loaded[method] = model, Restorer(model.method, self._device, self._precision)
        return self._loaded[method]

    def _calibrated_method(self, protocol: Protocol) -> str:
        """The method that was last calibrated for this protocol. Where several or none were, the default."""
        held = ids_in_use(self._site)
        matches = [
            entry
            for _, entry in site_calibrations(self._site)
            if self._calibrated and entry.model_id in held and entry.protocol.matches(protocol)
        ]
        names = {entry.method for entry in matches if entry.created == matches[0].created}
        return names.pop() if len(names) == 1 else DEFAULT_METHOD


def _require_fit(forced: _Stored, model: Model, steps: int | None) -> None:
    path, calibration = forced
    if calibration.model_id != model.id:
        raise InputError(
            f"{path} was fitted for model {calibration.model_id}, but this is model {model.id}. "
            "Calibrate this model, or name the other with --model."
        )
    if steps not in (None, fitted := len(calibration.blend.schedule)):
        raise InputError(f"{path} was fitted on {fitted} steps, not {steps}. Leave --steps out.")
