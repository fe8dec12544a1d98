"""Training time to a gain on held-out patients, beside the authors' recipe."""

from dataclasses import replace
from functools import cache

from timing.rows import Row

_SIDES = "timing.sides.training"
_GOAL_DB, _CHANCE_DB, _MOST_S = 4, 0.05, 60
_GROUPS = {"sites": "a third of the sites' patients", "pairs": "the real quarter-dose pairs"}


def to_gain(bench):
    tried, curve = searched(bench)
    stepping = (f"{_SIDES}:authors_step", bench.sites(), bench.sizes.timed_steps)
    plain, tuned = (bench.call(*stepping, allocator, env=bench.warm) for allocator in (False, True))
    for group, whom in _GROUPS.items():
        # Trained again, because the search may have run on a busy machine.
        for steps in _worth_timing(tried, group, bench.sizes.schedules):
            ours = _ours(bench, steps)
            if reached := bool(_reaching([ours.found], group)):
                break
        passed = _reaching(curve, group)
        short = [point for point in curve if not passed or point["steps"] < passed["steps"]]
        their_steps = short[-1]["steps"] if short else 0
        best = passed or max(curve, key=lambda point: point["gain_db"][group])
        each_db = ", ".join(f"{gain:.2f}" for gain in ours.found["patient_gains_db"][group])
        baseline, same_allocator = (
            replace(step, seconds=their_steps * step.seconds) if reached else None for step in (plain, tuned)
        )
        yield Row(
            f"Train `compact` to +{_GOAL_DB} dB on {whom}",
            ours,
            baseline,
            "the authors' recipe",
            same_allocator,
            least_ratio=20,
            condition=f"under {_MOST_S} s",
            holds=reached and ours.seconds < _MOST_S,
            lower_bound=True,
            notes=f"{'Reached' if reached else 'Not reached:'} {ours.found['gain_db'][group]:+.2f} dB "
            f"({each_db}) in {steps} steps, of up to {tried[-1]['steps']} tried. "
            f"Theirs: {best['gain_db'][group]:+.2f} dB at step {best['steps']} "
            f"of {curve[-1]['steps']}, {1e3 * plain.seconds:.0f} ms each",
        )


def searched(bench):
    """Our gains by schedule, and the authors' along one run that is a multiple of our time to the goal."""
    data, tried = (bench.sites(), bench.pairs()), []
    for steps in bench.sizes.schedules:
        tried.append(bench.kept(f"{_SIDES}:ours", *data, steps))
        if all(_reaching(tried, group) for group in _GROUPS):
            break
    reached = [point for group in _GROUPS if (point := _reaching(tried, group))] or tried[:1]
    limit_cpu_s = bench.patience * max(point["cpu_s"] for point in reached)
    return tried, bench.kept(f"{_SIDES}:authors_curve", *data, limit_cpu_s)


def _worth_timing(tried, group, schedules):
    """The shortest that reached the goal, then longer ones, since other threads round otherwise.

    If none did, the shortest that came about as near as any.
    """
    if shortest := _reaching(tried, group):
        return [steps for steps in schedules if steps >= shortest["steps"]]
    best_db = max(point["gain_db"][group] for point in tried)
    return [_reaching(tried, group, best_db - _CHANCE_DB)["steps"]]


def _reaching(points, group, goal_db=_GOAL_DB):
    return next((point for point in points if point["gain_db"][group] >= goal_db), None)


@cache
def _ours(bench, steps):
    return bench.call(f"{_SIDES}:ours", bench.sites(), bench.pairs(), steps, env=bench.warm)
