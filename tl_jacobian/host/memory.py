"""How much work to do at once."""

from __future__ import annotations

from tl_jacobian.core.checks import free_memory
from tl_jacobian.host.facts import ModelFacts


def budget(facts: ModelFacts, memory: float | None) -> int:
    """Bytes of working memory: `memory` gigabytes, or by default a quarter of what is free."""
    if memory is None:
        return free_memory(facts.device) // 4
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of gigabytes, but got {memory!r}.")
    return int(memory * 1e9)


def token_bytes(facts: ModelFacts) -> int:
    """Roughly the activations that one block holds for one token."""
    return 4 * (max(facts.cfg.d_mlp or 0, facts.d_model) + 3 * facts.d_model) * facts.work_dtype.itemsize


def batch_tokens(facts: ModelFacts, memory: float | None = None, extra_bytes: int = 0) -> int:
    """Tokens per forward pass, where each token also needs `extra_bytes`."""
    # On a CPU, a batch is fastest while each activation stays under the 32 MB that malloc will reuse.
    fastest = max(1024, 180_000_000 // token_bytes(facts)) if facts.device.type == "cpu" else 16_384
    return max(1, min(fastest, 16_384, budget(facts, memory) // (token_bytes(facts) + extra_bytes)))
