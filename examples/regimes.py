"""Calm and turbulent years of the US economy, as the two states of a hidden Markov model.

The data are quarterly real GDP from 1959 to 2009, from the Federal Reserve Bank of St. Louis, as
statsmodels ships them. Run `python examples/regimes.py [picture.png]`. It needs matplotlib too.
"""

import sys

import jax
import numpy as np
from matplotlib.figure import Figure
from statsmodels.datasets import macrodata

from expfam_jax import families, models

data = macrodata.load_pandas().data
growth = 400 * np.diff(np.log(data["realgdp"]))
years = (data["year"] + (data["quarter"] - 1) / 4).to_numpy()[1:]

fit = models.hmm(families.Normal, growth, 2, key=jax.random.key(0))
turbulent = int(fit.components.scale.argmax())
for state, member in enumerate(fit.components):
    stay = fit.transitions[state, state]
    print(f"Growth of {member.loc:.1f} ± {member.scale:.1f}%, which goes on with chance {stay:.2f}")

figure = Figure(figsize=(8, 4), layout="constrained")
top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
top.plot(years, growth, color="#1f6fb2", linewidth=1)
top.set(title="US growth was calm for most of 1984 to 2007", ylabel="Growth, % a year")
bottom.fill_between(years, fit.responsibilities(growth)[:, turbulent], color="#d9600b")
bottom.set(ylabel="Chance of the\nturbulent state", ylim=(0, 1), xlim=years[[0, -1]])
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "regimes.png", dpi=90)
