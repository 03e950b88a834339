"""Loading models from folders, and at a revision."""

import pytest
import tokenizers
import torch
import transformers

import tl_jacobian as tj
from tests.support import models
from tests.support.reference import error


def saved(family, folder, **overrides):
    """A tiny Hugging Face model, saved in `folder` with a tokenizer."""
    architecture, settings = models.HUGGING_FACE[family]
    kind = getattr(transformers, architecture)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        original = kind(kind.config_class(**{**settings, "initializer_range": 0.3, **overrides})).eval()
    original.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{n}": n for n in range(models.VOCAB)}, "t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "t0", "bos_token": "t1", "eos_token": "t2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return original


@pytest.mark.parametrize(("family", "name"), [("gpt2", "robert/not-llama"), ("neox", "pythia-70m")])
def test_a_folder_loads_as_the_model_in_it_whatever_its_name(family, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original = saved(family, name, **{"n_inner": None} if family == "gpt2" else {"rotary_pct": 0.5})
    model, tokens = tj.load_model(name, device="cpu"), torch.tensor(models.prompts(9))
    assert error(model(tokens), original(tokens).logits) < 1e-5
    assert model.to_tokens("t5 t6")[0, -2:].tolist() == [5, 6]


@pytest.mark.skipif(models.BRIDGE, reason="the bridge runs the model's own code")
def test_a_folder_that_the_host_would_convert_wrongly_is_refused(tmp_path, monkeypatch):
    from transformer_lens import loading_from_pretrained as loading

    convert = loading.convert_hf_model_config
    monkeypatch.setattr(loading, "convert_hf_model_config", lambda name: convert(name) | {"eps": 1e-5})
    saved("gpt2", tmp_path, n_inner=None, layer_norm_epsilon=0.1)
    with pytest.raises(ValueError, match="logits differ"):
        tj.load_model(tmp_path)


def test_the_revision_reaches_hugging_face(monkeypatch):
    def fetch(name, **options):
        raise KeyboardInterrupt(f"{name} at {options.get('revision')}")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fetch)
    with pytest.raises(KeyboardInterrupt, match="EleutherAI/pythia-70m at step8"):
        tj.load_model("EleutherAI/pythia-70m", revision="step8")


def test_a_folder_needs_a_model_and_has_no_revision(tmp_path):
    with pytest.raises(ValueError, match=r"no config\.json"):
        tj.load_model(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match="has no revisions"):
        tj.load_model(tmp_path, revision="step8")
