"""`follow` and `fit_jacobian_lens` on the census's families, against plain autograd.

The suite takes one family of each kind. To check them all: python -m tests.test_following_census
"""

import pytest

import tl_jacobian as tj
from tests.support import following, models

if not models.BRIDGE:
    pytest.skip("the census is of the bridge's families", allow_module_level=True)

from tests.support import census, reference
from tests.test_census import DIRECTION, outcome

PROMPTS = [[token % census.VOCAB for token in prompt] for prompt in models.prompts(8, 7, 6, 3, 1)]
ROUTES = {
    **dict.fromkeys(
        ["falcon", "gemma3_text", "mpt", "phi", "olmo2", "cohere", "qwen2_moe"], ("forward_mode", "closed_form")
    ),
    **dict.fromkeys(["mamba", "rwkv"], ("forward_mode", "autograd")),
    "bloom": ("autograd", "closed_form"),  # Its GELU has no forward derivative.
    "hrm_text": ("refused", "refused"),
}


def follow(model):
    site = reference.stream_site(model, 0)
    followed = tj.follow(
        model, PROMPTS, DIRECTION, at=site, positions=[[1, -1], [0], [2], [0, 1], [0]], top=5, progress=False
    )
    expected = following.changes(model, PROMPTS[3], DIRECTION, site, [0, 1])  # It is padded, and faces no check.
    error = following.follow_error(followed, 3, *expected, DIRECTION)
    assert error < 1e-5, error
    return followed.provenance.route


def lens(model):
    fitted = tj.fit_jacobian_lens(model, PROMPTS[:1], skip_first_positions=2)
    assert following.lens_error(fitted, following.lens(model, PROMPTS[:1], 2)) < 1e-4
    return fitted.metadata["routes"]["blocks.1"].partition(":")[0]


def row(family):
    model = census.hugging_face(family)
    model = census.bridged(model.double() if family == "falcon_mamba" else model)  # Its reference rounds by 1.5e-5.
    return outcome(follow, model), outcome(lens, model)


@pytest.mark.parametrize("family", ROUTES)
def test_each_kind_of_family_is_right_by_the_route_that_it_should_take(family):
    assert row(family) == ROUTES[family]


if __name__ == "__main__":
    for name in census.families():
        print(name, *row(name))
