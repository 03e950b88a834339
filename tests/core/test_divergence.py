import math

import pytest
import torch

from tl_jacobian.core.divergence import kl_divergence

pytestmark = pytest.mark.any_host


def test_kl_matches_torch_and_broadcasts():
    generator = torch.Generator().manual_seed(0)
    p, q = (torch.randn(shape, generator=generator).double().log_softmax(-1) for shape in ((3, 1, 7), (4, 7)))
    first, second = (torch.distributions.Categorical(logits=x) for x in (p, q))
    torch.testing.assert_close(kl_divergence(p, q), torch.distributions.kl_divergence(first, second))


def test_impossible_tokens_count_only_where_the_truth_allows_them():
    certain, even = torch.tensor([1.0, 0.0, 0.0]).log(), torch.tensor([0.5, 0.5, 0.0]).log()
    assert float(kl_divergence(certain, even)) == pytest.approx(math.log(2))
    assert kl_divergence(even, certain) == math.inf
