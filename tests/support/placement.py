"""The ways in which users place a model. The `placement` fixture runs a test under each, pretend and real."""

import contextlib
import tempfile
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.fake_devices import FakeDevices

REAL = {
    "cuda:0": torch.cuda.is_available(),
    "mps": torch.backends.mps.is_available(),
    "default cuda": torch.cuda.is_available(),
    "split": torch.cuda.device_count() > 1,
}
LAYOUTS = [
    *(pytest.param((layout, False), id=f"pretend {layout}") for layout in ("cuda:1", "mps", "default cuda", "split")),
    *(
        pytest.param(
            (layout, True),
            id=f"real {layout}",
            marks=[pytest.mark.accelerator, pytest.mark.skipif(not present, reason="no such device here")],
        )
        for layout, present in REAL.items()
    ),
]


@dataclass
class Placement:
    """`devices` is the simulation, or None on real hardware. "split" puts blocks 2 and 3 on a second card."""

    layout: str
    devices: FakeDevices | None

    @property
    def device(self):
        """Where the user keeps tokens and vectors."""
        return "cuda:0" if self.layout in ("split", "default cuda") else self.layout

    def model(self, family="llama", dtype=torch.float32):
        """The model that `models.build` gives, in this layout."""
        with torch.device("cpu"):
            if self.layout == "split" and models.BRIDGE:
                return _dispatched(family, dtype)
            model = models.build(family, dtype).to(self.device, print_details=False)
        if self.layout == "split":
            model.cfg.n_devices = 2
            for part in [*model.blocks[2:], model.ln_final, model.unembed]:
                part.to("cuda:1")
        return model

    def use(self, result):
        """Do what users do with any result: print, tabulate, plot, move, save and reopen it."""
        repr(result), result._repr_html_()
        for name in ("to_frame", "plot", "explore"):
            if hasattr(result, name):
                getattr(result, name)()
        if hasattr(result, "save"):
            with tempfile.TemporaryDirectory() as folder:
                result.to(self.device).save(f"{folder}/result")
                repr(tj.load(f"{folder}/result"))
        return result


@contextlib.contextmanager
def placed(layout, real):
    default = "cuda:0" if layout == "default cuda" else None
    if real:
        with torch.device(default) if default else contextlib.nullcontext():
            yield Placement(layout, None)
        return
    with FakeDevices(default) as devices:
        yield Placement(layout, devices)
    faults = [f"{line}: {problem}" for line, problem in sorted(devices.faults)]
    assert not faults, "\n" + "\n".join(faults)


def _dispatched(family, dtype):
    """As device_map= does: accelerate spreads the Hugging Face model, and then the bridge wraps it."""
    import accelerate
    from transformer_lens.model_bridge import sources

    wrap = sources.build_bridge_from_module

    def spread_and_wrap(model, *args, **options):
        base, plan = model.base_model_prefix, {}
        for name, child in model.base_model.named_children():
            if isinstance(child, torch.nn.ModuleList):
                plan |= {f"{base}.{name}.{index}": f"cuda:{index // 2}" for index in range(models.LAYERS)}
            else:
                plan[f"{base}.{name}"] = "cuda:1" if name in ("norm", "ln_f", "final_layer_norm") else "cuda:0"
        tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
        plan |= {name: "cuda:0" if tied else "cuda:1" for name, _ in model.named_children() if name != base}
        bridge = wrap(accelerate.dispatch_model(model, plan), *args, **options)
        bridge.cfg.n_devices = 2
        return bridge

    with mock.patch.object(sources, "build_bridge_from_module", spread_and_wrap):
        return models.build(family, dtype)
