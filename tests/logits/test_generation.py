from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import tl_jacobian as tj
from tests.support import models
from tests.support.logits import plain_logits, shared_model
from tests.support.reference import error
from tl_jacobian.logits.continuation import draw
from tl_jacobian.logits.fitting import RIDGES

TARGET, REFERENCES = [41, 42, 43, 44], models.prompts(3, 6, 4, 6, 1, 5, seed=1)
FUTURES = models.prompts(*[3] * 10, seed=2)


def toy_sample(toy, n, seed=0):
    return tj.sample_from_model(toy, n, 6, seed=seed), tj.sample_from_model(toy, n, 3, futures=True, seed=seed + 1)


@pytest.mark.parametrize("n", [20, 40])
@pytest.mark.any_host
def test_the_toy_has_rank_four_at_any_sample_size(n):
    exact, bent = (tj.logit_matrix(toy, *toy_sample(toy, n)) for toy in (tj.LowRankToy(), tj.LowRankToy(epsilon=0.05)))
    values = exact.spectrum.values
    assert values[3] > 0.01 * values[0]
    assert values[4] < 1e-14 * values[0]
    assert 1e-6 < bent.spectrum.values[4] / bent.spectrum.values[3] < 0.1
    assert exact.persistence([0.5, 1], energy=1)["rank_needed"].eq(4).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.any_host
def test_the_toys_extended_fit_is_exact_while_its_one_step_fit_drifts(seed):
    toy = tj.LowRankToy(seed=seed)
    (target, *histories), futures = toy_sample(toy, 12, seed)
    references = histories[:5] + tj.sample_nonsense(toy, histories)[:1]
    table = tj.fit_linear_generator(toy, target, references, futures).compare(toy, 12)
    assert table["tv"].max() < 1e-12
    assert table["tv_one_step"][0] < 1e-12
    assert table["tv_one_step"].max() > 1e-2


def test_next_logits_are_the_combination_and_greedy_generation_follows_them(family):
    model = shared_model(family)
    generator = tj.fit_linear_generator(model, TARGET, REFERENCES, FUTURES)
    tokens = generator.generate(model, 6, temperature=0).tolist()
    logits = plain_logits(model, REFERENCES, [tokens[:n] for n in range(6)])
    expected = torch.einsum("r,rsv->sv", generator.coefficients, logits)
    assert tokens == expected.argmax(-1).tolist()
    assert error(generator.next_logits(model, tokens[:3]), expected[3]) < 1e-5


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "toy"])
@pytest.mark.parametrize("position", [3, -1])
def test_compare_measures_each_step_against_plain_passes_under_steering(name, position):
    model = shared_model(name)
    with model.hooks(fwd_hooks=tj.steer(models.vector(), at="blocks.1.hook_resid_pre", positions=position)):
        generator = tj.fit_linear_generator(model, TARGET, REFERENCES, FUTURES)
        trace = generator.trace(model, 5, seed=3)
        assert torch.equal(trace.tokens, generator.generate(model, 5, seed=3))
        steps = [trace.tokens[:n].tolist() for n in range(5)]
        logits = plain_logits(model, [TARGET, *REFERENCES], steps)
        short = plain_logits(model, [(TARGET + step)[-5:] for step in steps], [[]])[:, 0]
    truth = logits[0].softmax(-1)
    fits = [torch.einsum("r,rsv->sv", c, logits[1:]) for c in (generator.coefficients, generator.one_step_coefficients)]
    for suffix, guess in zip(("", "_one_step", "_short_context"), (*fits, short)):
        kl, tv = (truth * (truth.log() - guess.log_softmax(-1))).sum(-1), (truth - guess.softmax(-1)).abs().sum(-1) / 2
        assert trace.table[f"kl{suffix}"].tolist() == pytest.approx(kl.tolist(), abs=1e-5)
        assert trace.table[f"tv{suffix}"].tolist() == pytest.approx(tv.tolist(), abs=1e-5)


def test_generate_never_feeds_the_model_the_target_and_runs_one_token_a_step(model):
    generator, seen = tj.fit_linear_generator(model, TARGET, REFERENCES, FUTURES), []

    def watch(module, args):
        seen.extend(args[0].tolist())

    watch.portable = True
    with model.embed.register_forward_pre_hook(watch):
        generator.generate(model, 8)
        assert not any(row[:2] == TARGET[:2] for row in seen)
        n_tokens = sum(map(len, seen))  # The references, the checks of the cache, and seven steps.
        assert [len(row) for row in seen[-7 * len(REFERENCES) :]] == [1] * 7 * len(REFERENCES)
        generator.generate(model, 12)
        assert sum(map(len, seen)) == 2 * n_tokens + 4 * len(REFERENCES)
        generator.compare(model, 2)
        assert TARGET in seen


@pytest.mark.any_host
def test_coefficients_are_least_squares_and_many_targets_equal_one_at_a_time(model):
    targets = [TARGET, [5, 6]]
    matrix = tj.logit_matrix(model, REFERENCES + targets, FUTURES, prefixes=True).values.flatten(1)
    expected = torch.linalg.lstsq(matrix[:6].T, matrix[6:].T).solution.T
    plain = tj.fit_linear_generators(model, targets, REFERENCES, FUTURES, ridge=0)
    assert error(torch.stack([generator.coefficients for generator in plain]), expected) < 1e-9
    for target, generator in zip(targets, tj.fit_linear_generators(model, targets, REFERENCES, FUTURES)):
        alone = tj.fit_linear_generator(model, target, REFERENCES, FUTURES)
        assert error(generator.coefficients, alone.coefficients) < 1e-9


@pytest.mark.parametrize("ridge", [None, 0])
@pytest.mark.any_host
def test_duplicate_references_share_their_coefficient(ridge):
    model = shared_model("gpt2", torch.float32)
    generator = tj.fit_linear_generator(model, TARGET, REFERENCES * 2, FUTURES, ridge=ridge)
    assert generator.coefficients.abs().max() < 2
    assert error(generator.coefficients[:6], generator.coefficients[6:]) < 1e-3


def test_generating_past_the_context_is_refused(model):
    with pytest.raises(ValueError, match="context"):
        tj.fit_linear_generator(model, TARGET, REFERENCES, FUTURES).generate(model, 28)


@pytest.mark.any_host
def test_model_samples_are_seeded_and_follow_the_model():
    toy = tj.LowRankToy(vocab_size=4)
    samples = tj.sample_from_model(toy, 20_000, 2)
    assert tj.sample_from_model(toy, 9, 5) == tj.sample_from_model(toy, 9, 5) != tj.sample_from_model(toy, 9, 5, seed=1)
    for (a, b), count in Counter(map(tuple, samples)).items():
        probs = toy(torch.tensor([[0, a]]))[0].softmax(-1)
        assert count / 20_000 == pytest.approx(float(probs[0, a] * probs[1, b]), abs=0.015)


@pytest.mark.any_host
def test_nonsense_keeps_the_tokens_and_the_lengths(model):
    shuffled = tj.sample_nonsense(model, REFERENCES)
    assert shuffled != REFERENCES
    assert list(map(len, shuffled)) == list(map(len, REFERENCES))
    assert sorted(t for row in shuffled for t in row) == sorted(t for row in REFERENCES for t in row)


@pytest.mark.any_host
@pytest.mark.parametrize("vocabulary", [1, 7, 1000])
def test_a_draw_inverts_the_cumulative_distribution(vocabulary):
    logits = 3 * models.vector(300, vocabulary)
    logits[:, 1::3] = -torch.inf
    uniform = torch.rand(300, 1, generator=torch.Generator().manual_seed(4), dtype=torch.float64)
    expected = ((logits / 0.7).softmax(-1).cumsum(-1) <= uniform).sum(-1)
    assert torch.equal(draw(logits, 0.7, torch.Generator().manual_seed(4)), expected)
    with pytest.raises(ValueError, match="not finite"):
        draw(logits.index_fill(1, torch.tensor(vocabulary - 1), torch.nan), 0.7, torch.Generator())


@pytest.mark.any_host
def test_the_held_out_error_is_that_of_a_plain_cross_validation_in_either_precision():
    toy = tj.LowRankToy(epsilon=0.5)
    (target, *references), futures = toy_sample(toy, 12)[0], [[], [1], [2], [3], [4]]
    rows = plain_logits(toy, [target, *references], futures)

    def fit(rows, ridge):
        known = rows[1:].flatten(1)
        penalty = ridge * torch.linalg.matrix_norm(known, 2) ** 2 * torch.eye(len(known))
        return torch.linalg.solve(known @ known.T + penalty, known @ rows[0].flatten())

    def held_out(ridge):
        fits = [fit(rows[:, [j for j in range(5) if j != i]], ridge) @ rows[1:, i] for i in range(5)]
        return float((torch.stack(fits) - rows[0]).square().sum() / (rows[1:].mean(0) - rows[0]).square().sum())

    best = min(RIDGES, key=held_out)
    for model in (toy, lambda tokens: toy(tokens).float()):
        generator = tj.fit_linear_generator(model, target, references, futures)
        assert generator.provenance.options["ridge"] == best
        assert generator.held_out_error == pytest.approx(held_out(best), rel=1e-4)
        assert error(generator.coefficients, fit(rows, best)) < 1e-4


class LargestTensor(TorchFunctionMode):
    n_bytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.n_bytes = max(self.n_bytes, result.untyped_storage().nbytes())
        return result


@pytest.mark.any_host
def test_a_fit_makes_no_tensor_beyond_its_memory_and_gives_the_same_answer():
    toy = tj.LowRankToy(epsilon=0.5, vocab_size=200)
    (target, *references), futures = toy_sample(toy, 10)
    found = {}
    for memory in (None, 1.5e-4):
        with LargestTensor() as largest:
            generator = tj.fit_linear_generator(toy, target, references, futures, memory=memory)
        found[memory] = generator.coefficients, largest.n_bytes
    assert error(found[1.5e-4][0], found[None][0]) < 1e-9
    assert found[1.5e-4][1] <= 150_000 < found[None][1]


@pytest.mark.any_host
def test_many_columns_are_unembedded_within_the_memory(model):
    sizes = []
    for memory in (2e-4, None):
        with LargestTensor() as largest:
            tj.logit_matrix(model, [[1]], [[token] for token in range(40)], memory=memory)
        sizes.append(largest.n_bytes)
    assert sizes[0] <= 200_000 < sizes[1]
