"""Models and environments that vLLM alone would get wrong, on real engines."""

import errno
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from genlm.backend import AsyncVirtualLM
from genlm.backend.llm._checkpoints.folder_adapter import FolderAdapter
from genlm.backend.llm._inputs import FIRST_INPUT_ID, Input

from ..support import (
    Oracle,
    assert_close,
    save_adapter,
    save_tiny_model,
    tokens,
    vision,
    with_lora,
)
from ..support.engines import engine_processes, start
from ..support.input_traffic import assert_inputs_stay_apart
from ..support.internals import engine_of
from ..support.media import assert_placeholders_are_refused
from ..support.models import build
from ..support.vllm_inputs import exercise_images


def install_a_logits_processor(folder, monkeypatch):
    (info := folder / "vandal-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vandal\nVersion: 1\n")
    entry = "[vllm.logits_processors]\nvandal = tests.plugins.workers:Vandal\n"
    (info / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(folder)


def assert_a_full_disk_is_named(lm, adapter):
    (worker, *_), kind = engine_processes(lm), resource.RLIMIT_FSIZE
    limits = worker.rlimit(kind)
    worker.rlimit(kind, (2000, limits[1]))
    with pytest.raises(OSError, match=r"could not store the adapter.*TMPDIR") as caught:
        lm.add_new_lora(adapter)
    worker.rlimit(kind, limits)
    assert caught.value.errno == errno.EFBIG


@pytest.mark.equivalence
def test_a_wide_float32_model_with_an_adapter_in_its_folder_on_vllm(tmp_path, rng, monkeypatch):
    """Its vocabulary is past what vLLM's LoRA takes, and an installed plug-in ruins logits."""
    folder, wide = tmp_path / "model", {"vocab_size": 258_112, "num_hidden_layers": 1}
    save_tiny_model(folder, **wide)
    own = save_adapter(folder, folder, seed=0, targets=("q_proj", "up_proj", "lm_head"))
    merged = own.model.merge_and_unload()
    install_a_logits_processor(tmp_path / "site", monkeypatch)
    opts = {"enable_lora": True, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 24}
    with AsyncVirtualLM.from_name(folder, opts, dtype="auto") as lm:
        context = tokens(rng, 20)
        assert_close(lm.next_token_logprobs_sync(context), Oracle(merged).row(context))

        base = load_file(folder / "model.safetensors")
        lm.update_weights((name, weight) for name, weight in base.items() if "_proj" in name)
        assert_close(lm.next_token_logprobs_sync(context), Oracle(merged).row(context))

        further = with_lora(merged, 1, target_modules=["v_proj", "down_proj"])
        assert_a_full_disk_is_named(lm, further)
        lm.add_new_lora(further)
        assert_close(lm.next_token_logprobs_sync(context, "lora_1"), Oracle(further).row(context))
        with pytest.raises(ValueError, match="lm_head"):
            lm.add_new_lora(with_lora(further.unload(), 2, target_modules=["lm_head"]))
    assert not (folder / "vandal").exists()


@pytest.mark.slow
async def test_a_vision_language_model_whose_kv_layout_cannot_be_read(tmp_path, rng):
    oracle = vision.save("llava", tmp_path)
    with pytest.warns(UserWarning, match="whole blocks only.*KV layout cannot be read"):
        lm = start(tmp_path, {"scheduler_cls": "tests.plugins.schedulers.HasAnotherLayout"})
    with lm:
        prompt = tokens(rng, 70, vision.TEXT_WIDTH)
        for context in prompt, [*prompt, 1], [*prompt, 2]:
            assert_close(await lm.next_token_logprobs(context), oracle.row(context))
        assert_placeholders_are_refused(lm)
        assert_inputs_stay_apart(lm, oracle, *await exercise_images(lm, oracle, rng, False))
        ids = range(FIRST_INPUT_ID, FIRST_INPUT_ID + 2)
        with pytest.raises(ValueError, match=r"reused by token, but .*KV layout cannot be read"):
            engine_of(lm).load_inputs([Input(ids, torch.zeros(2, 64), is_two_way=True)])


@pytest.mark.parametrize("has_own_tokenizer", [True, False])
def test_an_adapter_in_a_hub_repository_is_refused(has_own_tokenizer, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    save_tiny_model(snapshot := repository / "snapshots" / commit)
    (snapshot / "adapter_config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    opts = {} if has_own_tokenizer else {"tokenizer": str(snapshot)}
    with pytest.raises(ValueError, match="may or may not include"):
        AsyncVirtualLM.from_name("someone/tiny", opts, revision=commit)


def merge(folder, family="llama", has_tied_head=False):
    adapter = FolderAdapter(Path(folder), family, has_tied_head)
    files = sorted(Path(folder).glob("*.safetensors"))
    pairs = [pair for file in files for pair in load_file(file).items()]
    merged = dict(adapter.merged(pairs, torch.float32))
    adapter.check_merged()
    return merged


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "rank_pattern": {"lm_head": 2}}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    ],
)
def test_an_adapter_is_merged_as_peft_would(family, settings, tmp_path):
    model = build(family, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    (adapted := with_lora(model, **settings)).save_pretrained(tmp_path)
    torch.testing.assert_close(
        merge(tmp_path, family), dict(adapted.merge_and_unload().state_dict())
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "config", "is_tied", "reason"),
    [
        ({"use_dora": True}, {}, False, "use_dora"),
        ({"target_modules": ["lm_head"]}, {}, True, "tied"),
        ({"modules_to_save": ["lm_head"]}, {"initializer_range": 0.1}, False, "whole 'lm_head"),
        ({}, {"num_hidden_layers": 3}, False, "no unquantised weight for 'model.layers.2"),
        ({}, {"num_key_value_heads": 4}, False, "wrong shape"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(settings, config, is_tied, reason, tmp_path):
    build().save_pretrained(tmp_path)
    with_lora(build(**config), **settings).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=reason):
        merge(tmp_path, has_tied_head=is_tied)
