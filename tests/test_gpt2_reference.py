"""GPT-2's figures on the sample passages, against those that tests/support/gpt2_reference.py prints."""

import pytest

import tl_jacobian as tj


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("context", "ranks", "traces", "normal_ranks"),
    [  # From blocks 0, 6 and 11; of those blocks; and of blocks 9 to 11 at dose 0, descending and ascending.
        ("full", [72.09, 350.9, 476.859], [739.008, 603.103, 748.772], [690.075, 699.934]),
        ("isolated", [42.248, 147.629, 77.139], [1282.028, 667.649, 1042.049], [291.973, 337.455]),
    ],
)
def test_gpt2_reproduces_the_reference_figures(gpt2, context, ranks, traces, normal_ranks):
    stack = tj.layer_jacobians(gpt2, tj.sample_passages()[:12], max_tokens=32, context=context, method="closed_form")
    assert [stack.cumulative(start).effective_rank() for start in (0, 6, 11)] == pytest.approx(ranks, rel=1e-4)
    assert [stack.matrices[layer].trace().item() for layer in (0, 6, 11)] == pytest.approx(traces, rel=1e-5)
    response = tj.schur_surgery(
        tj.JacobianStack(stack.matrices[9:]), doses=[0], orders=["descending", "ascending"], controls=()
    )
    assert list(response.normal_ranks.values()) == pytest.approx(normal_ranks, rel=1e-3)
