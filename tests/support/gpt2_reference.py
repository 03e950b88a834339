"""The figures that tests/test_gpt2_reference.py pins: python -m tests.support.gpt2_reference

It uses neither this package nor TransformerLens. GPT-2's block is written out for one token, in float64, checked
against Hugging Face's hidden states, and differentiated by jacrev. It takes a few minutes.
"""

from pathlib import Path

import numpy
import scipy.linalg
import torch
import transformers

N_PASSAGES, N_TOKENS, SURGERY_FROM = 12, 32, 9


def block_for_last_token(block, prefix):
    """The block as a function of one token's stream, after the tokens of `prefix`."""

    def project(x):
        return block.attn.c_attn(block.ln_1(x)).view(len(x), 3, 12, 64).permute(1, 2, 0, 3)

    _, earlier_keys, earlier_values = project(prefix) if len(prefix) else torch.zeros(3, 12, 0, 64).double()

    def step(x):
        query, key, value = project(x[None])
        pattern = (query @ torch.cat([earlier_keys, key], 1).mT / 8).softmax(-1)
        x = x + block.attn.c_proj((pattern @ torch.cat([earlier_values, value], 1)).flatten())
        return x + block.mlp(block.ln_2(x))

    return step


def effective_rank(matrices):
    product = numpy.linalg.multi_dot([*matrices[::-1], numpy.eye(768)])
    shares = numpy.linalg.svd(product, compute_uv=False) ** 2
    shares /= shares.sum()
    return round(float(numpy.exp(-(shares * numpy.log(shares)).sum())), 3)


def normal_part(matrix, sign):
    """QΛQᴴ, with the Schur form sorted by modulus, one swap at a time. A conjugate pair puts its upper member first."""
    triangle, basis = scipy.linalg.schur(matrix, output="complex")
    for place in range(768):
        rest = triangle.diagonal()[place:]
        best = place + int(numpy.argmin(sign * abs(rest) - 1e-9 * numpy.sign(rest.imag)))
        triangle, basis, _ = scipy.linalg.lapack.ztrexc(triangle, basis, best + 1, place + 1)
    return (basis * triangle.diagonal()) @ basis.conj().T


if __name__ == "__main__":
    model = transformers.GPT2Model.from_pretrained("gpt2").double().eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("gpt2")
    lines = (Path(__file__).parents[2] / "tl_jacobian/core/passages.txt").read_text("utf-8").splitlines()
    means = {context: numpy.zeros((12, 768, 768)) for context in ("full", "isolated")}
    for line in lines[:N_PASSAGES]:
        tokens = torch.tensor([[50256, *tokenizer(line)["input_ids"]][:N_TOKENS]])
        streams = [x[0] for x in model(tokens, output_hidden_states=True).hidden_states]
        for layer, block in enumerate(model.h):
            for context, prefix in (("full", streams[layer][:-1]), ("isolated", streams[layer][:0])):
                step = block_for_last_token(block, prefix)
                if context == "full" and layer < 11:  # The last hidden state is after the final norm.
                    assert torch.allclose(step(streams[layer][-1]), streams[layer + 1][-1], atol=1e-8)
                means[context][layer] += (
                    torch.func.jacrev(step, chunk_size=128)(streams[layer][-1]).numpy() / N_PASSAGES
                )
    for context, stack in means.items():
        ranks = [effective_rank(stack[start:]) for start in (0, 6, 11)]
        traces = [round(float(stack[layer].trace()), 3) for layer in (0, 6, 11)]
        surgery = [effective_rank([normal_part(matrix, sign) for matrix in stack[SURGERY_FROM:]]) for sign in (-1, 1)]
        print((context, ranks, traces, surgery))
