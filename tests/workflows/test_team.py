"""Training on several devices. Without GPUs, two CPU processes and gloo run the same code."""

import logging
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fedct.config import build_method, load_recipe
from fedct.core.hardware import CPU, choose_devices
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.training import Trainer
from fedct.errors import FedctError
from fedct.storage.model_file import load_model
from fedct.workflows import team
from fedct.workflows.team import current_team, training_on
from fedct.workflows.train import train


def two_rounds(name, batch_size, device=CPU, at_once=None, **settings):
    """The change to the weights. Between the rounds they are replaced, as a coordinator does."""
    recipe, noise_hu = load_recipe(name, "tiny"), 40 * torch.randn(2, 32, 32, generator=torch.manual_seed(0))
    method = build_method(name, recipe.model | settings)
    series = TrainingSeries(torch.zeros(2, 32, 32), noise_hu, (False, True), 0.25, -1024.0, True)
    sampler = PatchSampler([series], 24, method.context_slices, Augmentation(), device)
    training = replace(recipe.training, steps=6, batch_size=batch_size)
    trainer = Trainer(method, method.stages()[0], training, device, 3, current_team())
    if at_once:
        trainer._gradients._portions._most[2 * method.context_slices + 1, 24, 24] = at_once
    start = torch.cat([value.detach().flatten() for value in method.parameters()])
    losses = list(trainer.run(sampler, range(3)))
    method.load_learned_state({key: 0.99 * value for key, value in method.learned_state().items()})
    losses += trainer.run(sampler, range(3, 6), proximal_weight=0.1)
    return torch.cat([value.detach().flatten() for value in method.parameters()]) - start, torch.stack(losses)


def listening_addresses(pid):
    """Of this process's TCP sockets, as Linux lists them."""
    own = {str(path.readlink()) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    tables = [path for name in ("tcp", "tcp6") if (path := Path(f"/proc/{pid}/net/{name}")).exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_two_processes_train_as_one_does_and_a_lost_helper_is_an_error():
    cases = [
        ("corediff", 5, {"at_once": 3}, {}),  # one process that takes the same parts, one after another
        ("corediff", 1, {}, {}),  # the helper has no rows
        (
            "corediff",
            4,
            {"at_once": 2},
            {"time_steps": 1, "sampling_steps": 1},
        ),  # some weights get no gradient
    ]
    alone = [two_rounds(name, size, **parts, **settings) for name, size, parts, settings in cases]
    whole_losses = two_rounds("redcnn", 5)[1]
    with training_on([CPU, CPU]):
        for (name, size, _, settings), wanted in zip(cases, alone, strict=True):
            change, losses = two_rounds(name, size, **settings)
            assert torch.equal(change, wanted[0]) and torch.equal(losses, wanted[1])
        assert torch.allclose(two_rounds("redcnn", 5)[1], whole_losses, rtol=0.02)

        (helper,) = current_team()._processes
        store = current_team()._member.store
        assert store.parent.stat().st_mode & 0o077 == 0
        if sys.platform == "linux":
            loopback = int.from_bytes(socket.inet_aton("127.0.0.1"), sys.byteorder)
            assert listening_addresses(helper.pid) == {f"{loopback:08X}"}
        helper.stdin.close()  # all that a helper sees of a leader that is killed
        assert helper.wait(60) == 0
        with pytest.raises(FedctError, match=r"broke off.*name one device"):
            two_rounds("redcnn", 2)
    assert current_team() is None and not torch.distributed.is_initialized() and not store.parent.exists()


def test_the_command_starts_its_helpers_and_ends_them(phantom_site, tmp_path, monkeypatch):
    started, start = [], team.subprocess.Popen

    def recorded(command, **options):
        process = start(command, **options)
        started.extend([process] * ("fedct.workflows.team_helper" in command))
        return process

    monkeypatch.setattr(team.subprocess, "Popen", recorded)
    config = {"data": {"max_slices": 3, "held_out_share": 0}}
    result = train(phantom_site, tmp_path / "model", preset="tiny", steps=5, config=config, device="cpu,cpu")
    assert load_model(result.model).method.network.output.weight.any()
    assert len(started) == 1 and started[0].returncode is not None


def test_private_training_stays_on_one_device(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedct"), "propagate", True)
    with caplog.at_level(logging.INFO, "fedct"), training_on([CPU, CPU], private=True):
        assert current_team() is None
    assert "Private training stays on one device" in caplog.text


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_train_as_one_does():
    devices = choose_devices("cuda:0,cuda:1")
    alone = two_rounds("corediff", 6, devices[0], at_once=3)
    with training_on(devices):
        change, losses = two_rounds("corediff", 6, devices[0])
    assert torch.allclose(losses, alone[1], rtol=0.02) and (change - alone[0]).norm() < 0.2 * change.norm()
