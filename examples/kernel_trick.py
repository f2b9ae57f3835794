"""The kernel trick: a perceptron cannot separate XOR or two rings, but can after a quadratic map,
and the map's kernel gives the same classifier without forming the features.

Run `python examples/kernel_trick.py [picture.png]`. It needs matplotlib.
"""

import sys
import warnings

import jax
import numpy as np
from matplotlib.figure import Figure

from expfam_jax import kernels, models

jax.config.update("jax_enable_x64", True)
# The perceptron on the raw points is meant to fail.
warnings.filterwarnings("ignore", "The perceptron did not converge")


def quadratic(x: np.ndarray) -> np.ndarray:
    """The map φ with φ(x)ᵀφ(y) = (xᵀy + 1)²."""
    a, b = x.T
    return np.column_stack([a * a, b * b, 2**0.5 * a * b, 2**0.5 * a, 2**0.5 * b, np.ones(len(x))])


rng = np.random.default_rng(0)
signs, angles = rng.choice([-1, 1], (200, 2)), rng.uniform(0, 2 * np.pi, 200)
noise, y = rng.standard_normal((200, 2)), (signs[:, 0] != signs[:, 1]).astype(int)
datasets = {
    "XOR": signs + 0.28 * noise,
    "Rings": (0.7 + 0.9 * y[:, None]) * np.column_stack([np.cos(angles), np.sin(angles)])
    + 0.1 * noise,
}
learners = {
    "Raw points": (kernels.Linear(), np.asarray),
    "Explicit map φ(x)": (kernels.Linear(), quadratic),
    "Kernel (xᵀy + 1)²": (kernels.Polynomial(2), np.asarray),
}

ticks = np.linspace(-2.2, 2.2, 150)
grid = np.stack(np.meshgrid(ticks, ticks), axis=-1).reshape(-1, 2)
figure = Figure(figsize=(9, 6.3), layout="constrained")
for (name, x), row in zip(datasets.items(), figure.subplots(2, 3), strict=True):
    surfaces = []
    for (title, (kernel, features)), ax in zip(learners.items(), row, strict=True):
        model = models.perceptron(kernel, features(x), y, max_epochs=100)
        result = f"{np.mean(np.asarray(model.predict(features(x))) == y):.0%} right"
        print(f"{name:6} {title:18} {result:>10} after {model.epochs} epochs")
        surface = np.asarray(model.decision_function(features(grid))).reshape(len(ticks), -1)
        surfaces.append(surface)
        ax.contourf(ticks, ticks, surface, [-np.inf, 0, np.inf], colors=["#dbe9f6", "#fde6cf"])
        ax.contour(ticks, ticks, surface, [0], colors="black", linewidths=1)
        ax.scatter(*x[y == 0].T, s=12, color="#1f6fb2")
        ax.scatter(*x[y == 1].T, s=14, color="#d9600b", marker="^")
        ax.set(title=f"{title}: {result}", xticks=[], yticks=[], aspect="equal")
    row[0].set_ylabel(name, fontsize="large")
    difference = np.abs(surfaces[1] - surfaces[2]).max()
    print(f"{name:6} The map's and the kernel's scores differ by at most {difference:.0e}\n")

path = sys.argv[1] if len(sys.argv) > 1 else "kernel_trick.png"
figure.savefig(path, dpi=90)
print(f"Saved {path}")
