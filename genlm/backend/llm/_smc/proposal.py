"""Has a model draw a round's tokens for some particles, and puts those into their weights."""

import bisect
import itertools
import math
from array import array

from msgspec.structs import replace

from .._batch import Adapter, Batch, Floats
from .._calls.front import Front
from .._calls.generation import make_generation, split_answer
from .._inputs import Hold
from .._reduce.ops import Generate
from .._schedule.grammars.ending import UNFINISHED, Cause
from ..results import Generation
from .population import Path


class Proposal:
    """Extends particles. Each token adds `power` times its logprob, less its logprob as drawn.

    Args:
        front: That of the model which draws.
        adapter: Its adapter.
        inputs: Its holds on the images and soft prompts in the prompts.
        power: 0 for a draft, whose own logprobs are no part of the target.
        stride: How far a particle goes in a round: this many tokens, or up to the token that
            completes these bytes. None is one choice of a token, with the forced ones before it.
    """

    def __init__(
        self,
        front: Front,
        adapter: Adapter | None,
        inputs: tuple[Hold, ...],
        power: float,
        stride: int | bytes | None,
    ) -> None:
        self._front, self._adapter, self._power, self._stride = front, adapter, power, stride
        self._inputs = inputs
        self._pause = stride if isinstance(stride, bytes) else b""

    async def extend(self, paths: list[Path], progress: str | None = None) -> None:
        """Take unfinished particles through one round. `progress` labels a progress bar."""
        starts = {path: len(path.content) for path in paths} if self._pause else {}
        while paths:
            ops = list(map(self._op, paths))
            contexts, masks = [p.context for p in paths], [p.problem.mask for p in paths]
            seeds = [p.seed + p.count for p in paths]
            batch = Batch(contexts, ops, masks, seeds, self._adapter, inputs=self._inputs)
            answers = await self._front.batcher.ask(batch, progress)
            ended = {
                path: made
                for path, answer in zip(paths, answers, strict=True)
                if (made := self._take(path, answer, starts.get(path, 0))) is not None
            }
            if ended:
                await self._finish(ended)
            paths = [
                path
                for path, start in starts.items()
                if path.finish_reason is None and path.content.find(self._pause, start) < 0
            ]

    def _op(self, path: Path) -> Generate:
        op, stride = path.problem.op, self._stride
        most = op.max_tokens - path.count
        if isinstance(stride, int):
            most = min(most, stride)
        if op.grammar:
            # A stop string would end the grammar's text, so a pause is looked for at each choice.
            op = replace(op, max_tokens=most, so_far=path.count)
            return op if isinstance(stride, int) else op.first_step()
        if most == 1 or (most and stride is None):
            return op.first_step()
        stops = (*op.stop_strings, self._pause) if self._pause else op.stop_strings
        held = max(map(len, stops), default=1) - 1
        tail = path.content[-held:] if held else b""
        return replace(op, max_tokens=most, stop_strings=stops, tail=tail)

    def _take(self, path: Path, answer: Floats, start: int) -> Generation | None:
        """Add an answer's tokens to a particle, whose round began at the byte `start`.

        Returns its generation if it has ended, which then has yet to get its verdict.
        """
        op, vocab = path.problem.op, self._front.vocab
        draws, ending = split_answer(op, answer)
        rows = draws.tolist()
        ids = [int(row[0]) for row in rows]
        pieces = [vocab[token] for token in ids]
        if self._pause and (kept := self._count_to_pause(path, pieces, start)) < len(ids):
            # It lies inside a forced run. What follows comes again in the next round.
            rows, ids, pieces, ending = rows[:kept], ids[:kept], pieces[:kept], UNFINISHED
        context, count, size = path.context, path.count, len(path.content)
        path.context = context.extended(array("i", ids).tobytes())
        path.count += len(ids)
        path.content += b"".join(pieces)
        for _, log_proposal, _, logprob in rows:
            path.log_weight += self._power * logprob - log_proposal
        if (
            ending.cause is not Cause.UNFINISHED
            or path.count == op.max_tokens
            or (not op.grammar and _has_stopped(op, ids[-1], path.content, size))
        ):
            return make_generation(context, replace(op, so_far=count), answer, vocab)
        return None

    def _count_to_pause(self, path: Path, pieces: list[bytes], start: int) -> int:
        """How many of these next tokens it takes to complete the pause. All, if they don't."""
        before = path.content[max(start, len(path.content) - len(self._pause)) :]
        if (at := b"".join([before, *pieces]).find(self._pause)) < 0:
            return len(pieces)
        ends = list(itertools.accumulate(map(len, pieces), initial=len(before)))
        return bisect.bisect_left(ends, at + len(self._pause))

    async def _finish(self, ended: dict[Path, Generation]) -> None:
        grammars = [path.problem.grammar for path in ended]
        judged = await self._front.judge.review(list(ended.values()), grammars)
        for path, made in zip(ended, judged, strict=True):
            path.finish_reason, path.text = made.finish_reason, made.text
            if made.finish_reason == "dead":
                path.kill(made.why_dead)
                path.is_stuck = ended[path].finish_reason == "dead"  # before its verdict
            elif made.finish_reason == "length" and path.problem.grammar is not None:
                path.log_weight = -math.inf


def has_context_bans(front: Front) -> bool:
    """Whether a model may rule out other tokens after each context. No network does."""
    return front.info.backend in ("custom", "mock")


def _has_stopped(op: Generate, last: int, content: bytes, new_from: int) -> bool:
    """Whether a stop ends a text without a grammar. Its first `new_from` bytes hold none."""
    return op.is_stop_id(last) or any(
        content.find(stop, max(new_from - len(stop), 0)) >= 0 for stop in op.stop_strings
    )
