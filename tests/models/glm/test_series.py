"""Arguments that are columns of the table, however they are given."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from expfam_jax import models

RNG = np.random.default_rng(0)
COLUMNS = {"u": RNG.normal(size=40), "y": RNG.integers(3, size=40), "n": RNG.integers(3, 9, 40)}
TABLE = pd.DataFrame(COLUMNS)
ROLES = {
    "exposure": ("poisson", {}),
    "offset": ("poisson", {}),
    "total_count": ("binomial", {}),
    "cluster": ("poisson", {}),
    "weights": ("poisson", {"weight_kind": "precision"}),
}


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch, dict])
@pytest.mark.parametrize("role", ROLES)
def test_a_column_of_the_table_is_its_name(role, form):
    (family, options), table = ROLES[role], form(COLUMNS)
    column = pd.Series(table["n"], name="n") if (form, role) == (dict, "cluster") else table["n"]
    ours, named = (models.glm(family, table, "y", **{role: v}, **options) for v in (column, "n"))
    assert ours.terms == named.terms == ("u",)
    assert_allclose(ours.covariance, named.covariance)


@pytest.mark.parametrize("role", ROLES)
def test_a_column_among_chosen_predictors_is_refused(role):
    (family, options), x = ROLES[role], TABLE[["u", "n"]]
    with pytest.raises(ValueError, match=f"`{role}` is column 'n', which is a predictor too"):
        models.glm(family, x, TABLE["y"], **{role: x["n"]}, **options)
    kept = models.glm(family, x, TABLE["y"], **{role: np.array(x["n"])}, **options)
    assert kept.terms == ("u", "n")


def test_a_function_of_a_column_is_not_taken_for_it():
    with pytest.raises(ValueError, match="`offset` is named after column 'n'"):
        models.glm("poisson", TABLE, "y", offset=np.log(TABLE["n"]))
    with pytest.warns(models.DesignWarning, match="`weights` is named after column 'n'"):
        assert models.glm("poisson", TABLE, "y", weights=1 / TABLE["n"]).terms == ("u", "n")
    both = models.glm("poisson", TABLE, "y", weights=TABLE["n"], offset=np.log(TABLE["n"]))
    assert both.terms == ("u",)


def test_a_fit_to_an_array_predicts_from_a_table():
    fit = models.glm("poisson", COLUMNS["u"], COLUMNS["y"], exposure=COLUMNS["n"])
    assert_allclose(fit.predict(TABLE[["n", "u"]], exposure="n").sum(), COLUMNS["y"].sum())
