"""The path for Stable Diffusion, on a small random checkpoint in its layout."""

import json

import diffusers
import peft
import pytest
import torch
import transformers

from fedct.config import build_method, load_recipe
from fedct.errors import InputError
from fedct.storage.model_file import load_model, save_model
from fedct.workflows.models import export_adapters
from fedct.workflows.train import train
from tests.core.methods.diffuce.test_parts import SLICE, result, tiny
from tests.core.methods.test_contract import shaken


def write_checkpoint(folder, seed, prediction_type="epsilon"):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    diffusers.AutoencoderKL(**blocks, block_out_channels=[8] * 4, norm_num_groups=2).save_pretrained(
        folder / "vae"
    )
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    }
    sizes = {
        "block_out_channels": [8, 8],
        "norm_num_groups": 2,
        "cross_attention_dim": 8,
        "attention_head_dim": 2,
    }
    diffusers.UNet2DConditionModel(**blocks, **sizes, layers_per_block=1).save_pretrained(folder / "unet")
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    diffusers.PNDMScheduler(**betas, prediction_type=prediction_type).save_pretrained(folder / "scheduler")
    words = ["<|startoftext|>", "<|endoftext|>", *"aclentimg", *(f"{letter}</w>" for letter in "ante")]
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer" / "vocab.json").write_text(json.dumps({word: n for n, word in enumerate(words)}))
    (folder / "tokenizer" / "merges.txt").write_text("#version: 0.2\n")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=len(words), **sizes, bos_token_id=0, eos_token_id=1)
    transformers.CLIPTextModel(config).save_pretrained(folder / "text_encoder")
    return str(folder)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction"])
def test_the_paper_preset_trains_on_a_checkpoint_and_stores_none_of_it(
    phantom_site, tmp_path, prediction_type
):
    backbone = write_checkpoint(tmp_path / "sd", 0, prediction_type)
    config = {
        "model": {"backbone": backbone, "image_px": 32, "shading_width": 4, "detail_width": 4},
        "training": {"patch_px": 16, "batch_size": 2},
        "data": {"max_slices": 3, "scored_slices": 1},
    }
    trained = train(
        phantom_site, tmp_path / "model", method="diffuce", preset="paper", steps=10, config=config
    )
    method = load_model(trained.model).method
    assert [stage.name for stage in method.stages()] == [
        "denoiser",
        "guidance",
        "bridge",
        "decoder",
        "correction",
    ]
    assert len(method.path.guides) == 3 and method.schedule() == (199, 174, 149, 124, 99, 74, 49, 24)
    assert not any("backbone.vae" in name or "backbone.unet" in name for name in method.learned_state())
    for stage in method.stages():
        assert not stage.adapters or all(
            any(b.any() for b in one.parameters.values()) for one in stage.objectives
        )
    assert not torch.equal(*method.path.backbone.prompts) and result(method).isfinite().all()


def test_a_missing_or_other_backbone_is_named(tmp_path, monkeypatch):
    backbone = write_checkpoint(tmp_path / "sd", 0)
    save_model(tmp_path / "model", tiny(backbone=backbone, image_px=32), {})
    (tmp_path / "sd").rename(tmp_path / "moved")
    with pytest.raises(InputError, match=f"Cannot load the backbone {backbone}.*FEDCT_BACKBONE"):
        load_model(tmp_path / "model")
    monkeypatch.setenv("FEDCT_BACKBONE", write_checkpoint(tmp_path / "other", 1))
    with pytest.raises(InputError, match=f"trained on the backbone {backbone} with checksum"):
        load_model(tmp_path / "model")
    monkeypatch.setenv("FEDCT_BACKBONE", str(tmp_path / "moved"))
    assert load_model(tmp_path / "model").method.name == "diffuce"


def test_a_hub_id_in_a_model_downloads_nothing():
    with pytest.raises(InputError, match="Cannot load the backbone nobody/nothing: it is no folder"):
        build_method(
            "diffuce", load_recipe("diffuce", "paper", {"model": {"backbone": "nobody/nothing"}}).model
        )


@torch.no_grad()
def test_exported_parts_load_in_peft_and_as_a_backbone(tmp_path):
    method = shaken(tiny())
    save_model(tmp_path / "model", method, {})
    export_adapters(tmp_path / "model", parts := tmp_path / "parts")
    path, image = method.path, method.overview(SLICE)
    vae = peft.PeftModel.from_pretrained(
        diffusers.AutoencoderKL.from_pretrained(parts / "backbone/vae"), parts / "bridge"
    )
    latent = vae.encode(image).latent_dist.mean
    assert torch.allclose(latent, path.bridged(image, {}), atol=1e-5) and not torch.allclose(
        latent, path.encode(image)
    )
    unet = diffusers.UNet2DConditionModel.from_pretrained(parts / "backbone/unet")
    inputs = latent, torch.tensor([99]), path.backbone.prompts[1:]
    merged = peft.PeftModel.from_pretrained(unet, parts / "denoiser").merge_and_unload()
    assert torch.allclose(merged(*inputs).sample, path.predict(*inputs, {}), atol=1e-4)

    again = tiny(backbone=str(parts / "backbone"))
    again.load_learned_state(
        {name: method.learned_state().get(name, own) for name, own in again.learned_state().items()}
    )
    assert torch.allclose(result(again), result(method), atol=1e-2)
