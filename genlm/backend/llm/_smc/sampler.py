"""The rounds of one `smc` or `batch_smc` call: extend, apply the potentials, resample."""

import contextlib
import sys
from collections.abc import Iterable, Mapping

import numpy as np
from tqdm.auto import tqdm

from .._calls.draws import Bounds
from .._calls.front import Front
from .._calls.validation import TokenIds
from ..errors import BackendError
from ..posterior import Posterior
from .draft import USUAL_STRIDE, DraftProposal
from .population import Population, Problem
from .potentials import apply_potentials
from .proposal import Proposal, has_context_bans
from .settings import Settings, check_proposal, each_potential
from .spare_loop import SpareLoop

# How many particles are under way, if there are that many prompts. In rounds, all of those keep
# their KV state in use. Without rounds, the engine's own queue decides that.
_IN_ROUNDS, _AT_ONCE = 256, 1 << 16
_LABEL = "sampling"
_MIXED = (
    "the weights were updated during smc, whose result would mix two models; "
    "call it again, and update them between calls"
)


class Sampler:
    """Checks a call's arguments. In `run`, the prompts that are under way share each batch."""

    def __init__(
        self,
        front: Front,
        prompts: Iterable[TokenIds],
        bounds: Bounds,
        settings: Settings,
        potential: object,
        draft: Front | None,
        temperature: float | None,
        logit_bias: Mapping[int, float] | None,
        lora_name: str | None,
        is_batch: bool = False,
    ) -> None:
        self._front, self._settings = front, settings
        shaping = check_proposal(temperature, logit_bias, settings.power)
        batch, grammars = front.generations(prompts, lora_name, shaping, bounds, 0, is_batch)
        potentials = each_potential(potential, len(grammars), is_batch)
        problems = list(map(Problem, batch.contexts, batch.ops, batch.masks, grammars, potentials))
        self._problems = problems
        self._has_rounds = any(_needs_rounds(front, each, settings, draft) for each in problems)
        most_particles = _IN_ROUNDS if self._has_rounds else _AT_ONCE
        self._most_prompts = max(most_particles // settings.particles, 1)
        self._is_one_batch = not self._has_rounds and len(problems) <= self._most_prompts
        stride = settings.every if self._has_rounds else sys.maxsize
        model = front, batch.adapter, batch.inputs, settings.power
        self._proposal = (
            Proposal(*model, stride)
            if draft is None
            else DraftProposal(*model, stride or USUAL_STRIDE, draft, problems)
        )

    async def run(self, progress: bool) -> list[Posterior]:
        """Return each prompt's posterior, or raise if its batches may have met other weights."""
        # An update of the weights waits for one batch, but not for the next.
        if self._is_one_batch:
            return await self._run_rounds(progress)
        freshness = self._front.batcher.freshness
        before = freshness.count_updates()
        posteriors = await self._run_rounds(progress)
        # Each round looks only at what this process has seen. This also asks a server or a source.
        after = freshness.count_updates()
        if await before() != await after():
            raise BackendError(_MIXED)
        return posteriors

    async def _run_rounds(self, progress: bool) -> list[Posterior]:
        count, most = len(self._problems), self._most_prompts
        freshness = self._front.batcher.freshness
        active: dict[int, Population] = {}  # by the prompt's index, as are the posteriors
        done: dict[int, Posterior] = {}
        updates = freshness.updates
        with contextlib.ExitStack() as stack:
            loop = stack.enter_context(contextlib.closing(SpareLoop()))
            bar = None
            if progress and self._has_rounds:
                total = sum(problem.op.max_tokens for problem in self._problems)
                bar = stack.enter_context(tqdm(total=total, desc=_LABEL, unit="token"))
            settled = 0  # the bar's share of the prompts that are done
            while len(done) < count:
                last = min(len(done) + most, count)
                active |= {i: self._start(i) for i in range(len(done) + len(active), last)}
                await self._round(list(active.values()), loop, progress and bar is None)
                if freshness.updates != updates and not self._is_one_batch:
                    raise BackendError(_MIXED)
                for index in [index for index, each in active.items() if not each.unfinished()]:
                    done[index] = active.pop(index).to_posterior()
                    settled += self._problems[index].op.max_tokens
                if bar is not None:
                    counts = (min(p.count for p in each.unfinished()) for each in active.values())
                    bar.update(max(settled + sum(counts) - bar.n, 0))
        return [done[index] for index in range(len(done))]

    def _start(self, index: int) -> Population:
        seed = self._settings.seed
        generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[index]))
        return Population(self._problems[index], self._settings.particles, generator)

    async def _round(self, populations: list[Population], loop: SpareLoop, progress: bool) -> None:
        moved = [population.unfinished() for population in populations]
        paths = [path for each in moved for path in each]
        await self._proposal.extend(paths, _LABEL if progress else None)
        work = []
        for population, paths in zip(populations, moved, strict=True):
            if (potential := population.problem.potential) is None:
                continue
            if self._settings.every is not None:
                work.append((potential, paths))
            elif not population.unfinished():
                # Only now, or the first to finish would be resampled against some without a value.
                work.append((potential, population.paths))
        if work:
            await apply_potentials(work, loop)
        for population in populations:
            population.end_round(self._settings.resample_below)


def _needs_rounds(front: Front, problem: Problem, settings: Settings, draft: Front | None) -> bool:
    """Whether anything can happen before all of a prompt's particles have finished."""
    if problem.potential is not None and settings.every is not None:
        return True
    op = problem.op
    is_plain = settings.power == op.temperature == 1 and not (op.bias or op.grammar or problem.mask)
    has_equal_weights = is_plain and draft is None and not has_context_bans(front)
    return settings.resample_below * settings.particles > 1 and not has_equal_weights
