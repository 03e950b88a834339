# %% [markdown]
# # How few directions survive the residual stream?
#
# A small change to the stream passes through every later block. The product of the blocks' Jacobians says what
# becomes of it. If that product has a low rank, most changes fade and a few directions carry everything.

# %%
if __name__ == "bottleneck":  # pandas tries to import an optional package of this name, and finds this file.
    raise ImportError("this is a demo, not the bottleneck package")

import torch
from common import Demo
from matplotlib import pyplot

import tl_jacobian as tj

demo = Demo("bottleneck")

# %% [markdown]
# ## Eigenvalues do not tell the whole story
#
# Both matrices have the eigenvalues 0.9 and 0.6. The second is not normal: it feeds one direction into the
# other, so it stretches the unit circle at first, and flattens it far sooner.

# %%
matrices = {"normal": [[0.9, 0.0], [0.0, 0.6]], "not normal": [[0.9, 1.0], [0.0, 0.6]]}
angles = torch.linspace(0, 2 * torch.pi, 200)
figure, grid = pyplot.subplots(1, 2, figsize=(9, 3.6), sharex=True, sharey=True, layout="constrained")
for ax, (name, matrix) in zip(grid, matrices.items()):
    points = torch.stack([angles.cos(), angles.sin()])
    ax.plot(*points, color="grey", linestyle=":", label="unit circle")
    for steps, colour in ((1, "#0072B2"), (4, "#D55E00")):
        product = tj.JacobianStack([matrix] * steps).cumulative()
        label = f"power {steps}: effective rank {product.effective_rank():.2f}"
        ax.plot(*product.matrix.float() @ points, color=colour, label=label)
    ax.set(title=f"{name}: {matrix}", xlabel="first coordinate", ylabel="second coordinate", aspect="equal")
    ax.legend(frameon=False, fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.22))
demo.show(figure, "two_matrices")

# %% [markdown]
# ## GPT-2, trained against untrained, and full against isolated
#
# In full context the token attends to its real prefix. The paper's recipe isolates it: each block gets the
# real stream as a lone token. The groups of prompts give each rank its error band.

# %%
model = tj.load_model("gpt2")
prompts = demo.passages[: demo.size(256, 8)]
options = {"max_tokens": 32, "start": demo.size(0, 9)}
subjects = {"trained": model, "untrained": tj.untrained_twin(model)}
stacks = {
    f"{name}, {context}": tj.layer_jacobians(subject, prompts, context=context, groups=demo.size(8, None), **options)
    for name, subject in subjects.items()
    for context in ("full", "isolated")
}
comparison = tj.compare_stacks(stacks)
for label, stack in stacks.items():
    print(f"{label:>20}: {stack}")
demo.show(comparison.plot(), "ranks")
demo.show(comparison.plot_profile(), "profiles")
demo.show(stacks["trained, full"].plot_spectra(), "spectra")
demo.show(stacks["trained, full"].plot_eigenvalues(), "eigenvalues")

# %% [markdown]
# ## The mean against single prompts
#
# Each prompt has its own few directions. Averaging the layers first gives a different object, with a much
# higher rank that depends on how many prompts went in.

# %%
ax = stacks["trained, full"].plot(label=f"product of means, {len(prompts)} prompts")
for number, prompt in enumerate(prompts[:3]):
    single = tj.layer_jacobians(model, prompt, **options)
    single.plot(ax, label=f"prompt {number} alone")
    print(f"prompt {number} alone: effective rank {single.cumulative().effective_rank():.1f}")
demo.show(ax, "mean_and_single")
demo.show(tj.convergence_curve(model, prompts, **options).plot(), "convergence")

# %% [markdown]
# ## Surgery: is the non-normal part the cause?
#
# Scale each layer's non-normal part N by a dose, and keep its eigenvalues. The paper's claim has three legs:
# removing N widens the channel, a random N widens it further, and an untrained model's curve is flat. What counts
# as N depends on the order of the eigenvalues, so read the verdicts before the curves.

# %%
doses = demo.size([0, 0.5, 1, 1.5, 2], [0, 1])
orders = demo.size(["unsorted", "descending", "ascending"], ["descending"])
for context in demo.size(["full", "isolated"], ["isolated"]):
    stack, untrained = stacks[f"trained, {context}"], stacks[f"untrained, {context}"]
    response = tj.schur_surgery(stack, untrained=untrained, doses=doses, orders=orders, controls=["random"])
    print(f"\n{context} context. {response.summary()}")
    demo.show(response.plot(), f"surgery_{context}")

# %% [markdown]
# ## Cross-checks on the activations
#
# A regression from a block's input to the final stream takes no derivative. Is its rank also lower once trained?
# And do the communities of correlated coordinates hold the channel better than random groups of them do?
# A map needs many more tokens than dimensions, so read its held-out R² before its rank.

# %%
texts, ax = demo.passages[: demo.size(256, 48)], None
for name in demo.size(["trained", "untrained"], ["trained"]):
    maps = tj.layer_maps(subjects[name], texts, **options)
    print(maps)
    ax = maps.plot(ax, label=name)
demo.show(ax, "layer_maps")

communities = tj.residual_communities(model, texts, stacks["trained, full"], max_tokens=32)
print(communities.to_frame().round(3).to_string(index=False))
demo.show(communities.plot(measure="channel_overlap"), "communities")
