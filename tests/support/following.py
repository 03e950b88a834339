"""Plain-autograd references for `follow` and `fit_jacobian_lens`, which share no code with the package."""

import contextlib

import torch

from tests.support.reference import error


@contextlib.contextmanager
def block_outputs(model, edit):
    """Call `edit(layer, stream)` on each block's output, after the hooks that are there."""
    name = "resid_post" if "blocks.0.hook_resid_post" in model.hook_dict else "out"
    with contextlib.ExitStack() as stack:
        for layer in range(model.cfg.n_layers):
            point = model.hook_dict[f"blocks.{layer}.hook_{name}"]
            stack.enter_context(point.register_forward_hook(lambda _, __, x, layer=layer: edit(layer, x)))
        yield


def changes(model, prompt, direction, site, positions=None):
    """The derivative by the strength of each block's output, and of the centred last logits: a row at a time."""
    strength, streams = torch.zeros((), dtype=direction.dtype, requires_grad=True), []
    place = direction.new_zeros(len(prompt))
    place[slice(None) if positions is None else positions] = 1

    def steer(_, __, x):
        return x + (strength * place.view(-1, *[1] * (x.ndim - 2)) * direction).to(x)

    with (
        model.hook_dict[site].register_forward_hook(steer),
        block_outputs(model, lambda _, x: streams.append(x[0] + 0)),
    ):
        logits = model(torch.tensor([prompt]))[0, -1]

    def derivative(y):
        rows = torch.eye(y.numel(), dtype=y.dtype)
        return torch.autograd.grad(y.flatten(), strength, rows, retain_graph=True, is_grads_batched=True)[0].view(
            y.shape
        )

    first = int(site.split(".")[1]) if site.startswith("blocks") else 0
    return derivative(torch.stack(streams[first:])), derivative(logits - logits.mean())


def follow_error(followed, number, streams, logits, direction):
    """The largest error in one prompt's gains, in their parts along the direction, and in its logit changes."""
    rows, top = followed.to_frame().query(f"prompt == {number}"), followed.top_tokens(number)
    gain, cosine = (torch.tensor(rows[name].to_numpy()) for name in ("gain", "cosine"))
    streams = streams.flatten(0, 1).double() / direction.norm()
    errors = [error(gain, streams.flatten(1).norm(dim=1) / (streams[0].numel() / streams.shape[-1]) ** 0.5)]
    if streams.shape[-1] == len(direction):
        along = (streams @ direction.double() / direction.norm()).view(len(streams), -1).mean(1)
        errors.append(float(((gain * cosine).nan_to_num() - along).norm() / gain.norm()))
    for tokens, values, sign in (("promotes", "promotion", 1), ("suppresses", "suppression", -1)):
        found = torch.tensor(top[values].to_numpy())
        errors.append(error(found, logits[top[tokens].astype(int).tolist()]))
        errors.append(error(sign * found, (sign * logits).topk(len(top)).values))
    return max(errors)


def lens(model, prompts, skip):
    """Every source layer's matrix, by one backward pass for each prompt and row."""
    each = []
    for prompt in prompts:
        nudges, streams, tokens = [], [], slice(skip, len(prompt) - 1)

        def nudge(layer, x, nudges=nudges, streams=streams):
            nudges.append(torch.zeros_like(x, requires_grad=True))
            streams.append(x + 0)
            return x + nudges[-1]

        with block_outputs(model, nudge):
            model(torch.tensor([prompt]))
        total = streams[-1][0, tokens].sum(0)
        rows = torch.autograd.grad(total, nudges[:-1], torch.eye(len(total), dtype=total.dtype), is_grads_batched=True)
        each.append(torch.stack([x[:, 0, tokens].mean(1) for x in rows]))
    return torch.stack(each).mean(0)


def lens_error(fitted, expected):
    return max(error(matrix, expected[layer]) for layer, matrix in fitted.jacobians.items())
