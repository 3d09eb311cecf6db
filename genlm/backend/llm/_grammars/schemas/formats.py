"""The values of `format` that are enforced. One pattern serves for mask and verdict."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ..expressions import Expr
from ..patterns import Pattern

# As in Python's `datetime`, there is no year 0 and no leap second.
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_MONTH = "(?:0[1-9]|1[0-2])"
_DAY = f"(?:{_MONTH}-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
SECOND = r":[0-5][0-9](?:\.[0-9]+)?"
ZONE = f"(?:[zZ]|[+-]{MINUTE})"
_HOURS = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DURATION = f"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_HOURS})?|{_HOURS}|#W)".replace(
    "#", "[0-9]+"
)

HEX = "[0-9a-fA-F]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_WIDE = r"\xa0-\U0010ffff"  # what the international formats add


def _ipv6() -> str:
    group = f"{HEX}{{1,4}}"
    last_two = f"(?:{group}:{group}|{IPV4})"
    ends = [f"(?:{group}:){{{count}}}{last_two}" for count in range(6, -1, -1)] + [group, ""]
    starts = ["", "::"] + [f"(?:{group}(?::{group}){{0,{most}}})?::" for most in range(7)]
    return f"(?:{'|'.join(start + end for start, end in zip(starts, ends, strict=True))})"


IPV6 = _ipv6()


def _host(wide: str, inner: str = "{0,61}") -> str:
    label = f"[a-zA-Z0-9{wide}](?:[a-zA-Z0-9{wide}-]{inner}[a-zA-Z0-9{wide}])?"
    return rf"{label}(?:\.{label})*"


def _email(wide: str) -> str:
    word = f"[a-zA-Z0-9!#$%&'*+/=?^_`{{|}}~{wide}-]+"
    quoted = rf'"(?:[ !#-\[\]-~{wide}]|\\[ -~])*"'
    return rf"(?:{word}(?:\.{word})*|{quoted})@(?:{_host(wide, '*')}|\[(?:{IPV4}|IPv6:{IPV6})\])"


def _uri(wide: str, may_be_relative: bool) -> str:
    def one(others: str) -> str:
        return f"(?:[a-zA-Z0-9._~!$&'()*+,;={others}{wide}-]|%{HEX}{{2}})"

    address = rf"\[(?:{IPV6}|[vV]{HEX}+\.[a-zA-Z0-9._~!$&'()*+,;=:-]+)\]"
    path = f"(?:/{one(':@/')}*)?"
    rooted = (
        f"//(?:{one(':')}*@)?(?:{address}|{one('')}*)(?::[0-9]*)?{path}|/(?:{one(':@')}+{path})?"
    )
    scheme = "[a-zA-Z][a-zA-Z0-9+.-]*:"
    start = f"{scheme}(?:{rooted}|{one(':@')}+{path})?"
    if may_be_relative:
        start = f"(?:{start}|{rooted}|{one('@')}+{path})?"
    return rf"{start}(?:\?{one(':@/?')}*)?(?:#{one(':@/?')}*)?"


_POINTER = "(?:/(?:[^~]|~[01])*)?"
_LETTER = f"(?:[a-zA-Z0-9_]|%{HEX}{{2}})"
_VARIABLE = rf"{_LETTER}(?:\.?{_LETTER})*(?::[1-9][0-9]{{0,3}}|\*)?"
_EXPANSION = rf"\{{[+#./;?&=,!@|]?{_VARIABLE}(?:,{_VARIABLE})*\}}"
_TEMPLATE = rf"(?:[!#$&-;=?-\[\]_a-z~{_WIDE}]|%{HEX}{{2}}|{_EXPANSION})*"


@dataclass(frozen=True)
class Format:
    """The strings that a pattern matches as a whole, and that pass any further test."""

    source: str
    also: Callable[[str], bool] | None = None

    @functools.cached_property
    def texts(self) -> Expr:
        return self._pattern.whole_texts()[0]

    @functools.cached_property
    def _pattern(self) -> Pattern:
        return Pattern(self.source, is_in_schema=True)

    def holds(self, text: str) -> bool:
        return self._pattern.fullmatch(text) and (self.also is None or self.also(text))


def _is_regex(text: str) -> bool:
    try:
        Pattern(text, is_in_schema=True)
    except ValueError:
        return False
    return True


def _is_international_host(text: str) -> bool:
    import idna

    try:
        idna.encode(text.lower())
    except UnicodeError:
        return False
    return True


FORMATS = {
    "date": Format(DATE),
    "time": Format(MINUTE + SECOND + ZONE),
    "date-time": Format(f"{DATE}[tT]{MINUTE}{SECOND}{ZONE}"),
    "duration": Format(_DURATION),
    "email": Format(_email("")),
    "idn-email": Format(_email(_WIDE)),
    "hostname": Format(_host(""), lambda text: len(text) <= 253),
    "idn-hostname": Format(_host(_WIDE), _is_international_host),
    "ipv4": Format(IPV4),
    "ipv6": Format(IPV6),
    "uuid": Format(f"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
    "uri": Format(_uri("", may_be_relative=False)),
    "uri-reference": Format(_uri("", may_be_relative=True)),
    "iri": Format(_uri(_WIDE, may_be_relative=False)),
    "iri-reference": Format(_uri(_WIDE, may_be_relative=True)),
    "uri-template": Format(_TEMPLATE),
    "json-pointer": Format(_POINTER),
    "relative-json-pointer": Format(f"(?:0|[1-9][0-9]*)(?:#|{_POINTER})"),
    "regex": Format("(?s:.*)", _is_regex),
}
_IN_DRAFT_3 = FORMATS | {
    "time": Format(f"{MINUTE}:[0-5][0-9]"),
    "ip-address": FORMATS["ipv4"],
    "host-name": FORMATS["hostname"],
}


def format_named(name: str, draft: int) -> Format | None:
    return (_IN_DRAFT_3 if draft <= 3 else FORMATS).get(name)
