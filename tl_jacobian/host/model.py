"""One interface to TransformerBridge (4.x) and HookedTransformer (2.18 to 3.9)."""

from __future__ import annotations

import difflib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from tl_jacobian.core.checks import check_int, free_memory
from tl_jacobian.core.provenance import Provenance
from tl_jacobian.core.subspace import Subspace
from tl_jacobian.host.hooks import ActiveHooks, Edit, Tap, attached, replaced, switched
from tl_jacobian.host.layout import Layout, own_pass
from tl_jacobian.host.sites import resid_site, site_layer
from tl_jacobian.host.versions import has_bridge, host_class, host_version


class StopPass(Exception):
    """Raised from a hook to end a forward pass that has given all that is needed."""


class Host:
    """A view of the user's model that lasts for one analysis. It copies and changes nothing."""

    def __init__(self, model: Any) -> None:
        kind = host_class(model)
        if kind is None:
            raise TypeError(
                "model must be a causal, decoder-only TransformerBridge or HookedTransformer, but got "
                f"{type(model).__name__}."
            )
        self.is_bridge = kind == "TransformerBridge"
        if self.is_bridge and not has_bridge():
            raise TypeError(
                f"the TransformerBridge of TransformerLens {host_version()} gives wrong answers with padding "
                "and caches. Upgrade to transformer-lens 4, or load the model as a HookedTransformer."
            )
        self.model, self.cfg = model, model.cfg
        self.name = str(self.cfg.model_name)
        self.hf_config = getattr(model.original_model, "config", None) if self.is_bridge else None
        if (
            self.cfg.attention_dir != "causal"
            or getattr(self.hf_config, "is_encoder_decoder", False)
            or (self.is_bridge and not (model.adapter.supports_causal_loss and hasattr(model, "blocks")))
        ):
            raise ValueError(f"{self.name} is an encoder or encoder-decoder. Pass a causal, decoder-only model.")
        self.n_layers: int = self.cfg.n_layers
        self.d_model: int = self.cfg.d_model
        self.n_ctx: int = self.cfg.n_ctx
        self.d_vocab: int = self.cfg.d_vocab
        self.tokenizer = model.tokenizer
        weight = next(p for p in model.parameters() if p.is_floating_point())
        self.dtype: torch.dtype = weight.dtype
        self.device: torch.device = weight.device
        self.work_dtype = torch.promote_types(self.dtype, torch.float32)
        self.is_half = self.dtype != self.work_dtype
        self._points: dict[str, nn.Module] = model.hook_dict
        roots = [model, model.original_model] if self.is_bridge else [model]
        self._modules: dict[nn.Module, str] = {}
        for root in roots:
            for name, module in root.named_modules():
                self._modules.setdefault(module, name)
        self.find_hooks()

    def setting(self, name: str) -> Any:
        """A field of the Hugging Face configuration, or else of the TransformerLens one, or else None."""
        text = self.hf_config.get_text_config() if self.hf_config is not None else None
        value = getattr(text, name, None)
        return getattr(self.cfg, name, None) if value is None else value

    @property
    def bos(self) -> int | None:
        return self.setting("bos_token_id") if self.tokenizer is None else self.tokenizer.bos_token_id

    @property
    def chains(self) -> bool:
        """Whether blocks talk through the residual stream alone, so that their Jacobians multiply."""
        return not self.setting("num_kv_shared_layers")

    def find_hooks(self) -> None:
        """Note which of the user's hooks are active now."""
        self.hooks = ActiveHooks(self._modules)

    def point(self, site: str) -> nn.Module:
        if not isinstance(site, str):
            raise TypeError(f"at must be a hook name such as 'blocks.0.hook_resid_post', but got {site!r}.")
        if site not in self._points:
            close = difflib.get_close_matches(site, list(self._points), n=1)
            raise ValueError(
                f"{self.name} has {self.n_layers} blocks and no hook point {site!r}. Change at="
                + (f", perhaps to {close[0]!r}." if close else ".")
            )
        return self._points[site]

    def layer_range(self, start: int, stop: int | None) -> range:
        start = check_int("start", start, 0, self.n_layers - 1)
        return range(start, check_int("stop", self.n_layers if stop is None else stop, start + 1, self.n_layers))

    def stream(self, layer: int) -> nn.Module:
        return self.point(resid_site(layer, self.n_layers))

    def removed_after(self, layer: int) -> dict[nn.Module, tuple[Subspace, ...]]:
        """The hook points between this block and the next whose hooks state what they project out, in order."""
        points = (self.point(f"blocks.{layer}.hook_resid_post"), self.stream(layer + 1))
        return {point: removed for point in points if (removed := self.hooks.removed_at(point))}

    def hooked_layers(self) -> dict[nn.Module, set[int]]:
        """The layers that each hooked module can affect. A hook between two blocks belongs to the earlier."""
        found: dict[nn.Module, set[int]] = {}
        for module, site in self.hooks.modules.items():
            if (layer := site_layer(site)) is None:
                found[module] = set()
            elif module is self.stream(layer):
                found[module] = {layer - 1}
            else:
                found[module] = {layer - 1, layer} if module is self.model.blocks[layer] else {layer}
        return found

    def tap(self, site: str) -> Tap:
        return Tap(self.point(site))

    @contextmanager
    def measuring(self, *, grad: bool = False) -> Iterator[None]:
        """Turn off dropout and autocast, and freeze the weights unless `grad`. All is restored on exit."""
        frozen = [] if grad else [p for p in self.model.parameters() if p.requires_grad]
        with self.mode(training=False), torch.set_grad_enabled(grad):
            try:
                for parameter in frozen:
                    parameter.requires_grad_(False)
                yield
            finally:
                for parameter in frozen:
                    parameter.requires_grad_(True)

    @contextmanager
    def mode(self, *, training: bool) -> Iterator[None]:
        """Set train or eval mode for a while, outside inference mode, where gradients would be zero."""
        no_autocast = torch.autocast(self.device.type, enabled=False)
        with torch.inference_mode(False), no_autocast, switched(self._modules, training=training):
            yield

    def around_forward(self, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        """For a while, send the user's passes through `wrapper(forward, *args, **kwargs)`.

        A torch hook on the model would not do: `run_with_hooks` calls `forward` directly.
        """
        return replaced([(self.model, "forward", partial(wrapper, self.model.forward))])

    def weight_versions(self) -> list[int]:
        """Counters that change when a weight is updated in place."""
        return [parameter._version for parameter in self.model.parameters()]

    def forward(
        self, tokens: Int[Tensor, "batch pos"], layout: Layout | None = None, **options: Any
    ) -> Float[Tensor, "batch pos vocab"]:
        """The model's logits. Every token counts as real, so any padding must be on the right."""
        tokens = tokens.to(self.device)
        if not self.is_bridge:  # Without a mask, HookedTransformer can take BOS and EOS for padding.
            options.setdefault("attention_mask", torch.ones_like(tokens))
        elif "past_key_values" not in options:
            options["use_cache"] = False
        # Through the class, so that a recorder on this model does not count our passes as the user's.
        with replaced(self._fused_gelus), own_pass(layout or Layout.whole(*tokens.shape)):
            return type(self.model).forward(self.model, tokens, **options)

    @cached_property
    def _fused_gelus(self) -> list[tuple[Any, str, Any]]:
        """Both hosts spell GPT-2's GELU as eight operations, a tenth of the pass. Torch has it as one."""
        fused = partial(nn.functional.gelu, approximate="tanh")
        return [
            (module, "forward" if self.is_bridge else "act_fn", fused)
            for module in self._modules
            if type(module).__name__ == "NewGELUActivation"
            or getattr(vars(module).get("act_fn"), "__name__", "") == "gelu_new"
        ]

    def run(self, tokens: Int[Tensor, "batch pos"], edits: Sequence[tuple[Tap, Edit]], **options: Any) -> None:
        """A forward pass for the sake of `edits`, which run after the user's hooks and may stop it."""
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
        return found

    def response(self, prompt: Sequence[int]) -> Float[Tensor, " d_model"]:
        """The mean final stream on a prompt: a signature of the model as it is hooked now."""
        return self.read(torch.tensor([prompt]), {0: Tap(self.stream(self.n_layers))})[0][0].mean(0)

    def budget(self, memory: float | None) -> int:
        """Bytes of working memory: `memory` gigabytes, or by default a quarter of what is free."""
        if memory is None:
            return free_memory(self.device) // 4
        if not memory > 0:
            raise ValueError(f"memory must be a positive number of gigabytes, but got {memory!r}.")
        return int(memory * 1e9)

    @property
    def token_bytes(self) -> int:
        """Roughly the activations that one block holds for one token."""
        return 4 * (max(self.cfg.d_mlp or 0, self.d_model) + 3 * self.d_model) * self.work_dtype.itemsize

    def batch_tokens(self, memory: float | None = None, extra_bytes: int = 0) -> int:
        """Tokens per forward pass, where each token also needs `extra_bytes`."""
        # On a CPU, a batch is fastest while each activation stays under the 32 MB that malloc will reuse.
        fastest = max(1024, 180_000_000 // self.token_bytes) if self.device.type == "cpu" else 16_384
        return max(1, min(fastest, 16_384, self.budget(memory) // (self.token_bytes + extra_bytes)))

    def provenance(self, n_prompts: int, **options: Any) -> Provenance:
        return Provenance(
            model=self.name,
            host=f"{host_class(self.model)} {host_version()}",
            weights=self._checksum,
            processing=self._processing(),
            dtype=str(self.dtype).removeprefix("torch."),
            hooks=self.hooks.sites,
            options=options,
            n_prompts=n_prompts,
        )

    @cached_property
    def _checksum(self) -> str:
        # Integer sums of the bit patterns see every weight at memory speed, and agree across devices.
        # The sample also sees their order.
        checksum = hashlib.sha256()
        for parameter in self.model.parameters():
            kind = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[parameter.element_size()]
            bits = parameter.detach().view(kind)
            sample = bits[(slice(None, None, 61),) * bits.ndim].flatten()[:4096]
            checksum.update(torch.cat([bits.sum(dtype=kind)[None], sample]).cpu().numpy().tobytes())
        return checksum.hexdigest()[:16]

    def _processing(self) -> tuple[str, ...]:
        """The weight processing in effect. Neither host records it, so it is read off the weights."""

        def centred(weight: Tensor) -> bool:
            rows = weight[:8].detach().float()
            return bool(rows.mean(-1).abs().max() < max(1e-6, torch.finfo(self.dtype).eps / 20) * rows.std())

        processed = self.is_bridge and self.model._weights_processed
        gain = getattr(self.model.ln_final, "weight", None) if processed else None
        found = {
            "compatibility_mode": getattr(self.model, "compatibility_mode", False),
            "fold_ln": str(self.cfg.normalization_type).endswith("Pre")
            or (gain is not None and torch.equal(gain, gain.round())),
            "center_writing_weights": centred(self.model.W_E),
            "center_unembed": centred(self.model.unembed.W_U),
        }
        return tuple(name for name, active in found.items() if active)
