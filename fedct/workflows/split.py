"""Split a site's patients, never their slices, into those who train and those who are held out."""

import hashlib
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedct.storage.records import read_record, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Split:
    training: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()


def split_patients(
    patients: Collection[str],
    held_out_share: float,
    split_file: Path | None = None,
    chosen: Collection[str] = (),
    *,
    remember: bool = True,
) -> Split:
    """Hold out a share of the patients: at least one, and never the only one. `chosen` ones replace the share.

    With a `split_file`, a patient who has ever trained is never held out, whoever joins or leaves later.
    """
    known = Split()
    if split_file and split_file.exists():
        known = read_record(split_file, Split, FORMAT_VERSION, "patient split")
    wanted = min(len(patients) - 1, max(1, round(held_out_share * len(patients)))) if held_out_share else 0
    before = set(known.held_out)
    untrained = sorted(
        set(patients) - set(known.training),
        key=lambda patient: (patient not in before, hashlib.sha256(patient.encode()).digest()),
    )
    held_out = tuple(
        [patient for patient in untrained if patient in chosen] if chosen else untrained[:wanted]
    )
    if too_late := set(chosen) & set(known.training):
        log.warning(
            "%d patient(s) whom the manifest holds out have trained before, and are left out.", len(too_late)
        )
    training = tuple(sorted(set(patients) - set(held_out) - too_late))
    if split_file and remember:
        ever_trained = tuple(sorted({*known.training, *training}))
        write_record(split_file, Split(ever_trained, held_out), FORMAT_VERSION, replace=True)
    return Split(training, held_out)
