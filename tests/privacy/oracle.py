"""Google's accountant."""

import dp_accounting


def outside_epsilon(history, accountant=None):
    """Of (noise multiplier, sample rate, steps), at delta 1e-5."""
    accountant = accountant or dp_accounting.rdp.RdpAccountant()
    for noise, rate, steps in history:
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), steps
        )
    return accountant.get_epsilon(1e-5)
