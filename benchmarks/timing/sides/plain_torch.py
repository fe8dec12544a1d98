"""torch as it comes, for the baselines."""

from unittest.mock import patch

from fedct.core.hardware import choose_device
from fedct.core.methods.corediff.arithmetic import Plain


def plain_torch(allocator):
    """A context in which CoreDiff keeps torch's default memory layout.

    With `allocator`, the process gets fedct's setting of glibc, which any program could copy.
    """
    if allocator:
        choose_device("cpu")
    return patch.object(Plain, "start", lambda _, image: image)
