"""A tour of the three parts, on real data. Run it with `make demo`."""

import time

import lalonde
import numpy as np

from expfam_jax import families, kernels, maxent

print("1. A Gaussian's moments: derivatives of its log-partition function, beside Monte Carlo\n")
key = np.zeros(2, np.uint32)  # the bits of jax.random.key(0), which would compile a program
gaussian = families.Normal(loc=1.0, scale=2.0)
print(families.check_moments(gaussian, key, num_samples=1_000_000))

print("\n2. Jaynes' die: the most even distribution with a mean of 4.5\n")
die = maxent.solve(np.arange(1, 7), 4.5)
faces = ["one", "two", "three", "four", "five", "six"]
for face, weight in zip(faces, die.weights.tolist(), strict=True):
    print(f"P({face}) = {weight:.5f}")

print("\n3. Entropy balancing of LaLonde's survey controls to the treated men\n")
treated, controls = lalonde.load()
features = lalonde.terms(controls)
targets = {name: column.mean() for name, column in lalonde.terms(treated).items()}
seconds = []
for _ in range(2):
    start = time.perf_counter()
    result = maxent.calibrate(features, targets)
    seconds.append(time.perf_counter() - start)
earned = treated["re78"].mean()
print(result)
print(f"Raw difference in 1978 earnings: {earned - controls['re78'].mean():.2f} dollars")
print(
    f"Effect on the {len(treated['re78'])} treated men: "
    f"{earned - result.weights @ controls['re78']:.2f} dollars (published: $1,571)"
)
print(f"Time: {seconds[0] * 1e3:,.0f} ms at first, and {seconds[1] * 1e3:.0f} ms for the next call")

print("\n4. An RBF Gram matrix of 2,000 of those controls\n")
points = np.column_stack(list(features.values()))
points = (points / points.std(axis=0))[:2000]
matrix = np.asarray(kernels.gram(kernels.RBF(lengthscale=np.sqrt(points.shape[1])), points))
print(f"Shape {matrix.shape}, {matrix.dtype}, entries from {matrix.min():.2g} to {matrix.max():g}")
print(kernels.check_psd(matrix))
