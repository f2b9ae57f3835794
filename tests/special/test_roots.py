"""The bracketed search, where the answer is known to the last bit."""

import jax
import numpy as np
import pytest

from expfam_jax._special.roots import Bracket, bisect


def test_bisection_ends_on_neighbours_whatever_the_sign_and_size(dtype):
    roots = np.array([-1e30, -3.3, -1e-25, 1e-25, 0.7, 1e30], dtype)
    most = np.full_like(roots, 1e35)
    low, high = jax.jit(lambda: bisect(lambda x: x >= roots, -most, most))()
    np.testing.assert_array_equal([low, high], [np.nextafter(roots, -most), roots])


def test_bisection_of_whole_numbers(dtype):
    roots = np.append(np.arange(-9, 10), [-123_457, 7_654_321]).astype(dtype)
    for low, high in (roots - 1, roots), (roots - 3, roots + 2), (0 * roots - 1e9, 0 * roots + 1e9):
        found = bisect(lambda k: k >= roots, low, high, whole=True)
        np.testing.assert_array_equal(found, [roots - 1, roots])


@pytest.mark.parametrize("propose", [lambda x: x * np.nan, lambda x: x * (1 - 1e-9), np.negative])
def test_useless_proposals_do_not_stop_the_search(propose):
    roots = np.array([1e-200, 0.3, 0.5, np.nan])
    bracket = Bracket(np.full(4, 0.5), np.zeros(4), np.ones(4), np.zeros(4, bool))
    while not bracket.done.all():
        bracket = bracket.narrowed(bracket.x - roots, propose(bracket.x))
        assert bracket.steps < 150
    np.testing.assert_allclose(bracket.x, roots, rtol=3e-16)
