"""Use each part of an installed wheel that has no extras beside it."""

import importlib.util
from pathlib import Path

import jax
import numpy as np

import expfam_jax
from expfam_jax import families, kernels, maxent

package = Path(expfam_jax.__file__).parent
assert "site-packages" in package.parts and (package / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ["pandas", "matplotlib", "sklearn"]))

faces = np.arange(1.0, 7.0)
assert np.isclose(families.Normal.fit(faces).mean(), 3.5)
assert np.isclose(maxent.solve(faces, 4.5).weights[-1], 0.347494)
assert np.isclose(maxent.calibrate({"face": faces}, {"face": 4.5}).weights[-1], 0.347494)
assert kernels.check_psd(kernels.gram(kernels.RBF(), faces)).ok
print(f"The installed wheel works with JAX {jax.__version__}.")
