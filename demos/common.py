"""What the demos share: their command line, and where their figures go."""

import argparse
import sys
from pathlib import Path

from matplotlib import pyplot

import tl_jacobian as tj

IN_NOTEBOOK = "ipykernel" in sys.modules


class Demo:
    def __init__(self, name, extra_options=None):
        parser = argparse.ArgumentParser(prog=f"{name}.py")
        parser.add_argument("--quick", action="store_true", help="a much smaller run, of under a minute")
        parser.add_argument("--out", type=Path, default=Path("demo-output", name), help="the folder for the figures")
        parser.add_argument("--prompts", help="text to use, one passage a line; by default, the sample passages")
        for flag, settings in (extra_options or {}).items():
            parser.add_argument(flag, **settings)
        self.options = parser.parse_args([] if IN_NOTEBOOK else None)
        try:
            self.passages = tj.read_prompts_file(self.options.prompts) if self.options.prompts else tj.sample_passages()
        except (OSError, ValueError) as error:
            parser.error(str(error))
        self.out = self.options.out
        self.out.mkdir(parents=True, exist_ok=True)

    def size(self, full, quick):
        return quick if self.options.quick else full

    def show(self, drawn, name):
        """Save a figure, given it or any part of it. A notebook also displays it."""
        drawn.figure.savefig(self.out / f"{name}.png", dpi=130)
        print(f"[{self.out / name}.png]")
        if IN_NOTEBOOK:
            pyplot.show()
        pyplot.close(drawn.figure)
