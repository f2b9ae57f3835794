"""A hidden Markov model against hmmlearn and dynamax, and a CRF against CRFsuite.

The HMMs take the same EM steps from the same start. The CRFs have the same weights and penalty, and
count if their loss is within 1e-4 of ours, relatively. CRFsuite's time leaves out loading its data.
"""

import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pycrfsuite
from dynamax.hidden_markov_model import DiagonalGaussianHMM
from hmmlearn.hmm import GaussianHMM
from scipy import sparse

from benchmarks.race import Race, race
from expfam_jax import families, models

STATES, STEPS, LABELS = 8, 10, 10


def races(scale: float) -> Iterator[Race]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*did not converge")
        yield _hmm(int(1_000_000 * scale))
    for words in (True, False):
        yield _crf(int(100_000 * scale), words)


def _hmm(rows: int) -> Race:
    rng = np.random.default_rng(0)
    path = np.cumsum((rng.random(rows) < 0.1) * rng.integers(STATES, size=rows)) % STATES
    x, loc = rng.normal(2.0 * path), 2.0 * np.arange(STATES) + rng.normal(size=STATES) / 2
    initial, moves = np.full(STATES, 1 / STATES), (np.eye(STATES) + 1 / STATES) / 2

    def ours() -> Any:
        options = {"transitions": moves, "tolerance": 0, "max_steps": STEPS}
        fit = models.hmm(families.Normal, x, STATES, init=families.Normal(loc, 1.0), **options)
        return fit.transitions, fit.components.loc

    def hmmlearn(implementation: str) -> Any:
        options = {"init_params": "", "covars_prior": 0, "implementation": implementation}
        peer = GaussianHMM(STATES, n_iter=STEPS, tol=0, **options)
        peer.startprob_, peer.transmat_ = initial, moves
        peer.means_, peer.covars_ = loc[:, None], np.ones((STATES, 1))
        return peer.fit(x[:, None]).transmat_, peer.means_[:, 0]

    model = DiagonalGaussianHMM(STATES, 1)
    start, properties = model.initialize(
        initial_probs=initial,
        transition_matrix=moves,
        emission_means=loc[:, None],
        emission_scale_diags=np.ones((STATES, 1)),
    )
    # Without this jit, each call would compile again.
    fit_em = jax.jit(lambda p, x: model.fit_em(p, properties, x, num_iters=STEPS, verbose=False)[0])

    def dynamax() -> Any:
        found = fit_em(start, x[:, None])
        return found.transitions.transition_matrix, found.emissions.means[:, 0]

    def judge(answer: Any, reference: Any) -> tuple[float, str]:
        error = max(float(abs(a - b).max()) for a, b in zip(answer, reference, strict=True))
        return error, "" if error < 1e-2 else "has other parameters"  # dynamax has a weak prior

    peers = {
        "hmmlearn, scaling": lambda: hmmlearn("scaling"),
        "hmmlearn, its default": lambda: hmmlearn("log"),
        "dynamax": dynamax,
    }
    title = f"HMM: {STEPS} EM steps, {rows:,} rows, {STATES} normal states"
    return race(title, {"models.hmm": ours}, peers, judge, target=2, rounds=4)


def _crf(tokens: int, words: bool) -> Race:
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 36, tokens // 20)
    tokens = lengths.sum()
    y = np.cumsum(rng.choice(LABELS, tokens, p=rng.dirichlet(np.full(LABELS, 0.5)))) % LABELS
    if words:  # ten templates, each with a thousand words of Zipf's frequencies
        ranks = np.minimum(rng.zipf(1.3, (tokens, 10)), 1000) - 1
        shifted = (ranks + 37 * y[:, None] * (rng.random(ranks.shape) < 0.15)) % 1000
        columns = (shifted + 1000 * np.arange(10)).ravel()
        x = listed = sparse.csr_array((np.ones(columns.size), columns, 10 * np.arange(tokens + 1)))
    else:
        x = rng.normal(size=(tokens, 20)) + rng.normal(size=(LABELS, 20))[y] * 0.4
        listed = sparse.csr_array(x)
    trainer = pycrfsuite.Trainer(verbose=False)
    names, values = (a.reshape(tokens, -1) for a in (listed.indices.astype(str), listed.data))
    for rows in np.split(np.arange(tokens), lengths.cumsum()[:-1]):
        items = [dict(zip(names[i], values[i], strict=True)) for i in rows]
        trainer.append(items, y[rows].astype(str))
    everything = {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer.set_params({"c2": 0.5, "feature.minfreq": -1e9} | everything)

    def ours() -> float:
        fit = models.crf(x, y, lengths=lengths)
        return (np.sum(fit.weights**2) + np.sum(fit.transitions**2)) / 2 - fit.log_likelihood

    def crfsuite() -> float:
        with tempfile.TemporaryDirectory() as folder:
            trainer.train(f"{folder}/model")
        return trainer.logparser.last_iteration["loss"]

    def judge(loss: float, reference: float) -> tuple[float, str]:
        error = abs(loss / reference - 1)
        return error, "" if error < 1e-4 else "has another loss"

    title = f"CRF: {tokens:,} tokens, {LABELS} labels, {x.shape[1]:,} "
    title += "sparse features" if words else "dense features"
    return race(title, {"models.crf": ours}, {"CRFsuite": crfsuite}, judge, target=2, rounds=1)
