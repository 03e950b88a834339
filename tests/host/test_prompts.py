"""Every form of prompt is read as the tokens that it stands for."""

import numpy as np
import pandas as pd
import pytest
import torch

import tl_jacobian as tj
from tests.support import models
from tests.support.tokenizers import PIECES, with_tokenizer
from tl_jacobian.host.model import Host
from tl_jacobian.host.prompts import read_prompt, read_prompts, resolve_position, token_text

TEXTS, SITE = ["cat sat . cats", "cat", "cat sat . cat"], "blocks.1.hook_resid_post"
PADS = {"its own": {}, "EOS": {"pad": "</s>"}, "BOS and EOS": {"pad": "<s>", "eos": "<s>"}}


def tokens_of(model, texts):
    return [tuple(model.to_tokens(text)[0].tolist()) for text in texts]


@pytest.mark.parametrize("pad", PADS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("bos", [True, False])
def test_a_padded_batch_is_read_as_its_strings(model, pad, side, bos):
    with_tokenizer(model, **PADS[pad]).cfg.default_prepend_bos = bos
    tokens = model.to_tokens(TEXTS, padding_side=side)
    assert tokens.shape[1] > len(tokens_of(model, TEXTS)[1]) + 1
    for form in (TEXTS, tokens, tokens.numpy(), list(tokens), tokens.split(1), iter(tokens)):
        assert read_prompts(Host(model), form) == tokens_of(model, TEXTS)


@pytest.mark.parametrize(
    ("pad", "rows"),
    [
        ("EOS", [[1, 5, 6], [1, 5, 2]]),  # A text may end with EOS.
        ("EOS", [[1, 5, 6, 2], [1, 5, 2, 2]]),  # Or all of them may.
        ("EOS", [[1, 5, 2, 2]]),
        ("BOS and EOS", [[1, 5, 6], [1, 1, 6]]),  # A text may start with BOS.
    ],
)
def test_ids_that_cannot_settle_the_padding_are_refused_and_both_fixes_work(model, pad, rows):
    host, tokens = Host(with_tokenizer(model, **PADS[pad])), torch.tensor(rows)
    with pytest.raises(ValueError, match=r"may be padding or a real token.*attention_mask.*tolist"):
        read_prompts(host, tokens)
    assert read_prompts(host, tokens.tolist()) == list(map(tuple, rows))
    masked = read_prompts(host, {"input_ids": tokens, "attention_mask": tokens != 2})
    assert masked == [tuple(token for token in row if token != 2) for row in rows]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"padding": True}, {"padding": "max_length", "return_tensors": "pt"}])
def test_an_encoding_is_read_through_its_mask(model, side, options):
    tokenizer, texts = with_tokenizer(model, pad="</s>").tokenizer, [*TEXTS, "cat</s>"]
    tokenizer.padding_side, tokenizer.model_max_length = side, 16
    expected = [tuple(tokenizer(text)["input_ids"]) for text in texts]
    assert read_prompts(Host(model), tokenizer(texts, **options)) == expected
    assert read_prompts(Host(model), [tokenizer(text, **options) for text in texts]) == expected


def test_any_iterable_holds_prompts_but_a_table_does_not(model):
    host, table = Host(with_tokenizer(model)), pd.DataFrame({"cat": TEXTS, "label": 0})
    for form in (iter(TEXTS), dict.fromkeys(TEXTS).keys(), table["cat"], np.array(TEXTS)):
        assert read_prompts(host, form) == tokens_of(model, TEXTS)
    assert read_prompt(host, (np.int64(token) for token in [5, 6]), "future", continuation=True) == (5, 6)
    for form in (table, table.to_dict("list"), table.to_dict("records")):
        with pytest.raises(TypeError, match=r"'cat', 'label'.*Pass the (column|field)"):
            read_prompts(host, form)
    with pytest.raises(TypeError, match="Pass the column"):
        tj.sample_from_corpus(model, table, 2, characters=(1, 2))


def test_messages_go_through_the_chat_template_and_get_no_second_bos(model):
    host, chat = Host(with_tokenizer(model)), [{"role": "user", "content": "cat"}]
    with pytest.raises(ValueError, match="no chat template"):
        read_prompts(host, chat)
    model.tokenizer.chat_template = "<s>{{ messages[0].content }}</s>{% if add_generation_prompt %}a{% endif %}"
    expected = tuple(PIECES.index(piece) for piece in ["<s>", "c", "a", "t", "</s>", "a"])
    assert read_prompts(host, chat) == [expected]
    assert read_prompts(host, [chat, chat]) == [expected] * 2


def test_an_edit_for_a_string_that_starts_with_bos_delivers_what_it_reports(model):
    text = "<s>cat sat"
    edit = tj.smallest_edit(with_tokenizer(model), text, 7, 0.05, at=SITE, positions=3)
    change = (model.run_with_hooks(text, fwd_hooks=edit.hooks()) - model(text))[0, -1]
    assert (change[7] - change.mean()).item() == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_futures_and_labels_keep_their_spaces(model, legacy):
    host = Host(with_tokenizer(model, legacy=legacy))
    futures = {".": ["."], " .": ["▁."], "s cat": ["s", "▁cat"], "  cat": ["▁", "▁cat"], " ": ["▁"], "\n": ["\n"]}
    found = read_prompts(host, futures.keys(), continuation=True)
    assert [[PIECES[token] for token in row] for row in found] == list(futures.values())
    assert [token_text(host, token) for token in range(len(PIECES))] == [p.replace("▁", " ") for p in PIECES]


def test_each_prompt_may_have_its_own_position():
    prompts = models.prompts(5, 3, 4)
    for form in ([1, -1, 0], np.array([1, -1, 0]), torch.tensor([[1], [2], [0]]), list(torch.tensor([1, 2, 0]))):
        assert resolve_position(prompts, form) == [1, 2, 0]
    for form, message in (([1, 2], "2 entries for 3"), ([1, 3, 0], "outside prompt 1"), ([True] * 3, "integer")):
        with pytest.raises((ValueError, TypeError), match=message):
            resolve_position(prompts, form)


def test_samplers_give_no_bos_to_a_model_that_takes_none():
    model = with_tokenizer(models.build("llama"))
    assert all(row[0] == 1 and len(row) == 5 for row in tj.sample_from_model(model, 3, 4))
    model.cfg.default_prepend_bos = False
    (row,) = tj.sample_from_model(model, np.int64(1), np.int64(6), temperature=np.float32(0), seed=np.int64(1))
    assert row == [model(torch.tensor([[1]]))[0, -1].argmax(), *model(torch.tensor([row[:-1]]))[0].argmax(-1)]
    assert all(row[0] != 1 for row in tj.sample_from_corpus(model, TEXTS, 3, characters=np.array([3, 5])))


def test_a_sample_that_cannot_fit_is_refused(model):
    with pytest.raises(ValueError, match="smaller n"):
        tj.sample_from_model(model, 10**12, 4)
    with pytest.raises(ValueError, match="smaller n"):
        tj.sample_from_corpus(model, "cat " * 100, 10**12)


@pytest.mark.parametrize("bos", [True, False])
def test_a_twin_reads_text_as_its_model_does(model, bos):
    with_tokenizer(model).cfg.default_prepend_bos = bos
    assert read_prompts(Host(tj.untrained_twin(model)), TEXTS) == read_prompts(Host(model), TEXTS)
