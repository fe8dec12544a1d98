"""What `simulate` and `denoise` share: which series come in, and where the derived ones go."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from fedct.core.volume import Hu
from fedct.dicom.read_series import Found, Series, find_series
from fedct.dicom.write_series import Derivation, write_derived
from fedct.errors import InputError
from fedct.progress import Progress
from fedct.storage.atomic_write import new_folder, require_unused, write_file

_VOLUME_SUFFIXES = {".nii", ".mha", ".mhd", ".nrrd"}


Images = Path | str | Series
"""A DICOM file, a folder tree of them, or one series that `find_series` found."""


def series_in(images: Images, progress: Progress) -> Found:
    return Found([images], []) if isinstance(images, Series) else find_series(Path(images), progress)


def check_output(output: Path) -> None:
    if _VOLUME_SUFFIXES & {suffix.lower() for suffix in output.suffixes}:
        raise InputError(f"{output} names a volume file, but this version writes DICOM only. Name a folder.")
    require_unused(output, folder=not _is_one_file(output))


def write_outputs(
    series: Sequence[Series], output: Path, derive: Callable[[Series], tuple[Iterable[Hu], Derivation]]
) -> list[Path]:
    """Write what `derive` makes of each series, all or nothing, and return the place of each.

    One series goes straight into the folder and several into numbered subfolders, whose names identify nobody.
    """
    if _is_one_file(output):
        if (count := sum(map(len, series))) > 1:
            raise InputError(f"{output} names one file, but the input has {count} slices. Name a folder.")
        slices_hu, derivation = derive(series[0])
        with TemporaryDirectory() as scratch:
            write_file(output, write_derived(series[0], slices_hu, Path(scratch), derivation)[0].read_bytes())
        return [output]

    names = [f"series-{number:03}" if len(series) > 1 else "" for number in range(1, len(series) + 1)]
    with new_folder(output) as draft:
        for one, name in zip(series, names, strict=True):
            (draft / name).mkdir(exist_ok=True)
            slices_hu, derivation = derive(one)
            write_derived(one, slices_hu, draft / name, derivation)
    return [output / name for name in names]


def _is_one_file(output: Path) -> bool:
    return output.suffix.lower() == ".dcm" and not output.is_dir()
