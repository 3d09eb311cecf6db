"""Missing tensors and 8-bit products, on vLLM's own models and layers, mostly in this process."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from genlm.backend.llm.vllm._caller import launch
from genlm.backend.llm.vllm._caller.config import default_environment
from genlm.backend.llm.vllm._caller.hosting import hosting_vllm
from genlm.backend.llm.vllm._internals.int8 import cpu_ops, mend_int8_products

from ..support import Oracle, families, load_plain, tokens
from ..support.engines import start
from ..support.models import build, tokenizer

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32}
INT8 = {"num_bits": 8, "type": "int"}


def save(folder, family, **config):
    build(family, **config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def new_model(tmp_path):
    """`new_model(folder, **engine_opts)` gives a function that builds vLLM's model for it."""
    with hosting_vllm(default_environment({})):
        from vllm import distributed
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.utils import initialize_model

        def configure(folder, **opts):
            config = launch.make_config(str(folder), {"dtype": "float32"} | opts, None)
            with set_current_vllm_config(config):
                distributed.init_distributed_environment(1, 0, f"file://{tmp_path}/g", 0, "gloo")
                distributed.ensure_model_parallel_initialized(1, 1)

            def new():
                config.compilation_config.static_forward_context.clear()
                with set_current_vllm_config(config):
                    return initialize_model(config)

            return new

        yield configure
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def refusal(model, tensors):
    from genlm.backend.llm.vllm._worker.weight_check import load_and_check

    try:
        load_and_check(lambda: model.load_weights(iter(tensors.items())), model, None)
    except ValueError as error:
        return str(error)
    return None


def can_do_without(new, folder):
    """The kinds of tensor whose absence is not refused. The whole checkpoint must load as ever."""
    tensors, checked, plain = load_file(folder / "model.safetensors"), new(), new()
    assert refusal(checked, tensors) is None
    for name in plain.load_weights(iter(tensors.items())) & dict(plain.named_parameters()).keys():
        pair = [model.get_parameter(name).data.float() for model in (checked, plain)]
        assert torch.equal(*pair), name
    kinds = {re.sub(r"\.\d+\.", ".", name): name for name in tensors}
    return [
        kind
        for kind, lost in kinds.items()
        if "it lacks" not in str(refusal(new(), {k: v for k, v in tensors.items() if k != lost}))
    ]


def quantise(folder, dynamic=True, symmetric=True):
    """Rewrite a checkpoint as W8A8. Static inputs have one scale, and so then have the weights."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if re.search(r"(_proj|w\d)\.weight$", name)]:
        weight, layer = tensors[name], name.removesuffix("weight")
        scale = (weight.abs().amax(1, keepdim=True) if dynamic else weight.abs().max()[None]) / 127
        tensors |= {name: (weight / scale).round().to(torch.int8), f"{name}_scale": scale}
        if not dynamic:
            tensors[f"{layer}input_scale"] = torch.tensor([1 / 16])
            if not symmetric:
                tensors[f"{layer}input_zero_point"] = torch.tensor([-91], dtype=torch.int8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    inputs = {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    group = {
        "targets": ["Linear"],
        "weights": INT8 | {"strategy": "channel" if dynamic else "tensor"},
        "input_activations": INT8 | inputs | {"symmetric": symmetric},
    }
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    settings |= {"ignore": ["lm_head", "re:.*gate$"], "config_groups": {"all": group}}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = settings | {"quantization_status": "compressed"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "granitemoehybrid"])
def test_every_tensor_of_a_family_is_needed(family, new_model, tmp_path):
    families.save(family, tmp_path)
    assert can_do_without(new_model(tmp_path), tmp_path) == []


def test_every_tensor_of_every_expert_is_needed(new_model, tmp_path):
    new = new_model(save(tmp_path, "mixtral", **EXPERTS))
    assert can_do_without(new, tmp_path) == []
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    assert re.search(r"part 2 of expert 2 .*layers\.1\..*w13_weight, by", refusal(new(), tensors))


def test_every_scale_and_zero_point_is_needed(new_model, tmp_path):
    quantise(save(tmp_path, "phi3", num_hidden_layers=1), dynamic=False, symmetric=False)
    assert can_do_without(new_model(tmp_path), tmp_path) == []


def test_every_part_of_a_quantised_layer_is_needed(new_model, tmp_path):
    quantise(save(tmp_path, "llama", num_hidden_layers=1, attention_bias=True))
    assert can_do_without(new_model(tmp_path), tmp_path) == []


def test_every_tensor_is_needed_when_vllm_quantises_them(new_model, tmp_path):
    """No layer is given whole, since vLLM would then quantise it, which few CPUs can."""
    save(tmp_path, "llama", num_hidden_layers=1)
    model = new_model(tmp_path, quantization="fp8_per_tensor", dtype="bfloat16")()
    tensors = load_file(tmp_path / "model.safetensors")
    given = {k: v for k, v in tensors.items() if not re.search(r"\.(k|o|up|down)_proj", k)}
    assert "_proj.weight, and 3 more" in refusal(model, given)


@pytest.mark.parametrize(
    ("sizes", "given", "lacks"),
    [
        ([320, 4, 12], [0, 1], None),
        ([128, 128, 8, 8], [0, 1, 2], None),
        ([320, 4, 12], [0], "part 2"),
        ([320, 4, 6], [0, 1], "part 3"),
        ([4, 4], [0], "part 2"),
    ],
)
def test_only_a_part_that_aligns_a_layer_may_be_absent(sizes, given, lacks, new_model, tiny_model):
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear

    new_model(tiny_model)
    layer = MergedColumnParallelLinear(64, sizes, bias=False)
    layer.weight.data.zero_()
    model = torch.nn.ModuleDict({"fused": layer})

    def load_weights(tensors):
        for part, tensor in tensors:
            layer.weight.weight_loader(layer.weight, tensor, part)

    model.load_weights = load_weights
    said = refusal(model, {part: torch.ones(sizes[part], 64) for part in given})
    assert said is None if lacks is None else f"lacks {lacks} of fused.weight" in said
    assert layer.weight.sum() == 64 * sum(sizes[part] for part in given)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("dynamic", [True, False])
def test_8_bit_products_are_exact(dynamic, symmetric, new_model, tmp_path, monkeypatch):
    for name in "create_onednn_scaled_mm", "onednn_scaled_mm":
        monkeypatch.setattr(cpu_ops(), name, getattr(cpu_ops(), name))  # to be put back
    mend_int8_products()
    model = new_model(quantise(save(tmp_path, "llama", attention_bias=True), dynamic, symmetric))()
    tensors, layer = load_file(tmp_path / "model.safetensors"), model.model.layers[0].self_attn
    parts = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    weight = torch.cat([tensors[f"{p}.weight"] * tensors[f"{p}.weight_scale"] for p in parts])
    model.load_weights(iter(tensors.items()))
    bias = layer.qkv_proj.bias.data.copy_(torch.linspace(-1, 1, len(weight)))
    layer.qkv_proj.quant_method.process_weights_after_loading(layer.qkv_proj)
    # Each row spans all of the steps of its scale, so that quantising it rounds nothing.
    lowest, zero = (-127, 0) if symmetric else (-128, -91)
    steps = torch.randint(lowest, 128, (40, 64), generator=torch.Generator().manual_seed(0))
    steps[:, :2] = torch.tensor([lowest, 127])
    inputs = (steps - zero) / 16 * (torch.arange(1, 41)[:, None] / 32 if dynamic else 1)
    for rows in inputs[:1], inputs:
        product = layer.qkv_proj.quant_method.apply(layer.qkv_proj, rows, bias)
        assert (product - (rows @ weight.T + bias)).abs().max() < 1e-3


def test_a_model_that_no_kernel_here_can_run_is_told_a_remedy(new_model, tiny_model):
    from genlm.backend.llm.vllm._internals.loading import explaining_missing_kernels

    new = new_model(tiny_model, quantization="mxfp8", dtype="bfloat16")
    with (
        pytest.raises(ValueError, match=r"no kernel .* backend='hf'"),
        explaining_missing_kernels(),
    ):
        new()


@pytest.mark.slow
def test_w8a8_with_experts_against_transformers_with_the_same_rounding(tmp_path, rng):
    def rounded(values):
        step = values.abs().amax(-1, keepdim=True) / 127
        return (values / step).round() * step

    class RoundsProducts(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear and len(args[1]) not in (4, 512):
                args = *map(rounded, args[:2]), *args[2:]  # all but the router and the head
            return function(*args, **kwargs or {})

    model = load_plain(save(tmp_path, "mixtral", **EXPERTS))
    model.set_experts_implementation("eager")
    contexts = [tokens(rng, 6) for _ in range(16)]
    with RoundsProducts():
        expected = torch.stack([Oracle(model).row(context) for context in contexts])
    with start(quantise(tmp_path)) as lm:
        rows = lm.batch_next_token_logprobs_sync(contexts)
    # A difference in the last bit can move a rounded input by a whole step, in a few rows.
    assert (rows - expected).abs().amax(1).median() < 1e-3
