"""The calls of `lm.smc` that are timed on the simulated device."""

from dataclasses import dataclass

from ..constrained import MAX_TOKENS, SCHEMA, Constrained


@dataclass(frozen=True)
class Particles(Constrained):
    """One call, under the schema or else for `steps` tokens. Each answer has a log weight."""

    steps: int = 0
    power: float = 1
    has_schema: bool = False
    draft: tuple[str, float] | None = None  # its folder, and its device's milliseconds for a step
    every: int | None = None
    resample_below: float = 0.5

    async def run(self, lm, prompt, draft):
        from genlm.backend import Grammar

        options = {"max_tokens": self.steps, "stop_ids": []}
        if self.has_schema:
            options = {"max_tokens": MAX_TOKENS, "grammar": Grammar.json(SCHEMA)}
        posterior = await lm.smc(
            prompt,
            particles=self.size,
            power=self.power,
            draft=draft,
            every=self.every,
            resample_below=self.resample_below,
            **options,
        )
        return [(prompt, each.token_ids, [each.log_weight]) for each in posterior.particles]
