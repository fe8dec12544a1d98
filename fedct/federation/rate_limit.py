"""How often each caller may call."""

from collections import OrderedDict
from collections.abc import Hashable

_MOST_CALLERS = 10_000


class RateLimit:
    """A token bucket for each caller. Those who have not called for longest are forgotten first."""

    def __init__(self, per_s: float, burst: int) -> None:
        self._per_s, self._burst = per_s, burst
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = OrderedDict()

    def allows(self, caller: Hashable, now_s: float) -> bool:
        tokens, then_s = self._buckets.pop(caller, (self._burst, now_s))
        tokens = min(self._burst, tokens + (now_s - then_s) * self._per_s)
        self._buckets[caller] = (tokens - (tokens >= 1), now_s)
        if len(self._buckets) > _MOST_CALLERS:
            self._buckets.popitem(last=False)
        return tokens >= 1
