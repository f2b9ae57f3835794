"""Run by `test_default_device`, with two CPU devices: prints what each fit did on the second."""

import json

import jax
import numpy as np
from scipy import sparse

from expfam_jax import maxent, models
from expfam_jax._core import compiling

rng = np.random.default_rng(0)
X, LABELS = rng.normal(size=(9000, 7)), rng.integers(3, size=9000)
WORDS, LENGTHS = sparse.csr_array(X * (X > 0.5))[:900], np.full(900, 10)
SPINS = np.sign(X[:600, :5] + X[:600, 1:6])
DEGREES = 1 + 5 * rng.random(600)

# Each takes a tolerance. The first and the last are large enough for threads.
FITS = {
    "crf": lambda t: models.crf(X, LABELS, lengths=LENGTHS, tolerance=t),
    "sparse crf": lambda t: models.crf(WORDS, LABELS[:900], lengths=LENGTHS[:90], tolerance=t),
    "exact": lambda t: models.ising(SPINS),
    "pseudolikelihood": lambda t: models.ising(SPINS, method="pseudolikelihood", tolerance=t),
    "moments": lambda t: models.ising(SPINS, method="moments", key=jax.random.key(0), draws=4096),
    "network": lambda t: maxent.network(DEGREES, tolerance=t),
}


def answer(fit):
    if hasattr(fit, "weights"):
        return fit.weights
    return fit.member.couplings if hasattr(fit, "member") else fit.probability(0, np.arange(600))


def main():
    run, put, calls, sent = compiling._Program.run, jax.device_put, [], []

    def sizes(tree):
        return [a.size for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray)]

    def watched_run(program, request, leaves):
        out = run(program, request, leaves)
        devices = {device.id for leaf in jax.tree.leaves(out) for device in leaf.devices()}
        calls.append((request, leaves, devices))
        return out

    def watched_put(tree, *rest, **options):
        sent.extend(sizes(tree))
        return put(tree, *rest, **options)

    compiling._Program.run, jax.device_put = watched_run, watched_put
    for name, fit in FITS.items():
        expected, runs = answer(fit(1e-9)), []
        for tolerance in 1e-3, 1e-9:
            del calls[:], sent[:]
            with (
                jax.default_device(jax.devices()[1]),
                jax.transfer_guard_device_to_device("disallow"),
            ):
                found = fit(tolerance)
            runs.append({"steps": found.steps, "sent": sum(sent)})
        programs = {request: leaves for request, leaves, _ in calls}
        report = {
            "name": name,
            "runs": runs,
            "devices": sorted(set().union(*(devices for *_, devices in calls))),
            "largest": max(sizes([leaves for _, leaves, _ in calls])),
            "error": float(abs(np.asarray(answer(found)) - np.asarray(expected)).max()),
        }
        with jax.enable_x64(True):
            traced = [jax.jit(lambda a, r=r: r(a)).trace(leaves) for r, leaves in programs.items()]
            texts = [each.lower(lowering_platforms=("cuda",)).as_text() for each in traced]
        lines = "\n".join(texts).splitlines()
        report["callbacks"] = [line for line in lines if "callback" in line or "lapack" in line]
        products = [line for line in lines if "dot_general" in line and "f32>" in line]
        report["rounded"] = [line for line in products if "[HIGHEST, HIGHEST]" not in line]
        print(json.dumps(report))


if __name__ == "__main__":
    main()
