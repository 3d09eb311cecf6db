"""The texts of the numbers in a range, and of the multiples among them. All of it is exact."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..expressions import Expr
from ..time_limit import check_time
from .schema import Schema, stated
from .values import Number

KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_MAX_DIGITS = 1000  # of a bound or a step in a mask
_MAX_LISTED = 200  # multiples that are listed one by one
_MAX_STATES = 1500  # of the automaton that finds multiples
_EXPONENTS = -323, 308  # with another, a float would be zero or infinite
_LEAST_PLAIN = Fraction(1, 10**30)  # where 0 is excluded, a smaller number needs an exponent


def _digits(first: int, last: int) -> Expr:
    return ex.chars(characters.between(ord("0") + first, ord("0") + last))


_DIGIT, _ZERO, _POINT, _MINUS = _digits(0, 9), ex.literal("0"), ex.literal("."), ex.literal("-")
_ANY_DIGITS, _ZEROS = ex.repeat(_DIGIT), ex.repeat(_ZERO)
_WHOLE = ex.seq(ex.optional(_MINUS), ex.alt(_ZERO, ex.seq(_digits(1, 9), _ANY_DIGITS)))
_ANY_FRACTION = ex.optional(ex.seq(_POINT, ex.repeat(_DIGIT, 1)))
_NO_FRACTION = ex.optional(ex.seq(_POINT, ex.repeat(_ZERO, 1)))
_E = ex.chars(characters.of("eE"))
_OUTLINE = ex.seq(
    _WHOLE,
    _ANY_FRACTION,
    ex.optional(ex.seq(_E, ex.optional(ex.chars(characters.of("+-"))), ex.repeat(_DIGIT, 1))),
)


class Bound(NamedTuple):
    value: Fraction
    is_included: bool = True

    def times(self, factor: Fraction | int) -> "Bound":
        return Bound(self.value * factor, self.is_included)


class Numbers:
    """The numbers that several schemas all allow."""

    def __init__(self, schemas: Sequence[Schema], is_integer: bool) -> None:
        self.is_exact = True
        self._is_integer = is_integer
        lows = self._bounds(schemas, "minimum", "exclusiveMinimum")
        highs = self._bounds(schemas, "maximum", "exclusiveMaximum")
        self._low = max(lows, key=lambda each: (each.value, not each.is_included), default=None)
        self._high = min(highs, default=None)
        steps = self._fractions(stated(schemas, "multipleOf")) + [Fraction(1)] * is_integer
        self._step = None
        if steps:
            multiple = math.lcm(*(each.numerator for each in steps))
            self._step = Fraction(multiple, math.gcd(*(each.denominator for each in steps)))

    def texts(self, without: Expr = ex.NOTHING) -> Expr:
        """A lexeme, or else rules of single characters, for the numbers' texts."""
        low, high = self._low, self._high
        if self._step is None:
            inner = low and _float_inside(low, math.inf), high and _float_inside(high, -math.inf)
            if not (inner[0] and _is_empty(inner[0], inner[1])):
                low, high = inner
        texts, step_left = self._regular(low, high)
        texts = ex.and_(texts, ex.not_(without))
        if step_left and (rule := _multiples_among(texts, step_left)):
            return rule
        self.is_exact &= not step_left
        return lexeme(texts)

    def regular_texts(self) -> Expr:
        texts, step_left = self._regular(self._low, self._high)
        self.is_exact &= not step_left
        return texts

    def _fractions(self, numbers: Iterable[Number]) -> list[Fraction]:
        fractions = [Fraction(each) if _is_short(each) else None for each in numbers]
        self.is_exact &= None not in fractions
        return [each for each in fractions if each is not None]

    def _bounds(self, schemas: Sequence[Schema], included: str, excluded: str) -> list[Bound]:
        return [
            Bound(value, keyword == included)
            for keyword in (included, excluded)
            for value in self._fractions(stated(schemas, keyword))
        ]

    def _regular(self, low: Bound | None, high: Bound | None) -> tuple[Expr, Fraction | None]:
        """A regular expression, and the step if that holds more than its multiples."""
        step = self._step
        if step is None:
            if low is None and high is None:
                exponent = ex.seq(_E, _exponents(*_EXPONENTS))
                return ex.seq(_WHOLE, _ANY_FRACTION, ex.optional(exponent)), None
            return _signed(low, high, _any_form), None

        low = low and Bound(_first_multiple(low, step))
        high = high and Bound(-_first_multiple(high.times(-1), step))
        if low and high and step != 1 and (count := (high.value - low.value) // step) < _MAX_LISTED:
            listed = (low.value + n * step for n in range(count + 1))
            return ex.alt(*(self._spellings(each) for each in listed)), None
        texts = _signed(low, high, _whole_form if self._is_integer else _plain_form)
        if self._is_integer and step == 1:
            return texts, None
        if endings := _by_last_digits(step):
            return ex.and_(texts, ex.seq(ex.optional(_MINUS), endings)), None
        fraction = ex.seq(_POINT, ex.repeat(_DIGIT, 0, len(_split(step)[1])), _ZEROS)
        return ex.and_(texts, ex.seq(_WHOLE, ex.optional(fraction))), step

    def _spellings(self, value: Fraction) -> Expr:
        return ex.literal(str(value)) if self._is_integer else _padded(value)


def lexeme(texts: Expr) -> Expr:
    return ex.lexeme(texts, outline=_OUTLINE)


def spellings(number: Number, is_integer: bool = False) -> Expr:
    """A number of an `enum`: as it was written, and in its shortest form without an exponent."""
    if not _is_short(number):
        return ex.literal(str(Decimal(number)))
    whole, fraction = _split(abs(Fraction(number)))
    texts = ["-" * (number < 0) + f"{whole}.{fraction}".rstrip(".")]
    if isinstance(number, Decimal) and not is_integer:
        texts.append(f"{number:f}")
        if Decimal(as_float := repr(float(number))) == number:
            texts.append(as_float)
    return ex.alt(*map(ex.literal, texts))


def all_of(numbers: Iterable[Number]) -> Expr:
    """The texts without an exponent of some numbers."""
    return ex.alt(*(_padded(Fraction(each)) for each in numbers if _is_short(each)))


def integers(with_point: bool) -> Expr:
    return ex.seq(_WHOLE, _NO_FRACTION) if with_point else _WHOLE


def _is_short(number: Number) -> bool:
    _, digits, exponent = Decimal(number).as_tuple()
    return len(digits) + abs(int(exponent)) <= _MAX_DIGITS


def _split(value: Fraction) -> tuple[int, str]:
    """The whole part of a decimal that is not negative, and its digits after the point."""
    whole, rest = divmod(value, 1)
    places = rest.denominator.bit_length()
    return whole, str(int(rest * 10**places)).zfill(places).rstrip("0")


def _padded(value: Fraction) -> Expr:
    whole, fraction = _split(abs(value))
    start = ex.literal("-" * (value < 0) + f"{whole}.{fraction}".rstrip("."))
    return ex.seq(start, _ZEROS if fraction else _NO_FRACTION)


def _float_inside(bound: Bound, direction: float) -> Bound:
    """The next float in place of an excluded one, since a number in between may be read as that."""
    if bound.is_included or not 0 < abs(bound.value) < 2**52:  # larger floats skip integers
        return bound
    if Fraction(repr(excluded := float(bound.value))) != bound.value:
        return bound
    return Bound(Fraction(repr(math.nextafter(excluded, direction))))


def _first_multiple(low: Bound, step: Fraction) -> Fraction:
    return step * (math.ceil(low.value / step) if low.is_included else low.value // step + 1)


def _is_empty(low: Bound, high: Bound | None) -> bool:
    if high is None or low.value != high.value:
        return high is not None and low.value > high.value
    return not (low.is_included and high.is_included)


def _signed(
    low: Bound | None, high: Bound | None, form: Callable[[Bound, Bound | None], Expr]
) -> Expr:
    """The texts of a range, from a function that gives those of a range without negatives."""
    zero, options = Bound(Fraction(0)), []
    if not _is_empty(start := low if low and low.value >= 0 else zero, high):
        options.append(form(start, high))
    if low is None or low.value < 0:
        # Python writes -0.0, but never -0.
        start = high.times(-1) if high and high.value <= 0 else zero
        start = (
            start._replace(is_included=False) if form is _whole_form and not start.value else start
        )
        if not _is_empty(start, end := low and low.times(-1)):
            options.append(ex.seq(_MINUS, form(start, end)))
    return ex.alt(*options)


def _whole_form(low: Bound, high: Bound | None) -> Expr:
    return _naturals(int(_first_multiple(low, Fraction(1))), high and int(high.value))


def _plain_form(low: Bound, high: Bound | None) -> Expr:
    if _is_empty(low, high):
        return ex.NOTHING
    first, low_digits = _split(low.value)
    above = _fractions_above(low_digits, low.is_included)
    if high is None:
        options, last = [], None
    else:
        last, high_digits = _split(high.value)
        below = _fractions_below(high_digits, high.is_included)
        if first == last:
            return ex.seq(
                ex.literal(str(first)), below if above is _ANY_FRACTION else ex.and_(above, below)
            )
        options, last = [ex.seq(ex.literal(str(last)), below)], last - 1
    between = ex.seq(_naturals(first + 1, last), _ANY_FRACTION)
    return ex.alt(ex.seq(ex.literal(str(first)), above), between, *options)


def _any_form(low: Bound, high: Bound | None) -> Expr:
    """Plain texts, and those with one digit before the point and an exponent."""
    # A model that wants an excluded 0 would otherwise write 0.000 and so on, and could never end.
    is_above_zero = low == (0, False) and (high is None or high.value > _LEAST_PLAIN)
    options = [_plain_form(Bound(_LEAST_PLAIN) if is_above_zero else low, high)]
    if is_above_zero:
        options.append(ex.literal(repr(math.ulp(0))))  # the one float below `_EXPONENTS`
    if high and not high.value:
        return options[0]
    first = max(_exponent_of(low.value), _EXPONENTS[0] - 1) if low.value else _EXPONENTS[0] - 1
    last = min(_exponent_of(high.value), _EXPONENTS[1] + 1) if high else _EXPONENTS[1] + 1
    # No more digits than a float has, so that a model must come to the exponent.
    mantissa = ex.seq(_digits(1, 9), ex.optional(ex.seq(_POINT, ex.repeat(_DIGIT, 1, 16))))
    options.append(ex.seq(mantissa, _E, _exponents(first + 1, last - 1)))
    for exponent in first, last:
        if _EXPONENTS[0] <= exponent <= _EXPONENTS[1]:
            scale = Fraction(10) ** -exponent
            least = low.times(scale) if exponent == first else Bound(Fraction(1))
            most = high.times(scale) if high and exponent == last else Bound(Fraction(10), False)
            fitting = ex.and_(mantissa, _plain_form(least, most))
            options.append(ex.seq(fitting, _E, _exponents(exponent, exponent)))
    return ex.alt(*options)


def _exponent_of(value: Fraction) -> int:
    whole, fraction = _split(value)
    return len(str(whole)) - 1 if whole else len(fraction.lstrip("0")) - len(fraction) - 1


@functools.lru_cache(maxsize=64)
def _exponents(first: int, last: int) -> Expr:
    def padded(least: int, most: int) -> Expr:
        return ex.alt(_naturals(least, most), ex.seq(_ZERO, _naturals(least, min(most, 9))))

    positive = ex.seq(ex.optional(ex.literal("+")), padded(max(first, 0), last))
    return ex.alt(positive, ex.seq(_MINUS, padded(max(-last, 0), -first)))


def _fractions_above(digits: str, is_included: bool) -> Expr:
    """What may follow the whole part, for a fraction above that with these digits."""
    if not digits and is_included:
        return _ANY_FRACTION
    more = _ANY_DIGITS if is_included else ex.seq(_ZEROS, _digits(1, 9), _ANY_DIGITS)
    options = [
        ex.seq(ex.literal(digits[:n]), _digits(int(digit) + 1, 9), _ANY_DIGITS)
        for n, digit in enumerate(digits)
    ]
    return ex.seq(_POINT, ex.alt(ex.seq(ex.literal(digits), more), *options))


def _fractions_below(digits: str, is_included: bool) -> Expr:
    if not digits:
        return _NO_FRACTION if is_included else ex.NOTHING
    options = [ex.seq(ex.literal(digits), _ZEROS)] if is_included else []
    for n, digit in enumerate(digits):
        less = ex.seq(_digits(0, int(digit) - 1), _ANY_DIGITS)
        options.append(ex.seq(ex.literal(digits[:n]), ex.optional(less) if n else less))
    return ex.optional(ex.seq(_POINT, ex.alt(*options)))


def _naturals(first: int, last: int | None) -> Expr:
    """The whole numbers from `first`, which is not negative, to `last`."""
    if last is not None and last < first:
        return ex.NOTHING
    shortest, longest = len(str(first)), None if last is None else len(str(last))
    if last is not None and shortest == longest:
        return _of_one_length(first, last)
    longer = ex.repeat(_DIGIT, shortest, None if longest is None else longest - 2)
    options = [_of_one_length(first, 10**shortest - 1), ex.seq(_digits(1, 9), longer)]
    if last is not None:
        options.append(_of_one_length(10 ** (len(str(last)) - 1), last))
    return ex.alt(*options)


def _of_one_length(first: int, last: int) -> Expr:
    """Cut the range into blocks such as 12[3-9][0-9][0-9], each as large as it can be."""
    options = []
    while first <= last:
        free = 0
        while first and not first % (size := 10 ** (free + 1)) and first + size <= last + 1:
            free += 1
        start = str(first // 10**free)
        count = min(10 - int(start[-1]), (last + 1 - first) // 10**free)
        varying = _digits(int(start[-1]), int(start[-1]) + count - 1)
        options.append(ex.seq(ex.literal(start[:-1]), varying, ex.repeat(_DIGIT, free, free)))
        first += count * 10**free
    return ex.alt(*options)


def _by_last_digits(step: Fraction) -> Expr | None:
    """Multiples without a sign, if their last digits tell them, as for 5, 200, 0.01 or 0.25."""
    whole, fraction = _split(step)
    if step == Fraction(1, 10 ** len(fraction)):
        digits = ex.seq(_POINT, ex.repeat(_DIGIT, 0, len(fraction)), _ZEROS)
        return ex.seq(_ANY_DIGITS, ex.optional(digits))
    if step.numerator == 1 and step.denominator <= _MAX_LISTED:
        fractions = [_split(n * step)[1] for n in range(step.denominator)]
        digits = ex.seq(_POINT, ex.alt(*map(ex.literal, fractions)), _ZEROS)
        return ex.seq(_ANY_DIGITS, ex.optional(digits))
    for length in range(1, 0 if fraction else len(str(whole)) + 3):
        if not 10**length % whole and 10**length // whole <= _MAX_LISTED:
            ends = [str(each) for each in range(0, 10**length, whole)]
            long = ex.seq(_ANY_DIGITS, ex.alt(*(ex.literal(each.zfill(length)) for each in ends)))
            return ex.seq(ex.alt(long, *map(ex.literal, ends)), _NO_FRACTION)
    return None


def _multiples_among(texts: Expr, step: Fraction) -> Expr | None:
    """Rules that read a number a character at a time, and keep its remainder. None if too many.

    The texts have no exponent, and only zeros beyond the step's last place.
    """
    places = len(_split(step)[1])
    divisor, automata = int(step * 10**places), Automata()
    # A state is what may follow, the remainder in units of the last place, and the places read.
    start: tuple[Expr, int, int | None] = texts, 0, None
    rules, unfinished = {start: ex.link("multiple")}, [start]
    while unfinished:
        check_time()
        state = rest, remainder, read = unfinished.pop()
        options = [ex.EMPTY] if rest.is_nullable and not remainder else []
        for members, after in automata.moves(rest):
            for char in (c for c in "-.0123456789" if members & characters.of(c)):
                if not char.isdigit():
                    to = after, remainder, 0 if char == "." else None
                elif read is None:
                    to = after, (remainder * 10 + int(char) * 10**places) % divisor, None
                else:
                    now = min(read + 1, places)
                    to = after, (remainder + int(char) * 10 ** (places - now)) % divisor, now
                if to not in rules:
                    if len(rules) == _MAX_STATES:
                        return None
                    rules[to] = ex.link("multiple")
                    unfinished.append(to)
                options.append(ex.seq(ex.lexeme(ex.literal(char)), rules[to]))
        rules[state].body = ex.alt(*options)
    return rules[start]
