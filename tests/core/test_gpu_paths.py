"""What a GPU adds to inference and training. The logic runs on a CPU too, with stand-ins for a GPU's kernels."""

import gc
import logging
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fedct.config import build_method, load_recipe
from fedct.core import gradients, inference, replay
from fedct.core.gradients import Gradients
from fedct.core.hardware import CPU, choose_device, choose_devices
from fedct.core.inference import Blend, Restorer
from fedct.core.physics.phantoms import generate_phantom
from fedct.core.portions import TooLargeError
from fedct.core.shortcuts import Shortcut, compiled, fused
from fedct.core.slices import Augmentation, PatchSampler, TrainingSeries
from fedct.core.training import Trainer
from fedct.errors import FedctError, InputError

SCAN = generate_phantom(11, slices=8, size_px=64).scan
GPU = torch.device("cuda")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def logs(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fedct"), "propagate", True)
    caplog.set_level(logging.DEBUG, "fedct")


@pytest.fixture
def two_slices_a_batch(monkeypatch):
    monkeypatch.setattr(inference, "_BATCH_PIXELS", dict.fromkeys(("cpu", "cuda"), 2 * 64 * 64))


@pytest.fixture
def in_float32(monkeypatch):
    monkeypatch.setattr(gradients, "fastest_precision", lambda device, training: torch.float32)


def model(name="corediff", **settings):
    """Its last layer is not zero, so that every other one counts."""
    method, rng = build_method(name, load_recipe(name, "tiny").model | settings), torch.manual_seed(0)
    for value in method.parameters():
        value.data += 0.02 * torch.randn(value.shape, generator=rng)
    return method


def restored(restorer, blend=None):
    return np.stack(list(restorer.restore(SCAN.hu.__getitem__, SCAN.adjoins, blend)))


def sampler(context_slices=1, device=CPU, patch_px=16):
    noise_hu = 40 * torch.randn(SCAN.hu.shape, generator=torch.manual_seed(0))
    series = TrainingSeries(torch.from_numpy(SCAN.hu), noise_hu, SCAN.adjoins, 0.25, -1024.0, True)
    return PatchSampler([series], patch_px, context_slices, Augmentation(), device)


def gradient(method, device=CPU, repeats=1):
    own, rng = Gradients(method, method.stages()[0], device, steps=1), torch.Generator(device).manual_seed(0)
    batch = sampler(method.context_slices, device).draw(7, rng)
    for _ in range(repeats):
        result = own.of(0, batch, rng.manual_seed(1), 0, range(7))
    return torch.cat([value.flatten() for value in (result.loss, *result.values)])


def trained(method, device=GPU, patch_px=16, batch_size=4, at_once=None):
    """The losses and the change to the weights, over two rounds. In the first, the weights move in memory."""
    settings = replace(load_recipe(method.name, "tiny").training, steps=16, batch_size=batch_size)
    trainer, patches = (
        Trainer(method, method.stages()[0], settings, device, 0),
        sampler(method.context_slices, device, patch_px),
    )
    if at_once:
        trainer._gradients._portions._most[2 * method.context_slices + 1, patch_px, patch_px] = at_once
    start = torch.cat([value.detach().flatten() for value in method.parameters()])
    losses = []
    for loss in trainer.run(patches, range(8)):
        losses.append(loss)
        for value in method.parameters() if len(losses) == 5 else ():
            value.data = 0.99 * value.data
    losses += trainer.run(patches, range(8, 16), proximal_weight=0.1)
    return torch.stack(losses), torch.cat([value.detach().flatten() for value in method.parameters()]) - start


@contextmanager
def gpu_memory(size_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        size_bytes / torch.cuda.get_device_properties(GPU).total_memory
    )
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def with_memory_for(method, slices):
    """Returns the size of every batch that reaches the first convolution."""
    sizes = []

    def check(_, inputs):
        sizes.append(len(inputs[0]))
        if sizes[-1] > slices:
            raise torch.OutOfMemoryError("CUDA out of memory")

    next(one for one in method.modules() if isinstance(one, torch.nn.Conv2d)).register_forward_pre_hook(check)
    return sizes


def test_inference_halves_a_batch_that_does_not_fit_and_remembers_that():
    restorer = Restorer(model(), CPU, "float32")
    wanted_hu, sizes = restored(restorer), with_memory_for(restorer.method, 3)
    assert np.allclose(restored(restorer), wanted_hu, atol=0.01)
    assert np.allclose(restored(restorer), wanted_hu, atol=0.01)
    assert sizes[:2] == [8, 4] and set(sizes[2:]) == {2}


def test_a_precision_probe_that_runs_out_of_memory_is_repeated(monkeypatch):
    monkeypatch.setattr(inference, "fastest_precision", lambda device: torch.bfloat16)
    method = model(output_unit_hu=6000)

    def fail_once(*_):
        hook.remove()
        raise torch.OutOfMemoryError

    hook, restorer = method.network.register_forward_pre_hook(fail_once), Restorer(method)
    restored(restorer)
    assert restorer.precision == torch.float32


@pytest.mark.parametrize(
    ("work", "advice"), [(lambda method: restored(Restorer(method)), "--device cpu"), (gradient, "patch_px")]
)
def test_one_slice_that_does_not_fit_is_explained(work, advice):
    with_memory_for(method := model(), 0)
    with pytest.raises(TooLargeError, match=f"One image of .* pixels does not fit .*{advice}"):
        work(method)


@pytest.mark.parametrize(("name", "settings"), [("redcnn", {}), ("corediff", {"rollout_share": 1})])
def test_a_split_batch_gives_the_same_gradient(in_float32, name, settings):
    method = model(name, **settings)  # these losses do not depend on a random time step
    whole, sizes = gradient(method), with_memory_for(method, 2)
    assert (gradient(method) - whole).norm() < 1e-5 * whole.norm()
    assert sizes[:3] == [7, 4, 2] and sizes[-1] == 1


def test_training_goes_on_in_parts(in_float32):
    def losses(slices):
        method = model(rollout_share=1)
        sizes = with_memory_for(method, slices)
        settings = replace(load_recipe("corediff", "tiny").training, steps=5, batch_size=4)
        trainer = Trainer(method, method.stages()[0], settings, CPU, seed=0)
        return torch.stack(list(trainer.run(sampler(), range(5)))), sizes

    (whole, _), (split, sizes) = losses(4), losses(3)
    assert sizes[0] == 4 and set(sizes[1:]) == {2}
    assert torch.allclose(split[0], whole[0], rtol=1e-5) and split.isfinite().all() and len(split) == 5


def test_working_a_batch_ahead_changes_nothing(monkeypatch, two_slices_a_batch):
    restorer = Restorer(model(), CPU, "float32")
    blend = Blend(restorer.method.schedule(), (0.1, 0.3, 0.6))
    wanted_hu = restored(restorer, blend)
    monkeypatch.setitem(inference._WORKS_AHEAD, "cpu", True)
    assert np.array_equal(restored(restorer, blend), wanted_hu)
    restorer.method.network.output.bias.data.fill_(3e38)
    with pytest.raises(FedctError, match="not finite"):
        next(restorer.restore(SCAN.hu.__getitem__, SCAN.adjoins))


def scaled(network):
    return lambda *inputs: 1.2 * type(network).forward(network, *inputs)


def without_a_compiler(network):
    def forward(*_):
        raise RuntimeError("Cannot find a working triton installation.\nMore lines")

    return forward


def failing_later(network):
    calls = iter(range(2))  # the two sampling steps of its trial
    return lambda *inputs: (next(calls), type(network).forward(network, *inputs))[1]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (scaled, "its result differs"),
        (without_a_compiler, "working triton"),
        (failing_later, "StopIteration"),
    ],
)
def test_a_shortcut_that_is_wrong_or_fails_is_dropped(monkeypatch, caplog, two_slices_a_batch, build, reason):
    method, shortcuts = model(), [Shortcut("it", 0, build)]
    wanted_hu, wanted = restored(Restorer(method, CPU, "float32")), gradient(method, repeats=3)
    monkeypatch.setitem(inference._SHORTCUTS, "cpu", shortcuts)
    monkeypatch.setattr(gradients, "shortcuts_for", lambda device, steps: shortcuts)
    assert np.array_equal(restored(Restorer(method, CPU, "float32")), wanted_hu)
    assert torch.equal(gradient(method, repeats=3), wanted)
    assert len(dropped := [line for line in caplog.messages if "without it" in line]) == 2
    assert all(reason in line for line in dropped) and "forward" not in vars(method.network)


def test_each_size_of_batch_earns_and_proves_a_shortcut_anew(monkeypatch):
    """One that is right for two slices and wrong for one never shows in a result."""
    used = []

    def build(network):
        def forward(slices, *inputs):
            used.append(len(slices))
            return type(network).forward(network, slices, *inputs) + (len(slices) == 1)

        return forward

    method, slices_hu = model(), torch.from_numpy(SCAN.hu[:6]).view(2, 3, 64, 64)
    plain = Restorer(method, CPU, "float32")
    monkeypatch.setitem(inference._SHORTCUTS, "cpu", [Shortcut("it", 1, build)])
    restorer = Restorer(method, CPU, "float32")
    for count in (2, 2, 2, 1, 1, 1, 2):
        assert torch.equal(*(one.candidates(slices_hu[:count], (9,)) for one in (restorer, plain)))
    assert used == [2, 2, 1]


def test_fused_convolutions_get_what_cudnn_expects(monkeypatch, caplog, two_slices_a_batch):
    def like_cudnn(x, weight, bias, *geometry):
        assert x.dtype == weight.dtype == bias.dtype == torch.float16
        assert all(one.is_contiguous(memory_format=torch.channels_last) for one in (x, weight))
        calls.append(x.shape)
        return F.conv2d(x, weight, bias, *geometry).relu()

    method, calls = model(), []
    wanted_hu = restored(Restorer(method, CPU, "float16"))
    monkeypatch.setattr(torch, "cudnn_convolution_relu", like_cudnn)
    monkeypatch.setitem(inference._SHORTCUTS, "cpu", [fused(1)])
    assert np.allclose(restored(Restorer(method, CPU, "float16")), wanted_hu, atol=0.01)
    assert calls and "Using fused convolutions." in caplog.messages


@pytest.mark.parametrize("settings", [{}, {"input_zero_hu": -1024, "input_unit_hu": 4096}])
def test_the_network_compiles_as_one_graph(monkeypatch, caplog, two_slices_a_batch, settings):
    method = model(sampling_steps=1, **settings)
    wanted_hu = restored(Restorer(method, CPU, "bfloat16"))
    monkeypatch.setitem(inference._SHORTCUTS, "cpu", [compiled(1, backend="eager")])
    assert np.array_equal(restored(Restorer(method, CPU, "bfloat16")), wanted_hu)
    assert "Using torch.compile." in caplog.messages


class Recorded:
    """Like a graph, it computes on copies of its inputs."""

    def __init__(self, function, *_):
        self.function = function

    def __call__(self, inputs):
        self.calls.append(self)
        return self.function(*(one.clone() for one in inputs))


@pytest.mark.parametrize("at_once", [None, 3])
def test_recording_changes_no_step_of_training(monkeypatch, caplog, at_once):
    wanted = trained(model(), CPU, at_once=at_once)
    monkeypatch.setattr(replay, "_DEVICES", {"cpu"})
    monkeypatch.setattr(replay, "_Recording", Recorded)
    monkeypatch.setattr(Recorded, "calls", calls := [], raising=False)
    assert (
        all(map(torch.equal, trained(model(), CPU, at_once=at_once), wanted, strict=True))
        and "without" not in caplog.text
    )
    # The sampler's and Muon's last. A gradient's is made anew when the weights move, and for the second round.
    assert len(set(calls)) == 2 + 3 * (2 if at_once else 1)


@pytest.mark.parametrize(
    ("recording", "reason"),
    [(lambda *_: lambda inputs: [inputs[0] + 1], "differs"), (lambda *_: 1 / 0, "division")],
)
def test_a_recording_that_is_wrong_or_fails_is_dropped(monkeypatch, caplog, recording, reason):
    monkeypatch.setattr(replay, "_DEVICES", {"cpu"})
    monkeypatch.setattr(replay, "_Recording", recording)
    runner = replay.Replay()
    assert [runner.run(0, lambda x: [2 * x], [torch.tensor(n)])[0] for n in range(8)] == list(range(0, 16, 2))
    assert [reason in line for line in caplog.messages] == [True]


def test_only_long_training_on_a_gpu_is_compiled():
    assert [one.name for one in gradients.shortcuts_for(GPU, 50_000)] == ["torch.compile"]
    assert not gradients.shortcuts_for(GPU, 2000) and not gradients.shortcuts_for(CPU, 50_000)


def test_several_devices_are_distinct_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert choose_devices("all") == choose_devices("auto") == [CPU]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert choose_devices("auto") == [GPU] and [one.index for one in choose_devices("all")] == [0, 1, 2]
    assert [one.index for one in choose_devices("cuda:2, cuda:0")] == [2, 0]
    assert choose_device("cuda:2,cuda:0").index == 2
    for names in ("cuda:0,cuda:0", "cuda,cuda:0", "cpu,cuda:0", "cuda:0,", "all,cuda:0", "cuda:0,cuda:3"):
        with pytest.raises(InputError):
            choose_devices(names)


@needs_gpu
@pytest.mark.parametrize("shortcut", [fused(1), compiled(1)], ids=lambda one: one.name)
def test_a_gpu_takes_each_shortcut_within_one_hu(monkeypatch, caplog, two_slices_a_batch, shortcut):
    exact_hu = restored(Restorer(model(), CPU, "float32"))
    monkeypatch.setitem(inference._SHORTCUTS, "cuda", [shortcut])
    assert np.sqrt(np.mean((restored(Restorer(model(), GPU)) - exact_hu) ** 2)) < 1
    assert f"Using {shortcut.name}." in caplog.messages


@needs_gpu
def test_a_gpu_trains_compiled(monkeypatch, caplog):
    plain = gradient(model(), GPU)
    monkeypatch.setattr(gradients, "shortcuts_for", lambda device, steps: [compiled(0)])
    assert (gradient(model(), GPU, repeats=2) - plain).norm() < 0.05 * plain.norm()
    assert "Using torch.compile." in caplog.messages


@needs_gpu
def test_a_gpu_that_really_runs_out_of_memory_goes_on(caplog):
    restorer, slices_hu = Restorer(model(width=64), GPU, "float32"), torch.zeros(32, 3, 512, 512)
    wanted_hu = restorer.candidates(slices_hu[:1], (9,))
    with gpu_memory(2e9):
        assert (restorer.candidates(slices_hu, (9,)) - wanted_hu).abs().max() < 0.01
    assert "out of memory" in caplog.text


@needs_gpu
@pytest.mark.parametrize(("name", "at_once"), [("corediff", None), ("corediff", 3), ("redcnn", None)])
def test_a_gpu_replays_training_as_it_would_run_it(monkeypatch, in_float32, name, at_once):
    replays, launch = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(launch(graph)))
    losses, change = trained(model(name), at_once=at_once)
    monkeypatch.setattr(replay, "_DEVICES", set())
    plain_losses, plain_change = trained(model(name), at_once=at_once)
    assert len(replays) == (4 if at_once else 3) * (16 - replay.WARM_UP_CALLS)
    assert torch.allclose(losses, plain_losses, rtol=0.01)
    assert (change - plain_change).norm() < 0.05 * change.norm()


@needs_gpu
def test_a_gpu_that_really_runs_out_of_memory_trains_on(caplog):
    with gpu_memory(1e9):
        losses, change = trained(model(width=64), patch_px=256, batch_size=32)
    assert "out of memory" in caplog.text and losses.isfinite().all() and change.any()


@needs_gpu
def test_a_graph_outlives_one_that_was_recorded_before_it():
    first, second = replay.Replay(0), replay.Replay(0)
    long = torch.randn(16, 2**18, device=GPU)  # cuBLAS splits such a product, in its workspace
    for runner in (first, second):
        (wanted,) = runner.run(0, lambda one: [one @ one.T], [long])
    first.release()
    torch.cuda.empty_cache()
    assert torch.allclose(second.run(0, None, [long])[0], wanted, atol=1)


@needs_gpu
def test_a_graph_that_does_not_fit_is_left_out(caplog):
    rng, runner = torch.Generator(GPU), replay.Replay()

    def draw():
        value = torch.rand(4, generator=rng, device=GPU)
        if torch.cuda.is_current_stream_capturing():
            torch.empty(2**45, device=GPU)
        return [value]

    rng.manual_seed(0)
    wanted = [draw()[0].tolist() for _ in range(6)]
    rng.manual_seed(0)
    assert [runner.run(0, draw, rng=rng)[0].tolist() for _ in range(6)] == wanted
    assert caplog.text.count("without a CUDA graph") == 1
