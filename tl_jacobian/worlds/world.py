"""A world: factors that emit one token together."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.checks import as_tensor, check_fits, check_int, seeded
from tl_jacobian.core.devices import CPU, Device, precise_device
from tl_jacobian.core.display import Shown, count
from tl_jacobian.core.result import Result
from tl_jacobian.worlds import joint
from tl_jacobian.worlds.factor import FREE, Factor, Walk

IMPOSSIBLE = 1e-14  # A token this unlikely has probability zero, up to rounding.
MAX_ENUMERATED = 2**22
SAMPLED = 8192


@dataclass(frozen=True, eq=False, repr=False)
class World(Result, tag="World"):
    """A process that emits tokens, and whose beliefs and probabilities are known exactly.

    Make one with the functions of `tj.worlds`. At each step, each of its `factors` emits a *subtoken*, and the token
    is those in mixed radix, with factor 0 most significant. `noise` is the kind that `noisy` added, if any, and
    `epsilon` is its level.

    Methods take token ids `[n, length]`, without BOS, as a list, array or tensor. Entry t of a result is after token t.
    Probabilities and beliefs are float64, on the device of the tokens, or for MPS on the CPU.
    """

    factors: tuple[Factor, ...]
    noise: Literal["channel", "mixture"] | None = None
    epsilon: float = 0.0

    _reading: ClassVar[str] = (
        "Each factor has hidden states of its own. A belief for each needs far fewer dimensions than one joint belief."
    )

    @property
    def vocab_size(self) -> int:
        """How many tokens the world can emit. BOS is not one of them."""
        return math.prod(self.vocab_sizes)

    @property
    def vocab_sizes(self) -> list[int]:
        """How many subtokens each factor can emit."""
        return [factor.vocab_size for factor in self.factors]

    @property
    def bos(self) -> int:
        """The id that starts a model's input: the one just past the world's own tokens."""
        return self.vocab_size

    @property
    def factored_dims(self) -> int:
        """The dimensions that hold a separate belief for each factor."""
        return sum(factor.n_states - 1 for factor in self.factors)

    @property
    def joint_dims(self) -> int:
        """The dimensions that hold one belief over every combination of the factors' states."""
        return math.prod(factor.n_states for factor in self.factors) - 1

    @property
    def is_independent(self) -> bool:
        """Whether the factors have nothing to do with each other: there is no chain and no noise."""
        return not self.noise and not any(factor.control for factor in self.factors)

    def sample(self, n: int, length: int, *, seed: int = 0, device: Device = "cpu") -> Sample:
        """Draw sequences from the world.

        Args:
            n: how many sequences.
            length: the tokens in each, not counting BOS.
            seed: fixes the draw. CUDA draws other sequences from it than the CPU and MPS do.
            device: where the tokens go.

        Returns:
            A `Sample`, with the tokens, the beliefs and the hidden states.

        Example:
            >>> sample = tj.worlds.five_factors().sample(100, 7)
            >>> inputs, beliefs = sample.with_bos(), sample.beliefs[0]
        """
        home, device = device, precise_device(device)
        shape = n, length = check_int("n", n, 1), check_int("length", length, 1)
        per_token = 8 * sum(factor.n_states + 3 for factor in self.factors)
        check_fits(f"a sample of {n:,} x {length:,} tokens", n * length * per_token, "Lower n.", device)
        generator = seeded(seed, device)
        given = [torch.full(shape, FREE, device=device)] * len(self.factors)
        if self.noise:
            replaced = torch.rand(shape, generator=generator, dtype=torch.float64, device=device) < self.epsilon
            uniform = torch.randint(self.vocab_size, shape, generator=generator, device=device)
            if self.noise == "mixture":
                given = [torch.where(replaced, z, FREE) for z in self.split(uniform)]
        walks = self._walk(given, generator)
        tokens = self.join([walk.subtokens for walk in walks])
        emitted = tokens, int(torch.randint(2**62, (), generator=generator, device=device))
        if self.noise == "channel":
            return Sample(torch.where(replaced, uniform, tokens).to(home), self, None, emitted)
        if self.noise:
            self._refuse_impossible(tokens, torch.stack([walk.probs for walk in walks]))
        return Sample(tokens.to(home), self, [walk.beliefs for walk in walks], emitted)

    def beliefs(self, tokens: Any) -> list[Float[Tensor, "n length d"]]:
        """For each factor, its belief after each of the `tokens`. Under the noisy channel these are marginals."""
        return self.factor_beliefs([state[:, 1:] for state in self.filter(tokens)[0]])

    def joint_beliefs(self, tokens: Any) -> Float[Tensor, "n length joint"]:
        """The belief over every combination of the factors' states, after each of the `tokens`."""
        ids = self._read(tokens)
        joint.check_joint_fits(self.factors, 2 * ids.numel(), ids.device)
        return joint.kronecker([state[:, 1:] for state in self.filter(ids)[0]])

    def log_prob(self, tokens: Any) -> Float[Tensor, " n"]:
        """The natural logarithm of the probability of each sequence in `tokens`."""
        return self.filter(tokens)[1].log().sum(1)

    def next_token_probs(self, tokens: Any) -> Float[Tensor, "n length vocab"]:
        """The distribution of the token that follows each of the `tokens`: what the best possible model predicts."""
        return self.predict([state[:, 1:] for state in self.filter(tokens)[0]])

    def optimal_loss(self, length: int = 8, *, seed: int = 0) -> float:
        """The least possible mean cross-entropy, in nats, over the first `length` tokens.

        It is exact where the sequences can be enumerated, a factor at a time if they are independent.
        Otherwise it is the mean of the exact entropies along 8,192 sequences, which `seed` draws.
        """
        length = check_int("length", length, 1)
        if self.is_independent and len(self.factors) > 1:
            return sum(World((factor,)).optimal_loss(length, seed=seed) for factor in self.factors)
        return self._mean_over_histories(_entropy, length, seed)

    def factored_gap(self, length: int = 8, *, seed: int = 0) -> float:
        """The mean KL, in nats, from the optimal prediction to the product of its marginals over the factors.

        No model that predicts its factors separately can get a lower KL on the first `length` tokens. It is 0 for
        independent factors. Like `optimal_loss`, it is exact where the sequences can be enumerated, and otherwise
        a mean along 8,192 sequences, which `seed` draws.
        """
        length = check_int("length", length, 1)
        if self.is_independent or len(self.factors) == 1:
            return 0.0
        gap = self._mean_over_histories(lambda p: sum(map(_entropy, self.marginals(p))) - _entropy(p), length, seed)
        return gap if gap > 1e-12 else 0.0

    def _mean_over_histories(self, measure: Callable[[Tensor], Tensor], length: int, seed: int) -> float:
        """The expected `measure` of the optimal prediction, averaged over the first `length` tokens."""
        if self.vocab_size ** min(length, 64) > MAX_ENUMERATED:
            chunks = self.sample(SAMPLED, length, seed=seed).tokens.split(max(1, 2**21 // (length * self.vocab_size)))
            predictions = (self.predict([s[:, :-1] for s in self.filter(chunk)[0]]) for chunk in chunks)
            return sum(float(measure(probs).sum()) for probs in predictions) / (SAMPLED * length)
        tokens, total = torch.zeros(1, 0, dtype=torch.long, device=CPU), 0.0
        for t in range(length):
            states, probs = self._filter(tokens)
            following = self.predict([state[:, -1] for state in states])
            total += float(probs.prod(1) @ measure(following))
            if t + 1 < length:
                rows, ids = (following > IMPOSSIBLE).nonzero().T
                tokens = torch.cat([tokens[rows], ids[:, None]], 1)
        return total / length

    def split(self, tokens: Any) -> list[Int[Tensor, "..."]]:
        """For each factor, its subtokens in `tokens`, which is one id or a list, array or tensor of any shape."""
        return list(torch.unravel_index(_ids("token", tokens, self.vocab_size, is_token=True), self.vocab_sizes))

    def join(self, subtokens: Sequence[Any]) -> Int[Tensor, "..."]:
        """The inverse of `split`: token ids, from an integer, list, array or tensor of `subtokens` for each factor."""
        if len(subtokens) != len(self.factors):
            raise ValueError(f"pass subtokens for each of the {len(self.factors)} factors, not for {len(subtokens)}.")
        parts = [
            _ids(f"factor {i}'s subtoken", z, size) for i, (z, size) in enumerate(zip(subtokens, self.vocab_sizes))
        ]
        tokens = torch.tensor(0, device=next((part.device for part in parts if not part.is_cpu), CPU))
        for size, part in zip(self.vocab_sizes, parts):
            tokens = tokens * size + part.to(tokens.device)
        return tokens.contiguous()

    def marginals(self, probs: Float[Tensor, "... vocab"]) -> list[Float[Tensor, "... token"]]:
        """For each factor, the distribution of its subtoken under `probs`, such as a model's softmax.

        The last axis of `probs` runs over the tokens. An entry for BOS is dropped.
        """
        sizes, probs = self.vocab_sizes, as_tensor(probs)
        if probs.shape[-1:] not in ((self.vocab_size,), (self.vocab_size + 1,)):
            raise ValueError(
                f"probs must end in an axis over this world's {self.vocab_size:,} tokens, with or without BOS, but has "
                f"shape {tuple(probs.shape)}."
            )
        probs = probs[..., : self.vocab_size]
        return [probs.unflatten(-1, (math.prod(sizes[:i]), size, -1)).sum((-3, -1)) for i, size in enumerate(sizes)]

    def filter(self, tokens: Any) -> tuple[list[Float[Tensor, "n length+1 d"]], Float[Tensor, "n length"]]:
        """The *states* before the first of the `tokens` and after each, and each token's probability.

        States are a belief for each factor, or under the noisy channel one joint belief.
        """
        return self._filter(self._read(tokens))

    def _filter(self, ids: Int[Tensor, "n length"]) -> tuple[list[Tensor], Tensor]:
        if self.noise == "channel":
            beliefs, probs = joint.filter_channel(self.factors, self.epsilon, self.split(ids))
            return [beliefs], probs
        walks = self._walk(self.split(ids))
        each = torch.stack([walk.probs for walk in walks])
        self._refuse_impossible(ids, each)
        return [walk.beliefs for walk in walks], self._mix(each.prod(0))

    def factor_beliefs(self, states: Sequence[Tensor]) -> list[Float[Tensor, "... d"]]:
        """Each factor's belief, from `states` that `filter` gave."""
        return joint.marginals(self.factors, states[0]) if self.noise == "channel" else list(states)

    def predict(self, states: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> Float[Tensor, "... vocab"]:
        """The distribution of the next token, in `dtype`, from `states` that `filter` gave."""
        shape, device = states[0].shape[:-1], states[0].device
        check_fits(
            f"{shape.numel():,} distributions over {self.vocab_size:,} tokens",
            2 * shape.numel() * self.vocab_size * dtype.itemsize,
            "Use fewer sequences or factors.",
            device,
        )
        if self.noise == "channel":
            return self._mix(joint.emit(self.factors, states[0].flatten(0, -2)).clamp(min=0).to(dtype)).view(*shape, -1)
        # From the last factor back, so that the long axis is the inner one.
        probs = torch.ones(*shape, 1, 1, dtype=dtype, device=device)
        for factor, belief in zip(reversed(self.factors), reversed(states)):
            table = torch.tensordot(belief, factor.emissions(device), 1).clamp(min=0).to(dtype)
            probs = (table[..., None] * probs[..., None, :, :]).flatten(-2)
        return self._mix(probs[..., 0, :])

    def _mix(self, probs: Tensor) -> Tensor:
        return (1 - self.epsilon) * probs + self.epsilon / self.vocab_size if self.noise else probs

    def _walk(self, given: Sequence[Tensor], generator: torch.Generator | None = None) -> list[Walk]:
        walks: list[Walk] = []
        for factor, subtokens in zip(self.factors, given):
            walks.append(factor.walk(subtokens, walks[-1].subtokens if walks else None, generator))
        return walks

    def _read(self, tokens: Any) -> Int[Tensor, "n length"]:
        ids = torch.atleast_2d(_ids("token", tokens, self.vocab_size, is_token=True))
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"tokens must be [n, length] and not empty, but has shape {tuple(ids.shape)}.")
        return ids.to(precise_device(ids.device))

    def _refuse_impossible(self, tokens: Tensor, probs: Float[Tensor, "factor n length"]) -> None:
        impossible = ~(probs > IMPOSSIBLE).all(0)
        if impossible.any():
            row, t = impossible.nonzero()[0].tolist()
            hint = ' Noise of kind="mixture" cannot update on such a token: use kind="channel".' if self.noise else ""
            raise ValueError(
                f"sequence {row} is impossible in this world: token {tokens[row, t]} at position {t} has "
                f"probability {'zero without the noise' if self.noise else 'zero'}.{hint}"
            )

    def _answer(self) -> str:
        joined = "".join((" → " if f.control else " × ") + f.name for f in self.factors)[3:]
        noise = f", {self.noise} noise {self.epsilon:g}" if self.noise else ""
        return f"{joined}{noise}; {self.vocab_size:,} tokens"

    def _preview(self) -> pd.DataFrame:
        rows = [(factor.name, factor.n_states, factor.vocab_size) for factor in self.factors]
        return pd.DataFrame(rows, columns=["name", "states", "subtokens"]).rename_axis("factor")


@dataclass(frozen=True, eq=False, repr=False)
class Sample(Shown):
    """Sequences from a `world`. The `tokens` are `[n, length]`, without BOS.

    `beliefs` and `hidden_states` are lists with an entry for each factor. Their entry t is after token t.
    """

    tokens: Int[Tensor, "n length"]
    world: World
    _states: list[Tensor] | None = None
    _emitted: tuple[Tensor, int] | None = None  # The tokens before any noise, and a seed for the hidden states.

    @cached_property
    def states(self) -> list[Float[Tensor, "n length+1 d"]]:
        """What `World.filter` gives. Under the noisy channel it is computed on first use."""
        return self._states or self.world.filter(self.tokens)[0]

    @cached_property
    def beliefs(self) -> list[Float[Tensor, "n length d"]]:
        """For each factor, the best possible observer's belief about its state after each token."""
        return self.world.factor_beliefs([state[:, 1:] for state in self.states])

    @cached_property
    def hidden_states(self) -> list[Int[Tensor, "n length"] | None]:
        """The state that each factor is really in after each token; its belief is the distribution of that.

        A factor with negative entries, such as a Bloch walk, has no such states, and gets None.
        """
        world = self.world
        if self._emitted is None:
            raise ValueError("only a sample that world.sample drew has hidden states.")
        if world.noise == "mixture" or not any(factor.is_markov for factor in world.factors):
            raise ValueError(
                f'{world} has no hidden states. They need a factor with no negative entries, and no "mixture" noise.'
            )
        tokens, seed = self._emitted
        walks, generator = world._walk(world.split(tokens)), seeded(seed, tokens.device)
        causes = [None, *(walk.subtokens for walk in walks)]
        return [
            factor.hidden_path(walk, cause, generator) if factor.is_markov else None
            for factor, walk, cause in zip(world.factors, walks, causes)
        ]

    def with_bos(self) -> Int[Tensor, "n length+1"]:
        """The tokens as a model reads them, with BOS first."""
        return torch.nn.functional.pad(self.tokens, (1, 0), value=self.world.bos)

    def _answer(self) -> str:
        return f"{count(len(self.tokens), 'sequence')} of {count(self.tokens.shape[1], 'token')}"


def _ids(noun: str, value: Any, size: int, *, is_token: bool = False) -> Int[Tensor, "..."]:
    ids = as_tensor(value)
    if ids.numel() and (ids.is_floating_point() or ids.dtype == torch.bool):
        raise TypeError(f"{noun}s must be integer ids, but are {ids.dtype}.")
    ids = ids.long()
    if ids.numel() and (ids.min() < 0 or ids.max() >= size):
        bad = int(ids.min() if ids.min() < 0 else ids.max())
        hint = " That is BOS: leave it out." if is_token and bad == size else ""
        raise ValueError(f"{noun} {bad:,} is outside the vocabulary, 0 to {size - 1:,}.{hint}")
    return ids


def _entropy(probs: Float[Tensor, "... vocab"]) -> Float[Tensor, "..."]:
    return torch.special.entr(probs).sum(-1)
