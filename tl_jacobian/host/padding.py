"""Telling padding from real tokens in a tensor that came with no mask.

A pad id that is neither BOS nor EOS is always padding. More often one id serves as two or three of them. It then counts
as padding only in a batch that is plainly padded to its longest prompt: some row has none of it at that end, and some
row has a run that no single BOS or EOS explains.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor


def unpadded(tokenizer: Any, tokens: Int[Tensor, "batch pos"], noun: str) -> Bool[Tensor, "batch pos"]:
    """Which tokens are real. It raises where the ids cannot settle that."""
    left, right = pad_runs(tokenizer, tokens)
    if (left.any() or right.any()) and tokenizer.pad_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        first = tokens.gather(1, left.clamp(max=tokens.shape[1] - 1)[:, None])
        before_bos = tokenizer.bos_token_id != tokenizer.pad_token_id and set(first.flatten().tolist()) == {
            tokenizer.bos_token_id
        }
        for runs, end in ((left * (not before_bos), "starts"), (right, "ends")):
            if runs.any() and not (runs.min() == 0 and runs.max() > 1):
                raise ValueError(
                    f"{noun} {int(runs.argmax())} {end} with {tokenizer.pad_token!r}, which may be padding or a real "
                    'token. Pass the strings, or {"input_ids": tokens, "attention_mask": mask}. '
                    "If every token is real, pass tokens.tolist()."
                )
    columns = torch.arange(tokens.shape[1], device="cpu")
    return (columns >= left[:, None]) & (columns < tokens.shape[1] - right[:, None])


def pad_runs(tokenizer: Any, tokens: Int[Tensor, "batch pos"]) -> tuple[Int[Tensor, " batch"], Int[Tensor, " batch"]]:
    """How many tokens at the left and at the right of each row could be padding."""
    if tokenizer is None or tokenizer.pad_token_id is None or tokens.shape[1] < 2:
        none = torch.zeros(len(tokens), dtype=torch.long, device="cpu")
        return none, none
    is_pad = (tokens == tokenizer.pad_token_id).cpu()
    left, right = is_pad.cumprod(1).sum(1), is_pad.flip(1).cumprod(1).sum(1)
    bos = int(tokenizer.pad_token_id == tokenizer.bos_token_id and bool(left.all()))  # Every row keeps its BOS.
    only_pad = is_pad.all(1)
    return torch.where(only_pad, 0, left - bos), torch.where(only_pad, right - bos, right)
