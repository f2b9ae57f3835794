"""Conditional random fields against CRFsuite."""

import numpy as np
import pandas as pd
import pycrfsuite
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from expfam_jax import ConvergenceError, models


def tagged(sequences, features=5):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 20, sequences)
    y = np.cumsum(rng.random(lengths.sum()) < 0.3) % 3
    x = rng.normal(size=(len(y), features)) + rng.normal(size=(3, features))[y]
    return x * (rng.random(x.shape) < 0.6), np.array(["noun", "verb", "other"])[y], lengths


@pytest.mark.parametrize(
    ("sequences", "form"), [(1, np.array), (30, np.array), (900, sparse.csr_array)]
)
def test_the_fit_and_its_answers_are_crfsuites(sequences, form, tmp_path):
    x, y, lengths = tagged(sequences)
    cuts = lengths.cumsum()[:-1]
    items = [[{str(j): v for j, v in enumerate(row)} for row in part] for part in np.split(x, cuts)]
    trainer, tagger = pycrfsuite.Trainer(verbose=False), pycrfsuite.Tagger()
    for own, labels in zip(items, np.split(y, cuts), strict=True):
        trainer.append(own, labels)
    everything = {"feature.possible_states": True, "feature.possible_transitions": True}
    limits = {"epsilon": 1e-9, "delta": 1e-12, "feature.minfreq": -1e9}
    trainer.set_params({"c2": 1.5} | everything | limits)
    trainer.train(str(tmp_path / "model"))
    tagger.open(str(tmp_path / "model"))

    fit, info = models.crf(form(x), y, lengths=lengths, alpha=3.0, tolerance=1e-6), tagger.info()
    weights = [[info.state_features[str(j), b] for b in fit.labels] for j in range(5)]
    assert_allclose(fit.weights, weights, atol=2e-5)
    moves = [[info.transitions[a, b] for b in fit.labels] for a in fit.labels]
    assert_allclose(fit.transitions, moves, atol=2e-5)
    best = [label for own in items for label in tagger.tag(own)]
    assert fit.predict(form(x), lengths=lengths).tolist() == best
    logs, last = fit.log_prob(form(x), y, lengths=lengths), slice(-lengths[-1], None)
    assert_allclose(logs[-1], np.log(tagger.probability(y[last])), atol=1e-4)
    assert_allclose(logs.sum(), fit.log_likelihood, rtol=1e-12)
    chances = [[tagger.marginal(b, t) for b in fit.labels] for t in range(lengths[-1])]
    assert_allclose(fit.marginals(form(x), lengths=lengths)[last], chances, atol=2e-5)
    assert_allclose(fit.posterior(x[last]).marginals(), chances, atol=2e-5)


def test_a_table_of_words_is_its_indicators():
    x, y, lengths = tagged(30)
    table = pd.DataFrame({"size": x[:, 0], "word": np.array(list("abc"))[x[:, 1:4].argmax(1)]})
    fit = models.crf(table.assign(tag=y), "tag", lengths=lengths, tolerance=1e-6)
    plain = models.crf(pd.get_dummies(table).to_numpy(float), y, lengths=lengths, tolerance=1e-6)
    assert fit.feature_names == ["size", "word=a", "word=b", "word=c"]
    assert_allclose(fit.weights, plain.weights, atol=1e-5)
    new = pd.DataFrame({"word": ["b", "unseen"], "size": [1.0, 2.0]})
    assert_allclose(fit.marginals(new), plain.marginals([[1, 0, 1, 0], [2, 0, 0, 0]]), atol=1e-5)


def test_bad_input_is_named():
    x, y, lengths = tagged(30)
    with pytest.raises(ValueError, match="must sum to"):
        models.crf(x, y, lengths=lengths[1:])
    with pytest.raises(ValueError, match="`alpha` must be one positive"):
        models.crf(x, y, alpha=0)
    with pytest.raises(ValueError, match="row 0 is not"):
        models.crf(sparse.csr_array(x * np.nan), y)
    with pytest.raises(ConvergenceError, match="max_steps"):
        models.crf(x, y, lengths=lengths, max_steps=1)
    with pytest.raises(ValueError, match="the 5 features"):
        models.crf(x, y, lengths=lengths).predict(x[:, 1:])
