"""What a model is, on TransformerBridge (4.x) and HookedTransformer (2.18 to 3.9): its sizes, modules and sites."""

from __future__ import annotations

import difflib
import inspect
from typing import Any

import torch
from torch import nn

from tl_jacobian.core.checks import check_int
from tl_jacobian.host.hooks import stands_in
from tl_jacobian.host.sites import resid_site
from tl_jacobian.host.taps import Tap
from tl_jacobian.host.versions import has_bridge, host_class, host_is_at_least, host_version


def check_model(model: Any) -> None:
    kind = host_class(model)
    if kind is None:
        raise TypeError(
            "model must be a causal, decoder-only TransformerBridge or HookedTransformer, but got "
            f"{type(model).__name__}."
        )
    is_bridge = kind == "TransformerBridge"
    if is_bridge and not has_bridge():
        raise TypeError(
            f"the TransformerBridge of TransformerLens {host_version()} gives wrong answers with padding "
            "and caches. Upgrade to transformer-lens 4.5, or load the model as a HookedTransformer."
        )
    if is_bridge and not host_is_at_least(4, 5):
        raise TypeError(f"TransformerLens {host_version()} does not say how it scales logits. Upgrade it to 4.5.")
    hf_config = getattr(model.original_model, "config", None) if is_bridge else None
    if (
        model.cfg.attention_dir != "causal"
        or getattr(hf_config, "is_encoder_decoder", False)
        or (is_bridge and not model.adapter.supports_causal_loss)
    ):
        raise ValueError(f"{model.cfg.model_name} is an encoder or encoder-decoder. Pass a causal, decoder-only model.")


def check_weights(model: Any) -> None:
    """Analyses read the weights, hash them and differentiate through them, so they must be plain tensors."""
    parameters = list(model.parameters())
    if any(parameter.is_meta for parameter in parameters):
        raise ValueError(
            f"some weights of {model.cfg.model_name} are offloaded, and cannot be read. Load the whole model onto your "
            "devices, in bfloat16 if need be."
        )
    packed = any(p.ndim > 1 and (p.element_size() < 2 or type(p.data) is not torch.Tensor) for p in parameters)
    hidden = any(isinstance(v, torch.ScriptObject) for module in model.modules() for v in vars(module).values())
    if packed or hidden or getattr(getattr(model, "original_model", None), "is_quantized", False):
        raise ValueError(
            f"the weights of {model.cfg.model_name} are quantised or sharded, and cannot be read. Load the model "
            "without that, in bfloat16 if need be."
        )


class ModelFacts:
    """`d_vocab` counts the tokens that the model reads, and `d_vocab_out` the logits that it gives."""

    def __init__(self, model: Any) -> None:
        self.model, self.cfg = model, model.cfg
        self.is_bridge = host_class(model) == "TransformerBridge"
        self.name = str(self.cfg.model_name)
        self.hf_config = getattr(model.original_model, "config", None) if self.is_bridge else None
        self.n_layers: int = self.cfg.n_layers
        self.d_model: int = self.cfg.d_model
        self.n_ctx: int = self.cfg.n_ctx
        self.d_vocab: int = self.cfg.d_vocab
        self.tokenizer = model.tokenizer
        weight = next(p for p in model.parameters() if p.is_floating_point())
        self.dtype: torch.dtype = weight.dtype
        self.device: torch.device = weight.device
        self.devices = {parameter.device for parameter in model.parameters()}
        self.work_dtype = torch.promote_types(self.dtype, torch.float32)
        self.is_half = self.dtype != self.work_dtype
        self.find_modules()

    def find_modules(self) -> None:
        """Note every module with its path, and every hook point under each of its names."""
        model = self.model
        self.modules: dict[nn.Module, str] = {}
        for root in [model, model.original_model] if self.is_bridge else [model]:
            for path, module in root.named_modules():
                self.modules.setdefault(module, path)
        self._points: dict[str, nn.Module] = dict(model.hook_dict)
        for kind in type(model).__mro__[1:]:  # A subclass's `hook_dict` may leave out the aliases.
            if kind.__name__ == "TransformerBridge":
                self._points = {**inspect.getattr_static(kind, "hook_dict").fget(model), **self._points}
        if any(stands_in(module, path) for module, path in self.modules.items()):
            found = {path: m for path, m in model.named_modules(remove_duplicate=False) if stands_in(m, path)}
            aliases = {site: found[point.name] for site, point in self._points.items() if point.name in found}
            self._points |= found | aliases

    def setting(self, name: str) -> Any:
        """A field of the Hugging Face configuration, or else of the TransformerLens one, or else None."""
        text = self.hf_config.get_text_config() if self.hf_config is not None else None
        value = getattr(text, name, None)
        return getattr(self.cfg, name, None) if value is None else value

    @property
    def bos(self) -> int | None:
        return self.setting("bos_token_id") if self.tokenizer is None else self.tokenizer.bos_token_id

    def has_point(self, site: str) -> bool:
        return site in self._points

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

    def tap(self, site: str) -> Tap:
        return Tap(self.point(site))

    def layer_range(self, start: int, stop: int | None) -> range:
        start = check_int("start", start, 0, self.n_layers - 1)
        return range(start, check_int("stop", self.n_layers if stop is None else stop, start + 1, self.n_layers))

    def stream(self, layer: int) -> nn.Module:
        """The hook point of the stream that block `layer` reads, or that the last block writes."""
        return self.block_output(layer - 1) if layer == self.n_layers else self._block_point(layer, "pre", "in")

    def block_output(self, layer: int) -> nn.Module:
        return self._block_point(layer, "post", "out")

    @property
    def has_named_stream(self) -> bool:
        """Whether the stream has the usual sites. It does not where blocks pass several streams along."""
        return resid_site(0, self.n_layers) in self._points

    def _block_point(self, layer: int, usual: str, generic: str) -> nn.Module:
        for site in (f"blocks.{layer}.hook_resid_{usual}", f"blocks.{layer}.hook_{generic}"):
            if site in self._points:
                return self._points[site]
        raise ValueError(f"{self.name} is not one stack of blocks, so it has no residual stream to analyse.")
