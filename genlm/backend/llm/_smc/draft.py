"""Has a draft model propose a round's tokens, and the model score them in one pass."""

import hashlib
import math
import weakref
from array import array

import numpy as np
import torch
from numpy.typing import NDArray

from .._batch import Adapter, Batch, Floats
from .._calls.front import Front
from .._inputs import Hold
from .._reduce.draw import WIDEST_GAP
from .._reduce.ops import ROW, Op, Score
from .._tokens import TOKEN_BYTES, Tokens, unpack
from .population import Path, Problem
from .proposal import Proposal, has_context_bans

USUAL_STRIDE = 8

Place = tuple[Tokens, bytes | None]  # the context and the mask of a draw
Held = tuple[Adapter | None, tuple[Hold, ...]]

_ROWS_AT_ONCE = 64
# A share of the model's probability. A small network may lack some added tokens of its larger kin.
_NEGLIGIBLE = 1e-6
_RULED_OUT = "the model gives no probability to a token that the draft proposed"

_digests: weakref.WeakKeyDictionary[Front, bytes] = weakref.WeakKeyDictionary()


class DraftProposal:
    """A `Proposal` whose draws another model makes. It refuses a draft that would bias them."""

    def __init__(
        self,
        front: Front,
        adapter: Adapter | None,
        inputs: tuple[Hold, ...],
        power: float,
        stride: int | bytes,
        draft: Front,
        problems: list[Problem],
    ) -> None:
        self._front, self._power, self._draft = front, power, draft
        if _vocabulary_digest(front) != _vocabulary_digest(draft):
            raise ValueError(_describe_difference(front, draft))
        for problem in problems:
            _check_length(problem, draft)
        try:
            own = draft.batches.many((unpack(p.prompt.packed()) for p in problems), None, ROW)
        except ValueError as error:
            raise ValueError(f"the draft cannot read the prompt: {error}") from None
        # What each model's batches carry. Only one that shares its inputs can read such a prompt.
        self._held, self._held_by_draft = (adapter, inputs), (own.adapter, own.inputs)
        self._proposal = Proposal(draft, *self._held_by_draft, 0.0, stride)
        if any(problem.grammar for problem in problems):
            draft.prepare_for_grammars()

    async def extend(self, paths: list[Path], progress: str | None = None) -> None:
        contexts = [path.context for path in paths]
        await self._proposal.extend(paths, progress)
        readable = min(self._front.width, self._front.info.num_embeddings)
        places: dict[Place, None] = {}
        queries: dict[Path, tuple[Tokens, Op[torch.Tensor]]] = {}
        for path, context in zip(paths, contexts, strict=True):
            tokens = path.last_tokens(path.context.length - context.length)
            if max(memoryview(tokens).cast("i"), default=0) >= readable:
                path.kill(_RULED_OUT)
                continue
            places |= dict.fromkeys(self._places_to_check(path, context.length))
            if tokens and path.log_weight > -math.inf:
                queries[path] = context.extended(tokens[:-TOKEN_BYTES]), Score(tokens)
        listed = list(places)
        for start in range(0, len(listed), _ROWS_AT_ONCE):
            await self._check_support(listed[start : start + _ROWS_AT_ONCE])
        contexts, ops = [q[0] for q in queries.values()], [q[1] for q in queries.values()]
        scores = await self._front.batcher.ask(Batch.of(contexts, ops, *self._held))
        for path, logprobs in zip(queries, scores, strict=True):
            path.log_weight += self._power * sum(logprobs.tolist())
            if path.log_weight == -math.inf:
                path.kill(_RULED_OUT)

    def _places_to_check(self, path: Path, start: int) -> list[Place]:
        """Those of a round's draws at which the draft may have ruled out more than before."""
        if has_context_bans(self._draft):
            lengths = range(start, path.context.length + path.is_stuck)
            return [(path.context.truncated(length), path.problem.mask) for length in lengths]
        prompt = path.problem.prompt
        return [(prompt, path.problem.mask)] if start == prompt.length else []

    async def _check_support(self, places: list[Place]) -> None:
        """Refuse a draft that could not have drawn a token which the model could."""
        width = self._front.width
        rows = await _rows(self._draft, [context for context, _ in places], self._held_by_draft)
        gaps = []
        for (context, mask), row in zip(places, rows, strict=True):
            allowed = _unpack_mask(mask, width)
            banned = allowed & (row == -np.inf)
            # A logit such as -1e9 bans a token just as well.
            least = row.max(where=allowed, initial=-np.inf) - WIDEST_GAP
            if (missing := banned | (allowed & (row < least))).any():
                gaps.append((context, allowed, banned, missing))
        rows = await _rows(self._front, [context for context, *_ in gaps], self._held)
        for (_, allowed, banned, missing), row in zip(gaps, rows, strict=True):
            probabilities = np.exp(row, dtype=np.float64)
            if probabilities[missing].sum() > _NEGLIGIBLE * probabilities[allowed].sum() or (
                has_context_bans(self._draft) and probabilities[banned].any()
            ):
                token = int((probabilities * missing).argmax())
                raise ValueError(
                    f"the draft gives no probability to token {token} "
                    f"({bytes(self._front.vocab[token])!r}) where the model gives it "
                    f"{probabilities[token]:.2g}, so texts would be lost; use a draft that leaves "
                    "every token a chance, or leave such tokens out of allowed"
                )


async def _rows(front: Front, contexts: list[Tokens], held: Held) -> list[Floats]:
    if not contexts:
        return []
    rows = await front.rows.matrix(Batch.of(contexts, [ROW] * len(contexts), *held))
    return list(rows.cpu().numpy())


def _unpack_mask(mask: bytes | None, width: int) -> NDArray[np.bool_]:
    if mask is None:
        return np.ones(width, np.bool_)
    return np.unpackbits(np.frombuffer(mask, np.uint8), None, width, "little").view(np.bool_)


def _vocabulary_digest(front: Front) -> bytes:
    if (digest := _digests.get(front)) is None:
        content = array("i", map(len, front.vocab)).tobytes() + b"".join(front.vocab)
        digest = _digests[front] = hashlib.blake2b(content).digest()
    return digest


def _describe_difference(front: Front, draft: Front) -> str:
    pairs = enumerate(zip(map(bytes, draft.vocab), map(bytes, front.vocab), strict=False))
    differences = (
        f"its token {i} is {a!r}, and the model's {b!r}" for i, (a, b) in pairs if a != b
    )
    first = next(differences, f"it has {draft.width} tokens, and the model {front.width}")
    return f"the draft has another vocabulary: {first}; use a draft with the model's tokenizer"


def _check_length(problem: Problem, draft: Front) -> None:
    limit, length = draft.info.max_context_length, problem.prompt.length
    if length + max(problem.op.max_tokens - 1, 0) > limit:
        remedy = f"lower max_tokens to {limit - length + 1}" if length <= limit else "shorten it"
        raise ValueError(
            f"the draft's max_context_length ({limit}) is too low for a prompt of {length} tokens "
            f"and {problem.op.max_tokens} more; {remedy}, or use a draft with a longer context"
        )
