"""What a volume's path tells, since its header names neither a patient nor a kind of scan."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from fedct.dicom.header import Identity
from fedct.dicom.patients import leading_clues
from fedct.dicom.volume_file import VOLUME_SUFFIXES
from fedct.presence import is_present

log = logging.getLogger(__name__)

_MASK_WORDS = frozenset(("mask", "masks", "label", "labels", "labelstr", "labelsts", "seg", "segmentation"))
_OTHER_MODALITIES = frozenset(("mr", "mri", "pet", "rtdose"))
# Words that say what a file is, not whose.
_ROLE_WORDS = _MASK_WORDS | frozenset(
    """ct cts cbct sct pct ldct ndct ld nd fd qd low normal full quarter half dose lowdose fulldose simulated noisy
    clean denoised restored scan scans image images imagestr imagests img volume volumes vol nifti nii data input
    output out source target reference ref train training val validation test planning native contrast arterial
    venous sharp soft brain pelvis hn th ab head neck chest thorax abdomen""".split()  # noqa: SIM905
)
_NUMBERED_ROLE = re.compile(
    r"\d+(mm|kvp?|mas?|pct|percent)|(dose|week|day|phase|fraction|fx|task|fold)\d+|[bd]\d\df?|(19|20)\d\d[01]\d[0-3]\d"
)


def is_mask(path: Path) -> bool:
    return bool(_MASK_WORDS.intersection(_words(_stem(path))) or _folder(path).name.lower() in _MASK_WORDS)


def is_other_modality(path: Path) -> bool:
    return _stem(path).lower() in _OTHER_MODALITIES


def is_cone_beam(path: Path) -> bool:
    """By its own name, or by a folder that is named for nothing else."""
    return "cbct" in _words(_stem(path)) or _folder(path).name.lower() == "cbct"


def mask_beside(path: Path) -> Path | None:
    """SynthRAD's layout: the volumes of one case share a folder with their mask."""
    masks = (path.with_name(f"mask{suffix}") for suffix in VOLUME_SUFFIXES)
    return None if _labels(_stem(path)) else next(filter(is_present, masks), None)


def volume_identities(files: Collection[str]) -> dict[str, Identity]:
    """Volumes are one patient's if anything in their paths that might name a patient is the same.

    The ID is that of all who are so joined, and the name that of the file's own case.
    """
    if not files:
        return {}
    root = Path(os.path.commonpath([_folder(Path(file)) for file in files]))
    labels = {file: _path_labels(Path(file), root) for file in files}
    patients, cases = leading_clues(labels), defaultdict(set)
    for file, patient in patients.items():
        cases[patient].add(labels[file][0])
    for names in (sorted(names) for names in cases.values() if len(names) > 1):
        log.warning(
            "The volumes of %s count as one patient, as their paths share a name. A manifest can say whose they are.",
            ", ".join(names[:3]) + " and more" * (len(names) > 3),
        )
    return {file: Identity(min(cases[patients[file]]), labels[file][0], "", "") for file in files}


def sure_case(path: Path) -> str:
    """Equal only for volumes that are surely one patient's: in one folder, and named alike but for their role."""
    return f"{path.resolve().parent}/{[word for word in _words(_stem(path)) if word not in _ROLE_WORDS]}"


def _path_labels(path: Path, root: Path) -> list[str]:
    """From the file's name up to `root`, which all volumes share; and above that only if there is none."""
    folder, own = _folder(path), _labels(_stem(path))
    names = list(reversed(folder.relative_to(root).parts))
    if folder == root and not any(map(_is_numbered, own)) and _is_numbered(root.name):
        names = [root.name]  # one patient's folder, as likely as not
    labels = own + [label for name in names for label in _labels(name)]
    return labels or next(filter(None, (_labels(one.name) for one in (root, *root.parents))), ["volume"])


def _labels(name: str) -> list[str]:
    """A name up to its first number, such as "case 001"; or else each of its words."""
    words = [word for word in _words(name) if word not in _ROLE_WORDS and not _NUMBERED_ROLE.fullmatch(word)]
    numbered = next((index for index, word in enumerate(words) if _is_numbered(word)), None)
    return words if numbered is None else [" ".join(words[: numbered + 1])]


def _is_numbered(word: str) -> bool:
    return any(map(str.isdigit, word))


def _folder(path: Path) -> Path:
    return Path(os.path.abspath(path)).parent  # noqa: PTH100 (links stay as the user sees them)


def _stem(path: Path) -> str:
    return path.name[: -max(len(suffix) for suffix in VOLUME_SUFFIXES if path.name.lower().endswith(suffix))]


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())
