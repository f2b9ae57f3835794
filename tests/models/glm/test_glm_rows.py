"""The GLM on factors, sparse rows and many rows, against statsmodels."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse

from expfam_jax import models


def claims(rows):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"region": rng.choice(list("NESW"), rows), "year": rng.integers(2000, 2020, rows)}
    )
    table["band"] = pd.Categorical(rng.integers(0, 3, rows), [2, 0, 1])
    rate = 0.4 * (table.region == "N") + 0.03 * (table.year - 2010) - 0.2 * (table.band == 1)
    return table.assign(y=rng.poisson(np.exp(rate)))


@pytest.mark.parametrize(("rows", "intercept"), [(500, True), (500, False), (20_000, True)])
def test_text_and_categorical_columns_are_factors(rows, intercept):
    table = claims(rows)
    fit = models.glm("poisson", table, "y", intercept=intercept)
    formula = "y ~ region + year + band" + " - 1" * (not intercept)
    peer = smf.glm(formula, table, family=sm.families.Poisson()).fit(tol=1e-13)
    names = [n.replace("[T.", "=").replace("[", "=").rstrip("]") for n in peer.params.index]
    order = [names.index(term) for term in fit.terms]
    assert fit.terms[-6:] == ("region=N", "region=S", "region=W", "year", "band=0", "band=1")
    assert len(order) == len(names) - intercept
    assert_allclose(fit.coefficients, peer.params.iloc[order], rtol=1e-6)
    assert_allclose(fit.standard_errors, peer.bse.iloc[order], rtol=1e-6)
    new = table[table.region != "E"].head(9)
    assert_allclose(fit.predict(new[new.columns[::-1]]), peer.predict(new), rtol=1e-8)
    assert_allclose(fit.distribution(new).mean(), peer.predict(new), rtol=1e-5)
    assert "band=1" in repr(fit)


def test_a_polars_enum_keeps_its_order():
    table = pl.DataFrame({"size": pl.Series(list("smlsml"), dtype=pl.Enum(list("xsml")))})
    fit = models.glm("normal", table, [1.0, 2, 4, 3, 4, 6])
    assert fit.terms == ("size=m", "size=l")
    assert_allclose(fit.coefficients, [1, 3])


def test_text_that_is_no_factor_is_refused():
    table = claims(500)
    fit = models.glm("poisson", table, "y")
    with pytest.raises(ValueError, match=r"'region'.*did not see: 'n'.*Did you mean 'N'"):
        fit.predict(table.replace("N", "n"))
    with pytest.raises(TypeError, match="must be a table"):
        fit.predict(np.ones((2, 6)))
    with pytest.raises(TypeError, match=r"'pay'.*numbers as text"):
        models.glm("poisson", table.assign(pay=[f"{i % 50},000" for i in range(500)]), "y")
    with pytest.raises(TypeError, match=r"'day'.*dates"):
        models.glm("poisson", table.assign(day=pd.to_datetime(table.year, unit="D")), "y")


@pytest.mark.slow
def test_sparse_rows():
    x = sparse.random(10_000, 70, density=0.05, random_state=0)
    y = np.random.default_rng(0).random(10_000) < 1 / (1 + np.exp(x @ np.linspace(-1, 1, 70)))
    fit, peer = models.glm("bernoulli", x, y), sm.Logit(y, sm.add_constant(x.toarray())).fit(disp=0)
    assert_allclose(fit.coefficients, peer.params[1:], atol=1e-8)
    assert_allclose(fit.standard_errors, peer.bse[1:], rtol=1e-7)
    assert_allclose(fit.predict(x), peer.predict(), rtol=1e-7)
    x.data[3] = np.nan
    with pytest.raises(ValueError, match=rf"x\[{x.row[3]}, {x.col[3]}\].* is nan"):
        models.glm("bernoulli", x, y)


@pytest.mark.slow
def test_many_rows_under_jit_are_read_in_blocks(x64):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(110_001, 20))
    y = rng.poisson(np.exp(x[:, :4].sum(axis=1) / 4))
    peer = sm.Poisson(y, sm.add_constant(x)).fit(disp=0)
    fit = jax.jit(lambda x, y: models.glm("poisson", x, y))(x, y)
    assert_allclose(fit.coefficients, peer.params[1:], atol=1e-9)
    assert_allclose(fit.standard_errors, peer.bse[1:], rtol=1e-7)
