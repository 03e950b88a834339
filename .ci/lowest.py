"""Print each dependency at the lowest version that pyproject.toml declares, as a pip constraints file."""

import re
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    name, version = re.match(r"([\w-]+)>=([\d.]+)", requirement).groups()
    if name != "torch":  # Its older releases on PyPI are CUDA builds of several gigabytes.
        print(f"{name}=={version}")
