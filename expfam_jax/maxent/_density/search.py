"""Searching the support: for where the mass must lie, and for peaks between the nodes."""

import itertools
from collections.abc import Callable

import numpy as np

from expfam_jax.maxent._density.input import Request, require_features
from expfam_jax.maxent._density.quadrature import Cells

Score = Callable[[np.ndarray], np.ndarray]

UNDEFINED = "Narrow `support` to where it is defined."
# An infinite end is examined out to this many times the window's width.
_REACH = 2.0**332
_STARTS = 8
_MAX_CROSSINGS = 256


def climb(
    score: Score, points: np.ndarray, radius: np.ndarray, box: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The highest points within about `radius` of each of `points`, and their scores."""
    count, dimensions = points.shape
    side = {1: 65, 2: 9, 3: 5}[dimensions]
    stencil = np.array(list(itertools.product(np.linspace(-1, 1, side), repeat=dimensions)))
    stencil = stencil[np.argsort(np.abs(stencil).sum(axis=1))]  # ties stay where they are
    inner = np.nextafter(box, box[:, ::-1])
    for _ in range({1: 11, 2: 20, 3: 36}[dimensions]):
        trial = np.clip(points[:, None] + radius[:, None] * stencil, *inner.T)
        heights = score(trial.reshape(-1, dimensions)).reshape(count, -1)
        heights = np.where(np.isnan(heights), -np.inf, heights)
        points, radius = trial[np.arange(count), heights.argmax(axis=1)], radius * 2 / (side - 1)
    return points, heights.max(axis=1)


def summits(
    score: Score, cells: Cells, box: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Climb from the best nodes: the points reached, their scores, and the nodes' scores."""
    nodes = cells.rule()[0]
    flat = nodes.reshape(-1, len(box))
    heights = score(flat)
    if len(box) == 1:
        return _line_summits(score, flat[:, 0], heights, box)
    # The best cells crowd round one peak, so start from all over the box as well.
    heights = heights.reshape(nodes.shape[:2]).max(axis=1)
    spread = Cells(box[None, :, 0], box[None, :, 1])
    for _ in range(2):
        spread = spread.halve(np.ones(spread.low.shape, bool))
    starts = cells.pick(np.argsort(-heights)[:_STARTS]).join(spread)
    nodes = starts.rule()[0]
    best = score(nodes.reshape(-1, len(box))).reshape(nodes.shape[:2]).argmax(axis=1)
    radius = (starts.high - starts.low) / 2
    points, tops = climb(score, nodes[np.arange(len(best)), best], radius, box)
    return points, tops, np.array([heights[cells.around(p[None])[:, 0]].max() for p in points])


def crossings(request: Request, column: int, target: float) -> tuple[np.ndarray, float, float]:
    """On a line, points where a feature crosses `target`; and the feature's range."""

    def feature(points: np.ndarray) -> np.ndarray:
        return request.statistic(points)[:, column]

    x = _probes(request)
    values = request.statistic(x[:, None])
    modest = np.abs(x) < 100  # further out, NaN may be no more than overflow
    require_features(np.where(np.isnan(values), np.nan, 0)[modest], x[modest], UNDEFINED)
    extremes = [
        _line_summits(score, x, sign * values[:, column], request.box)[0][:, 0]
        for sign, score in ((1, feature), (-1, lambda points: -feature(points)))
    ]
    x = np.unique(np.concatenate([x, *extremes]))
    found = feature(x[:, None])
    x, found = x[~np.isnan(found)], found[~np.isnan(found)]
    above = found > target
    index = np.flatnonzero(above[1:] != above[:-1])
    index = index[np.argsort(np.abs(x[index]))[:_MAX_CROSSINGS]]
    low, high, rows = x[index], x[index + 1], np.arange(len(index))
    for _ in range(11 * bool(len(index))):
        trial = np.linspace(low, high, 33, axis=1)
        changed = (feature(trial.reshape(-1, 1)) > target).reshape(-1, 33) != above[index, None]
        first = np.maximum(changed.argmax(axis=1), 1)
        low, high = trial[rows, first - 1], trial[rows, first]
    return np.sort(high), found.min(), found.max()


def first_window(roots: list[np.ndarray], box: np.ndarray) -> tuple[float, float]:
    """The shortest interval in which every feature meets its target, as it must amid the mass."""
    roots = [r for r in roots if len(r)] or [np.clip([0.0], *box[0])]
    every = np.unique(np.concatenate(roots))
    ends = np.max([np.append(r, np.inf)[np.searchsorted(r, every)] for r in roots], axis=0)
    best = np.argmin(ends - every)
    centre, width = (every[best] + ends[best]) / 2, ends[best] - every[best]
    least = max(1e-13 * abs(centre), 1e-70)
    if width <= least:
        gaps = np.abs(np.append(every, box[0]) - centre)
        gaps = gaps[(gaps > least) & (gaps < np.inf)]
        width = gaps.min() if len(gaps) else max(abs(centre), 1.0)
    return max(centre - width, box[0, 0]), min(centre + width, box[0, 1])


def beyond(request: Request, edge: float, end: float, width: float, cuts: np.ndarray) -> Cells:
    """Cells that double in length from `edge` to `end`, or until the features overflow."""
    steps = width * (2.0 ** np.arange(np.log2(_REACH)) - 1) / 4
    steps = steps[steps < abs(end - edge)]
    edges = np.append(edge + np.sign(end - edge) * steps, end if np.isfinite(end) else edge)
    cells = Cells.between(edges).cut(cuts)
    if np.isfinite(end):
        return cells
    nodes = cells.rule()[0]
    usable = np.abs(request.statistic(nodes.reshape(-1, 1))).reshape(len(nodes), -1) < 1e200
    outward = slice(None, None, 1 if end > edge else -1)
    return cells.pick(np.logical_and.accumulate(np.all(usable[outward], axis=1))[outward])


def _probes(request: Request) -> np.ndarray:
    low, high = request.box[0]
    ladder = 10.0 ** np.append(np.arange(-60.03, 60, 1 / 16), np.arange(-2.0001, 6, 1 / 1024))
    hints = np.unique(request.hints)
    parts = [ladder, -ladder, low + ladder, high - ladder, hints[:: len(hints) // 1000 + 1]]
    span = (low, high) if np.isfinite(high - low) else np.clip([-10, 10], low, high)
    parts.append(span[0] + (span[1] - span[0]) * (np.arange(4096) + 0.382) / 4096)
    x = np.unique(np.concatenate(parts))
    return x[(x > low) & (x < high)]


def _line_summits(
    score: Score, x: np.ndarray, heights: np.ndarray, box: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    heights = np.where(np.isnan(heights), -np.inf, heights)
    padded = np.pad(heights, 1, constant_values=-np.inf)
    peaks = np.flatnonzero((heights >= padded[:-2]) & (heights >= padded[2:]))
    # A run of peaks is a plateau, and counts once.
    peaks = peaks[np.diff(peaks, prepend=-2) > 1]
    peaks = peaks[np.argsort(-heights[peaks])[:_STARTS]]
    gaps = np.pad(np.diff(x), 1, mode="edge")
    radius = np.maximum(gaps[peaks], gaps[peaks + 1])
    return *climb(score, x[peaks, None], radius[:, None], box), heights[peaks]
