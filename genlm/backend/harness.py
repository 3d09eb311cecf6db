"""Our models in lm-evaluation-harness. Importing this registers the model `genlm` there."""

import asyncio
import contextlib
import itertools
import os
import random
import warnings
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

try:
    import lm_eval.models  # noqa: F401 - its own models register only while none other has
except ModuleNotFoundError as error:
    if error.name != "lm_eval":
        raise
    raise ImportError("this needs lm-eval: install this package's `lm-eval` extra") from error

import jinja2
import torch
from lm_eval import utils
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from .llm import AsyncLM, BackendError, CustomLM, MockAsyncLM
from .llm._checkpoints.locating import load_tokenizer
from .llm._checkpoints.positions import UNLIMITED
from .llm._loading import _choose_backend, load_model_by_name
from .llm._served.address import is_address

__all__ = ["HarnessLM"]

_MAX_GEN_TOKS = 256
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}  # settings that change nothing at these values
_TOKENIZER_OPTIONS = ("revision", "trust_remote_code")
# A request's key in lm-eval's cache, if it has one, its context and its continuation.
_Scoring = tuple[tuple[str, str] | None, list[int], list[int]]
_adapter_numbers = itertools.count(1)


@register_model("genlm")
class HarnessLM(TemplateLM):
    """A model of this library, for `lm_eval.simple_evaluate` or `--model genlm`.

    An option that lm-eval's `hf` model has too gives the same token ids as it does there.

    Args:
        pretrained: A loaded model, a name, folder or GGUF file to load, or a server's address.
        backend: As for `load_model_by_name`.
        tokenizer: A tokenizer or its name, to use in place of the model's own. For a loaded
            model, on MLX, or as an object on vLLM, it must have the same vocabulary.
        peft: A LoRA adapter's folder, to evaluate the model with.
        max_length: A lower limit than the model's on a context. Longer ones lose their start.
        add_bos_token: Whether a text gets a BOS token. By default the tokenizer decides. A
            `tokenizer` that is given as an object never gets more than it adds by itself.
        prefix_token_id: What stands for an empty context. By default BOS, or else EOS.
        think_end_token: The text or token id that ends a model's reasoning. Only what is generated
            after the last one is returned.
        enable_thinking: Passed to the chat template. `True` needs a `think_end_token`, and rules
            out log-likelihood tasks.
        chat_template_args: Further variables for the chat template.
        batch_size: Ignored: the engine batches all requests.
        max_batch_size: Ignored.
        device: Ignored: the backend places the model.
        **options: The `llm_opts` of `load_model_by_name`, such as `dtype` and `revision`.

    Attributes:
        lm: The model.
    """

    def __init__(
        self,
        pretrained: AsyncLM | str | os.PathLike[str],
        backend: str | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        peft: str | os.PathLike[str] | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Mapping[str, object] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, such as '</think>'")
        if isinstance(think_end_token, str) and think_end_token.isdigit():
            think_end_token = int(think_end_token)
        self._think_end_token, self._enable_thinking = think_end_token, enable_thinking
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking

        if not isinstance(pretrained, AsyncLM):
            self.lm, self.tokenizer = _load(pretrained, backend, tokenizer, options, bool(peft))
        elif backend or options:
            raise TypeError(f"a loaded model takes no {(backend and 'backend') or min(options)!r}")
        else:
            self.lm, self.tokenizer = pretrained, _choose_tokenizer(pretrained, tokenizer, {})
        self.max_length = _choose_max_length(self.lm, self.tokenizer, max_length)
        self._warns_of_cuts = not max_length and self.max_length != _hf_length(
            self.lm, self.tokenizer
        )
        self._prefix_token_id = prefix_token_id
        self._add_bos_token = add_bos_token
        # The `hf` model has transformers load the tokenizer with `add_bos_token`, which then
        # replaces whatever special tokens it would add.
        self._replaces_special_tokens = (
            add_bos_token is not None
            and (tokenizer is None or isinstance(tokenizer, str | os.PathLike))
            and hasattr(self.tokenizer, "add_bos_token")
        )
        self._lora_name = None
        if peft:
            self._lora_name = f"lm-eval-{next(_adapter_numbers)}"  # others may share the model
            self.lm.add_new_lora(peft, self._lora_name)
            weakref.finalize(self, _remove_adapter, self.lm, self._lora_name).atexit = False

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        ids = self._prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        return int(next(token for token in ids if token is not None))

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def get_model_info(self) -> dict[str, object]:
        """What lm-eval adds to the `config` of its results."""
        info = self.lm._engine.info
        return {
            "model_backend": info.backend,
            "model_device": info.device,
            "model_dtype": f"torch.{info.dtype}" if hasattr(torch, info.dtype) else info.dtype,
        }

    def tok_encode(
        self,
        string: str,
        add_special_tokens: bool | None = None,
        left_truncate_len: int | None = None,
        **_: object,
    ) -> list[int]:
        if add_special_tokens is None:
            prefix = self.tokenizer.decode(self.prefix_token_id)
            add_special_tokens = self._needs_special_tokens(string, prefix)
        start = []
        if add_special_tokens and self._replaces_special_tokens:
            add_special_tokens, bos = False, self.tokenizer.bos_token_id
            start = [bos] if self._add_bos_token and bos is not None else []
        ids = [*start, *self.tokenizer.encode(string, add_special_tokens=add_special_tokens)]
        return ids[-left_truncate_len:] if left_truncate_len else ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[dict[str, str]]) -> str:
            ending = "add_generation_prompt" if add_generation_prompt else "continue_final_message"
            settings = {ending: True, **self._template_args}
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **settings))

        try:
            return render(chat_history)
        except jinja2.TemplateError:  # some templates refuse a system message
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self._enable_thinking:
            raise ValueError(
                "with enable_thinking=True an answer would be scored where the model's reasoning "
                "belongs; use tasks that generate"
            )
        return list(super().loglikelihood(requests, disable_tqdm))

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [request.args[0] for request in requests]
        windows: list[list[Any]] = [
            [
                (None, *utils.make_disjoint_window(window))
                for window in utils.get_rolling_token_windows(
                    self.tok_encode(text), self.prefix_token_id, self.max_length, context_len=1
                )
            ]
            for text in texts
        ]
        if any(len(some) > 1 for some in windows):
            self._note_cut()
        results = iter(self._loglikelihood_tokens(list(itertools.chain(*windows)), disable_tqdm))
        totals = [sum(next(results)[0] for _ in some) for some in windows]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        async def generate_all() -> list[str]:
            calls = [self._generate(random.getrandbits(64), *request.args) for request in requests]
            bar = {"desc": "Running generate_until requests", "disable": disable_tqdm}
            return list(await tqdm.gather(*calls, **bar))

        # The caller's thread may be running a loop, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            texts = thread.submit(asyncio.run, generate_all()).result()
        for request, text in zip(requests, texts, strict=True):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _loglikelihood_tokens(
        self, requests: list[_Scoring], disable_tqdm: bool = False, **_: object
    ) -> list[tuple[float, bool]]:
        pairs = []
        for _key, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)
            if room < 1:
                raise ValueError(
                    f"a continuation has more than max_length ({self.max_length}) tokens"
                )
            pairs.append((self._cut(context, room), continuation))
        analyses = self.lm.batch_analyze_sync(
            pairs, lora_name=self._lora_name, progress=not disable_tqdm
        )
        results = [(float(each.logprobs.sum()), not each.rank.any()) for each in analyses]
        for (key, *_ids), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    async def _generate(self, seed: int, context: str, gen_kwargs: dict[str, object]) -> str:
        settings = normalize_gen_kwargs(gen_kwargs, _MAX_GEN_TOKS)
        until = handle_stop_sequences(settings.pop("until"), self.tokenizer.eos_token)
        count, samples = settings.pop("max_gen_toks"), settings.pop("do_sample")
        temperature = float(settings.pop("temperature", 1))
        top_k, top_p, min_p = (settings.pop(name, None) for name in ("top_k", "top_p", "min_p"))
        if unknown := [name for name, value in settings.items() if _NEUTRAL.get(name) != value]:
            raise ValueError(f"the generation setting {unknown[0]!r} is not supported")
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks must be below max_length ({self.max_length})")
        draws: dict[str, Any] = {"temperature": 0}
        if samples and top_p != 0:  # for transformers, a top_p of 0 keeps the likeliest token
            top_k = None if top_k in (0, -1) else top_k  # "off", for transformers and for vLLM
            draws = dict(temperature=temperature, top_k=top_k, top_p=top_p or 1, min_p=min_p or 0)
        # Here the `hf` model looks for BOS, and not for the prefix token.
        needs_special_tokens = self._needs_special_tokens(context, self.tokenizer.bos_token)
        prompt = self._cut(self.tok_encode(context, needs_special_tokens), self.max_length - count)
        stops = [stop for stop in until if stop]
        ids = await self._continue(prompt or [self.prefix_token_id], count, stops, seed, draws)
        return self._answer(ids, until)

    async def _continue(
        self, prompt: list[int], count: int, stops: list[str], seed: int, draws: dict[str, Any]
    ) -> list[int]:
        """Generate up to `count` tokens, until an end token or until their text has a stop."""
        ids: list[int] = []
        while True:
            generation = await self.lm.generate(
                prompt + ids,
                count - len(ids),
                stop=stops,
                seed=seed + len(ids),
                lora_name=self._lora_name,
                **draws,
            )
            ids += generation.token_ids
            # The engine matches bytes, but decoding may drop some, such as the first token's space.
            said = b"".join(self.lm.byte_vocab[token] for token in generation.token_ids)
            text = self.tokenizer.decode(ids)
            if any(stop in text for stop in stops) or not any(s.encode() in said for s in stops):
                return ids

    def _answer(self, ids: list[int], until: list[str]) -> str:
        """The text of generated tokens, after any reasoning and before any stop."""
        end = self._think_end_token
        if isinstance(end, int):
            start = max((i for i, token in enumerate(ids, 1) if token == end), default=0)
            text, end = self.tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip(), None
        else:
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return str(postprocess_generated_text(text, until, end))

    def _cut(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            self._note_cut()
        return ids[-room:]

    def _note_cut(self) -> None:
        if self._warns_of_cuts:
            self._warns_of_cuts = False
            warnings.warn(
                f"a text is cut at this backend's limit, {self.max_length} tokens, and lm-eval's "
                "hf model may cut it elsewhere; to compare them, give both the same max_length",
                stacklevel=2,
            )

    def _needs_special_tokens(self, text: str, start: str | None) -> bool:
        return self._add_bos_token is not False and (start is None or not text.startswith(start))


def _load(
    name: str | os.PathLike[str],
    backend: str | None,
    tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None,
    options: dict[str, Any],
    lora: bool,
) -> tuple[AsyncLM, PreTrainedTokenizerBase]:
    """The model, and the tokenizer to use with it."""
    if options.get("revision") is not None:
        options["revision"] = str(options["revision"])  # the command line reads digits as a number
    backend = None if is_address(name) else backend or _choose_backend(name, options)
    is_named = isinstance(tokenizer, str | os.PathLike)
    where = {key: value for key, value in options.items() if key in _TOKENIZER_OPTIONS}
    if backend == "vllm" and lora:
        options["engine_opts"] = {"enable_lora": True, **options.get("engine_opts", {})}
    # Where the backend takes a tokenizer, the model's folder needs none.
    if backend == "vllm" and is_named:
        options["engine_opts"] = {"tokenizer": tokenizer, **options.get("engine_opts", {})}
    elif backend == "hf" and isinstance(tokenizer, str | os.PathLike):
        options["tokenizer"] = load_tokenizer(tokenizer, **where)
    elif backend in ("hf", "llama_cpp") and tokenizer is not None:
        options["tokenizer"] = tokenizer
    else:
        lm = load_model_by_name(name, backend, options)
        return lm, _choose_tokenizer(lm, tokenizer, where)
    lm = load_model_by_name(name, backend, options)
    return lm, lm.tokenizer


def _choose_tokenizer(
    lm: AsyncLM,
    given: PreTrainedTokenizerBase | str | os.PathLike[str] | None,
    where: Mapping[str, object],
) -> PreTrainedTokenizerBase:
    if given is None:
        return lm.tokenizer
    tokenizer = load_tokenizer(given, **where) if isinstance(given, str | os.PathLike) else given
    if tokenizer.get_vocab() != lm.tokenizer.get_vocab():
        raise ValueError(
            "tokenizer has another vocabulary than the one that the model was loaded with; "
            "save it in the model's folder, with its save_pretrained"
        )
    return tokenizer


def _choose_max_length(lm: AsyncLM, tokenizer: PreTrainedTokenizerBase, given: int | None) -> int:
    limit = lm.max_context_length
    if given and given > limit:
        warnings.warn(f"max_length is cut from {given} to the model's {limit}", stacklevel=3)
    return min(given or _hf_length(lm, tokenizer) or limit, limit)


def _hf_length(lm: AsyncLM, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The `hf` model's default `max_length`, where we can tell it. It is always finite."""
    if isinstance(lm, CustomLM | MockAsyncLM):
        return lm.max_context_length
    config = getattr(getattr(lm, "model", None), "config", None)  # only transformers has one
    if config is None and lm.max_context_length < UNLIMITED:
        return None
    return int(resolve_max_length(config, tokenizer))


def _remove_adapter(lm: AsyncLM, name: str) -> None:
    with contextlib.suppress(BackendError):  # the model has been closed
        lm.remove_lora(name)
