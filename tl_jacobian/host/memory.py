"""How much work to do at once. A CPU is fastest on small buffers, and an accelerator on the largest that fit."""

from __future__ import annotations

from tl_jacobian.core.limits import free_memory
from tl_jacobian.host.facts import ModelFacts


def budget(facts: ModelFacts, memory: float | None) -> int:
    """Bytes of working memory: `memory` gigabytes, or by default a quarter of what is free on the fullest device."""
    if memory is None:
        return min(map(free_memory, facts.devices)) // 4
    if not memory > 0:
        raise ValueError(f"memory must be a positive number of gigabytes, but got {memory!r}.")
    return int(memory * 1e9)


def token_bytes(facts: ModelFacts) -> int:
    """Roughly the activations that one block holds for one token."""
    return 4 * (max(facts.cfg.d_mlp or 0, facts.d_model) + 3 * facts.d_model) * facts.work_dtype.itemsize


def batch_tokens(facts: ModelFacts, memory: float | None = None, extra_bytes: int = 0) -> int:
    """Tokens per forward pass, where each token also needs `extra_bytes`."""
    # On a CPU, larger batches lose more to page faults than they save.
    fastest = max(1024, 60_000_000 // token_bytes(facts)) if facts.device.type == "cpu" else 16_384
    return max(1, min(fastest, 16_384, budget(facts, memory) // (token_bytes(facts) + extra_bytes)))


def graph_tokens(facts: ModelFacts, memory: float | None, extra_bytes: int, matrix_size: int, shortest: int) -> int:
    """Tokens per pass whose graph autograd will use, where each token also needs `extra_bytes`.

    `matrix_size` counts the entries of the matrix that each prompt will get, or is 0 if only products are wanted.
    `shortest` is the least number of tokens in a prompt.
    """
    size = batch_tokens(facts, memory, extra_bytes)
    if facts.device.type == "cpu":  # A graph that is pulled d times gains little from a batch.
        return min(size, max(1, 2**14 // facts.d_model) if matrix_size else 512)
    return min(size, shortest * matrices_at_once(facts, memory, matrix_size)) if matrix_size else size


def matrices_at_once(facts: ModelFacts, memory: float | None, matrix_size: int) -> int:
    """How many prompts to multiply out together, into matrices with this many entries."""
    # On a CPU, more only costs page faults.
    room = min(budget(facts, memory), 2**28) if facts.device.type == "cpu" else budget(facts, memory)
    return max(1, room // (128 * matrix_size))  # The work on a matrix holds up to sixteen of its size, in float64.
