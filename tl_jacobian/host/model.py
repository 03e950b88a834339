"""Running the user's model, on either host."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_jacobian.core.fallback import agree
from tl_jacobian.core.precision import full_precision
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.host import memory
from tl_jacobian.host.facts import ModelFacts, check_model, check_weights
from tl_jacobian.host.fingerprint import weight_processing, weights_checksum
from tl_jacobian.host.hooks import ActiveHooks
from tl_jacobian.host.layout import Layout, own_pass
from tl_jacobian.host.state import OrdinaryTensors, exclusive, frozen, model_lock
from tl_jacobian.host.taps import Edit, OwnHook, Tap, attached, replaced, switched
from tl_jacobian.host.versions import host_class, host_version

if TYPE_CHECKING:  # Each host lacks the other's class, so a checker cannot be given either.
    Model: TypeAlias = Any
else:
    Model = nn.Module
"""A TransformerBridge or a HookedTransformer."""


class StopPass(Exception):
    """Raised from a hook to end a forward pass that has given all that is needed."""


class Host(ModelFacts):
    """A view of the user's model that lasts for one analysis. It copies and changes nothing."""

    budget = memory.budget
    batch_tokens = memory.batch_tokens
    graph_tokens = memory.graph_tokens
    matrices_at_once = memory.matrices_at_once
    token_bytes = property(memory.token_bytes)

    def __init__(self, model: Any) -> None:
        check_model(model)
        check_weights(model)
        with model_lock(model):
            super().__init__(model)
            self.hooks = ActiveHooks(self.modules)
        self._made_for_inference = any(parameter.is_inference() for parameter in model.parameters())

    def refresh(self) -> None:
        """Look again at what is attached to the model."""
        self.find_modules()
        self.hooks = ActiveHooks(self.modules)

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """For a while, be a view of the model without the user's hooks."""
        with self.hooks.muted(), replaced([(self, "hooks", self.hooks.none())]):
            yield

    @contextmanager
    def measuring(self, *, grad: bool = False) -> Iterator[None]:
        """Turn off dropout, autocast and TF32, and freeze the weights unless `grad`. All is restored on exit."""
        weights = [] if grad else self.model.parameters()
        with self.mode(training=False), full_precision(), torch.set_grad_enabled(grad), frozen(weights):
            yield

    @contextmanager
    def mode(self, *, training: bool) -> Iterator[None]:
        """Have the model to ourselves in train or eval mode, outside inference mode, where gradients would be zero."""
        with ExitStack() as stack:
            stack.enter_context(exclusive(self.model))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autocast(self.device.type, enabled=False))
            stack.enter_context(switched(self.modules, training=training))
            yield

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Build a graph, even through weights, or tensors in hooks, that were made under `inference_mode`."""
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            if self._made_for_inference or any(hook.description is None for hook in self.hooks.all):
                stack.enter_context(OrdinaryTensors())
            yield

    def forward(
        self, tokens: Int[Tensor, "batch pos"], layout: Layout | None = None, **options: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        """The model's logits. Every token counts as real, so any padding must be on the right."""
        self.hooks.check_unchanged()
        tokens = tokens.to(self.device)
        if not self.is_bridge:  # Without a mask, HookedTransformer can take BOS and EOS for padding.
            options.setdefault("attention_mask", torch.ones_like(tokens))
        elif "past_key_values" not in options:
            options["use_cache"] = False
        with ExitStack() as stack:
            stack.enter_context(replaced(self._fused_gelus))
            for block in self.model.blocks if len(self.devices) > 1 and not self.is_bridge else ():
                stack.enter_context(block.register_forward_pre_hook(OwnHook(_bring_mask), with_kwargs=True))
            stack.enter_context(own_pass(layout or Layout.whole(*tokens.shape)))
            if torch.is_grad_enabled() or self._made_for_inference:
                stack.enter_context(self.differentiating() if torch.is_grad_enabled() else OrdinaryTensors())
            logits = self.model(tokens, **options)
        self.check_rows(logits, len(tokens))
        return logits

    def check_rows(self, activation: Tensor, n_prompts: int) -> None:
        """A hook that holds something for each row of the user's batch would broadcast ours to that size."""
        if activation.ndim > 2 and len(activation) != n_prompts and self.hooks.all:
            raise ValueError(
                f"a hook turned a batch of {n_prompts} into one of {len(activation)}. Analyses choose their own "
                "batches, so a hook must not hold a value for each row. Run each prompt under its own hook, and merge."
            )

    def run(self, tokens: Int[Tensor, "batch pos"], edits: Sequence[tuple[Tap, Edit]] = (), **options: Any) -> None:
        """A forward pass for the sake of its hooks and `edits`, which run after the user's hooks and may stop it."""
        with attached(edits), suppress(StopPass):
            self.forward(tokens, **options)

    def read(
        self,
        tokens: Int[Tensor, "batch pos"],
        taps: Mapping[Any, Tap],
        edits: Sequence[tuple[Tap, Edit]] = (),
        **options: Any,
    ) -> dict[Any, Float[Tensor, "batch pos *width"]]:
        """The activations at `taps`, from a pass that ends as soon as it has them all."""
        found: dict[Any, Tensor] = {}

        def keep(key: Any) -> Edit:
            def edit(activation: Tensor) -> None:
                if len(found) == len(taps) - 1 and key not in found:
                    found[key] = activation
                    raise StopPass
                found[key] = activation.clone()  # A later hook may edit it in place.

            return edit

        self.run(tokens, [*edits, *((tap, keep(key)) for key, tap in taps.items())], **options)
        if missing := [key for key in taps if key not in found]:
            raise ValueError(f"the forward pass of {self.name} never reaches {missing[0]}. Change at=.")
        for activation in found.values():
            if activation.shape[1:2] == tokens.shape[1:]:
                self.check_rows(activation, len(tokens))
        return found

    @property
    def unembed_input(self) -> Tap:
        return Tap(self.model.unembed, input=True)

    @cached_property
    def stream_width(self) -> int:
        """The size of the stream at one token, which is d_model unless blocks pass several streams along."""
        if self.has_named_stream:
            return self.d_model
        with self.hooks.muted():
            return self.read(torch.zeros(1, 1, dtype=torch.long, device="cpu"), {0: Tap(self.stream(0))})[0].numel()

    @cached_property
    def d_vocab_out(self) -> int:
        return int(self.model.unembed.W_U.shape[1])

    def provenance(self, n_prompts: int, **options: Any) -> Provenance:
        return Provenance(
            model=self.name,
            host=f"{host_class(self.model)} {host_version()}",
            weights=self._checksum,
            processing=weight_processing(self),
            dtype=str(self.dtype).removeprefix("torch."),
            hooks=self.hooks.sites,
            options=options,
            n_prompts=n_prompts,
            prepend_bos=bool(self.cfg.default_prepend_bos),
        )

    @cached_property
    def _checksum(self) -> str:
        return weights_checksum(self)

    @cached_property
    def _fused_gelus(self) -> list[tuple[Any, str, Any]]:
        """Both hosts spell GPT-2's GELU as eight operations, a tenth of the pass. Torch has it as one."""
        fused, x = partial(nn.functional.gelu, approximate="tanh"), torch.linspace(-6, 6, 49, device="cpu")[None, None]
        name = "forward" if self.is_bridge else "act_fn"
        likely = [
            module
            for module in self.modules
            if (type(module).__name__ == "NewGELUActivation" and "forward" not in vars(module))
            or getattr(vars(module).get("act_fn"), "__name__", "") == "gelu_new"
        ]
        return [(module, name, fused) for module in likely if agree(getattr(module, name)(x), fused(x), 1e-6)]


def _bring_mask(block: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """TransformerLens 2.18 leaves the mask on the first device, and then fails in the blocks on the others."""
    return args, options | {"attention_mask": options["attention_mask"].to(args[0].device)}
