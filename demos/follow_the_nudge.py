# %% [markdown]
# # Where does a nudge go?
#
# ## How the subject reaches the answer
#
# In "When Mary and John went to the store, John gave a drink to", GPT-2 says " Mary". Swap the second " John" for
# " Mary" and it says " John". The Jacobian from that token to the logits predicts what each layer's swap will do.

# %%
import pandas as pd
import torch
from common import Demo
from transformer_lens import patching

import tl_jacobian as tj

demo, model = Demo("follow_the_nudge"), tj.load_model("gpt2")
pairs = [(" Mary", " John"), (" Tom", " Anna"), (" Sarah", " Paul"), (" Mark", " Lucy")][: demo.size(4, 2)]
template = "When{0} and{1} went to the store,{2} gave a drink to"
clean, swapped = (model.to_tokens([template.format(*pair, pair[n]) for pair in pairs]) for n in (1, 0))
subject = int((clean != swapped)[0].nonzero())
names = torch.tensor([[model.to_single_token(name) for name in pair] for pair in pairs])
difference = torch.zeros(len(pairs), 1, model.cfg.d_vocab).scatter(2, names[:, None], 1.0)
difference[range(len(pairs)), 0, names[:, 1]] = -1  # Each prompt's indirect object, less its subject.


def logit_difference(logits):
    return (logits[:, -1] * difference[:, 0]).sum(-1).mean()


layers = list(range(0, 12, demo.size(1, 4)))
with torch.no_grad():
    (logits, before), (_, after) = model.run_with_cache(clean), model.run_with_cache(swapped)
    where = pd.DataFrame({"layer": layers, "pos": subject})
    setter = patching.layer_pos_patch_setter
    patched = patching.generic_activation_patch(
        model, clean, after, logit_difference, setter, "resid_pre", index_df=where
    )
effects = pd.DataFrame({"activation patching": patched - logit_difference(logits)}, pd.Index(layers, name="block"))
for label, freeze in (("Jacobian", ()), ("Jacobian, attention patterns frozen", "patterns")):
    for layer in layers:
        jacobians = tj.prompt_jacobians(model, clean, start=layer, source=subject, to="logits", freeze=freeze)
        swap = (after["resid_pre", layer] - before["resid_pre", layer])[:, subject]
        effects.loc[layer, label] = ((difference @ jacobians)[:, 0] * swap).sum(-1).mean().item()
print(effects.round(2))
title = f"GPT-2: swapping the second subject's stream, {len(pairs)} prompts"
demo.show(effects.plot(marker="o", title=title, ylabel="change in the logit difference"), "subject")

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
    "predicted from every token": followed.to_frame()["gain"].iloc[-1],
}
plain = stream(prompt, end)
for strength in (0.01, 0.1, 1):
    with model.hooks(fwd_hooks=tj.steer(vector, at=site, strength=strength)):
        gains[f"real, at strength {strength}"] = (stream(prompt, end) - plain).norm() / (strength * vector.norm())
print("Gain at the last token's final stream:", pd.Series(gains).astype(float).round(2).to_string(), sep="\n")
