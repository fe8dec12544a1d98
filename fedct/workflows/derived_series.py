"""What `simulate` and `denoise` share: which series come in, and where the derived ones go."""

import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedct.core.volume import Hu
from fedct.dicom.derivation import Derivation
from fedct.dicom.read_series import Found, find_series
from fedct.dicom.series import Series, UnusableImage
from fedct.dicom.stacks import Skipped
from fedct.dicom.volume_file import META_SUFFIXES, VOLUME_SUFFIXES, is_utf8, is_volume
from fedct.dicom.write_series import write_derived
from fedct.dicom.write_volume import write_volume
from fedct.errors import InputError
from fedct.progress import Progress
from fedct.storage.atomic_write import new_folder, require_unused
from fedct.storage.new_files import new_files

log = logging.getLogger(__name__)

_OTHER_FORMATS = (".nrrd", ".nhdr", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".npy", ".zip")

Images = Path | str | Series
"""A DICOM file, a folder tree of them, a volume, or one series that `find_series` found."""
Derive = Callable[[Series], tuple[Iterable[Hu], Derivation]]


@dataclass(frozen=True)
class Written:
    places: dict[Series, Path]
    skipped: Skipped


def series_in(images: Images, progress: Progress) -> Found:
    return Found([images]) if isinstance(images, Series) else find_series(Path(images), progress)


def check_output(output: Path) -> None:
    name = output.name.lower()
    if name.endswith(_OTHER_FORMATS) or (is_volume(name) and not output.name.endswith(VOLUME_SUFFIXES)):
        raise InputError(
            f"Cannot write {output}. Name a folder, or end in {', '.join(VOLUME_SUFFIXES)} or .dcm."
        )
    require_unused(output, folder=not _is_one_file(output))
    if name.endswith(META_SUFFIXES) and not is_utf8(str(output.absolute())):
        raise InputError(f"The path of a MetaImage must be valid UTF-8, and {output} is not. Name another.")
    if name.endswith(".mhd"):
        if "%" in str(output.absolute()):  # ITK would take it for a pattern of file names
            raise InputError(
                f"The path of an .mhd file cannot hold '%', as {output} does. End it in .mha instead."
            )
        require_unused(output.with_suffix(".raw"))


def write_outputs(series: Sequence[Series], output: Path, derive: Derive) -> Written:
    """Write what `derive` makes of each series. Nothing appears before the last is whole.

    One series goes straight into the folder and several into numbered subfolders, whose names identify nobody.
    Of several, one whose pixels turn out to be unusable is skipped.
    """
    if _is_one_file(output):
        _write_file(series, output, derive)
        return Written({series[0]: output}, [])
    written, errors = Written({}, []), []
    with new_folder(output) as draft:
        for one in series:
            name = f"series-{len(written.places) + 1:03}" if len(series) > 1 else ""
            (draft / name).mkdir(exist_ok=True)
            try:
                slices_hu, derivation = derive(one)
                write_derived(one, slices_hu, draft / name, derivation)
                written.places[one] = output / name
            except UnusableImage as error:
                errors.append(error)
                if len(errors) == len(series):
                    raise
                shutil.rmtree(draft / name)
                log.warning("Skipped the series in %s. %s", one.place, error)
                written.skipped.append((error.path, f"{error.reason}; its whole series was skipped"))
    return written


def _write_file(series: Sequence[Series], output: Path, derive: Derive) -> None:
    count, unit = (len(series), "series") if is_volume(output.name) else (sum(map(len, series)), "slices")
    if count > 1:
        raise InputError(f"{output} names one file, but the input has {count} {unit}. Name a folder.")
    with new_files(output.parent) as draft:
        slices_hu, derivation = derive(series[0])
        if is_volume(output.name):
            write_volume(series[0], slices_hu, draft / output.name, derivation)
        else:
            write_derived(series[0], slices_hu, draft, derivation)[0].rename(draft / output.name)


def _is_one_file(output: Path) -> bool:
    return (output.suffix.lower() == ".dcm" or is_volume(output.name)) and not output.is_dir()
