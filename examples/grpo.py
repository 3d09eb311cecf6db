"""Train a LoRA adapter by GRPO to favour the letter e. The backend makes the rollouts.

Usage: python examples/grpo.py [MODEL [BACKEND]]    (it needs peft)
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from genlm.backend import load_model_by_name

GROUP, LENGTH, STEPS = 32, 6, 8


def reward(text):
    return text.count("e") / LENGTH


def train(lm, policy, prompt, rate=5e-4):
    """Yields each step's mean reward, and how far the rollouts' logprobs are from the trainer's."""
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], rate)
    for step in range(STEPS):
        lm.add_new_lora(policy, "policy")  # as it is now; nothing is saved
        group = lm.batch_generate_sync(
            [prompt] * GROUP, LENGTH, stop_ids=[], seed=step, lora_name="policy"
        )
        rewards = torch.tensor([reward(rollout.text) for rollout in group], device=policy.device)
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6))[:, None]

        ids = torch.tensor([prompt + rollout.token_ids for rollout in group], device=policy.device)
        logits = policy(input_ids=ids[:, :-1]).logits[:, -LENGTH:, : len(lm.byte_vocab)]
        new = logits.log_softmax(-1).gather(2, ids[:, -LENGTH:, None])[..., 0]
        old = torch.stack([rollout.logprobs for rollout in group]).to(new.device)
        ratio = (new - old).exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield rewards.mean().item(), (new - old).abs().max().item()


def main(name="HuggingFaceTB/SmolLM2-135M", backend="hf"):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32", device_map="auto")
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    options = {"dtype": "float32"}
    if backend == "vllm":  # which must leave the trainer some memory
        options["engine_opts"] = {"enable_lora": True, "gpu_memory_utilization": 0.4}
        if policy.device.type != "cpu":  # where vLLM's LoRA kernels take only half precision
            options["dtype"] = "bfloat16"
    with load_model_by_name(name, backend, options) as lm:
        for mean, gap in train(lm, policy.eval(), lm.tokenizer.encode("Once upon a time")):
            print(f"reward {mean:.2f}, logprobs differ by {gap:.0e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
