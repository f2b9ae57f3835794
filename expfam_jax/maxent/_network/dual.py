"""A network's dual, as a function of the multipliers of the classes that have free edges."""

from typing import Any

import numpy as np

from expfam_jax.maxent._network import pairs
from expfam_jax.maxent._network.pairs import Side, over_pairs
from expfam_jax.optimize._drivers import OnStep
from expfam_jax.optimize._objective import Evaluation, Products
from expfam_jax.optimize._products import minimize_by_products
from expfam_jax.optimize._stopping import Stopping

# Adding a constant to one side's multipliers and taking it from the other's changes nothing.
# This share of the diagonal keeps rounding from sending a step that way.
_RIDGE = 1e-12


class Dual:
    """If `symmetric`, both ends share their multipliers, and each edge counts once."""

    def __init__(
        self, edges: str, sides: tuple[Side, Side], targets: Any, *, symmetric: bool
    ) -> None:
        self.edges, self.sides, self.symmetric = edges, sides, symmetric
        self.wanted = self._join(
            [side.size * own for side, own in zip(sides, targets, strict=True)]
        )
        free, self.sure = self._join([pairs.partners(*sides), pairs.partners(*sides[::-1])])
        self.active = free > 0
        self.left = np.where(self.active, self.wanted - self.sure, 0)
        self.start = np.zeros(len(free))
        size = self._join([side.size for side in sides])[self.active]
        self.start[self.active] = self._guess(
            self.left[self.active] / size, free[self.active] / size
        )
        # The solver's damping takes a step of one to be modest, which small rates belie.
        self.scale = 1.0 if edges == "binary" else np.where(self.active, -self.start, 1.0)
        self.scale = np.minimum(self.scale, np.inf if edges == "real" else 1)

    def solve(self, tolerance: float, max_steps: int, on_step: OnStep) -> tuple[Any, float, int]:
        """The sides with their multipliers, the largest relative gap in a degree, and the steps."""
        self.tolerance = tolerance
        noise = 16 * np.finfo(float).eps * self.wanted * self.scale
        stopping = Stopping(0.0, gradient_noise=noise, max_steps=max_steps)
        terms = np.sum(self.left * self.scale) or 1.0
        result = minimize_by_products(self, self.start / self.scale, stopping, on_step, terms)
        return self._with(result.x * self.scale), result.aux, int(result.steps)

    def __call__(self, x: np.ndarray, _: bool) -> Evaluation:
        theta, scale = x * self.scale, self.scale
        sides = self._with(theta)
        value, mean = self._join(over_pairs(pairs.log_partition, self.edges, sides))

        def curvature() -> Products[np.ndarray]:
            products = pairs.curvature(self.edges, sides)
            variance = self._join(products(*self._split(np.ones(len(x)))))

            def product(v: np.ndarray) -> np.ndarray:
                v = v * scale
                return scale * ((1 + _RIDGE) * variance * v + self._join(products(*self._split(v))))

            return Products(product, scale**2 * variance + ~self.active)

        gap = np.max(abs(mean + self.sure - self.wanted) / np.where(self.wanted, self.wanted, 1))
        # Each edge has been counted at both its ends.
        value, grad = value.sum() / 2 - theta @ self.left, scale * (mean - self.left)
        # Once every degree is met, a gradient of zero ends the search.
        return Evaluation(value, grad * ~(gap <= self.tolerance), curvature, float(gap))

    def _guess(self, degree: np.ndarray, partners: np.ndarray) -> np.ndarray:
        """Right for a sparse graph, or for weights that are all alike."""
        if self.edges == "real":
            return -partners / (2 * degree)
        root = np.sqrt(self.left.sum() / (1 if self.symmetric else 2))
        if self.edges == "integer":
            return -np.log1p(np.minimum(root, partners / 2) / degree)
        share = np.clip(degree / partners, 1e-300, 1 - 1e-6)
        return np.log(share * partners / root / (1 - share)) if len(share) else share

    def _join(self, ends: Any) -> np.ndarray:
        return ends[0] if self.symmetric else np.concatenate(ends, axis=-1)

    def _split(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.sides[0].size)
        return (v, v) if self.symmetric else (v[:count], v[count:])

    def _with(self, theta: np.ndarray) -> tuple[Side, Side]:
        (rows, columns), ends = self.sides, self._split(theta)
        return rows._replace(theta=ends[0]), columns._replace(theta=ends[1])
