# %% [markdown]
# # What survives the bottleneck, and does it matter?
#
# The *channel* is the handful of directions that pass best from the middle of the model to its end.

# %%
import pandas as pd
import torch
from common import Demo

import tl_jacobian as tj
from tl_jacobian import worlds

demo = Demo("steer_the_channel")
model = tj.load_model("gpt2")

# The channel is found on some passages, and tested on others.
fitting, testing = demo.passages[::2][: demo.size(128, 8)], demo.passages[1::2][: demo.size(24, 3)]
funnel = tj.layer_jacobians(model, fitting, start=6, max_tokens=32).cumulative()
channel = funnel.input_subspace(8)
print(funnel, funnel.spectrum, channel, sep="\n")

# %% [markdown]
# ## What does it say?

# %%
decoded = tj.decode_channel(model, funnel.output_subspace(8), top=4)
print(decoded)
demo.show(decoded.plot(), "tokens")

# %% [markdown]
# ## Does it matter?
#
# Replace the stream's component in the channel with its mean. The principal components and random subspaces of
# the same size are the controls.

# %%
options = {"fit_on": fitting, "draws": demo.size(3, 2), "max_tokens": 32}
columns = ["subspace", "k", "loss_change", "loss_change_error", "kl", "kl_error", "variance"]
ablation = tj.ablate_channel(model, channel, testing, ranks=demo.size([2, 8], [8]), **options)
print(ablation.to_frame()[columns].round(4).to_string(index=False))
demo.show(ablation.plot(), "ablation")

# %% [markdown]
# ## Is it enough?
#
# Now keep only its leading directions, and replace all the rest. The channel is where the output is most sensitive,
# which need not be where the stream keeps its content.

# %%
wide = funnel.input_subspace(128)
kept = tj.ablate_channel(model, wide, testing, ranks=demo.size([8, 128], [128]), keep=True, **options)
print(kept.to_frame()[columns].round(3).to_string(index=False))
demo.show(kept.plot(), "kept")

# %% [markdown]
# Ablation is an ordinary hook list, so any other analysis can run under it. Does the logit rank change?

# %%
histories = tj.sample_from_corpus(model, demo.passages, demo.size(60, 24), characters=(40, 80))
futures = [f[:3] for f in tj.sample_from_corpus(model, demo.passages, demo.size(24, 6), futures=True, seed=1)]
clean = tj.logit_matrix(model, histories, futures, prefixes=True)
matrices, ax = {"clean": clean}, None
for name, span in (("channel", channel), ("random", channel.random_like(torch.Generator().manual_seed(0)))):
    with model.hooks(fwd_hooks=tj.ablate(span, positions=range(1, 128))):
        ablated = tj.logit_matrix(model, histories, futures, prefixes=True, columns=clean.token_ids)
    matrices[f"{name} ablated"] = ablated
for name, matrix in matrices.items():
    print(f"{name:>16}: {matrix.exponent()}")
    ax = matrix.spectrum.plot(ax, label=name, fit=True)
demo.show(ax, "logit_rank")

# %% [markdown]
# ## Steering by the Jacobian
#
# How far does the first-order prediction hold? And what is the smallest push that favours one word?

# %%
response = tj.steering_response(model, testing[:3], channel.leading(1), positions=-1)
print(response)
demo.show(response.plot(), "linearity")
edit = tj.smallest_edit(model, "The capital of France is", [" London", " Paris"], [2.0, -2.0], at=channel.site)
print(edit, edit.to_frame().round(2).to_string(index=False), sep="\n")

# %% [markdown]
# ## The toy, where the features are known
#
# Clamp one factor's subspace to that of another sequence. Only that factor's predictions should move.

# %%
world = worlds.five_factors()
toy = tj.toy_transformer(world)
tj.train_on_world(toy, world, steps=demo.size(1000, 150), probe_at=[])
report = tj.probe_factors(toy, world, frozen=demo.size(10, 2), baseline=False)
tokens, donors = (world.sample(512, 7, seed=seed).with_bos() for seed in (1, 2))
site, moved = report.subspaces[0].site, {}
with torch.no_grad():
    donor = toy.run_with_cache(donors, names_filter=site)[1][site]
    before = world.marginals(toy(tokens)[:, 1:].softmax(-1))
    for number, subspace in enumerate(report.subspaces):
        after = world.marginals(toy.run_with_hooks(tokens, fwd_hooks=tj.clamp(subspace, donor))[:, 1:].softmax(-1))
        moved[f"clamp {number}"] = [float((a - b).abs().sum(-1).mean() / 2) for a, b in zip(after, before)]
print("Total variation of each factor's predicted marginal:")
print(pd.DataFrame(moved).rename_axis("factor").round(4))

# %% [markdown]
# Is the Jacobian's channel the span of the factor subspaces?

# %%
toy_funnel = tj.layer_jacobians(toy, tokens).cumulative()
features = {f"factor {number}": subspace for number, subspace in enumerate(report.subspaces)}
features["all five"] = torch.cat([subspace.basis.T for subspace in report.subspaces])
overlap = tj.channel_overlap(toy_funnel.output_subspace(world.factored_dims), features)
print(f"The toy's product of means has effective rank {toy_funnel.effective_rank():.1f}.")
print(overlap.to_frame().drop(columns="site").round(3).to_string(index=False))
demo.show(overlap.plot(), "toy_overlap")
