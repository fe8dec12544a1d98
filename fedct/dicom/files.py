"""Lists the files of an export."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedct.dicom.elements import Unusable
from fedct.dicom.frames import read_dataset
from fedct.dicom.stacks import Skipped


def list_files(root: Path, skipped: Skipped, nested: bool = True) -> list[str]:
    """Follows links, but enters no folder twice."""
    files, folders, entered = [], [str(root)], set()
    while folders:
        folder = Path(name := folders.pop())  # the name keeps the root as it was spelled
        try:
            if (identity := ((status := folder.stat()).st_dev, status.st_ino or folder.resolve())) in entered:
                skipped.append((folder, "a second way into a folder that is read already"))
                continue
            entered.add(identity)
            entries = sorted(os.scandir(name), key=lambda entry: entry.name)
        except OSError as error:
            skipped.append((folder, f"cannot be read ({error.strerror})"))
            continue
        if not entries and folder != root:
            skipped.append((folder, "an empty folder"))
        for entry in entries:
            # Asking the entry costs no system call, but raises on a loop of links.
            kind = folder / entry.name if entry.is_symlink() else entry
            if entry.name.startswith("."):
                draft = entry.name.endswith(".partial")
                skipped.append((folder / entry.name, "an unfinished output of fedct" if draft else "hidden"))
            elif kind.is_file():
                files.append(entry.path)
            elif not kind.is_dir():
                skipped.append((folder / entry.name, "not a regular file"))
            elif nested:
                folders.append(entry.path)
    return sorted(files)


def is_directory_file(path: Path) -> bool:
    return path.name.upper().rstrip(".;1") == "DICOMDIR" and path.is_file()


def listed_files(dicomdir: Path, skipped: Skipped) -> list[str]:
    """Those that a DICOMDIR names. Discs change the case of names, and add a version to them."""

    def key(parts: Iterable[str]) -> str:
        return "/".join(part.upper().removesuffix(";1").rstrip(".") for part in parts)

    try:
        records = read_dataset(str(dicomdir)).DirectoryRecordSequence
        names = [record.ReferencedFileID for record in records if record.get("ReferencedFileID")]
    except Exception:  # pydicom has no one class for a malformed file
        raise Unusable("a damaged DICOMDIR; name its folder instead") from None
    present = {
        key(Path(file).relative_to(dicomdir.parent).parts): file for file in list_files(dicomdir.parent, [])
    }
    listed = {key([name] if isinstance(name, str) else name) for name in names}
    skipped += [(dicomdir.parent / name, "in the DICOMDIR, but missing") for name in listed - present.keys()]
    return sorted(present[name] for name in listed & present.keys())
