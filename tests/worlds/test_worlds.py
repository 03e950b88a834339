import functools
import itertools
import math

import numpy as np
import pytest
import torch

from tests.support.reference import error
from tl_jacobian import worlds

pytestmark = pytest.mark.any_host

MESS, BLOCH = worlds.mess3(0.1, 0.8), worlds.bloch_walk(1, 3)
BITS = worlds.from_operators([[[0.6, 0.2], [0.1, 0.1]], [[0.1, 0.1], [0.3, 0.5]]])
OTHER_BITS = worlds.from_operators([[[0.1, 0.2], [0.7, 0.1]], [[0.1, 0.6], [0.1, 0.1]]])
PAIR = worlds.independent([MESS, BLOCH])
CHAIN = worlds.chain([[BITS], [MESS, worlds.mess3(0.4, 0.5)], [BITS, OTHER_BITS]], [None, None, [1, 0, 1]])
SMALL = {
    "rrxor": worlds.rrxor(0.3, 0.6),
    "pair": PAIR,
    "chain": CHAIN,
    "channel": worlds.noisy(PAIR, 0.3),
    "chain_channel": worlds.noisy(CHAIN, 0.3),
    "chain_mixture": worlds.noisy(CHAIN, 0.3, "mixture"),
}


def plain_filter(world, tokens):
    """Build every joint operator, and step through one sequence."""
    operators = []
    for parts in itertools.product(*map(range, world.vocab_sizes)):
        variants = [f.control[parts[n - 1]] if f.control else 0 for n, f in enumerate(world.factors)]
        operators.append(kron(f.operators[v, z] for f, v, z in zip(world.factors, variants, parts)))
    operators, epsilon = torch.stack(operators), world.epsilon
    if world.noise == "channel":
        operators = (1 - epsilon) * operators + epsilon * operators.mean(0)
    eta, one = kron(f.start for f in world.factors), kron(f.normaliser for f in world.factors)

    def following():
        probs = eta @ operators @ one
        return (1 - epsilon) * probs + epsilon / len(probs) if world.noise == "mixture" else probs

    log_prob, beliefs, predictions = 0, [], []
    for token in tokens:
        log_prob += following()[token].log()
        eta = eta @ operators[token] / (eta @ operators[token] @ one)
        beliefs.append(eta)
        predictions.append(following())
    return log_prob, torch.stack(beliefs), torch.stack(predictions)


def kron(parts):
    return functools.reduce(torch.kron, (part.contiguous() for part in parts))


@pytest.mark.parametrize("name", SMALL)
def test_filtering_matches_the_built_joint_operators(name):
    world = SMALL[name]
    sample = world.sample(3, 6)
    log_probs, joints, predictions = map(torch.stack, zip(*(plain_filter(world, row) for row in sample.tokens)))
    assert error(world.log_prob(sample.tokens), log_probs) < 1e-12
    assert error(world.joint_beliefs(sample.tokens), joints) < 1e-12
    assert error(world.next_token_probs(sample.tokens), predictions) < 1e-12
    first = joints.unflatten(-1, (world.factors[0].n_states, -1)) @ kron(
        [torch.ones(1).double()] + [f.normaliser for f in world.factors[1:]]
    )
    assert error(sample.beliefs[0], first) < 1e-12
    assert all(map(torch.allclose, sample.beliefs, world.beliefs(sample.tokens)))


@pytest.mark.parametrize("name", SMALL)
def test_sample_frequencies_and_the_optimal_loss_agree_with_the_probabilities(name):
    world, n = SMALL[name], 200_000
    pairs = torch.cartesian_prod(*[torch.arange(world.vocab_size)] * 2)
    probs = world.log_prob(pairs).exp()
    tokens = world.sample(n, 2).tokens
    counts = torch.bincount(tokens[:, 0] * world.vocab_size + tokens[:, 1], minlength=len(pairs))
    chi_squared = ((counts - n * probs).square() / (n * probs)).sum()
    assert chi_squared < len(pairs) + 5 * math.sqrt(2 * len(pairs))
    assert world.optimal_loss(2) == pytest.approx(float(-(probs * probs.log()).sum() / 2), abs=1e-12)


def test_the_sampled_optimal_loss_is_close_to_the_enumerated_one(monkeypatch):
    exact = CHAIN.optimal_loss(4)
    monkeypatch.setattr("tl_jacobian.worlds.world.MAX_ENUMERATED", 0)
    assert 0 < abs(CHAIN.optimal_loss(4) - exact) < 5e-3


@pytest.mark.parametrize("name", ["chain", "channel", "chain_mixture"])
def test_the_factored_gap_is_the_kl_to_the_product_of_marginals(name, monkeypatch):
    world = SMALL[name]
    histories = [(1, world.log_prob(torch.arange(world.vocab_size)[:, None]).exp())]
    for token in range(world.vocab_size):
        log_prob, _, predictions = plain_filter(world, [token])
        histories.append((log_prob.exp(), predictions[0]))
    expected = 0
    for weight, probs in histories:
        table, axes = probs.view(world.vocab_sizes), set(range(len(world.factors)))
        product = kron(table.sum(tuple(axes - {axis})) for axis in sorted(axes))
        expected += float(weight * (probs * (probs / product).log()).sum()) / 2
    assert world.factored_gap(2) == pytest.approx(expected, abs=1e-12)
    assert expected > 1e-4
    monkeypatch.setattr("tl_jacobian.worlds.world.MAX_ENUMERATED", 0)
    assert world.factored_gap(2) == pytest.approx(expected, rel=0.03)


def test_independent_factors_have_no_factored_gap():
    assert FIVE.factored_gap() == worlds.noisy(MESS, 0.3).factored_gap() == worlds.noisy(PAIR, 1).factored_gap(3) == 0


def test_hidden_states_and_tokens_follow_the_chains_own_transitions():
    sample = CHAIN.sample(50_000, 4)
    subtokens = CHAIN.split(sample.tokens)
    for index, (factor, path) in enumerate(zip(CHAIN.factors, sample.hidden_states)):
        variant = torch.tensor(factor.control)[subtokens[index - 1]] if factor.control else torch.zeros_like(path)
        steps = variant[:, 1:], subtokens[index][:, 1:], path[:, :-1], path[:, 1:]
        counts = torch.zeros_like(factor.operators).index_put_(steps, torch.tensor(1.0).double(), accumulate=True)
        assert (counts / counts.sum((1, 3), keepdim=True) - factor.operators).abs().max() < 0.02


@pytest.mark.parametrize("name", ["rrxor", "pair", "chain_channel"])
def test_a_belief_is_the_distribution_of_the_hidden_state(name):
    sample = SMALL[name].sample(40_000, 3)
    states = torch.nn.functional.one_hot(sample.hidden_states[0]).double().flatten(0, 1)
    beliefs = sample.beliefs[0].flatten(0, 1)
    centred = beliefs - beliefs.mean(0)
    assert error(states.mean(0), beliefs.mean(0)) < 0.02
    assert error(states.T @ centred, beliefs.T @ centred) < 0.05
    assert error(states.flip(0).T @ centred, beliefs.T @ centred) > 0.5


def test_hidden_states_are_seeded_and_only_markov_factors_have_them():
    first, second = (PAIR.sample(9, 5).hidden_states for _ in range(2))
    assert torch.equal(first[0], second[0])
    assert first[1] is None
    for world in (BLOCH, SMALL["chain_mixture"]):
        with pytest.raises(ValueError, match="no hidden states"):
            _ = world.sample(9, 5).hidden_states


def test_samples_are_seeded():
    assert torch.equal(PAIR.sample(9, 5, seed=1).tokens, PAIR.sample(9, 5, seed=1).tokens)
    assert not torch.equal(PAIR.sample(9, 5, seed=1).tokens, PAIR.sample(9, 5, seed=2).tokens)


def test_worked_examples():
    assert MESS.beliefs([[0]])[0][0, 0].tolist() == pytest.approx([0.8, 0.1, 0.1])
    static = worlds.from_operators([[[0.9, 0], [0, 0.1]], [[0.1, 0], [0, 0.9]]], start=[0.95, 0.05])
    world = worlds.noisy(worlds.independent([static, static]), 0.2)
    assert world.beliefs([[3]])[0][0, 0, 0].item() == pytest.approx(0.8852, abs=5e-5)
    assert world.joint_beliefs([[3]])[0, 0, 3].item() == pytest.approx(0.0266, abs=5e-5)


FIVE = worlds.five_factors()


@pytest.mark.parametrize(
    ("world", "tokens", "log_probability"),
    [  # Computed with the code released for arXiv 2602.02385.
        (worlds.mess3(0.15, 0.6), [1, 2, 0, 2, 0, 1, 2, 1], -9.326549867976),
        (worlds.mess3(0.5, 0.6), [1, 2, 1, 2, 0, 1, 1, 0], -8.534271532951),
        (worlds.bloch_walk(1, 2.5), [3, 1, 1, 2, 2, 3, 0, 1], -12.17751346859),
        (worlds.rrxor(), [1, 1, 1, 0, 1, 0], -3.871201010908),
        (worlds.zero_one_random(), [0, 0, 1, 1, 0, 1], -2.484906649788),
        (worlds.even_ones(), [1, 1, 0, 1, 1, 0], -3.178053830348),
        (worlds.no_consecutive_ones(), [1, 0, 1, 0, 0, 0], -3.178053830348),
        (worlds.sns(), [1, 0, 1, 0, 0, 0], -3.4657359028),
        (worlds.noisy(worlds.mess3(), 0.2), [0, 1, 2, 0, 2], -5.700126083359),
        (FIVE, [359, 31, 352, 72, 139, 113, 275, 84], -46.02462999771),
        (worlds.five_factor_chain(), [273, 335, 159, 202, 88, 430, 117, 106], -48.50579348506),
        (worlds.noisy(FIVE, 0.2, "mixture"), [157, 190, 164, 42, 74, 100], -34.65370787895),
        (worlds.noisy(FIVE, 0.2), [157, 190, 164, 42, 74, 100], -35.01607578073),
    ],
)
def test_probabilities_match_the_authors_code(world, tokens, log_probability):
    assert world.log_prob([tokens]).item() == pytest.approx(log_probability, abs=1e-10)


@pytest.mark.parametrize(
    ("process", "before"),
    [(worlds.zero_one_random, [0, 0, 1]), (worlds.even_ones, [0]), (worlds.no_consecutive_ones, [0])],
)
def test_p_is_the_probability_of_a_one(process, before):
    assert process(0.3).next_token_probs([before])[0, -1].tolist() == pytest.approx([0.7, 0.3])


def test_split_and_join_take_integers_lists_and_arrays():
    assert FIVE.split(326) == [2, 0, 2, 1, 2]
    assert FIVE.join([2, 0, 2, 1, 2]) == 326 == FIVE.join(np.uint8([2, 0, 2, 1, 2]))
    tokens = np.arange(432)[::-1]
    assert FIVE.join([part.tolist() for part in FIVE.split(tokens)]).tolist() == tokens.tolist()


def test_numpy_parameters_make_the_same_world():
    for process in (worlds.mess3, worlds.bloch_walk, worlds.rrxor, worlds.sns):
        narrow, plain = process(np.float32(0.1), np.float32(0.7)), process(0.1, 0.7)
        assert error(narrow.factors[0].operators, plain.factors[0].operators) < 1e-6
    assert torch.equal(PAIR.sample(np.int8(99), np.int8(5), seed=np.int64(1)).tokens, PAIR.sample(99, 5, seed=1).tokens)


def test_operators_with_negative_entries_find_their_own_vectors():
    world = worlds.from_operators(BLOCH.factors[0].operators[0])
    assert error(world.beliefs([[0, 3, 1]])[0], BLOCH.beliefs([[0, 3, 1]])[0]) < 1e-12


def test_many_factors_sample_without_the_joint_space():
    world = worlds.independent([MESS] * 30)
    sample = world.sample(4, 3)
    assert world.log_prob(sample.tokens).isfinite().all()
    for call in (lambda: world.next_token_probs(sample.tokens), lambda: worlds.noisy(world, 0.1)):
        with pytest.raises(ValueError, match="GB"):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: worlds.mess3(0.6, 0.5), "x must be"),
        (lambda: worlds.mess3(0.1, 1.5), "a must be"),
        (lambda: worlds.bloch_walk(0, 0), "alpha and beta"),
        (lambda: worlds.even_ones(-1), "p must be"),
        (lambda: worlds.noisy(MESS, 2), "epsilon must be"),
        (lambda: worlds.noisy(MESS, 0.1, "static"), "kind must be"),
        (lambda: worlds.from_operators([[[0.5]], [[0.7]]]), "define no process"),
        (lambda: worlds.from_operators([[[1.5]], [[-0.5]]]), "negative probability"),
        (lambda: worlds.from_operators([[[1.0, 0], [0, 1]]]), "Pass start="),
        (lambda: worlds.from_operators([[1.0]]), r"\[token, d, d\]"),
        (lambda: worlds.independent([]), "empty"),
        (lambda: worlds.independent([SMALL["channel"]]), "add the noise last"),
        (lambda: worlds.chain([[MESS], [MESS, MESS]]), "3 subtokens"),
        (lambda: worlds.chain([[BITS], [MESS, BLOCH]]), "same tokens"),
        (lambda: worlds.chain([[BITS], [MESS, MESS]], [None, [0, 2]]), "control_maps"),
        (lambda: worlds.no_consecutive_ones().beliefs([[0, 0, 0], [0, 1, 1]]), "sequence 1 is impossible.*position 2"),
        (lambda: worlds.noisy(worlds.rrxor(), 0.5, "mixture").sample(99, 9), 'kind="channel"'),
        (lambda: MESS.log_prob([[3]]), "BOS"),
        (lambda: PAIR.split(12), "BOS"),
        (lambda: PAIR.join([0, 4]), "factor 1's subtoken 4 is outside"),
        (lambda: PAIR.marginals(torch.ones(20)), "this world's 12 tokens"),
        (lambda: PAIR.join([0]), "each of the 2 factors"),
    ],
)
def test_bad_input_gets_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
