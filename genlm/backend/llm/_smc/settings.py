"""Checks the arguments that only `smc` has, and those that it is stricter about than `generate`."""

import itertools
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from .._calls.draws import Shaping
from .._calls.validation import MAX_BATCH_SIZE, check_int, check_number
from .._reduce.draw import WIDEST_GAP
from ..posterior import Particle

Potential = Callable[[list[Particle]], Iterable[float] | Awaitable[Iterable[float]]]

_COLDEST = 0.1  # of temperature times power. Below it, tokens that matter are never drawn.
_MAX_POWER = 1e30  # a draw takes no temperature beyond this or its inverse


class Settings(NamedTuple):
    """What all the prompts of one call share."""

    particles: int
    every: int | bytes | None
    power: float
    resample_below: float
    seed: int | None

    @staticmethod
    def check(
        particles: int,
        every: int | str | None,
        power: float,
        resample_below: float,
        seed: int | None,
    ) -> "Settings":
        return Settings(
            check_int(particles, "particles", 1, MAX_BATCH_SIZE),
            _check_every(every),
            _check_power(power),
            check_number(resample_below, "resample_below", lambda r: 0 <= r <= 1, "from 0 to 1"),
            None if seed is None else check_int(seed, "seed") % 2**64,
        )


def _check_power(power: float) -> float:
    least, most = 1 / _MAX_POWER, _MAX_POWER
    return check_number(power, "power", lambda p: least <= p <= most, f"from {least:g} to {most:g}")


def _check_every(every: object) -> int | bytes | None:
    if every is None:
        return None
    if isinstance(every, str):
        if not every:
            raise ValueError("every is an empty string; to look after each token, give every=1")
        return every.encode()
    try:
        return check_int(every, "every", 1)
    except TypeError:
        kind = type(every).__name__
        raise TypeError(f"every must be a number of tokens or one string, not {kind}") from None


def check_proposal(
    temperature: float | None, logit_bias: Mapping[int, float] | None, power: float
) -> Shaping:
    """The shaping of the draws. It must leave every token a chance, or no weight can undo it."""
    temperature = check_number(
        1 / power if temperature is None else temperature,
        "temperature",
        lambda t: _COLDEST / power <= t < math.inf,
        f"finite and at least {_COLDEST / power:g}, or likely tokens would never be drawn "
        "(for likelier texts, raise power)",
    )
    if isinstance(logit_bias, Mapping):  # anything else is refused with the other arguments
        name = "each value of logit_bias"
        biases = [0, *(check_number(b, name, lambda _: True, "") for b in logit_bias.values())]
        if max(biases) - min(biases) >= (limit := WIDEST_GAP * temperature):
            raise ValueError(
                f"logit_bias sets tokens {limit:g} or more apart, so some would never be drawn, "
                "and in smc it must not change the result; to ban tokens, give allowed"
            )
    return Shaping(temperature, logit_bias=logit_bias)


def each_potential(potential: Any, count: int, is_batch: bool) -> list[Potential | None]:
    """Each prompt's potential, from an argument that has one for all or one for each."""
    given = [potential] * count
    if is_batch and not callable(potential) and isinstance(potential, Iterable):
        given = list(itertools.islice(potential, count + 1))
        if len(given) != count:
            raise ValueError(f"potential must be one function, or one for each of {count} prompts")
    for each in given:
        if each is not None and not callable(each):
            raise TypeError(
                f"potential must be a function of a list of particles, not {type(each).__name__}"
            )
    return given
