# %% [markdown]
# # Where does a nudge go?
#
# ## How the subject reaches the answer
#
# In "When Mary and John went to the store, John gave a drink to", GPT-2 says " Mary". Swap the second " John" for
# " Mary" and it says " John". Activation patching makes that swap at one block. The Jacobian from that token to the
# logits is the slope at the start of the swap, and its mean along the swap should add up to the whole effect.

# %%
import pandas as pd
import torch
from common import Demo
from transformer_lens import patching

import tl_jacobian as tj

demo, model = Demo("follow_the_nudge"), tj.load_model("gpt2")
clean, swapped = (
    model.to_tokens(f"When Mary and John went to the store, {name} gave a drink to") for name in ("John", "Mary")
)
subject = int((clean != swapped)[0].nonzero())
difference = torch.zeros(model.cfg.d_vocab)
difference[model.to_single_token(" Mary")], difference[model.to_single_token(" John")] = 1, -1
layers, n_steps = list(range(0, 12, demo.size(1, 8))), demo.size(8, 2)

with torch.no_grad():
    (logits, before), (_, after) = model.run_with_cache(clean), model.run_with_cache(swapped)
    patched = patching.generic_activation_patch(
        model, clean, after, lambda x: (x - logits)[0, -1] @ difference, patching.layer_pos_patch_setter, "resid_pre",
        index_df=pd.DataFrame({"layer": layers, "pos": subject}),
    )  # fmt: skip


def slope(layer, share, freeze=()):
    """Of the logit difference along the swap, once this share of the swap has been made."""
    site = f"blocks.{layer}.hook_resid_pre"
    swap = (after[site] - before[site])[0, subject]
    with model.hooks(fwd_hooks=tj.steer(swap, at=site, strength=share, positions=subject)):
        jacobian = tj.prompt_jacobians(model, clean, start=layer, source=subject, to="logits", freeze=freeze)[0]
    return float(difference @ jacobian @ swap)


def mean_slope(layer, **options):
    return sum(slope(layer, (step + 0.5) / n_steps, **options) for step in range(n_steps)) / n_steps


effects = pd.DataFrame({"activation patching": patched}, pd.Index(layers, name="block"))
effects["Jacobian at the start of the swap"] = [slope(layer, 0) for layer in layers]
effects["its mean along the swap"] = [mean_slope(layer) for layer in layers]
effects["the same, attention patterns frozen"] = [mean_slope(layer, freeze="patterns") for layer in layers]
print(effects.round(2).to_string())
labels = {"title": "GPT-2: swapping the second subject's stream", "ylabel": 'change in logit " Mary" − " John"'}
demo.show(effects.plot(style=["o-", "s:", ".--", "^-."], **labels).legend(loc=(0.02, 0.2), fontsize=8), "subject")

# %% [markdown]
# ## Following a steering vector
#
# The vector is the difference between cheerful and gloomy replies. `follow` carries it through every token.

# %%
model, site, end = (
    tj.load_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "blocks.15.hook_resid_pre",
    "blocks.29.hook_resid_post",
)


def stream(prompt, at):
    with torch.no_grad():
        return model.run_with_cache(prompt, names_filter=at)[1][at][0, -1]


moods = [("wonderful", "terrible"), ("lovely", "miserable"), ("joyful", "gloomy")]
vector = sum(stream(f"Today was {good}", site) - stream(f"Today was {bad}", site) for good, bad in moods) / len(moods)
chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How was your day?"}]
prompt = torch.tensor([model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
followed = tj.follow(model, prompt, vector, at=site)
print(followed)
demo.show(followed.plot(), "follow")

gains = {
    "predicted from the last token alone": (tj.prompt_jacobians(model, prompt, start=15) @ vector).norm()
    / vector.norm(),
    "predicted from every token": followed.final_gains()[0],
}
plain = stream(prompt, end)
for strength in (0.01, 0.1, 1):
    with model.hooks(fwd_hooks=tj.steer(vector, at=site, strength=strength)):
        gains[f"real, at strength {strength}"] = (stream(prompt, end) - plain).norm() / (strength * vector.norm())
print("Gain at the last token's final stream:", pd.Series(gains).astype(float).round(2).to_string(), sep="\n")
