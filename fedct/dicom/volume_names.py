"""What a volume's path tells, since its header names neither a patient nor a kind of scan."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fedct.dicom.volume_file import VOLUME_SUFFIXES

log = logging.getLogger(__name__)

_MASK_WORDS = frozenset(("mask", "masks", "label", "labels", "labelstr", "labelsts", "seg", "segmentation"))
_OTHER_MODALITIES = frozenset(("mr", "mri", "pet", "rtdose"))
# Words that say what a file is, not whose.
_ROLE_WORDS = _MASK_WORDS | frozenset(
    """ct cts cbct sct pct ldct ndct ld nd fd qd low normal full quarter half dose lowdose fulldose simulated
    denoised restored scan scans image images imagestr imagests img volume volumes vol nifti nii data
    input output source target reference train training val validation test""".split()  # noqa: SIM905
)


def is_mask(path: Path) -> bool:
    return bool(_MASK_WORDS.intersection(_words(_stem(path))) or path.parent.name.lower() in _MASK_WORDS)


def is_other_modality(path: Path) -> bool:
    return _stem(path).lower() in _OTHER_MODALITIES


def is_cone_beam(path: Path) -> bool:
    """By its own name, or by a folder that is named for nothing else."""
    return "cbct" in _words(_stem(path)) or path.parent.name.lower() == "cbct"


def mask_beside(path: Path) -> Path | None:
    """SynthRAD's layout: the volumes of one case share a folder with their mask."""
    masks = (path.with_name(f"mask{suffix}") for suffix in VOLUME_SUFFIXES)
    return next((mask for mask in masks if mask.is_file()), None) if not _case(path)[1] else None


def case_names(files: Iterable[str]) -> dict[str, str]:
    """Whose each volume is: its folder, or `folder/case` where one folder holds numbered cases."""
    cases = {file: _case(Path(file)) for file in files}
    folders = defaultdict(set)
    for folder, case in cases.values():
        folders[case].add(folder)
    # Either p1/phase1 and p2/phase1 are two patients, or dose1/case1 and dose2/case1 are one. In doubt, they are.
    doubtful = sorted(
        {folder for case, found in folders.items() if case and found - {min(found)} for folder in found}
    )
    if doubtful:
        log.warning(
            "The volumes in %s count as one patient, as their names recur. A manifest can say whose they are.",
            ", ".join(doubtful[:3]) + " and more" * (len(doubtful) > 3),
        )
    joined = dict.fromkeys(doubtful, min(doubtful, default=""))
    return {
        file: joined.get(folder) or (f"{folder}/{case}" if case else folder)
        for file, (folder, case) in cases.items()
    }


def sure_case(path: Path) -> str:
    """Equal only for volumes that are surely one patient's: in one folder, and named alike but for their role."""
    return f"{path.resolve().parent}/{_own_words(_stem(path))}"


def _case(path: Path) -> tuple[str, str]:
    """The nearest folder that is named for more than a role, and the file's name up to its first number."""
    folder = next(
        filter(None, ("_".join(_own_words(part.name)) for part in path.resolve().parents)), "volume"
    )
    words = _own_words(_stem(path))
    numbered = next((index for index, word in enumerate(words) if re.search(r"\d", word)), -1)
    case = "_".join(words[: numbered + 1])
    return folder, "" if case == folder else case


def _stem(path: Path) -> str:
    return path.name[: -max(len(suffix) for suffix in VOLUME_SUFFIXES if path.name.lower().endswith(suffix))]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _own_words(name: str) -> list[str]:
    return [word for word in _words(name) if word not in _ROLE_WORDS]
