"""What the experiments' results say and draw."""

import pytest
from matplotlib import colors

import tl_jacobian as tj
from tests.support import models

pytestmark = pytest.mark.any_host

SITE, PROMPTS = "blocks.2.hook_resid_pre", models.prompts(*[9] * 5)
SPAN = tj.Subspace(models.vector(16, 3, seed=2), SITE)
DRAWN = {
    "ablation": "kl",
    "response": "actual",
    "maps": "effective_rank",
    "communities": "modularity",
}


@pytest.fixture(scope="module")
def results():
    model = models.build("toy")
    return {
        "ablation": tj.ablate_channel(model, SPAN, PROMPTS, ranks=[1, 3], draws=2),
        "response": tj.steering_response(model, PROMPTS[0], SPAN.leading(1), strengths=[1e-3, 1e-2]),
        "maps": tj.layer_maps(model, PROMPTS, start=2),
        "communities": tj.residual_communities(model, PROMPTS, tj.JacobianStack(models.vector(2, 16, 16))),
        "overlap": tj.channel_overlap(SPAN, {"$a": SPAN, "b": models.vector(seed=1)}, draws=9),
        "tokens": tj.decode_channel(model, SPAN, top=1),
    }


@pytest.mark.parametrize("name", [*DRAWN, "overlap"])
def test_two_results_share_an_axis_under_their_own_labels_and_styles(results, name):
    result = results[name]
    ax = result.plot(label="first")
    n_lines = len(ax.lines)
    assert result.plot(ax, label="second", c="red", lw=3) is ax
    first, second = ax.lines[0], ax.lines[n_lines]
    assert (first.get_label().partition(":")[0], second.get_label().partition(":")[0]) == ("first", "second")
    assert (colors.same_color(first.get_color(), "red"), second.get_color(), second.get_linewidth()) == (
        False,
        "red",
        3,
    )
    drawn = list(first.get_xdata() if name == "overlap" else first.get_ydata())
    assert drawn == result.table[DRAWN.get(name, name)].tolist()[: len(drawn)]
    assert result._subject() in [text.get_text() for text in ax.texts]


def test_each_answer_stands_beside_its_control(results):
    ablation = results["ablation"].table.set_index(["k", "subspace"]).loc[3]
    for name, row in ablation.iterrows():
        assert f"{name} {row['kl']:.3g} ± {row['kl_error']:.1g}" in repr(results["ablation"])
    assert "'$a' overlaps by 1, chance 0.19, uncorrected p = 0.1" in repr(results["overlap"])
    assert f"{results['tokens'].unembedding_overlap:.3f} (chance 0.188)" in repr(results["tokens"])
    assert "up to strength 0.01, the largest tried" in repr(results["response"])


def test_a_response_that_is_nowhere_linear_says_so(model):
    response = tj.steering_response(model, PROMPTS[0], models.vector(), at=SITE, strengths=[-1e3])
    assert "at none of the strengths tried" in repr(response)
    assert response.plot().lines[0].get_label() == "actual change, negative strength"
