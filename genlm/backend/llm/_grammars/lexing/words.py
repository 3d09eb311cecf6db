"""Clashes in a long list of texts, such as a `choice`, found and cut without its automaton."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from .. import characters
from .. import expressions as ex
from ..automata import Automata
from ..characters import CharSet
from ..expressions import Expr, Lexeme
from ..time_limit import check_time

_MANY = 100


def words_of(item: Expr) -> set[str]:
    """The texts of a choice among many literals, or none if it is anything else."""
    if not isinstance(item, ex.Alt) or len(item.parts) < _MANY:
        return set()
    words = {part.text for part in item.parts if isinstance(part, ex.Literal)}
    return words if len(words) == len(item.parts) else set()


def continuations(words: set[str]) -> CharSet:
    """The characters with which a word goes on from a shorter one."""
    found, shorter = set[str](), list[str]()
    for word in sorted(words):
        while shorter and not word.startswith(shorter[-1]):
            shorter.pop()
        if shorter:
            found.add(word[len(shorter[-1])])
        shorter.append(word)
    return characters.of(found)


def cut_words(words: set[str], rivals: Mapping[Lexeme, CharSet], automata: Automata) -> Expr:
    """Cut each word at the first place where it would overrun a rival."""
    cuts = {word: len(word) for word in words}
    for rival, after in rivals.items():
        (item,) = rival.parts
        listed = words_of(item)
        lengths = {len(each) for each in listed}
        for word in words:
            check_time()
            ends: Iterable[int] = (end for end in lengths if word[:end] in listed)
            for end in ends if listed else automata.ends(item, word):
                if 0 < end < cuts[word] and after >> ord(word[end]) & 1:
                    cuts[word] = end
    rests: defaultdict[str, list[Expr]] = defaultdict(list)
    for word, end in cuts.items():
        start = word[:end] if end < len(word) else ""
        rests[start].append(ex.literal(word[len(start) :]))
    return ex.alt(
        *(
            ex.seq(ex.lexeme(ex.literal(start)), ex.lexeme(ex.alt(*each)))
            for start, each in rests.items()
        )
    )
