# %% [markdown]
# # Does a transformer keep the parts of its world apart?
#
# Five hidden processes run side by side and emit one token together. To predict it, a model could track one
# belief over all 243 joint states, or five small beliefs in 10 dimensions.

# %%
from common import Demo

import tl_jacobian as tj
from tl_jacobian import worlds

demo = Demo(
    "factored_world",
    {
        "--chain": {"action": "store_true", "help": "let each factor depend on the one before"},
        "--optimizer": {"choices": ["adam", "muon"], "help": "by default the paper's adam, or with --quick muon"},
        "--noise": {"type": float, "nargs": "+", "default": [0.3], "help": "the levels for the noise experiment"},
    },
)
world = worlds.five_factor_chain() if demo.options.chain else worlds.five_factors()
print(world)
print(f"Factored beliefs need {world.factored_dims} dimensions, and joint ones {world.joint_dims}.")

# %% [markdown]
# ## Training
#
# The dimension collapses before the model is factored, so read it together with R² and the overlap.

# %%
model = tj.toy_transformer(world)
optimizer = demo.options.optimizer or demo.size("adam", "muon")
history = tj.train_on_world(model, world, optimizer=optimizer, steps=demo.size(None, 100))
print(history, history.to_frame().dropna().round(3).to_string(index=False), sep="\n")
demo.show(history.plot_probes(), "training")
tj.save_toy(model, demo.out / "toy.safetensors")

# %% [markdown]
# ## What the stream holds
#
# A linear map reads out each factor's belief: a fractal in a triangle for Mess3, and a disc for the Bloch walk.
# The current token alone explains much of a belief, so read `r2` against `token_r2`.

# %%
report = tj.probe_factors(model, world, n=demo.size(4096, 512), frozen=demo.size(10, 1))
print(report, report.to_frame().round(3).to_string(index=False), sep="\n")
demo.show(report.plot_beliefs(), "beliefs")
demo.show(report.plot(), "variance")
demo.show(report.plot_overlap(), "overlap")

# %% [markdown]
# ## Noise: does the model factor first, and leave later?
#
# When tokens are replaced at random, the true beliefs stop being a product, and a model that predicts its factors
# separately cannot get its KL under the *factored gap*. A smaller world lets us train past that point. Compare the
# dimensions at 99% with those of the same model trained without noise.

# %%
small = worlds.independent([worlds.mess3(0.1, 0.7)] * 4)
probe_at = [25 * 2**n for n in range(demo.size(8, 3))]
panels = None
for epsilon in [0, *demo.options.noise]:
    noisy = worlds.noisy(small, epsilon)
    student = tj.toy_transformer(noisy, n_layers=2, d_model=48)
    run = tj.train_on_world(student, noisy, steps=probe_at[-1], learning_rate=3e-3, probe_at=probe_at)
    table = run.to_frame().dropna()[["step", "kl", "dims", "dims_99", "r2", "token_r2"]]
    print(run, table.round(4).to_string(index=False), sep="\n")
    panels = run.plot_probes(panels, label=f"noise {epsilon:g}").axes
for ax in panels:
    ax.set(xscale="log", xlim=(20, 1.2 * probe_at[-1]))
    ax.set_xticks(probe_at[::2], probe_at[::2])
    ax.set_xticks([], minor=True)
demo.show(panels[0], "noise")

# %% [markdown]
# ## The same question of GPT-2
#
# Vary one slot of a sentence while the others stay fixed, and see which directions move at the last token.

# %%
slots = {
    "colour": ["red", "blue", "green", "black", "white", "yellow"],
    "animal": ["cat", "dog", "horse", "bird", "rabbit", "mouse"],
    "city": ["Paris", "London", "Tokyo", "Rome", "Cairo", "New York"],
}
gpt2, template = tj.load_model("gpt2"), "The {colour} {animal} lives in {city}."
for name, subject in (("trained", gpt2), ("untrained", tj.untrained_twin(gpt2))):
    factors = tj.factor_subspaces(subject, template, slots, at="blocks.8.hook_resid_post", frozen=demo.size(64, 4))
    print(factors)
    demo.show(factors.plot(), f"gpt2_overlap_{name}")
