"""Print pip constraints that pin each requirement at its declared lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for line in project["dependencies"] + extras["estimators"] + extras["plot"] + extras["interop"]:
    print(re.sub(r">=([\w.]+).*", r"==\1", line))
