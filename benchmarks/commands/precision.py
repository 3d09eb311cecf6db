"""How far a narrow dtype's rows are from those of a plain float32 forward pass.

The rows are those after each of 128 tokens of English text.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from genlm.backend import load_model_by_name

from ..models import PROSE, PROSE_TOKENS, options

BACKENDS = {
    "`vllm` backend": ("vllm", {"hf_overrides": {"head_dtype": "model"}}),
    "`vllm` backend, float32 head": ("vllm", {"hf_overrides": {"head_dtype": "float32"}}),
    "`hf` backend": ("hf", {}),
}


@torch.no_grad()
def plain_rows(model, dtype, ids, width):
    logits = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)(torch.tensor([ids])).logits
    return logits[0, :, :width].float().log_softmax(-1)


def add_arguments(parser):
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="bfloat16")


def main(args):
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer.encode(" ".join(PROSE.split()))[:PROSE_TOKENS]
    truth = plain_rows(args.model, "float32", ids, len(tokenizer))
    rows = {"plain forward pass": plain_rows(args.model, args.dtype, ids, len(tokenizer))}
    for label, (backend, engine_opts) in BACKENDS.items():
        llm_opts = options(backend, args.dtype, **engine_opts)
        with load_model_by_name(args.model, backend, llm_opts) as lm:
            steps = [lm.next_token_logprobs_sync(ids[: n + 1]) for n in range(len(ids))]
        rows[label] = torch.stack(steps)[:, : truth.shape[1]]

    print(f"| In {args.dtype} | Mean error, nats | Weighted by probability | Largest | Mean KL |")
    print("|---|--:|--:|--:|--:|")
    for label, actual in rows.items():
        error = truth - actual
        weighted, kl = ((truth.exp() * each).sum(1).mean() for each in (error.abs(), error))
        cells = f"{error.abs().mean():.3f} | {weighted:.3f} | {error.abs().max():.1f} | {kl:.4f}"
        print(f"| {label} | {cells} |")
