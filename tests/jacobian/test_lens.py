import gc
import weakref

import pytest
import torch

import tl_jacobian as tj
from tests.support import following, models
from tests.support.reference import error
from tl_jacobian.jacobian.lens import branches, fitter

PROMPTS, SKIP = models.prompts(9, 6), 2
needs_lens = pytest.mark.skipif(not models.HAS_LENS, reason="this host has no JacobianLens")


def fit(model, prompts=PROMPTS, **options):
    return tj.fit_jacobian_lens(model, prompts, **{"skip_first_positions": SKIP, **options})


def routes(lens):
    return "".join(route[0] for route in lens.metadata["routes"].values())  # c for closed form, a for autograd


def wrong_by(model, lens):
    return following.lens_error(lens, following.lens(model, PROMPTS, SKIP))


@pytest.mark.skipif(models.HAS_LENS, reason="this host has a JacobianLens")
def test_a_host_without_the_lens_is_refused_before_any_work():
    with pytest.raises(ValueError, match=r"needs 3\.9 or later"):
        tj.fit_jacobian_lens(None, None)


@needs_lens
class TestWithLens:
    def test_the_lens_equals_plain_autograd(self, family):
        model = models.build(family)
        model(torch.tensor(PROMPTS[:1]))  # On its first pass, transformers hooks a mixture of experts.
        before = models.state(model)
        lens = fit(model)
        assert models.state(model) == before
        assert routes(lens) == ("aaa" if family == "gemma4" else "ccc")
        assert wrong_by(model, lens) < 1e-5

    @pytest.mark.skipif(not models.BRIDGE, reason="the host fits only on the bridge")
    @pytest.mark.parametrize("name", ["gpt2", "llama"])
    def test_it_is_the_hosts_own_fit_and_the_host_can_use_it(self, name, monkeypatch, tmp_path):
        model = models.build(name, torch.float32)
        monkeypatch.setattr(model, "to_tokens", lambda text, **_: torch.tensor([list(map(int, text.split()))]))
        prompts = [*PROMPTS, [1, 2, 3]]
        with pytest.warns(UserWarning, match="skipping 1 of 3 prompts"):
            lens = fit(model, prompts, source_layers=[-2, 0], max_tokens=8)
        texts, kind = [" ".join(map(str, prompt)) for prompt in prompts], type(lens)
        with pytest.warns(UserWarning, match="skipping"):
            theirs = kind.fit(
                model, texts, corpus="test", source_layers=[-2, 0], skip_first_positions=SKIP, max_seq_len=8
            )
        assert (lens.source_layers, lens.n_prompts) == (theirs.source_layers, theirs.n_prompts) == ([0, 2], 2)
        assert routes(lens) == "ccc"
        assert following.lens_error(lens, theirs.jacobians) < 1e-5
        merged = kind.merge([fit(model, prompt, source_layers=[0, 2], max_tokens=8) for prompt in PROMPTS])
        assert following.lens_error(merged, theirs.jacobians) < 1e-5
        lens.save(str(tmp_path / "lens.pt"))
        assert kind.load(str(tmp_path / "lens.pt")).validate_model(model).metadata == lens.metadata

    @pytest.mark.parametrize("name", ["neox", "gemma3"])
    def test_little_memory_changes_nothing(self, name, monkeypatch):
        model = models.build(name)
        monkeypatch.setattr(branches, "_slab", lambda _: 300)
        lens = fit(model, memory=5e-6)
        assert routes(lens) == "ccc"
        assert wrong_by(model, lens) < 1e-5

    @pytest.mark.parametrize(
        ("hooks", "expected"),
        [
            ({"fwd_hooks": tj.steer(models.vector(), at="blocks.2.hook_resid_mid", positions=-2)}, "ccc"),
            ({"fwd_hooks": tj.ablate(models.vector(2, 16), at="blocks.2.hook_resid_pre")}, "cac"),
            ({"fwd_hooks": tj.ablate(models.vector(2, 16), at="blocks.1.hook_resid_post")}, "acc"),
            ({"fwd_hooks": [("blocks.2.attn.hook_pattern", lambda x, hook: x.detach())]}, "cac"),
            ({"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x.mul_(2))]}, "cac"),
            ({"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x - x[0, -1])]}, "aaa"),
            ({"fwd_hooks": [("blocks.2.hook_mlp_out", lambda x, hook: x / x[:, :-1].norm())]}, "aaa"),
            ({"bwd_hooks": [("blocks.2.hook_mlp_out", lambda gradient, hook: (gradient / 2,))]}, "cac"),
        ],
    )
    def test_under_hooks_it_is_what_plain_autograd_gives(self, model, hooks, expected, recwarn):
        with model.hooks(**hooks):
            lens = fit(model)
            assert wrong_by(model, lens) < 1e-6
        assert routes(lens) == expected
        assert sum(warning.category is tj.SlowRouteWarning for warning in recwarn) == ("a" in expected)

    def test_a_path_that_hooks_carry_around_a_block_is_included(self, model):
        kept = []
        keep = ("blocks.1.hook_mlp_out", lambda x, hook: kept.append(x))
        with model.hooks(fwd_hooks=[keep, ("blocks.3.hook_mlp_out", lambda x, hook: x + kept[-1])]):
            lens = fit(model)
            assert wrong_by(model, lens) < 1e-6
        assert "around the residual stream" in lens.metadata["routes"]["blocks.3"]

    def test_the_finished_matrices_are_checked(self, model, monkeypatch):
        def faulty(block, seen, cotangents, identity=False):  # Right for the one row that checks each block.
            return branches.pull_block(block, seen, cotangents, identity=cotangents.shape[1] > 1)

        monkeypatch.setattr(fitter, "pull_block", faulty)
        with pytest.warns(tj.SlowRouteWarning, match="finished matrices"):
            assert wrong_by(model, fit(model)) < 1e-6

    def test_half_precision_keeps_the_closed_form_but_not_past_a_slight_hook(self):
        model = models.build("gpt2", torch.bfloat16)
        with torch.inference_mode():
            lens = fit(model)
        assert routes(lens) == "ccc"
        assert wrong_by(models.build("gpt2"), lens) < 0.05
        with model.hooks(fwd_hooks=[("blocks.2.hook_mlp_out", lambda x, hook: 1.02 * x)]):
            assert routes(fit(model)) == "cac"

    def test_an_interrupted_fit_resumes_and_another_fit_does_not(self, model, tmp_path, monkeypatch):
        expected, plain, fitted = fit(model), fitter.Fitter.fit, []

        def interrupted(self, prompt, number):
            fitted.append(number)
            if len(fitted) == 2:
                raise KeyboardInterrupt
            return plain(self, prompt, number)

        monkeypatch.setattr(fitter.Fitter, "fit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit(model, checkpoint=tmp_path / "run")
        lens = fit(model, checkpoint=tmp_path / "run")
        assert fitted == [0, 1, 1]
        assert lens.metadata == expected.metadata
        assert error(lens.jacobians[0], expected.jacobians[0]) == 0
        for other in ({"skip_first_positions": 1}, {"source_layers": [1]}, {"prompts": PROMPTS[::-1]}):
            with pytest.raises(ValueError, match="another run"):
                fit(model, checkpoint=tmp_path / "run", **other)

    def test_nothing_of_one_prompt_is_kept_for_the_next(self, model, monkeypatch):
        traces, plain = [], fitter.Trace

        def watched(*arguments):
            assert not any(trace() for trace in traces)
            traces.append(weakref.ref(trace := plain(*arguments)))
            return trace

        monkeypatch.setattr(fitter, "Trace", watched)
        gc.disable()  # It must not wait for the collector.
        try:
            fit(model, PROMPTS * 2)
        finally:
            gc.enable()
        assert len(traces) == 4

    @pytest.mark.parametrize("layer", [1, 3])
    def test_a_stream_that_is_cut_is_an_error(self, model, layer):
        cut = [(f"blocks.{layer}.hook_resid_post", lambda x, hook: x.detach())]
        with model.hooks(fwd_hooks=cut), pytest.raises(ValueError, match="no gradient path"):
            fit(model)

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"source_layers": [-1]}, "before the last"),
            ({"source_layers": []}, "before the last"),
            ({"source_layers": 4}, "between -4 and 3"),
            ({"skip_first_positions": -1}, "at least 0"),
            ({"skip_first_positions": 8}, "no prompt is long enough"),
            ({"memory": 0}, "gigabytes"),
            ({"distributed": True}, "init_process_group"),
        ],
    )
    def test_bad_input_is_refused(self, model, options, message):
        with pytest.raises(ValueError, match=message):
            fit(model, **options)
