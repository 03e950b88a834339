"""A tiny model whose every token is one that HTML, plotly, MathJax or a spreadsheet would act on."""

import random

import tokenizers
import transformers

from tests.support import models

AWKWARD = ["</script>", "<b>", "$x$", "%{x}", "&amp;", "<!--", "=1+1", "<img/src=x>"]
SPECIAL = {"pad_token": "[pad]", "bos_token": "[bos]", "eos_token": "[eos]"}
WORDS = [AWKWARD[n % len(AWKWARD)] + "abcdef"[n // len(AWKWARD)] for n in range(models.VOCAB - len(SPECIAL))]


def build(family="gpt2"):
    ids = {word: number for number, word in enumerate([*SPECIAL.values(), *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="[eos]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model = models.build(family)
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **SPECIAL)
    model.tokenizer.init_kwargs.update(name_or_path="words", add_bos_token=True)  # Or a twin's host would reload it.
    model.cfg.tokenizer_prepends_bos, model.cfg.default_prepend_bos = False, True
    return model


def texts(n, n_words):
    choices = random.Random(0).choices
    return [" ".join(choices(WORDS, k=n_words)) for _ in range(n)]
