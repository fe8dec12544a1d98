import json

import pytest
import safetensors.torch
import torch

from fedct.errors import InputError
from fedct.storage.atomic_write import new_folder, write_file
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.models import import_model
from tests.core.methods.authors import authors_state


def test_a_model_reads_back_whole(trained_model, tmp_path):
    model = load_model(trained_model)
    save_model(tmp_path / "copy", model.method, {"note": "é"})
    copy = load_model(tmp_path / "copy")
    assert (copy.id, copy.method.settings, copy.provenance) == (
        model.id,
        model.method.settings,
        {"note": "é"},
    )
    assert all(map(torch.equal, copy.method.parameters(), model.method.parameters(), strict=True))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:-9],
        lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
        lambda content: content.replace(b"400.0", b"500.0"),
        lambda content: b"",
        lambda content: safetensors.torch.save({"w": torch.zeros(1)}),
        lambda content: safetensors.torch.save({"w": torch.zeros(1)}, {"fedct": "[]"}),
    ],
    ids=["cut", "one bit", "scaling", "empty", "foreign", "metadata"],
)
def test_a_damaged_model_is_refused(trained_model, tmp_path, damage):
    (tmp_path / "model").write_bytes(damage(trained_model.read_bytes()))
    with pytest.raises(InputError, match="damaged, or is not a fedct model"):
        load_model(tmp_path / "model")


def test_a_model_from_a_later_release_asks_for_an_upgrade(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "model", {"fedct": json.dumps({"version": 2})})
    with pytest.raises(InputError, match=r"format version 2.*Upgrade"):
        load_model(tmp_path / "model")


def test_the_authors_checkpoint_imports(tmp_path):
    torch.save(state := authors_state(), tmp_path / "ema_model-150000")
    assert import_model(tmp_path / "ema_model-150000", tmp_path / "model").parameters == 4_825_953
    method = load_model(tmp_path / "model").method
    assert torch.equal(method.network.output.weight, state["denoise_fn.unet.outc.conv.weight"])
    assert (method.settings.input_unit_hu, len(method.schedule())) == (4096, 10)


@pytest.mark.parametrize("kind", ["object", "list", "incomplete"])
def test_other_checkpoints_are_refused(tmp_path, kind):
    incomplete = dict(list(authors_state().items())[:-1])
    torch.save(
        {"object": torch.nn.Linear(1, 1), "list": [1], "incomplete": incomplete}[kind], tmp_path / "in"
    )
    with pytest.raises(InputError, match="Expected a state dict"):
        import_model(tmp_path / "in", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_nothing_is_overwritten(tmp_path):
    write_file(tmp_path / "scan", b"original")
    (tmp_path / "link").symlink_to(tmp_path / "absent")
    for path in ("scan", "link", "scan/below"):
        with pytest.raises(InputError):
            write_file(tmp_path / path, b"new")
    with pytest.raises(InputError, match="already exists"), new_folder(tmp_path):
        pass
    assert (tmp_path / "scan").read_bytes() == b"original"


@pytest.mark.parametrize("name", [".", "deep/er"])
def test_an_interrupted_folder_leaves_no_trace(tmp_path, name):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / name) as draft:
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
