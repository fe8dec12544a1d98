"""A study's arithmetic without its network: the coordinator's and the sites' own classes, in one process."""

from fedct.config import build_method
from fedct.core.training import Trainer
from fedct.federation.global_model import GlobalModel
from fedct.federation.update_checks import bounded, shares, usual_size
from fedct.federation.weights import flatten


def federate(study, sites, device, liar=False):
    """The final model, and the largest norm of any update relative to its round's usual one."""
    (name,) = study.methods
    model = GlobalModel(study.plan("The benchmark"), name)
    settings, workers, usual, largest_ratio = model.recipe.training, [], None, 0
    for index, data in enumerate(sites):
        method = build_method(name, model.recipe.model)
        trainer = Trainer(method, method.stages()[0], settings, device, 100 * study.seed + index)
        workers.append((method, trainer, data.sampler(settings, method.context_slices, device), data))
    while model.rounds_done < model.plan.rounds:
        steps, changes, claims = range(model.first_step, model.first_step + settings.round_steps), [], {}
        for method, trainer, sampler, data in workers:
            method.load_learned_state(model.method.learned_state())
            list(trainer.run(sampler, steps, model.strategy.proximal_weight))
            change = flatten(method.learned_state()) - flatten(model.method.learned_state())
            lies = liar and len(changes) == len(workers) - 1
            change *= -3 if lies else 1
            changes.append(change.bfloat16() if study.update_bits == 16 else change)
            claims[len(claims)] = 10**6 if lies else data.training_slices
        sizes = [change.float().square().mean().sqrt().item() / model.reach for change in changes]
        usual, counted = usual_size(sizes, usual), shares(claims, study.max_share_ratio, study.max_share)
        largest_ratio = max(largest_ratio, max(sizes) / usual)
        model.advance([(bounded(change, sizes[n], usual), counted[n]) for n, change in enumerate(changes)])
    return model.method, largest_ratio
