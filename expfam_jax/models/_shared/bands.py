"""XLA has no triangular or symmetric product, but bands of rows skip most of the other half."""

import itertools


def bands(size: int, least: int, most: int = 8) -> list[tuple[int, int]]:
    """The ends of up to `most` even bands, each of `least` rows or more if there are so many."""
    count = min(max(size // least, 1), most)
    return list(itertools.pairwise(size * i // count for i in range(count + 1)))
