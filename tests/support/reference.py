"""Slow and obvious references, which share no code with the package."""

import functools

import torch


def error(found, expected):
    """The relative Frobenius error."""
    found, expected = torch.as_tensor(found).detach(), torch.as_tensor(expected).detach()
    return float((found - expected).norm() / expected.norm())


def stream_site(model, layer):
    last = model.cfg.n_layers
    before, after = ("resid_pre", "resid_post") if "blocks.0.hook_resid_pre" in model.hook_dict else ("in", "out")
    return f"blocks.{layer}.hook_{before}" if layer < last else f"blocks.{last - 1}.hook_{after}"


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


def layers_and_whole(model, prompt, position=-1):
    """Each block's Jacobian and the end-to-end one, from one pass and a plain backward pass for each row."""
    n, nudges = model.cfg.n_layers, {}

    def nudge(layer, x):
        nudges[layer] = torch.zeros_like(x, requires_grad=True)
        return x + nudges[layer]

    _, streams = run(model, prompt, **{f"at{layer}": functools.partial(nudge, layer) for layer in range(n)})

    def rows(layer, inputs):
        outputs = streams[layer][0, position].flatten()
        each = [torch.autograd.grad(y, [nudges[i] for i in inputs], retain_graph=True) for y in outputs]
        return [torch.stack([x[0, position].flatten() for x in gradients]) for gradients in zip(*each)]

    last, whole = rows(n, [n - 1, 0])
    return torch.stack([*(rows(layer + 1, [layer])[0] for layer in range(n - 1)), last]), whole


def means(model, prompts, position=-1):
    """The mean of each block's Jacobian, and of the end-to-end one."""
    layers, whole = zip(*(layers_and_whole(model, prompt, position) for prompt in prompts))
    return torch.stack(layers).mean(0), torch.stack(whole).mean(0)


def head_effect(model, direction):
    """The centred logits that a direction gives as the whole final stream, less any that its opposite shares."""
    cap = max(0.0, model.cfg.output_logits_soft_cap or 0.0)
    with torch.no_grad():
        put = [{f"at{model.cfg.n_layers}": lambda x, s=s: s * direction.to(x).expand_as(x)} for s in (100, -100)]
        ahead, behind = (run(model, [5], **edit)[0][0].double() for edit in put)
    effect = (ahead / cap).atanh() - (behind / cap).atanh() if cap else ahead - behind
    return effect - effect.mean()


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


def derivative(model, prompt, start=0, stop=None, position=-1, source=None, to="stream"):
    """∂output[position] / ∂h_start[source] for one prompt, by a plain backward pass for each row."""
    nudges = []

    def nudge(x):
        nudges.append(torch.zeros_like(x, requires_grad=True))
        return x + nudges[0]

    logits, streams = run(model, prompt, **{f"at{start}": nudge})
    output = streams[stop or model.cfg.n_layers][0, position].flatten()
    if to == "logits":
        output = logits[position] - logits[position].mean()
    if any(module._backward_hooks for module in model.hook_dict.values()):  # They cannot all be vectorised.
        rows = torch.stack([torch.autograd.grad(y, nudges, retain_graph=True)[0] for y in output])
    else:
        (rows,) = torch.autograd.grad(output, nudges, torch.eye(len(output)).to(output), is_grads_batched=True)
    rows = rows[:, 0].flatten(2)
    return rows.sum(1) if source == "all" else rows[:, position if source is None else source]
