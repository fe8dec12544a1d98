"""A study of several methods and stages."""

import json

import torch

from fedct.federation.global_model import GlobalModel
from fedct.federation.roster import invite_site
from fedct.federation.strategy import StrategySettings
from fedct.federation.study import Event
from fedct.federation.study_settings import StudySettings
from fedct.federation.weights import base_digest, flatten, unflatten
from fedct.storage.model_file import load_model
from tests.federation.machines import free_address, wait_for

PLAN = StudySettings(("diffuce",), "tiny", 40, strategy=StrategySettings("nesterov")).plan("the test")


def shifted(model, seed):
    return 0.1 * torch.randn(len(flatten(model.stage.parameters())), generator=torch.manual_seed(seed))


def advance_to(model, stage):
    while model.stage.name != stage:
        model.advance([(shifted(model, model.rounds_done), 1)])
    return model


@torch.no_grad()
def test_the_aggregate_of_adapters_is_the_mean_of_the_merged_weights():
    model = advance_to(GlobalModel(PLAN, "diffuce"), "bridge")
    layers = [layer for layer in model.method.path.bridge.modules() if hasattr(layer, "get_delta_weight")]
    start, digest = flatten(model.method.learned_state()), base_digest(model.method, model.stage)

    def merged():
        return torch.cat(
            [(one.base_layer.weight + one.get_delta_weight("default")).flatten() for one in layers]
        )

    before = {name: value.clone() for name, value in model.stage.parameters().items()}
    updates, expected = [(shifted(model, 1), 1), (shifted(model, 2), 3)], 0
    for change, share in updates:
        model.method.load_state_dict(unflatten(flatten(before) + change, before), strict=False)
        expected = expected + share / 4 * merged()
    model.method.load_state_dict(before, strict=False)
    model.advance(updates)
    assert (
        torch.allclose(merged(), expected, atol=1e-6)
        and (flatten(model.method.learned_state()) != start).any()
    )
    assert base_digest(model.method, model.stage) == digest
    model.method.path.backbone.vae.encoder.conv_in.bias.add_(1e-6)
    assert base_digest(model.method, model.stage) != digest


@torch.no_grad()
def test_a_study_resumes_at_any_stage_and_guides_start_from_the_unet(tmp_path):
    model = advance_to(GlobalModel(PLAN, "diffuce"), "guidance")
    assert torch.equal(
        model.method.path.guides[0].conv_in.weight, model.method.path.backbone.unet.conv_in.weight
    )
    event = Event(kind="round", time_s=0, method="diffuce", step=model.rounds_done - 1, scores={}, sites=())
    model.save(tmp_path / "checkpoint", event)
    resumed = GlobalModel(PLAN, "diffuce")
    resumed.restore(tmp_path / "checkpoint")
    first, second = (
        flatten(advance_to(one, "correction").method.learned_state()) for one in (model, resumed)
    )
    assert (first == second).all()


def test_a_bare_start_trains_both_methods_and_only_a_stage_travels(machine, scans, with_empty_store):
    server, site, address = machine("server"), machine("site"), free_address()
    with_empty_store(server.home)
    invite_site("mayo", site.folder / "invite", address=address, home=server.home)
    serving = server.start(
        "server", "start", "--preset", "tiny", "--rounds", 12, "--address", address, "--exit-when-done"
    )
    joining = site.start("client", "join", "--site", "mayo", "--invite", "invite", "--data", scans)
    wait_for(lambda: "stage bridge" in site.log or joining.poll())
    joining.kill()  # it then lacks the frozen base, and must be sent it again
    joining.wait()
    site.finish(site.start("client", "join", "--site", "mayo"))
    server.finish(serving)

    models = {
        name: load_model(site.home / f"sites/mayo/models/{name}.safetensors")
        for name in ("corediff", "diffuce")
    }
    assert models["diffuce"].id == load_model(server.home / "server/studies/001/diffuce.safetensors").id
    sent = [json.loads(line) for line in (site.home / "sites/mayo/sent.jsonl").read_text().splitlines()]
    stages = [stage for model in models.values() for stage in model.method.stages()]
    sizes = [len(flatten(stage.parameters())) for stage in stages]
    assert list(dict.fromkeys(line["weights"] for line in sent if line["kind"] == "update")) == sizes
    after_the_kill = site.log.split("stage bridge", 1)[1].split("stage correction")[0]
    assert after_the_kill.count("Training patients") == 1  # the cone-beam data, and no low-dose data
    assert all(f"stage {stage}" in server.log for stage in stages)
