"""How far to trust a share of samples, in percent. Each holds at 0 and 100% too.

Wilson (1927) for one share; Agresti and Coull (1998) for its standard error; Bonett and Price (2012) for a
difference on the same samples.
"""

import math

Z_95 = 1.96


def wilson_interval(percent: float, count: int) -> tuple[float, float]:
    """At 95%."""
    share, prior = percent / 100, Z_95**2 / count
    centre = (share + prior / 2) / (1 + prior)
    half = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return 100 * max(0.0, centre - half), 100 * min(1.0, centre + half)


def standard_error(percent: float, count: int) -> float:
    share = (percent / 100 * count + 2) / (count + 4)
    return 100 * math.sqrt(share * (1 - share) / (count + 4))


def difference_error(lost: int, gained: int, count: int) -> float:
    """The standard error of a change in accuracy, from the samples that turned wrong and right."""
    down, up = (lost + 1) / (count + 2), (gained + 1) / (count + 2)
    return 100 * math.sqrt((down + up - (down - up) ** 2) / (count + 2))
