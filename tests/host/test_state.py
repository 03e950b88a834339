"""Models in unusual states, and of unusual shapes."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tl_jacobian as tj
from tests.support import models, reference
from tests.support.reference import error

PROMPTS, FUTURES, SITE = models.prompts(7, 5, 5, 6, 3), [[9], [9, 4]], "blocks.1.hook_resid_pre"


@pytest.mark.parametrize("around", [torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_a_model_built_under_inference_mode_works_and_is_left_as_it_was(name, around):
    def analyse(model, mask):
        with model.hooks(fwd_hooks=[(SITE, lambda x, hook: x * mask)]):
            hooked = tj.layer_jacobians(model, PROMPTS[0]).matrices
        with tj.record_jacobians(model) as recorder, torch.no_grad():
            model(torch.tensor(PROMPTS[1:3]))
        return [
            hooked,
            recorder.result().matrices,
            tj.layer_jacobians(model, PROMPTS).matrices,
            tj.logit_matrix(model, PROMPTS, FUTURES).values,
            tj.steering_response(model, PROMPTS[0], models.vector(), at=SITE).slope,
            tj.smallest_edit(model, PROMPTS[0], [3], 0.1, at=SITE).vector,
        ]

    with torch.inference_mode():
        model, mask = models.build(name), models.vector()
        model(torch.tensor(PROMPTS[:1]))  # The host attaches some hooks of its own on the first pass.
    before = models.state(model)
    with around():
        found = analyse(model, mask)
    assert models.state(model) == before
    assert all(parameter.is_inference() for parameter in model.parameters())
    assert max(map(error, found, analyse(models.build(name), models.vector()))) < 1e-9


@pytest.mark.parametrize("later_pass", [False, True])
def test_an_edit_through_data_while_recording_is_refused(model, later_pass):
    weight, tokens = model.blocks[1].mlp.W_out, torch.tensor(PROMPTS[:1])

    def record():
        with torch.no_grad(), tj.record_jacobians(model):
            model(tokens)
            weight.data[[0, 1]] = weight.data[[1, 0]]
            if later_pass:  # Undone before the end.
                model(tokens)
                weight.data[[0, 1]] = weight.data[[1, 0]]

    with pytest.raises(ValueError, match="weights changed"):
        record()


def test_threads_take_turns(model):
    tokens, before = torch.tensor(PROMPTS[:1]), models.state(model)
    jobs = [
        lambda: tj.layer_jacobians(model, PROMPTS).matrices,
        lambda: tj.logit_matrix(model, PROMPTS, FUTURES).values,
        lambda: tj.cumulative_jacobian(model, PROMPTS[0], method="autograd").matrix,
        lambda: model(tokens),
    ]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job(), jobs * 5))
    assert max(map(error, found, expected * 5)) < 1e-12
    assert models.state(model) == before


def test_another_threads_hooks_wait_or_are_noticed(model):
    expected, threads = reference.means(model, PROMPTS)[0], []

    def meanwhile(work):
        def start(x, hook):
            if not threads:
                threads.append(threading.Thread(target=work))
                threads[0].start()
                threads[0].join(0.2)

        return model.hooks(fwd_hooks=[("blocks.0.hook_resid_post", tj.portable(start))])

    with meanwhile(lambda: model.add_hook(SITE, lambda x, hook: 2 * x)):
        assert error(tj.layer_jacobians(model, PROMPTS).matrices, expected) < 1e-9
        threads.pop().join()
    model.reset_hooks()
    with meanwhile(lambda: model.blocks[2].register_forward_hook(lambda *_: None)):
        with pytest.raises(ValueError, match="hooks changed in the middle"):
            tj.layer_jacobians(model, PROMPTS)
        threads.pop().join()


@pytest.mark.parametrize("n_outputs", [23, 30])
def test_the_output_vocabulary_may_differ_from_the_inputs(n_outputs):
    model, prompts = models.build("toy", d_vocab=24, d_vocab_out=n_outputs), [[3, 4, 23], [5, 1, 23]]
    expected, last = reference.logit_matrix(model, prompts, [[], [23]]), n_outputs - 1
    matrix = tj.logit_matrix(model, prompts, [[], [23]])
    assert error(matrix.values, expected.gather(-1, matrix.token_ids.expand(2, -1, -1))) < 1e-9
    assert matrix.values.shape == (2, 2, n_outputs)
    whole = tj.logit_matrix(model, prompts, [[], [23]], columns="all")
    assert error(whole.spectrum.values, torch.linalg.svdvals(expected.flatten(1))) < 1e-6
    assert tj.steering_response(model, prompts, models.vector(), at=SITE).slope.shape == (2, n_outputs)
    assert len(tj.decode_channel(model, models.vector(), top=n_outputs).to_frame()) == n_outputs
    assert tj.smallest_edit(model, prompts[0], [last], 0.1, at=SITE).to_frame()["achieved"][0] == pytest.approx(
        0.1, rel=1e-3
    )
    generator = tj.fit_linear_generator(model, prompts[0], prompts, [[2]])
    assert error(generator.next_logits(model), expected[0, 0]) < 1e-3
    with pytest.raises(ValueError, match="columns has a token id outside"):
        tj.logit_matrix(model, prompts, [[]], columns=[n_outputs])
    with pytest.raises(ValueError, match="each token"):
        tj.smallest_edit(model, prompts[0], [n_outputs], 0.1, at=SITE)
    longer = [[*prompt, 7] for prompt in prompts]
    log_probs = model(torch.tensor(longer)).log_softmax(-1)
    scored = [log_probs[:, 2, 7], *([log_probs[:, 1, 23]] if n_outputs > 23 else [])]
    ablation = tj.ablate_channel(model, models.vector(), longer, at=SITE)
    assert ablation.clean_loss == pytest.approx(-torch.cat(scored).mean().item())
