"""What every part shares: the pytree base, errors, array checks and blocked reductions."""

import time

IMPORTED = time.time_ns()
"""Before any other of our source was read."""
