"""Trained weights wait in a folder, so that a long experiment can be stopped and taken up again."""

import sys
import time

import safetensors.torch

from fedct.storage.atomic_write import write_file


def kept(path, method, train):
    """`method` with the weights at `path`. If there are none yet, `train` takes it and returns a trained one."""
    if not path.exists():
        began_s = time.process_time()
        state = {name: value.cpu().contiguous() for name, value in train(method).learned_state().items()}
        write_file(path, safetensors.torch.save(state))
        print(f"Trained {path.stem} in {time.process_time() - began_s:.0f} s of CPU time", file=sys.stderr)
    method.load_learned_state(safetensors.torch.load_file(path))
    return method
