"""A folder that cannot be read is never taken for an empty one."""

import pytest

from fedct.federation.server_folder import ServerFolder
from fedct.storage.calibration_file import site_calibrations
from fedct.storage.home import SiteFolder


@pytest.mark.parametrize(
    ("name", "look"),
    [
        ("studies", lambda path: ServerFolder(path).studies()),
        ("calibrations", lambda path: site_calibrations(SiteFolder(path))),
        ("models", lambda path: SiteFolder(path).models()),
    ],
)
def test_a_fault_of_the_disk_is_no_fresh_start(tmp_path, name, look):
    assert look(tmp_path) == []
    (tmp_path / name).symlink_to(name)  # a fault that root meets too
    with pytest.raises(OSError, match="symbolic links"):
        look(tmp_path)
