"""Follows one text through a grammar, token by token."""

import copy

import llguidance

JSON_SOURCE = b'{"grammars": [{"json_schema": '  # how the source of `Grammar.json` starts
NO_TOKEN_FITS = "NoExtensionBias"  # llguidance reports a dead end as an error that starts so

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_SPENT = "lexer error", "parser error"
_MAX_MESSAGE = 600


class MatcherError(Exception):
    """llguidance has given up. The cause may be a limit that other texts have used up."""


def tidy(error: str) -> str:
    """One of llguidance's errors, cut to a size for people. It may quote a whole grammar."""
    error = error.replace("<non-verbose/>", "").strip()
    half = _MAX_MESSAGE // 2
    return error if len(error) <= _MAX_MESSAGE else f"{error[:half]} ... {error[-half:]}"


class Compilation:
    """What the copies of one matcher share: a lexer, which grows with use and has one lock."""

    is_broken = False  # a limit was reached, which may have left the lexer unusable
    debt = 0.0  # how slow it has been of late, in seconds; the engine keeps this


class Matcher:
    """A position in a grammar. One thread at a time may use it. Methods may raise `MatcherError`.

    Where the grammar leaves no choice of text, llguidance allows only the tokenizer's own tokens
    for that text. Such a run is found once, at its start, and `forced` then gives it out. So what
    is allowed depends on the tokens so far alone, and not on where calls began and ended.
    """

    def __init__(self, index: llguidance.LLTokenizer, source: bytes) -> None:
        self.compilation = Compilation()
        self.length = 0  # how many tokens it has taken
        self._inner = llguidance.LLMatcher(index, source.decode(), log_level=0, limits=_LIMITS)
        self._run: list[int] = []  # the forced tokens that are left, last first
        self._check()
        self._find_run()

    @property
    def forced(self) -> int | None:
        """The next token, if it is part of a forced text."""
        return self._run[-1] if self._run else None

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._inner.is_accepting()

    @property
    def must_end(self) -> bool:
        return self._inner.is_stopped()

    def copy(self) -> "Matcher":
        duplicate = copy.copy(self)
        duplicate._inner, duplicate._run = self._inner.deep_copy(), self._run.copy()
        return duplicate

    def take(self, token: int) -> bool:
        """Advance by a token. Forced text may come in any tokens.

        Returns False if the grammar rejects it, and the matcher is then of no more use.
        """
        if not self._inner.try_consume_tokens([token]):
            self._check()
            self._inner.consume_token(token)  # only this tells if the cause is a spent limit
            if self._inner.get_error().startswith(_SPENT):
                self._check()
            return False
        self._check()
        self.length += 1
        if not (self._run and self._run.pop() == token and self._run):
            self._find_run()
        return True

    def mask(self) -> bytes:
        """The tokens that may come next, as bits, if none is `forced`. Releases the GIL.

        At a dead end there are none, and the matcher is of no more use.
        """
        mask = self._inner.compute_bitmask()
        if self._inner.get_error().startswith(NO_TOKEN_FITS):
            return bytes(len(mask))
        self._check()
        return mask

    def _find_run(self) -> None:
        self._run = [] if self.must_end else self._inner.compute_ff_tokens()[::-1]
        self._check()

    def _check(self) -> None:
        if self._inner.is_error():
            self.compilation.is_broken = True
            raise MatcherError(tidy(self._inner.get_error()))
