"""Zeroing and copying KV blocks, in each of vLLM's layouts, against doing so a layer at a time."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from genlm.backend.llm.vllm._worker import kv_blocks

BLOCKS, LAYERS, HEADS, TOKENS, SIZE = 9, 3, 2, 4, 6
COPIES = [(1, 8), (1, 2), (5, 0), (7, 3)]
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]  # layer, block, head, token, cell


def attention_layers(layout, dtype=torch.int16, reserved=BLOCKS, parts=1):
    """Views of one memory, each [blocks * parts, heads, tokens, size], full of random bytes."""
    counts = {"L": LAYERS, "B": reserved * parts, "H": HEADS, "N": TOKENS, "C": SIZE}
    generator = torch.Generator().manual_seed(0)
    memory = torch.randint(1, 127, [counts[axis] for axis in layout], generator=generator)
    return list(memory.to(dtype).permute(*map(layout.index, "LBHNC"))[:, : BLOCKS * parts])


def hybrid(layout, parts=1):
    """Recurrent layers come first, and lie over the start of the attention layers' pages."""
    attention = attention_layers(layout, parts=parts)
    states = [
        layer.as_strided((BLOCKS, 1, 1, 13), (parts * layer.stride(0), 13, 13, 1))
        for layer in attention
    ]
    return [*(state.view(torch.int8) for state in states), *attention[:-1]]


def two_head_sizes():
    memory = torch.arange(1, 1 + BLOCKS * 40)
    return [some.view(BLOCKS, 1, 2, -1) for some in memory.split([BLOCKS * n for n in (8, 24, 8)])]


MODELS = {
    **{layout: lambda layout=layout: attention_layers(layout) for layout in LAYOUTS},
    **{f"hybrid {layout}": lambda layout=layout: hybrid(layout) for layout in ("LBNHC", "BLHNC")},
    "hybrid with split blocks": lambda: hybrid("LBHNC", parts=3),
    "bytes": lambda: [layer[..., :5] for layer in attention_layers("LBHNC", torch.uint8)],
    "more blocks reserved": lambda: attention_layers("LBHNC", reserved=2 * BLOCKS),
    "two head sizes": two_head_sizes,
    "a memory for each layer": lambda: [layer.clone() for layer in attention_layers("LBHNC")],
    "shared layers": lambda: attention_layers("LBNHC") * 2,
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("limit", [None, "_TEMPORARY_BYTES", "_LARGE_PAGE"])
def test_every_layer_is_zeroed_and_copied_whole(model, limit, monkeypatch):
    if limit:
        monkeypatch.setattr(kv_blocks, limit, 1)
    layers, expected = MODELS[model](), MODELS[model]()
    for table in kv_blocks.page_tables(layers, BLOCKS):
        table.zero([4, 6])
        table.copy(COPIES)
    for layer in expected:
        blocks = layer.unflatten(0, (BLOCKS, -1))
        blocks[[4, 6]] = 0
        for source, target in COPIES:
            blocks[target] = blocks[source]
    assert all(itertools.starmap(torch.equal, zip(layers, expected, strict=True)))


class Gathers(TorchDispatchMode):
    """Notes the size of each temporary that is gathered."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args, kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation is torch.ops.aten.index.Tensor:
            self.sizes.append(result.nbytes)
        return result


@pytest.mark.parametrize("layout", LAYOUTS[:5])
def test_one_gather_serves_all_layers_unless_it_would_be_too_large(layout, monkeypatch):
    (table,) = kv_blocks.page_tables(attention_layers(layout), BLOCKS)
    block = 2 * LAYERS * HEADS * TOKENS * SIZE
    with Gathers() as gathers:
        table.copy(COPIES)
        monkeypatch.setattr(kv_blocks, "_TEMPORARY_BYTES", 3 * block)
        table.copy(COPIES)
    assert gathers.sizes == [4 * block, 3 * block, block]
