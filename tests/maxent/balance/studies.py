"""A simulated study, and standard errors by refitting it."""

import numpy as np
import pandas as pd
from scipy import special


def study(rng, n=240, strength=1.0):
    """The effect on `y` is 1 + x/2. `seen` is `y` where the row answered."""
    x, z, g = rng.normal(size=n), rng.normal(size=n), rng.choice(["a", "b"], n)
    t = 1 * (rng.random(n) < special.expit(strength * x + (g == "a") / 2 - 0.5))
    y = 2 * x + z / 2 + (g == "a") + t * (1 + x / 2) + rng.normal(size=n)
    answered = rng.random(n) < special.expit(1.5 + x * (t - 0.5))
    data = pd.DataFrame({"x": x, "z": z, "g": g, "t": t, "y": y, "w": rng.uniform(1, 3, n)})
    data["dose"] = x / 3 + rng.normal(size=n)
    return data.assign(seen=np.where(answered, y, np.nan), unit=np.arange(n) % 6, ill=1 * (y > 1))


DATA = study(np.random.default_rng(0))


def assert_honest(estimates):
    """Of a true zero: the intervals' coverage and the tests' size, within 3 simulation errors."""
    covered = np.mean([np.prod(e.interval()) < 0 for e in estimates])
    size = np.mean([e.p_value < 0.05 for e in estimates])
    print(f"covers {covered:.3f}, size {size:.3f}")
    room = 3 * np.sqrt(0.05 * 0.95 / len(estimates))
    assert abs(covered - 0.95) < room and abs(size - 0.05) < room


def error_by_refits(estimate):
    """The infinitesimal jackknife over the clusters `unit`, of a function of the prior."""
    steps = (1e-4 * (DATA["unit"] == i) for i in range(6))
    moves = [estimate(DATA["w"] * (1 + step)) - estimate(DATA["w"] * (1 - step)) for step in steps]
    return np.sqrt(6 * np.var(np.array(moves) / 2e-4, axis=0, ddof=1))
