"""Which illnesses and medicines go together directly, once all the others are held fixed?

The data are the medical histories of 1,629 smokers in NHEFS, a study by the US National Center for
Health Statistics, as Hernán and Robins prepared them and causaldata ships them. Run
`python examples/conditions.py [picture.png]`. It needs matplotlib too.
"""

import sys

import numpy as np
from causaldata import nhefs
from matplotlib.figure import Figure

from expfam_jax import families, models

NAMES = {
    "asthma": "Asthma",
    "bronch": "Bronchitis",
    "chroniccough": "Chronic cough",
    "hayfever": "Hay fever",
    "allergies": "Allergy medicine",
    "infection": "Infection medicine",
    "pepticulcer": "Peptic ulcer",
    "headache": "Headache medicine",
    "otherpain": "Pain medicine",
    "nerves": "Nerve medicine",
    "lackpep": "Medicine for lack of pep",
}

spins = 2 * nhefs.load_pandas().data[list(NAMES)].astype(int).rename(columns=NAMES) - 1
fit = models.ising(spins)
alone = families.Ising(np.arctanh(spins.mean()), np.zeros((len(NAMES), len(NAMES))))
print(f"The {fit.method} fit gains {families.kl(fit.member, alone):.3f} nats a person")

figure = Figure(figsize=(10, 5), layout="constrained")
tables = {"Correlations": spins.corr() - np.eye(len(NAMES)), "Couplings": fit.member.couplings}
for ax, (title, table) in zip(figure.subplots(1, 2, sharey=True), tables.items(), strict=True):
    limit = np.abs(np.asarray(table)).max()
    figure.colorbar(ax.imshow(table, cmap="RdBu_r", vmin=-limit, vmax=limit))
    ax.set_title(title)
    ax.set_xticks(range(len(NAMES)), spins.columns, rotation=45, ha="right")
    ax.set_yticks(range(len(NAMES)), spins.columns)
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "conditions.png", dpi=90)
