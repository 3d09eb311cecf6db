"""Our models in lm-evaluation-harness. Importing this registers the model `genlm` there."""

import asyncio
import contextlib
import functools
import itertools
import os
import random
import secrets
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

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
)
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from ._harness.lengths import choose_max_length, no_room
from ._harness.loading import choose_tokenizer, load
from ._harness.tokens import hide_tokens_from_lm_eval, without_tokens
from .llm import AsyncLlamaCppLM, AsyncLM, BackendError, EngineStartError

__all__ = ["HarnessLM"]

_MAX_GEN_TOKS = 256
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}  # settings that change nothing at these values
_ROOM_UNIT = 4096  # tokens; more room is rounded up to this, so that few requests need a new load
# A request's key in lm-eval's cache, if it has one, its context and its continuation.
_Scoring = tuple[tuple[str, str] | None, list[int], list[int]]

hide_tokens_from_lm_eval()


class _Writing(NamedTuple):
    """A request to generate."""

    prompt: list[int]
    max_tokens: int
    until: list[str]
    draws: dict[str, Any]
    seed: int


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
        lora_local_path: The same, by its name in lm-eval's `vllm` model.
        max_length: Where contexts are cut, so that they lose their start. By default it is the
            model's own window. A request that the backend has no room for raises `ValueError`.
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
        lm: The model. A GGUF file is loaded again when a request needs more room.

    Differences from the hf model:
        - Beam search and repetition penalties are refused. A checkpoint's generation defaults are
          not applied, nor is transformers' `top_k=50`.
        - Texts are never cut at a backend's own limit. vLLM takes one token less than the model's
          window, so texts that fill it need a `max_length`.
        - Padding logits are left out of the softmax, so results can differ slightly on a model that
          has some.
        - A server's token is left out of lm-eval's results, folder names and log. For that,
          importing this module wraps three of lm-eval's methods.
    """

    def __init__(
        self,
        pretrained: AsyncLM | str | os.PathLike[str],
        backend: str | None = None,
        *,
        tokenizer: PreTrainedTokenizerBase | str | os.PathLike[str] | None = None,
        peft: str | os.PathLike[str] | None = None,
        lora_local_path: str | os.PathLike[str] | None = None,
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
        if peft and lora_local_path:
            raise ValueError("lora_local_path is another name for peft; give only one of them")
        peft = peft or lora_local_path
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking=True needs think_end_token, such as '</think>'")
        if isinstance(think_end_token, str) and think_end_token.isdigit():
            think_end_token = int(think_end_token)
        self._think_end_token, self._enable_thinking = think_end_token, enable_thinking
        self._template_args = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking

        self._recorded: dict[str, object] = {}
        self._load_again: Callable[..., tuple[AsyncLM, object]] | None = None
        if not isinstance(pretrained, AsyncLM):
            loader = functools.partial(load, pretrained, backend, tokenizer, bool(peft), **options)
            self.lm, self.tokenizer = loader()
            is_sized = options.get("n_ctx") or options.get("max_context_length")
            if isinstance(self.lm, AsyncLlamaCppLM) and not is_sized:
                self._load_again = loader
        elif backend or options:
            raise TypeError(f"a loaded model takes no {(backend and 'backend') or min(options)!r}")
        else:
            self.lm, self.tokenizer = pretrained, choose_tokenizer(pretrained, tokenizer, {})
        self.max_length = choose_max_length(self.lm, self.tokenizer, max_length)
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
            self._lora_name = f"lm-eval-{secrets.token_hex(8)}"  # others may share the model
            self.lm.add_new_lora(peft, self._lora_name)
            weakref.finalize(self, _remove_adapter, self.lm, self._lora_name).atexit = False

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> Self:
        model: Self = super().create_from_arg_string(arg_string, additional_config)
        return model._recording(arg_string)

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        model: Self = super().create_from_arg_obj(arg_dict, additional_config)
        return model._recording(arg_dict)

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
            **self._recorded,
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
        results = iter(self._loglikelihood_tokens(list(itertools.chain(*windows)), disable_tqdm))
        totals = [sum(next(results)[0] for _ in some) for some in windows]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        writings = [self._read_request(*request.args) for request in requests]
        self._make_room([len(each.prompt) + each.max_tokens - 1 for each in writings])

        async def generate_all() -> list[str]:
            calls = map(self._generate, writings)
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
            pairs.append((context[-room:], continuation))
        self._make_room([len(context) + len(continuation) - 1 for context, continuation in pairs])
        analyses = self.lm.batch_analyze_sync(
            pairs, lora_name=self._lora_name, progress=not disable_tqdm
        )
        results = [(float(each.logprobs.sum()), not each.rank.any()) for each in analyses]
        for (key, *_ids), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _read_request(self, context: str, gen_kwargs: dict[str, object]) -> _Writing:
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
        prompt = self.tok_encode(context, needs_special_tokens, self.max_length - count)
        return _Writing(
            prompt or [self.prefix_token_id], count, until, draws, random.getrandbits(64)
        )

    async def _generate(self, writing: _Writing) -> str:
        """Generate up to `max_tokens`, until an end token or until their text has a stop."""
        prompt, count, until, draws, seed = writing
        stops = [stop for stop in until if stop]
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
                return self._answer(ids, until)

    def _answer(self, ids: list[int], until: list[str]) -> str:
        """The text of generated tokens, after any reasoning and before any stop."""
        end = self._think_end_token
        if isinstance(end, int):
            start = max((i for i, token in enumerate(ids, 1) if token == end), default=0)
            text, end = self.tokenizer.decode(ids[start:], skip_special_tokens=True).lstrip(), None
        else:
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return str(postprocess_generated_text(text, until, end))

    def _make_room(self, lengths: list[int]) -> None:
        """Have the model take contexts of these lengths, or raise."""
        length, cause = max(lengths, default=0), None
        if length > (before := self.lm.max_context_length) and self._load_again is not None:
            self.lm.cleanup()  # first, as there may be no memory for two
            room = min(length + -length % _ROOM_UNIT, self.max_length)
            try:
                self.lm, _ = self._load_again(max_context_length=room)
            except EngineStartError as error:
                cause = error
                self.lm, _ = self._load_again(max_context_length=before)
        if length > self.lm.max_context_length:
            raise no_room(length, self.lm.max_context_length, self.max_length) from cause

    def _recording(self, arguments: str | dict[str, Any]) -> Self:
        """Have the results hold these arguments without a server's token, if they have one."""
        if (cleaned := without_tokens(arguments)) != arguments:
            self._recorded = {"model_args": cleaned}
        return self

    def _needs_special_tokens(self, text: str, start: str | None) -> bool:
        return self._add_bos_token is not False and (start is None or not text.startswith(start))


def _remove_adapter(lm: AsyncLM, name: str) -> None:
    with contextlib.suppress(BackendError):  # the model has been closed
        lm.remove_lora(name)
