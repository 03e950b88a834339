"""Tiny tokenizers, built in memory."""

import tokenizers
import transformers

PIECES = ["<unk>", "<s>", "</s>", "<pad>", "▁", *"acst.", "▁c", "▁ca", "▁cat", "▁s", "▁.", "\n"]
MERGES = [("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁", "s"), ("▁", ".")]


def sentencepiece(*, pad="<pad>", eos="</s>", legacy=False):
    """It works as Llama 2's does. A `legacy` one also puts a space before a text that has one."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(PIECES)}, MERGES, unk_token="<unk>"))
    if legacy:
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        inner.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    inner.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token=eos, pad_token=pad, unk_token="<unk>"
    )


def with_tokenizer(model, **options):
    model.tokenizer = sentencepiece(**options)
    model.cfg.tokenizer_prepends_bos, model.cfg.default_prepend_bos = False, True
    return model
