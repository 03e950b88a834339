"""Slow and obvious references, which share no code with the package."""

import torch


def error(found, expected):
    """The relative Frobenius error."""
    found, expected = torch.as_tensor(found).detach(), torch.as_tensor(expected).detach()
    return float((found - expected).norm() / expected.norm())


def stream_site(model, layer):
    last = model.cfg.n_layers
    return f"blocks.{layer}.hook_resid_pre" if layer < last else f"blocks.{last - 1}.hook_resid_post"


def run(model, prompt, **edits):
    """The logits and the streams of one plain pass. `edits` maps "at<layer>" to a function of the stream."""
    streams, handles = {}, []
    for layer in range(model.cfg.n_layers + 1):

        def hook(module, args, stream, layer=layer):
            streams[layer] = stream.clone()
            return edits.get(f"at{layer}", lambda x: x)(stream)

        handles.append(model.hook_dict[stream_site(model, layer)].register_forward_hook(hook))
    try:
        return model(torch.tensor([prompt]))[0], streams
    finally:
        for handle in handles:
            handle.remove()


def jacobian(model, prompt, start, stop, position=-1, context="full", rows=...):
    """∂h_stop[position] / ∂h_start[position] for one prompt, by one backward pass for each row."""
    edits = {}
    if context == "isolated":
        _, real = run(model, prompt)
        edits = {f"at{n}": lambda _, h=h[:, [position]]: h.detach() for n, h in real.items()}
        prompt, position = [prompt[position]], 0
    nudge = torch.zeros(model.cfg.d_model, dtype=next(model.parameters()).dtype, requires_grad=True)
    place = torch.eye(len(prompt))[position][:, None].to(nudge.dtype)
    before = edits.get(f"at{start}", lambda x: x)
    _, streams = run(model, prompt, **{**edits, f"at{start}": lambda x: before(x) + place * nudge})
    output = streams[stop][0, position]
    return torch.autograd.grad(output, nudge, torch.eye(len(output)).to(output)[rows], is_grads_batched=True)[0]


def mean_layers(model, prompts, **options):
    layers = range(model.cfg.n_layers)
    each = [torch.stack([jacobian(model, p, n, n + 1, **options) for n in layers]) for p in prompts]
    return torch.stack(each).mean(0)


def effective_rank(matrix):
    shares = torch.linalg.svdvals(matrix).square()
    shares = shares[shares > 0] / shares.sum()
    return float((-(shares * shares.log()).sum()).exp())


def logit_matrix(model, histories, futures):
    """Centred logits over the whole vocabulary, by one plain pass for each history and future."""
    with torch.no_grad():
        rows = [[model(torch.tensor([[*h, *f]]))[0, -1] for f in futures] for h in histories]
    logits = torch.stack([torch.stack(row) for row in rows])
    return logits - logits.mean(-1, keepdim=True)
