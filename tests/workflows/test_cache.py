import os
import shutil
import stat

import numpy as np
import pydicom
import pytest
import torch

from fedct.config import load_recipe
from fedct.core.hardware import CPU
from fedct.core.slices import TrainingSeries
from fedct.core.working_set import WorkingSet
from fedct.dicom import index
from fedct.workflows import prepare_series
from fedct.workflows.check_data import check_data
from fedct.workflows.simulate import simulate
from fedct.workflows.site_data import DataSettings, load_site_data
from tests.dicom.ct_files import write_stack

ALL_TRAIN = DataSettings(held_out_share=0)


@pytest.fixture
def site(phantom_site, tmp_path):
    return shutil.copytree(phantom_site, tmp_path / "site")


@pytest.fixture
def calls(monkeypatch):
    """The files whose headers are read, and the series whose noise is simulated."""
    seen = []
    for module, name in ((index, "read_headers"), (prepare_series, "scanner_of")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda first, *rest, real=real: seen.append(first) or real(first, *rest)
        )
    return seen


def pixels(data):
    return torch.cat(
        [torch.stack([(one := series.load()).reference_hu, one.noise_hu]) for series in data.training_series]
    )


@pytest.mark.parametrize("relative", [False, True])
def test_a_second_run_reads_and_simulates_nothing(site, calls, home, monkeypatch, relative):
    simulate(site / "phantom-7-0", site / "low", 0.25)
    (site / "notes.txt").write_text("hello")
    first, checked = pixels(load_site_data(site, ALL_TRAIN)), check_data(site)
    calls.clear()
    monkeypatch.chdir(site)
    assert torch.equal(pixels(load_site_data(type(site)(".") if relative else site, ALL_TRAIN)), first)
    assert check_data(site) == checked and not calls
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home / "cache").rglob("*"))


def test_a_changed_file_is_noticed_even_with_its_size_and_time_kept(site, calls):
    before = pixels(load_site_data(site, ALL_TRAIN))
    status = (path := site / "phantom-7-1" / "00002.dcm").stat()
    dataset = pydicom.dcmread(path)
    dataset.PixelData = (dataset.pixel_array + 8).tobytes()
    dataset.save_as(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    calls.clear()
    change_hu = (pixels(load_site_data(site, ALL_TRAIN)) - before)[::2].float().nanmean((2, 3))
    assert sorted(change_hu.round().flatten().tolist()) == [0] * 23 + [8]
    assert len(calls) == 2


def test_nothing_stays_of_a_patient_who_is_removed(site, home):
    load_site_data(site, ALL_TRAIN)
    shutil.rmtree(site / "phantom-7-1")
    check_data(site)
    assert len(list((home / "cache").rglob("*.pixels"))) == 3
    assert not any(b"phantom-7-1" in path.read_bytes() for path in (home / "cache").glob("*/*"))


def test_a_cache_that_is_cut_or_deleted_under_a_run_is_made_again(site, home):
    data = load_site_data(site, ALL_TRAIN)
    before = pixels(data)
    for path in (home / "cache").glob("*/*"):
        os.truncate(path, path.stat().st_size // 2)
    assert torch.equal(pixels(load_site_data(site, ALL_TRAIN)), before)
    shutil.rmtree(home / "cache")
    assert torch.equal(pixels(data), before)


def test_a_series_longer_than_a_part_is_cached_whole_and_in_order(tmp_path):
    write_stack(tmp_path / "a", [*range(40), *range(50, 80)])
    (series,) = load_site_data(tmp_path / "a", ALL_TRAIN).training_series
    part = series.load(30, 12)
    assert part.reference_hu[:, 0, 0].tolist() == [*range(30, 40), 50, 51]
    assert part.adjoins == (False, *[True] * 9, False, True)


def test_training_draws_batches_from_more_than_its_memory_holds(site):
    data = load_site_data(site, DataSettings(held_out_share=0, memory_mb=1))
    assert sum(one.slices * one.slice_bytes for one in data.training_series) > 3e6
    sampler = data.sampler(load_recipe("corediff", "tiny").training, 1, CPU)
    batch = sampler.draw(64, torch.Generator().manual_seed(0))
    assert 5 < (batch.degraded_hu[:, 1:2] - batch.reference_hu).std() < 200


def test_a_working_set_stays_in_its_memory_and_reaches_every_slice_and_series_alike():
    class Stored:
        slice_bytes = 10

        def __init__(self, number, slices):
            self.number, self.slices = number, slices

        def load(self, start=0, count=None):
            names = torch.tensor([[self.number, index] for index in range(start, start + count)])
            return TrainingSeries(names, names, (True,) * count, 0.25, -1024, True)

    class Counter:
        def __init__(self, part):
            assert sum(len(one.adjoins) for one in part) * 10 <= 500
            parts.append([one.reference_hu for one in part])

        def draw(self, count, rng):
            pass

    parts, lengths = [], [20, 20, 40, 100, 16, 64]
    sampler, rng = WorkingSet([Stored(*one) for one in enumerate(lengths)], 500, Counter), torch.Generator()
    for _ in range(600):
        sampler.draw(1000, rng.manual_seed(len(parts)))
    runs = [run for part in parts for run in part]
    assert len(torch.cat(runs).unique(dim=0)) == sum(lengths)
    assert np.bincount([run[0, 0] for run in runs]) == pytest.approx(len(runs) / 6, rel=0.15)
