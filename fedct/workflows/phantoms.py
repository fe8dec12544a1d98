"""Write generated patients as DICOM, for trying fedct without a scan."""

from pathlib import Path

from fedct.core.physics.phantoms import THICKNESS_MM, generate_phantom
from fedct.core.protocol import Protocol
from fedct.dicom.write_series import write_new
from fedct.storage.atomic_write import new_folder


def write_phantom_site(
    folder: Path,
    patients: int = 3,
    slices: int = 4,
    size_px: int = 64,
    seed: int = 0,
    kernel_cutoff: float = 0.4,
) -> None:
    """Write one routine-dose series per patient, each in a subfolder. Other seeds give other patients."""
    protocol = Protocol("fedct phantom", f"K{round(100 * kernel_cutoff)}", 120, THICKNESS_MM, 200)
    with new_folder(Path(folder)) as draft:
        for patient in range(patients):
            name = f"phantom-{seed}-{patient}"
            scan = generate_phantom(seed * 100_000 + patient, slices, size_px, kernel_cutoff).scan
            (draft / name).mkdir()
            write_new(scan, draft / name, patient_id=name, protocol=protocol, description="Generated phantom")
