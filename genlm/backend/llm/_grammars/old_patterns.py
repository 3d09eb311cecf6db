"""Prepares regular expressions for llguidance, which reads them as Rust's `regex` crate does."""

import re
import unicodedata
from collections.abc import Iterable

_AGE = rf"\p{{Age={unicodedata.unidata_version.rpartition('.')[0]}}}"
# What these classes hold in Python. Rust has another version of Unicode, and other members.
_CLASSES = {"d": rf"\p{{Nd}}&&{_AGE}", "w": rf"[\p{{L}}\p{{N}}_]&&{_AGE}", "s": r"\s\x1c-\x1f"}
# An escape, or the start or end of a class.
_ITEM = re.compile(r"\\[pP](?:\{[^}]*\}|\w)|\\.?|\[\^?\]?|\]", re.DOTALL)


def with_python_classes(pattern: str, only_excluding: bool = False) -> str:
    r"""Give `\d`, `\w`, `\s` and their opposites the meaning that they have in Python's `re`.

    With `only_excluding`, change only those that exclude characters, as in `\W` or `[^\w]`.
    """
    negated: list[bool] = []  # for each class that is open

    def rewrite(match: re.Match[str]) -> str:
        item = match[0]
        if item == "\\":
            raise ValueError("the pattern ends in a backslash that escapes nothing")
        if item[0] == "[":
            negated.append("^" in item)
        elif item == "]":
            del negated[-1:]
        elif members := _CLASSES.get(item[1].lower()):
            is_opposite = item[1].isupper()
            if not only_excluding or (is_opposite + sum(negated)) % 2:
                return f"[^{members}]" if is_opposite else f"[{members}]"
        return item

    return _ITEM.sub(rewrite, pattern)


def without_nul(pattern: str) -> str:
    r"""Take U+0000 out of each class, for a pattern in a JSON schema.

    To a class that has all control characters, llguidance adds every JSON escape. So `[^"]` would
    allow `\"`.
    """
    depth = 0

    def rewrite(match: re.Match[str]) -> str:
        nonlocal depth
        item, before = match[0], depth
        depth = max(depth + (item[0] == "[") - (item == "]"), 0)
        is_named = not depth and item[:2] in (r"\p", r"\P")
        opens, closes = is_named or depth > before == 0, is_named or before > depth == 0
        return "[" * opens + item + r"&&[^\x00]]" * closes

    return _ITEM.sub(rewrite, pattern)


def one_of(strings: Iterable[str]) -> str:
    """A pattern that matches just these strings."""
    return "|".join(map(re.escape, strings))
