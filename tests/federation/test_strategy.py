import numpy as np
import pytest
import torch

from fedct.federation.global_model import GlobalModel
from fedct.federation.strategy import StrategySettings, build_strategy
from fedct.federation.study import Event
from fedct.federation.study_settings import StudySettings
from fedct.federation.update_checks import shares
from fedct.federation.weights import flatten


def weights(*values):
    return {"w": torch.tensor(values)}


@pytest.mark.parametrize("name", ["fedavg", "fedprox"])
def test_the_mean_is_weighted_by_each_sites_share(name):
    updates = [(torch.tensor([1.0, -1.0]), 1), (torch.tensor([5.0, -5.0]), 3)]
    assert build_strategy(StrategySettings(name)).step(weights(1.0, 1.0), updates)["w"].tolist() == [5, -3]


@pytest.mark.parametrize("sites", [1, 4, 5])
def test_the_median_is_numpys_across_blocks_whatever_the_shares(sites):
    changes = torch.randn(sites, 1_100_003, generator=torch.manual_seed(0))
    updates = [(change, 10**index) for index, change in enumerate(changes)]
    result = build_strategy(StrategySettings("median")).step({"w": torch.zeros(1_100_003)}, updates)
    assert np.array_equal(result["w"], np.median(changes, axis=0))


@pytest.mark.parametrize(
    ("claims", "max_share", "expected"),
    [
        ((300, 100), 0.4, (300, 100)),
        ((9000, 100), 0.4, (500, 100)),
        ((None, None), 0.4, (1, 1)),
        ((30, 28, 24), 0.4, (30, 28, 24)),
        ((900, 150, None), 0.4, (200, 150, 150)),
        ((1000, 1000, 10), 0.4, (20, 20, 10)),
        ((1000, 1000, 10), 1, (1000, 1000, 10)),
        ((1000, 1000, 10), 0.5, (1000, 1000, 10)),
    ],
)
def test_no_site_counts_for_more_than_its_limit(claims, max_share, expected):
    assert tuple(shares(dict(enumerate(claims)), 5, max_share).values()) == pytest.approx(expected)


def test_only_fedprox_pulls_the_sites_towards_the_global_weights():
    names = ("fedavg", "fedprox", "nesterov")
    pulls = [build_strategy(StrategySettings(name, proximal_weight=0.3)).proximal_weight for name in names]
    assert pulls == [0, 0.3, 0]


def test_nesterov_by_hand():
    strategy = build_strategy(StrategySettings("nesterov", learning_rate=0.5, momentum=0.5))
    first = strategy.step(weights(0.0), [(torch.tensor([4.0]), 1)])
    assert first["w"].item() == 3  # velocity 4; 0 + 0.5 * (4 + 0.5 * 4)
    assert (
        strategy.step(first, [(torch.tensor([2.0]), 1)])["w"].item() == 5
    )  # velocity 4; 3 + 0.5 * (2 + 0.5 * 4)


@pytest.mark.parametrize("wrong", [{"momentum": 1}, {"learning_rate": 0}, {"proximal_weight": float("nan")}])
def test_impossible_settings_are_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        StrategySettings(**wrong)


def test_a_checkpoint_keeps_the_momentum_and_the_weight_average(tmp_path):
    recipes = {"corediff": {"training": {"average_steps": 1000}}}
    plan = StudySettings(("corediff",), "tiny", 40, recipes, StrategySettings("nesterov")).plan("the test")

    def advance(model, rounds):
        for _ in range(rounds):
            model.advance([(0 * flatten(model.stage.parameters()) + 0.01, 1)])
        return flatten(model.method.learned_state())

    undisturbed, resumed = GlobalModel(plan, "corediff"), GlobalModel(plan, "corediff")
    advance(undisturbed, 38)
    event = Event(kind="round", time_s=0, method="corediff", step=37, scores={}, sites=())
    undisturbed.save(tmp_path / "checkpoint", event)
    assert resumed.restore(tmp_path / "checkpoint") == event
    assert (advance(resumed, 2) == advance(undisturbed, 2)).all()
