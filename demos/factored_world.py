# %% [markdown]
# # Does a transformer keep the parts of its world apart?
#
# Five hidden processes run side by side and emit one token together. To predict it, a model could track one
# belief over all 243 joint states, or five small beliefs in 10 dimensions.

# %%
import pandas as pd
from common import Demo

import tl_jacobian as tj
from tl_jacobian import worlds

demo = Demo(
    "factored_world",
    {
        "--chain": {"action": "store_true", "help": "let each factor depend on the one before"},
        "--noise": {"type": float, "nargs": "+", "default": [], "help": "also train under each of these noise levels"},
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
steps = demo.size(1000, 200)
model = tj.toy_transformer(world)
history = tj.train_on_world(model, world, steps=steps)
print(history.to_frame().dropna().round(3).to_string(index=False))
demo.show(history.plot_probes(), "training")
tj.save_toy(model, demo.out / "toy.safetensors")

# %% [markdown]
# ## What the stream holds
#
# A linear map reads out each factor's belief: a fractal in a triangle for Mess3, and a disc for the Bloch walk.

# %%
report = tj.probe_factors(model, world, frozen=demo.size(10, 2))
print(report, report.to_frame().round(3).to_string(index=False), sep="\n")
demo.show(report.plot_beliefs(), "beliefs")
demo.show(report.plot(), "variance")
demo.show(report.plot_overlap(), "overlap")

# %% [markdown]
# ## Noise
#
# When tokens are replaced at random, the true beliefs stop being a product. Does the model still factor them?

# %%
rows = []
for epsilon in demo.options.noise:
    noisy = worlds.noisy(world, epsilon)
    student = tj.toy_transformer(noisy)
    kl = tj.train_on_world(student, noisy, steps=steps, probe_at=[]).to_frame()["kl"].iloc[-1]
    found = tj.probe_factors(student, noisy, baseline=False)
    rows.append((epsilon, kl, found.dims, float(found.r2.mean()), found.mean_overlap))
sweep = pd.DataFrame(rows, columns=["noise", "kl", "dims", "r2", "overlap"])
print(sweep.round(3).to_string(index=False) if rows else "For a noise sweep, pass --noise 0.05 0.2 0.5.")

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
    print(f"{name}: {factors}")
    demo.show(factors.plot().figure.suptitle(f"GPT-2, {name}"), f"gpt2_overlap_{name}")
