"""Updates a served model's weights in each way that there is, and checks it after each."""

import copy

import torch
from safetensors.torch import load_file

from genlm.backend.llm._checkpoints.layer_names import is_for_other_media

from . import Oracle, assert_close, tokens


def perturbed(model, seed=1):
    """A copy in which every weight has moved, even the norms and biases that start as constants."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator).to(weight)
        weight.data += noise * (0.3 * weight.std() if weight.ndim > 1 and weight.any() else 0.1)
    return model


def exercise_updates(lm, oracle, folder, scratch, rng, singles=None):
    """`lm` serves the oracle's model from `folder`, and does so again afterwards.

    `singles` is how many weights are also updated one at a time; by default all are.
    """
    contexts = [tokens(rng, n) for n in (3, 40)]

    def assert_serves(model, what):
        expected = torch.stack([Oracle(model, oracle.width).row(context) for context in contexts])
        try:
            assert_close(lm.batch_next_token_logprobs_sync(contexts), expected, oracle.tolerance)
        except AssertionError as error:
            error.add_note(f"after an update with {what}")
            raise

    old, new = oracle.model, perturbed(oracle.model)
    for what, source in (("its own folder", folder), ("its own weights", old.named_parameters())):
        lm.update_weights(source)
        assert_serves(old, what)

    mixed = copy.deepcopy(old)
    weights = [pair for pair in new.named_parameters() if not is_for_other_media(pair[0])]
    for name, weight in rng.sample(weights, singles or len(weights)):
        lm.update_weights([(name, weight)])
        mixed.get_parameter(name).data.copy_(weight)
        assert_serves(mixed, name)

    newer = perturbed(old, seed=2)
    newer.save_pretrained(scratch / "newer")
    lm.update_weights(scratch / "newer")
    assert_serves(newer, "a new folder")
    new.save_pretrained(scratch / "new")
    lm.update_weights(load_file(scratch / "new" / "model.safetensors"))
    assert_serves(new, "the names in a checkpoint")
    lm.update_weights(old.state_dict())
    assert_serves(old, "a state dict")
