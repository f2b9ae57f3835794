"""The kernel exponential family: a density whose statistic is a kernel's feature map."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from expfam_jax import maxent
from expfam_jax._core.arrays import (
    as_float,
    as_jax,
    as_numbers,
    dot,
    float_dtype,
    is_traced,
    on_host,
    require,
)
from expfam_jax._core.compiling import compiled
from expfam_jax._core.counts import Shape, as_count, as_shape
from expfam_jax._core.errors import ConvergenceError, Status, nan_unless
from expfam_jax._core.labels import (
    Labels,
    by_name,
    columns_of,
    common_labels,
)
from expfam_jax._core.memory import require_room
from expfam_jax._core.outcome import Outcome, fail
from expfam_jax._core.padding import own_rows, padded, size_for, unpadded
from expfam_jax._core.progress import Progress, ProgressOption
from expfam_jax._core.pytree import Pytree, static
from expfam_jax._core.rounding import computes_as_given, fits_as_given
from expfam_jax.families import Distribution, MultivariateNormal, Normal
from expfam_jax.families._base import average, batch_of, require_key
from expfam_jax.families._distribution import require_member
from expfam_jax.kernels import Kernel
from expfam_jax.kernels._features.nystrom import Nystrom, _nystrom, nystrom
from expfam_jax.kernels._matrices.gram import prepare
from expfam_jax.kernels._matrices.matvec import in_blocks, joined
from expfam_jax.kernels._points import Domain
from expfam_jax.models._kernel_family.member import family_of
from expfam_jax.models._kernel_family.nodes import SETS, Space, sobol

# `log_prob` maps this many points at a time, so that its memory does not grow with them.
_BLOCK = 8192


class KernelFamilyFit(Pytree, Outcome):
    """The density p(x) = q(x) exp(ηᵀφ(x) − A). Its values and draws are NaN unless `ok`.

    Attributes:
        natural: η, whose length is the norm of the tilt in the kernel's space.
        log_partition: A.
        error: An estimate of |log ∫p|, from nodes that the fit did not use.
        status: A `Status`, as an integer. It is STALLED if `error` is above the tolerance.
        steps: Those of the solver.
    """

    natural: Array
    log_partition: Array
    error: Array
    status: Array
    _space: Space
    _log_ceiling: Array
    _tolerance: Array
    _key_data: Array
    _nodes: int = static()
    _columns: Labels = static(default=None)
    steps: Any = 0

    @property
    def features(self) -> Nystrom:
        """φ, as `kernels.nystrom` gives it."""
        return self._space.features._replace(_columns=self._columns)

    @property
    def base(self) -> Distribution:
        """q."""
        return self._space.base

    @property
    @fits_as_given
    def member(self) -> Distribution:
        """The density as a member of a `Family` with statistic φ, built anew on each access."""
        self._require_one()
        cube = as_jax(sobol(self._nodes, self._space.loc.size))
        family = family_of(self._space, cube, _as_key(self._key_data), self._tolerance)
        return family.from_natural(self.natural)._named(self._columns)

    @computes_as_given
    def log_prob(self, x: Any) -> Array:
        """The log density at points with any batch axes: −inf where q is zero.

        Raises:
            ValueError: The points are empty, of the wrong shape, or NaN.
        """
        self._require_one()
        x = by_name("x", x, self._columns)
        given, event = as_numbers("x", x), self._space.event_shape
        if given.size == 0 or given.shape[given.ndim - len(event) :] != event:
            raise ValueError(
                f"`x` must hold at least one point of shape {event}, as the data did, but has "
                f"shape {given.shape}."
            )
        if not is_traced(given):
            host = np.asarray(given)
            require("x", host == host, "not be NaN", host, "Drop or fill such entries first.")
        rows = as_float("x", given.reshape(-1, *event), float_dtype(x, self.natural), advice=None)
        points, inside = given.reshape(len(rows), -1), self.base.log_prob(rows)
        inside = on_host(lambda values: values > -np.inf, inside)
        if not is_traced(inside):  # where q is zero, the kernel need not be defined
            index = np.where(inside, np.arange(len(rows)), np.argmax(np.asarray(inside)))
            points = points[index]
        if is_traced(inside) or np.asarray(inside).any():
            self.features.kernel._check_cast("x", points, rows.dtype)
        values = _log_prob(self, padded(rows, size_for(rows, self, width=len(self.natural))))
        return unpadded(values, len(rows), batch_of(given, len(event)))

    @computes_as_given
    def sample(self, key: Array, shape: int | Shape = ()) -> Array:
        """Independent draws by rejection, shaped `shape` + that of a point. No gradient flows."""
        self._require_one()
        require_key(key)
        shape = as_shape(shape)
        return _sample(self, key, math.prod(shape)).reshape(shape + self._space.event_shape)

    def _require_one(self) -> None:
        if self.natural.ndim != 1:
            raise ValueError("This is a batch of fits from `jax.vmap`. Use it inside `jax.vmap`.")


class _Diagnostics(NamedTuple):
    """What tells one failure from another."""

    spread: Array
    bounded: Array
    base_log_mass: Array
    solved: Array
    underflowed: Array


@fits_as_given
def kernel_family(
    k: Any,
    x: Any,
    *,
    key: Array,
    alpha: Any = 0.1,
    base: Distribution | None = None,
    rank: int = 128,
    nodes: int = 16_384,
    tolerance: Any = 5e-3,
    progress: ProgressOption = False,
    throw: bool = True,
) -> KernelFamilyFit:
    """Fit p(x) = q(x) exp(ηᵀφ(x) − A), where φ is the kernel's Nyström feature map.

    It maximises Σ log p(xᵢ) − alpha · |η|²/2. That is maximum entropy relative to q, with the
    data's mean of φ as a `maxent.Soft` target. Works in the dtype of `x`, under jit, vmap and
    grad; failure is then a `status` and NaN.

    Args:
        k: A bounded kernel, such as `RBF` or a Matérn.
        x: Points in a few dimensions, of shape (n, d), or (n,) for points that are numbers.
        key: A random key, for the landmarks and the nodes.
        alpha: The positive ridge penalty. As it grows, p tends to q.
        base: q, a member with a density over such points. By default, the normal distribution
            with the data's mean and covariance.
        rank: The most features to use.
        nodes: How many quasi-random points stand in for the integral; a power of two.
        tolerance: The largest |log ∫p| that fresh nodes may show.
        progress: Report the end of an eager fit on stderr, or to a function of its steps and error.
        throw: If False, a failure gives a result that is not `ok`, with NaN figures, and no error.

    Raises:
        ConvergenceError: The nodes are too few for this density, or the solver stopped short.
        ValueError: An argument is malformed, the kernel is unbounded or indefinite, or the points
            lie in a plane or outside the support of `base`.
    """
    columns, (kernel, x, _) = columns_of(x), prepare(k, x)
    require_key(key)
    size = size_for(x, kernel, key, base, alpha, tolerance)
    rank, nodes = min(as_count("rank", rank, 1), size), as_count("nodes", nodes, 16)
    if nodes & (nodes - 1) or nodes > 2**23:
        raise ValueError(f"`nodes` must be a power of two, up to 2**23, but it is {nodes}.")
    alpha, tolerance = _positive("alpha", alpha, x), _positive("tolerance", tolerance, x)
    if base is not None:
        _require_base(base, x)
        common_labels(("x", columns), ("base", base._labels))
    cure = "Lower `nodes` or `rank`."
    require_room("The nodes' feature table", (SETS * nodes, rank), x.dtype, cure, copies=3)
    with Progress("kernel_family", progress) as line:
        if not is_traced(kernel, x, key, alpha):
            line.update(f"fitting {rank:,} features on {nodes:,} nodes")
        cube, rows = sobol(nodes, x.size // len(x)), (padded(x, size), np.int32(len(x)))
        fit, found = _fit(kernel, *rows, key, alpha, base, cube, tolerance, rank)
        if progress and not is_traced(fit):
            line.step(float(fit.error), int(fit.steps))
    fit = fit._replace(_columns=columns)
    if is_traced(fit):
        return fit
    if int(fit.status) != Status.OK:
        nystrom(kernel, x, key, rank=rank)  # it raises for a kernel that is at fault
        _require_density(found)
        fail(ConvergenceError(_cause(fit, found), status=fit.status, steps=fit.steps), throw)
    return _trimmed(fit)


def _positive(name: str, value: Any, x: Array) -> Array:
    Domain(name).check(as_numbers(name, value), x.dtype)
    return as_float(name, value, x.dtype, advice=None)


def _require_base(base: Distribution, x: Array) -> None:
    require_member("base", base)
    event = base._own_family()._event_shape
    if base.batch_shape or event not in (None, x.shape[1:]):
        raise ValueError(
            f"`base` must be one distribution over points of shape {x.shape[1:]}, but has batch "
            f"shape {base.batch_shape} and event shape {event}."
        )
    cure = "Drop such points, or choose another `base`."
    if not is_traced(values := base.log_prob(x)):
        require("x", np.isfinite(np.asarray(values)), "lie in the support of `base`", x, cure)


def _as_key(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


@compiled(static_argnames="rank")
def _fit(
    kernel: Kernel,
    x: Array,
    count: Array,
    key: Array,
    alpha: Array,
    base: Distribution | None,
    cube: Array,
    tolerance: Array,
    rank: int,
) -> tuple[KernelFamilyFit, _Diagnostics]:
    landmark_key, node_key = jax.random.split(key)
    key_data = jax.random.bits(node_key, (2,), np.uint32)  # NumPy can hold this, and not a key
    own = own_rows(len(x), count).astype(x.dtype)
    normal = MultivariateNormal.fit(x.reshape(len(x), -1), own)
    loc, root = normal.loc, normal.scale_tril
    if base is None:
        base = normal if x.ndim == 2 else Normal(loc[0], root[0, 0])
    space = Space(_nystrom(kernel, x, count, landmark_key, rank)[0], base, loc, root)
    rule = space.rule(space.nodes(cube, _as_key(key_data)))
    features, log_base = space.evaluate(x)

    base_log_mass = jax.nn.logsumexp(rule.log_mass[0])
    targets = maxent.Soft(average(own, features) / count, jnp.sqrt(alpha / count))
    prior = jnp.exp(rule.log_mass[0] - base_log_mass)
    solution = maxent.solve(rule.features[0], targets, prior=prior)
    eta = solution.multipliers

    fixed, found_eta, base_log_mass = lax.stop_gradient((rule, eta, base_log_mass))
    # The nodes follow the data, and may miss a part of q that lies elsewhere.
    error = jnp.maximum(fixed.error(found_eta), jnp.abs(base_log_mass))
    # The solver does not see nodes at which q underflows, so the tilt must give them no mass.
    underflowed = jnp.sum(fixed.weights(found_eta), where=solution.weights == 0) > 1e-6
    spread, bounded = jnp.isfinite(root).all(), space.is_bounded()
    valid = spread & bounded & jnp.isfinite(log_base).all() & (alpha > 0) & (tolerance > 0)
    accurate = (error <= tolerance) & ~underflowed
    status = jnp.where(solution.ok & ~accurate, Status.STALLED, solution.status)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    eta, log_partition, log_ceiling = (
        nan_unless(status == Status.OK, value)
        for value in (eta, rule.log_partition(eta), fixed.log_ceiling(found_eta))
    )
    fit = KernelFamilyFit(
        eta, log_partition, error, status, space, log_ceiling, tolerance, key_data, cube.shape[1]
    )
    fit = fit._replace(steps=solution.steps)
    return fit, _Diagnostics(spread, bounded, base_log_mass, solution.ok, underflowed)


def _require_density(found: _Diagnostics) -> None:
    if not found.spread:
        raise ValueError(
            "`x` must vary in every direction to have a density, but its points lie in a plane or "
            "coincide. Drop constant or collinear columns, or give more points."
        )
    if not found.bounded:
        raise ValueError(
            "`k` must be bounded, or the density may have no finite integral, but k(x, x) keeps "
            "growing away from the data. Use a kernel such as RBF or Matern52."
        )


def _cause(fit: KernelFamilyFit, found: _Diagnostics) -> str:
    _, _, base_log_mass, solved, underflowed = found
    more = f"Raise `nodes` from {fit._nodes:,}"
    if not abs(base_log_mass) <= fit._tolerance:
        return (
            f"The nodes give the base distribution a mass of {np.exp(base_log_mass):.4g}, not 1. "
            f"{more}, or use fewer dimensions. A `base` of your own must have a density over the "
            "points, and about the data's location and spread."
        )
    if underflowed:
        return (
            f"The fit moves mass to where the base density underflows in {fit.error.dtype}, as an "
            "outlier can make it. Use a wider `base` or a larger `alpha`, or transform the data."
        )
    cure = f"{more}, or smooth the density with a longer lengthscale or a larger `alpha`."
    if not solved:
        wider = " Turning on jax_enable_x64 may help too." * (fit.error.dtype == np.float32)
        return f"The solver stopped short of the maximum. {cure}{wider}"
    return (
        f"The nodes are too few to normalise this density: the log of its integral may be off by "
        f"{fit.error:.2g}, against a `tolerance` of {fit._tolerance:.2g}. {cure}"
    )


def _trimmed(fit: KernelFamilyFit) -> KernelFamilyFit:
    phi = fit.features._trimmed()
    natural = unpadded(fit.natural, len(phi.indices))
    return fit._replace(natural=natural, _space=fit._space._replace(features=phi))


@compiled
def _log_prob(fit: KernelFamilyFit, x: Array) -> Array:
    def block(x: Array) -> Array:
        features, log_base = fit._space.evaluate(x)
        return log_base + (dot(features, fit.natural.astype(x.dtype)) - fit.log_partition)

    if len(x) <= _BLOCK:
        return block(x)
    return joined(lax.map(block, in_blocks(x, _BLOCK, "edge")), len(x))


@compiled(static_argnums=2)
def _sample(fit: KernelFamilyFit, key: Array, count: int) -> Array:
    fit = lax.stop_gradient(fit)
    return fit._space.draw(fit.natural, fit._log_ceiling, key, count)
