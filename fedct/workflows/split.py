"""Split a site's patients, never their slices, into those who train and those who are held out."""

import hashlib
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from fedct.presence import is_present
from fedct.storage.records import read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    training: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    trained_series: tuple[str, ...] = ()  # their marks, which outlast a change of a patient's key


def split_patients(
    patients: Collection[str] | Mapping[str, Collection[str]],
    held_out_share: float,
    split_file: Path | None = None,
    chosen: Collection[str] = (),
    *,
    remember: bool = True,
    each_alone: bool = False,
    everyone: bool = False,
) -> Split:
    """Hold out a share of the patients: at least one, and never the only one. `chosen` ones replace the share.

    With a `split_file`, a patient who has ever trained is never held out, whoever joins or leaves later.
    Given with the marks of their series, that holds under another name too.
    With `each_alone`, the share is each patient's own chance, so that none can change another's side.
    With `everyone`, all who have never trained are held out this once, and nobody trains.
    """
    known = Split()
    if split_file and is_present(split_file):
        known = read_record(split_file, Split, FORMAT_VERSION, "patient split")
    wanted = min(len(patients) - 1, max(1, round(held_out_share * len(patients)))) if held_out_share else 0
    marks, before, seen = (
        patients if isinstance(patients, Mapping) else {},
        set(known.held_out),
        set(known.trained_series),
    )
    trained = {*known.training, *(patient for patient, own in marks.items() if seen.intersection(own))}
    untrained = sorted(
        set(patients) - trained,
        key=lambda patient: (patient not in before, _lot(patient)),
    )
    if everyone:
        return Split(held_out=tuple(untrained))
    if chosen:
        held_out = tuple(patient for patient in untrained if patient in chosen)
    elif each_alone:
        held_out = tuple(
            patient for patient in untrained if patient in before or _lot(patient) < held_out_share
        )
    else:
        held_out = tuple(untrained[:wanted])
    if too_late := set(chosen) & trained:
        log.warning(
            "%d patient(s) whom the manifest holds out have trained before, and are left out.", len(too_late)
        )
    training = tuple(sorted(set(patients) - set(held_out) - too_late))
    if split_file and remember:
        seen.update(mark for patient in training for mark in marks.get(patient, ()))
        record = Split(tuple(sorted({*trained, *training})), held_out, tuple(sorted(seen)))
        write_record(split_file, record, FORMAT_VERSION, replace=True)
    return Split(training, held_out)


def _lot(patient: str) -> float:
    return int.from_bytes(hashlib.sha256(patient.encode()).digest()) / 2**256
