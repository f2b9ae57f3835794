import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from expfam_jax import families

X = np.random.default_rng(0).normal([0, 5], [1, 3], (20, 2))
TABLE = pd.DataFrame(X, columns=["a", "b"])
SWAPPED = TABLE[["b", "a"]]


def test_a_fitted_member_matches_columns_by_name():
    right = stats.multivariate_normal(X.mean(0), np.cov(X.T, ddof=0)).logpdf(X)
    fitted = pickle.loads(pickle.dumps(families.MultivariateNormal.fit(TABLE)))
    for given in (SWAPPED, pl.DataFrame({"b": X[:, 1], "a": X[:, 0]}), X):
        np.testing.assert_allclose(fitted.log_prob(given), right, rtol=1e-5)
    with pytest.raises(ValueError, match=r"columns \['a', 'b'\]"):
        fitted.log_prob(TABLE.rename(columns={"b": "c"}))


def test_labelled_parameters_name_the_columns():
    right = stats.norm(X.mean(0), X.std(0, ddof=1)).logpdf(X)
    member = families.Normal(TABLE.mean(), TABLE.std())
    np.testing.assert_allclose(member.log_prob(SWAPPED), right, rtol=1e-5)


def test_labels_that_disagree_are_refused():
    normal = families.Normal
    for call in (
        lambda: normal(TABLE.mean(), SWAPPED.std()),
        lambda: families.MultivariateNormal(TABLE.mean(), SWAPPED.cov()),
        lambda: families.kl(normal(TABLE.mean(), 1), normal(SWAPPED.mean(), 1)),
        lambda: normal.summarize(TABLE).merge(normal.summarize(SWAPPED)),
        lambda: normal.fit(TABLE, TABLE.a.abs()[::-1]),
        lambda: families.Categorical(probs=pd.Series([0, 1, 1]).value_counts(normalize=True)),
    ):
        with pytest.raises(ValueError, match=r"labelled|another order"):
            call()
