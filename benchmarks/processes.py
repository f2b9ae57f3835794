"""Running a script as a process of its own, as its user would."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

# The modules' bytecode, which installing a package writes and a checkout may lack.
_BYTECODE = tempfile.TemporaryDirectory()


class Finished(NamedTuple):
    output: str
    seconds: float
    system: float
    """The seconds that all its threads spent in the kernel."""


def run_python(script: str, cache: str) -> Finished:
    """With this folder of compiled programs, and without JAX's own cache."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {"PYTHONPYCACHEPREFIX": _BYTECODE.name, "EXPFAM_JAX_CACHE": cache}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return Finished(output, seconds, after.ru_stime - before.ru_stime)
