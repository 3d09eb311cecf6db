"""Our models in lm-evaluation-harness. Importing this registers the model `genlm` there."""

import asyncio
import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Any

try:
    import lm_eval.models  # noqa: F401 - its own models register only while none other has
except ModuleNotFoundError as error:
    if error.name != "lm_eval":
        raise
    raise ImportError("this needs lm-eval: install this package's `lm-eval` extra") from error

import jinja2
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from tqdm.auto import tqdm

from .llm import AsyncLM, Generation
from .llm._loading import load_with_common_options

__all__ = ["HarnessLM"]

_MAX_GEN_TOKS = 256
_ADAPTER = "lm-eval"
_NEUTRAL = {"num_beams": 1, "repetition_penalty": 1}  # settings that change nothing at these values


@register_model("genlm")
class HarnessLM(TemplateLM):
    """A model of this library, for `lm_eval.simple_evaluate` or `--model genlm`.

    Args:
        pretrained: A loaded model, or a name or folder to load.
        backend: As for `load_model_by_name`.
        peft: A LoRA adapter's folder, to evaluate the model with.
        max_length: A lower limit than the model's on a context. Longer ones lose their start.
        add_bos_token: Whether to add special tokens to a text. By default the tokenizer decides.
        prefix_token_id: What stands for an empty context. By default BOS, or else EOS.
        batch_size: Ignored: the engine batches all requests.
        max_batch_size: Ignored.
        device: Ignored: the backend places the model.
        **options: `dtype`, `revision` and `trust_remote_code`, and the backend's own `llm_opts`.

    Attributes:
        lm: The model.
    """

    def __init__(
        self,
        pretrained: AsyncLM | str,
        backend: str | None = None,
        *,
        peft: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(pretrained, AsyncLM):
            pretrained = load_with_common_options(pretrained, backend, options, lora=bool(peft))
        elif backend or options:
            raise TypeError(f"a loaded model takes no {(backend and 'backend') or min(options)!r}")
        self.lm, self.tokenizer = pretrained, pretrained.tokenizer
        self.max_length = min(max_length or self.lm.max_context_length, self.lm.max_context_length)
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._lora_name = _ADAPTER if peft else None
        if peft:
            self.lm.add_new_lora(peft, _ADAPTER)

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

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_one = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_one and self._add_bos_token is not False
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens))

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        def render(messages: list[dict[str, str]]) -> str:
            ending = {
                "add_generation_prompt" if add_generation_prompt else "continue_final_message": True
            }
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **ending))

        try:
            return render(chat_history)
        except jinja2.TemplateError:  # some templates refuse a system message
            return render([message for message in chat_history if message["role"] != "system"])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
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

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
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
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = []
        for _key, context, continuation in requests:
            room = self.max_length + 1 - len(continuation)
            if room < 1:
                raise ValueError(
                    f"a continuation has more than max_length ({self.max_length}) tokens"
                )
            pairs.append((context[-room:], continuation))
        analyses = self.lm.batch_analyze_sync(
            pairs, lora_name=self._lora_name, progress=not disable_tqdm
        )
        results = [(float(each.logprobs.sum()), not each.rank.any()) for each in analyses]
        for (key, *_ids), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    async def _generate(self, seed: int, context: str, gen_kwargs: dict[str, Any]) -> str:
        settings = normalize_gen_kwargs(gen_kwargs, _MAX_GEN_TOKS)
        until = handle_stop_sequences(settings.pop("until"), self.tokenizer.eos_token)
        count, samples = settings.pop("max_gen_toks"), settings.pop("do_sample")
        temperature = float(settings.pop("temperature", 1))
        truncation = {
            name: value
            for name in ("top_k", "top_p", "min_p")
            if (value := settings.pop(name, None))
        }
        if unknown := [name for name, value in settings.items() if _NEUTRAL.get(name) != value]:
            raise ValueError(f"the generation setting {unknown[0]!r} is not supported")
        if count >= self.max_length:
            raise ValueError(f"max_gen_toks must be below max_length ({self.max_length})")
        generation: Generation = await self.lm.generate(
            self.tok_encode(context)[count - self.max_length :] or [self.prefix_token_id],
            count,
            stop=[stop for stop in until if stop],
            temperature=temperature if samples else 0,
            seed=seed,
            lora_name=self._lora_name,
            **truncation,
        )
        text = self.tokenizer.decode(generation.token_ids, skip_special_tokens=True)
        return str(postprocess_generated_text(text, until, None))
