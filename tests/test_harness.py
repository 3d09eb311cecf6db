"""Under each option, `HarnessLM` gives its model the token ids that lm-eval's `hf` model does."""

import functools
import gc
import shutil
import string
from pathlib import Path

import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoTokenizer,
    BloomConfig,
    BloomForCausalLM,
    PreTrainedTokenizerFast,
)

from genlm.backend import load_model_by_name
from genlm.backend.harness import HarnessLM

from .support import TOLERANCE, save_adapter, save_tiny_model
from .support.backends import on_vllm
from .support.gguf_writer import write_gguf
from .support.internals import adapter_names
from .support.serving import serving

PIECES = ["</s>", "<s>", "<turn>", "▁", "\n", *string.ascii_lowercase, *"<>/:"]
PIECES += [f"▁{letter}" for letter in string.ascii_lowercase]
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}"
    "{{ raise_exception('no') if m.role == 'system' }}<turn>{{ m.role }}: {{ m.content }}"
    "{% endfor %}{{ '<turn>' if add_generation_prompt }}"
    "{{ 'think' if enable_thinking }}{{ 'quick' if enable_thinking is false }}{{ effort }}"
)
# What each kind of tokenizer puts around a text, and its BOS token.
KINDS = {
    "adds BOS": ("<s> $A", "<s>"),
    "has BOS": ("$A", "<s>"),
    "lacks BOS": ("$A", None),
    "adds both": ("<s> $A </s>", "<s>"),
}
LONG = "the quick brown fox jumps over the lazy dog " * 2
TEXTS = ["a cat", "<s>a cat", "</s>a cat", "<turn>a cat", "a cat ", LONG]
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]


def spaced_tokenizer(kind):
    """Like SentencePiece's, it drops the first token's space when it decodes."""
    around, bos = KINDS[kind]
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    inner = Tokenizer(models.BPE({piece: i for i, piece in enumerate(PIECES)}, merges))
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    inner.decoder = decoders.Metaspace(prepend_scheme="first")
    inner.add_special_tokens(PIECES[:3])
    inner.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=[("</s>", 0), ("<s>", 1)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=bos, eos_token="</s>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(kind)` is a folder with that kind of tokenizer, and its model as loaded by us."""
    loaded = []

    @functools.cache
    def get(kind):
        path = tmp_path_factory.mktemp("harness")
        folder = save_tiny_model(path, vocab_size=len(PIECES), max_position_embeddings=64)
        spaced_tokenizer(kind).save_pretrained(folder)
        loaded.append(load_model_by_name(folder, "hf"))
        return folder, loaded[-1]

    yield get
    for lm in loaded:
        lm.cleanup()


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, each, 0) for each in arguments], True)


def generate(model, *prompts, **settings):
    settings = {"until": ["\n"], "max_gen_toks": 6} | settings
    return ask(model, "generate_until", *[(prompt, settings) for prompt in prompts])


def compare(ours, theirs, monkeypatch):
    """Each kind of request must give both models the same inputs, and get the same results."""
    our_inputs, their_inputs = set(), set()

    def record(owner, name, inputs, read):
        method = getattr(owner, name)

        def recorded(*args, **kwargs):
            inputs.update(map(tuple, read(*args, **kwargs)))
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, recorded)

    record(ours.lm, "batch_analyze_sync", our_inputs, lambda p, **_: [a + b[:-1] for a, b in p])
    record(ours.lm, "generate", our_inputs, lambda prompt, *_, **__: [prompt])
    record(theirs, "_model_call", their_inputs, lambda ids: ids.tolist())
    record(theirs, "_model_generate", their_inputs, lambda context, **_: context.tolist())

    chats = [[m.apply_chat_template(CHAT, more) for more in (True, False)] for m in (ours, theirs)]
    assert chats[0] == chats[1]
    texts = TEXTS + chats[0]
    pairs = [(text, " sat") for text in texts] + [("", text) for text in TEXTS[:4]]

    def scores(model):
        return [float(x) for result in ask(model, "loglikelihood", *pairs) for x in result]

    def rolling(model):
        return ask(model, "loglikelihood_rolling", *[(text,) for text in texts])

    for run in (scores, rolling, lambda model: generate(model, *texts)):
        actual, expected = run(ours), run(theirs)
        assert our_inputs == their_inputs != set()
        assert actual == pytest.approx(expected, abs=TOLERANCE)
        our_inputs.clear()
        their_inputs.clear()
    for arguments in ((True,), (False,), (None, 2)):
        assert ours.tok_encode("a cat", *arguments) == theirs.tok_encode("a cat", *arguments)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_bos_token": True, "max_length": 16},
        {"add_bos_token": False, "enable_thinking": False},
        {"prefix_token_id": 2, "chat_template_args": {"effort": "low"}},
        {"prefix_token_id": 0, "add_bos_token": True},
    ],
    ids=str,
)
def test_ids_and_results(saved, kind, options, monkeypatch):
    folder, lm = saved(kind)
    compare(HarnessLM(lm, **options), HFLM(folder, device="cpu", **options), monkeypatch)


@pytest.mark.parametrize("form", [str, AutoTokenizer.from_pretrained])
def test_a_folder_without_a_tokenizer(saved, form, tmp_path, monkeypatch):
    source, _ = saved("has BOS")
    folder = shutil.copytree(source, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    options = {"tokenizer": form(source), "add_bos_token": True}
    ours = HarnessLM(folder, "hf", **options)
    with ours.lm:
        compare(ours, HFLM(str(folder), device="cpu", **options), monkeypatch)


def test_a_loaded_model_takes_a_tokenizer_with_the_same_tokens(saved, tiny_model, monkeypatch):
    (folder, lm), (other, _) = saved("has BOS"), saved("adds both")
    compare(
        HarnessLM(lm, tokenizer=other), HFLM(folder, device="cpu", tokenizer=other), monkeypatch
    )
    with pytest.raises(ValueError, match="another vocabulary"):
        HarnessLM(lm, tokenizer=tiny_model)


def test_a_gguf_file_takes_a_path_and_a_tokenizer(tiny_model, tmp_path):
    file = Path(shutil.copy(Path(tiny_model, "model.gguf"), tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    with HarnessLM(file, tokenizer=tokenizer).lm as lm:
        assert lm.tokenizer is tokenizer


def test_adapters_that_share_a_model(saved, tmp_path, monkeypatch):
    folder, lm = saved("adds BOS")
    for seed in (0, 1):
        save_adapter(folder, tmp_path / str(seed), seed)
    first = HarnessLM(lm, lora_local_path=tmp_path / "0")
    second = HarnessLM(lm, peft=tmp_path / "1")
    compare(first, HFLM(folder, device="cpu", peft=str(tmp_path / "0")), monkeypatch)
    del second
    gc.collect()
    assert len(adapter_names(lm)) == 1


def test_lengths(saved, tmp_path):
    with pytest.warns(UserWarning, match="from 100 to the model's 64"):
        assert HarnessLM(saved("has BOS")[1], max_length=100).max_length == 64
    BloomForCausalLM(BloomConfig(vocab_size=len(PIECES), n_head=2)).save_pretrained(tmp_path)
    spaced_tokenizer("has BOS").save_pretrained(tmp_path)
    ours = HarnessLM(tmp_path, "hf")  # it states no limit
    with ours.lm:
        assert ours.max_length == HFLM(str(tmp_path), device="cpu").max_length == 2048


def long_requests(length):
    """Each kind of request, with a text of this many tokens."""
    text = "?" * length
    yield "loglikelihood", (text, "?")
    yield "loglikelihood_rolling", (text,)
    yield "generate_until", (text, {"max_gen_toks": 2})


@on_vllm
def test_vllm_refuses_the_one_token_that_it_lacks(lm, shared):
    (kind, arguments), *_, writing = long_requests(320)  # as many as the model states
    with pytest.raises(ValueError, match=r"takes only 319\. Give max_length=319"):
        ask(HarnessLM(lm), kind, arguments)
    assert ask(HarnessLM(lm), *writing) == ask(HarnessLM(shared("hf")), *writing)


def test_no_text_is_cut_at_a_limit_below_the_models_window(tiny_model, shared):
    def assert_same(ours, theirs, request):
        (got,), (due,) = ask(ours, *request), ask(theirs, *request)
        assert got == pytest.approx(due, abs=10 * TOLERANCE)

    whole = shared("hf")
    with (
        load_model_by_name(tiny_model, "hf", {"max_context_length": 40}) as lm,
        HarnessLM(tiny_model, gguf_file="model.gguf", n_ctx=256).lm as gguf,
        serving(lm) as server,
        load_model_by_name(server.address) as client,
    ):
        for limited in lm, gguf, client:
            limit = limited.max_context_length
            for short, long in zip(long_requests(30), long_requests(300), strict=True):
                assert_same(HarnessLM(limited), HarnessLM(whole), short)
                assert_same(*(HarnessLM(each, max_length=limit) for each in (limited, whole)), long)
                for options in {}, {"max_length": 290}:
                    with pytest.raises(ValueError, match=f"Give max_length={limit}"):
                        ask(HarnessLM(limited, **options), *long)


def test_a_gguf_file_gets_the_room_that_its_requests_need(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, vocab_size=500, max_position_embeddings=600)
    monkeypatch.setattr("genlm.backend.llm.llama_cpp._context._DEFAULT_CELLS", 256)
    ours, theirs = HarnessLM(write_gguf(folder)), HFLM(folder, device="cpu")
    for length, room in (200, 256), (700, 600):
        request = next(long_requests(length))
        assert ask(ours, *request)[0] == pytest.approx(ask(theirs, *request)[0], abs=TOLERANCE)
        assert ours.lm.max_context_length == room
    ours.lm.cleanup()


PROMPTS = [f"{letter} cat" for letter in "abcdefgh"]


@pytest.mark.parametrize(
    "settings",
    [
        {"until": [" "]},
        {"until": ["<turn>", "e"], "max_gen_toks": 12},
        {"top_k": -1, "top_p": 1.0, "repetition_penalty": 1.0},
        {"do_sample": True, "temperature": 2.0, "top_k": 1},
        {"do_sample": True, "temperature": 2.0, "top_k": 0, "top_p": 0.0},
        {"temperature": 2.0, "min_p": 1.0},
    ],
    ids=str,
)
def test_generation_settings(saved, settings):
    folder, lm = saved("adds BOS")
    expected = generate(HFLM(folder, device="cpu"), *PROMPTS, **settings)
    assert generate(HarnessLM(lm), *PROMPTS, **settings) == expected


def test_sampling_takes_vllms_top_k_for_no_cut(saved):
    texts = generate(HarnessLM(saved("adds BOS")[1]), *["a"] * 9, temperature=2.0, top_k=-1)
    assert len(set(texts)) > 1


def test_reasoning_is_left_out(saved):
    folder, lm = saved("adds BOS")
    whole = generate(HarnessLM(lm), *PROMPTS)
    token = lm.generate_sync(lm.tokenizer.encode(PROMPTS[0]), 2, temperature=0).token_ids[1]
    for end in (PIECES[token][-1], token, str(token)):
        options = {"think_end_token": end, "enable_thinking": True}
        ours, theirs = HarnessLM(lm, **options), HFLM(folder, device="cpu", **options)
        assert generate(ours, *PROMPTS) == generate(theirs, *PROMPTS) != whole
    assert ours.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)
    with pytest.raises(ValueError, match="tasks that generate"):
        ask(ours, "loglikelihood", ("a", " cat"))
    with pytest.raises(ValueError, match="needs think_end_token"):
        HarnessLM(lm, enable_thinking=True)
