"""Print a model's likeliest next tokens, through vLLM if it is installed."""

import asyncio
import importlib.util

from genlm.backend import load_model_by_name

PROMPTS = ["The capital of France is", "One, two, three,"]


async def main():
    backend = "vllm" if importlib.util.find_spec("vllm") else "hf"
    print(f"Loading HuggingFaceTB/SmolLM2-135M on the {backend} backend...", flush=True)
    async with load_model_by_name("HuggingFaceTB/SmolLM2-135M", backend) as lm:
        contexts = [lm.tokenizer.encode(prompt) for prompt in PROMPTS]
        rows = await asyncio.gather(*map(lm.next_token_logprobs, contexts))  # one forward step
        for prompt, row in zip(PROMPTS, rows, strict=True):
            print(prompt)
            for logprob, token_id in zip(*row.topk(3), strict=True):
                print(f"  {logprob.exp():6.1%}  {lm.str_vocab[token_id]!r}")


asyncio.run(main())
