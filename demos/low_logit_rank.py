# %% [markdown]
# # How low is the rank of a language model's logits?
#
# Take many histories and many futures, and write down the logits that follow each pair. If that matrix has a
# low rank, one history's row is a combination of the others', and its continuation can be generated from them.

# %%
import pandas as pd
from common import Demo

import tl_jacobian as tj

demo = Demo("low_logit_rank")

# %% [markdown]
# ## A toy with a known answer
#
# It has a three-dimensional state and logits that are affine in it, so the rank is 4. The knee stays when the
# sample doubles. A small nonlinearity adds only a low tail.

# %%
toy = tj.LowRankToy()
histories, futures = tj.sample_from_model(toy, 60, 8), tj.sample_from_model(toy, 60, 3, futures=True, seed=1)
matrix = tj.logit_matrix(toy, histories, futures)
demo.show(matrix.plot(max_futures=6), "toy_matrix")

ax = tj.logit_matrix(toy, histories[:30], futures[:30]).spectrum.plot(label="30 histories x 30 futures")
matrix.spectrum.plot(ax, label="60 x 60", rank=4)
tj.logit_matrix(tj.LowRankToy(epsilon=0.05), histories, futures).spectrum.plot(ax, label="60 x 60, nonlinear")
demo.show(ax, "toy_spectrum")

# %% [markdown]
# Six references, one of them nonsense, reproduce a seventh history. A fit on the next token alone starts out
# right, but it cannot see the part of the state that the logits hide, and it drifts.

# %%
references = histories[1:6] + tj.sample_nonsense(toy, histories)[:1]
trace = tj.fit_linear_generator(toy, histories[0], references, futures).trace(toy, 15)
print("Largest total variation over 15 tokens:\n", trace.to_frame()[["tv", "tv_one_step"]].max().to_string())
demo.show(trace.plot(), "toy_distances")
demo.show(trace.plot_step(int(trace.to_frame()["tv_one_step"].argmax())), "toy_distributions")

# %% [markdown]
# ## GPT-2
#
# A real model has no knee, but a power law. With an exponent above ½, the rank needed for a given relative
# error does not grow with the sample. The exponent moves with the sample and the columns, so it comes with an
# error. The histories have one length, because GPT-2's learned positions would let length itself show.

# %%
model = tj.load_model("gpt2")
histories = [h[:16] for h in tj.sample_from_corpus(model, demo.passages, demo.size(100, 24), characters=(90, 120))]
futures = [f[:4] for f in tj.sample_from_corpus(model, demo.passages, demo.size(64, 8), futures=True, seed=1)]
trained = tj.logit_matrix(model, histories, futures, prefixes=True)
untrained = tj.logit_matrix(tj.untrained_twin(model), histories, futures, prefixes=True)
for name, matrix in (("trained", trained), ("untrained", untrained)):
    print(name, matrix, matrix.exponent(), sep="\n  ")

ax = trained.spectrum.plot(label="trained", fit=True)
demo.show(untrained.spectrum.plot(ax, label="untrained", fit=True), "gpt2_spectrum")
demo.show(trained.plot(max_futures=8), "gpt2_matrix")
demo.show(trained.plot_kl(), "gpt2_kl")
demo.show(trained.plot_persistence(), "gpt2_persistence")

# %% [markdown]
# Open this page, and hover a cell for its history, future and token. Slide the rank to see what it leaves.

# %%
trained.explore().write_html(demo.out / "gpt2_matrix.html")
print(f"[{demo.out / 'gpt2_matrix.html'}]")

# %% [markdown]
# Do nonsense futures reveal the same structure among the histories as real ones? Any two matrices share
# their mean row, so it is removed, and chance is the overlap with the histories shuffled.

# %%
nonsense_futures = tj.sample_nonsense(model, futures, futures=True)[: demo.size(32, 4)]
nonsense = tj.logit_matrix(model, histories, nonsense_futures, prefixes=True)
angles = trained.centred().history_angles(nonsense.centred(), demo.size(10, 4))
print(angles[["overlap", "chance", "chance_spread", "p_value"]].iloc[0].round(3).to_string())

# %% [markdown]
# ## Generating a continuation without showing the model the prompt
#
# The target is used to fit the coefficients. After that, only the references are run. One sample varies a lot, so
# compare the methods by their means, and see `python -m benchmarks generation` for twenty targets.

# %%
targets = [
    "The doctor examined the patient carefully and said that",
    "After three days of heavy rain, the river finally",
    "The committee met on Tuesday to decide whether the",
    "She had never seen the sea before, and when she",
][: demo.size(4, 2)]
for name, references in (("unrelated", histories), ("nonsense", tj.sample_nonsense(model, histories))):
    generators = tj.fit_linear_generators(model, targets, references, futures[: demo.size(32, 4)])
    traces = [generator.trace(model, demo.size(15, 3), seed=seed) for seed, generator in enumerate(generators)]
    print(f"\nFrom {len(references)} {name} references: {targets[0]}[{model.tokenizer.decode(traces[0].tokens)}]")
    sums = pd.DataFrame([trace.to_frame()[["kl", "kl_one_step", "kl_short_context"]].sum() for trace in traces])
    print("Summed KL over the targets:", sums.agg(["mean", "sem"]).round(2), sep="\n")
    demo.show(traces[0].plot(measure="kl"), f"gpt2_distances_{name}")
    traces[0].explore().write_html(demo.out / f"gpt2_distributions_{name}.html")
    print(f"[{demo.out / f'gpt2_distributions_{name}.html'}]")
