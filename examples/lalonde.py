"""LaLonde's job-training data, and the 52 terms on which Hainmueller (2012) balanced them.

The National Supported Work experiment's 185 treated men (LaLonde 1986, in the subset of Dehejia and
Wahba 1999, 2002) stand beside 15,992 men from the Current Population Survey. The data are for
non-commercial use, and are read from the `causaldata` package.
"""

import itertools

import numpy as np

Columns = dict[str, np.ndarray]

_NAMES = {"educ": "education", "hisp": "hispanic", "marr": "married"}
COVARIATES = ["age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75"]

# The published analysis leaves out these products, most of which are zero or redundant.
_LEFT_OUT = {
    "education*nodegree",
    "black*hispanic",
    "re74*re75",
    "re74*re74=0",
    "re75*re75=0",
}


def load(*, experimental: bool = False) -> tuple[Columns, Columns]:
    """The treated men and the survey's controls, or else the experiment's own 260."""
    from causaldata import cps_mixtape, nsw_mixtape

    experiment = nsw_mixtape.load_pandas().data.rename(columns=_NAMES)
    pool = experiment if experimental else cps_mixtape.load_pandas().data.rename(columns=_NAMES)
    treated, controls = (
        {name: frame[name].to_numpy(np.float64) for name in [*COVARIATES, "re78"]}
        for frame in (experiment[experiment["treat"] == 1], pool[pool["treat"] == 0])
    )
    return treated, controls


def terms(men: Columns) -> Columns:
    """Ten covariates, 40 of their products, and the squares of age and education."""
    base = {name: np.asarray(men[name], np.float64) for name in COVARIATES}
    base |= {f"{name}=0": 1.0 * (base[name] == 0) for name in ("re74", "re75")}
    products = {f"{a}*{b}": base[a] * base[b] for a, b in itertools.combinations(base, 2)}
    products = {name: column for name, column in products.items() if name not in _LEFT_OUT}
    return base | products | {f"{name}^2": base[name] ** 2 for name in ("age", "education")}
