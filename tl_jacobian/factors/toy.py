"""The paper's small transformer: making, saving and reopening it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tl_jacobian.core.checks import check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, Device
from tl_jacobian.core.display import count
from tl_jacobian.core.result import Result
from tl_jacobian.core.storage import PathLike, load
from tl_jacobian.host.model import Host, Model
from tl_jacobian.host.toy import build_toy, toy_sizes, toy_weights
from tl_jacobian.worlds import World


def toy_transformer(
    world: World,
    *,
    seed: int = 0,
    n_layers: int = 4,
    d_model: int = 120,
    n_heads: int = 3,
    n_ctx: int = 8,
    device: Device = "cpu",
) -> Model:
    """A small untrained transformer that reads a world's tokens, for `train_on_world`. The defaults are the paper's.

    It has ReLU, LayerNorm, learned positions and d_mlp = 4·d_model. Weights have standard deviation 0.8/√d_model.

    Args:
        world: sets the vocabulary, which is the world's tokens and BOS.
        seed: fixes the weights, which are the same on every host and device.
        n_layers: the number of blocks.
        d_model: the width of the stream, which must be a multiple of `n_heads`.
        n_heads: the attention heads in each block.
        n_ctx: the tokens that it reads, with BOS.
        device: where the model goes.

    Returns:
        A TransformerBridge or a HookedTransformer, whichever the installed TransformerLens has, in eval mode.

    Example:
        >>> world = tj.worlds.five_factors()
        >>> toy = tj.toy_transformer(world)
        >>> logits = toy(world.sample(2, 7).with_bos())
    """
    check_world(world)
    d_model, n_heads = check_int("d_model", d_model, 1), check_int("n_heads", n_heads, 1)
    if d_model % n_heads:
        raise ValueError(f"d_model must be a multiple of n_heads, but got {d_model} and {n_heads}.")
    sizes = {
        "n_layers": check_int("n_layers", n_layers, 1),
        "d_model": d_model,
        "n_heads": n_heads,
        "d_head": d_model // n_heads,
        "d_mlp": 4 * d_model,
        "n_ctx": check_int("n_ctx", n_ctx, 2),
        "d_vocab": world.vocab_size + 1,
    }
    n_weights = d_model * (2 * sizes["d_vocab"] + sizes["n_ctx"] + 12 * d_model * sizes["n_layers"])
    masks = sizes["n_layers"] * sizes["n_ctx"] ** 2
    remedy = "Lower d_model, n_layers or n_ctx, or use fewer factors."
    check_fits(f"a model of {n_weights:,} weights", 8 * n_weights + 2 * masks, remedy, device)
    generator = seeded(seed)
    model = build_toy(sizes, device)
    for name, view in sorted(toy_weights(model).items()):
        if name.endswith("bias"):
            view.zero_()
        elif view.ndim > 1:
            view.copy_(torch.randn(view.numel(), generator=generator, device=CPU).view(view.shape) * 0.8 / d_model**0.5)
    return model.eval()


@dataclass(frozen=True, eq=False, repr=False)
class SavedToy(Result, tag="SavedToy"):
    """A toy's sizes and flattened weights, which any supported host can rebuild."""

    sizes: dict[str, int]
    weights: dict[str, Tensor]

    def build(self, device: Device = "cpu") -> Model:
        """The model, on `device`."""
        model = build_toy(self.sizes, device).to(self.weights["embed.weight"].dtype)
        for name, view in toy_weights(model).items():
            view.copy_(self.weights[name].view(view.shape))
        return model.eval()

    def _answer(self) -> str:
        return f"{count(self.sizes['n_layers'], 'layer')}, d_model {self.sizes['d_model']}; build() makes the model"


def save_toy(model: Model, path: PathLike) -> None:
    """Write a `model` that `toy_transformer` made, trained or not, to the file `path`. `load_toy` reopens it."""
    sizes = toy_sizes(model)
    SavedToy(sizes, {name: view.flatten() for name, view in toy_weights(model).items()}).save(path)


def load_toy(path: PathLike, *, device: Device = "cpu") -> Model:
    """Reopen the toy that `save_toy` wrote to `path`, on `device`, as a model of whichever host is installed."""
    saved = load(path)
    if not isinstance(saved, SavedToy):
        raise ValueError(f"{path} holds a {type(saved).__name__}, not a toy model. Open it with load.")
    return saved.build(device)


def check_world(world: Any) -> None:
    if not isinstance(world, World):
        raise TypeError(f"world must be a World, such as worlds.five_factors(), but got {type(world).__name__}.")


def sequence_length(host: Host, world: World, length: int | None) -> int:
    """How many tokens follow BOS, once it is clear that the model can read this world."""
    check_world(world)
    if host.d_vocab != world.vocab_size + 1:
        raise ValueError(
            f"the model's vocabulary has {host.d_vocab:,} tokens, but this world needs {world.vocab_size + 1:,}: "
            f"its own {world.vocab_size:,}, and BOS. Build the model with toy_transformer(world)."
        )
    length = max(1, host.n_ctx - 1) if length is None else check_int("length", length, 1)
    if length >= host.n_ctx:
        raise ValueError(
            f"BOS and {length} tokens do not fit in the model's context of {host.n_ctx}. Lower length=, or build "
            "the model with a larger n_ctx."
        )
    return length
