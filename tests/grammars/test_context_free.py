"""Lark and GBNF grammars hold the texts that Python's lark parses, whatever the lexer would do."""

import itertools
import json
import random
import re

import lark
import pytest

from genlm.backend import Grammar
from genlm.backend.llm._grammars import lexing
from genlm.backend.llm._grammars.automata import Automata
from genlm.backend.llm._grammars.expressions import Lexeme, walk
from genlm.backend.llm._grammars.lark.terminals import COMMON

# Each terminal in Lark and in GBNF. Python's `re` gives the longest match of each.
TERMINALS = [(f'"{text}"',) * 2 for text in ["a", "b", "ab", "ba", "aab", ".", "a.", ".b"]]
TERMINALS += [
    ("/a+/", '"a"+'),
    ("/[ab]+/", "[ab]+"),
    ("/(ab)+/", '("ab")+'),
    ("/a{1,2}/", '"a"{1,2}'),
    (r"/a+(\.b+)?/", '("a"+ ("." "b"+)?)'),
    (r"/\.[^.]*\./", '("." [^.]* ".")'),
    ("/[a-z]+/", "[a-z]+"),
    ("/b[a-z]*/", '("b" [a-z]*)'),
]
WIDE = "/[a-z]+/", "/b[a-z]*/"


def random_grammar(rng):
    """The same grammar in Lark and in GBNF."""

    def item():
        pair = rng.choice(TERMINALS) if rng.random() < 0.7 else [rng.choice(["x", "y"])] * 2
        count = rng.choice(["", "", "", "", "?", "+"])
        return [f"({each}){count}" for each in pair]

    def body(count):
        options = [[item() for _ in range(rng.randint(1, 3))] for _ in range(count)]
        return [" | ".join(" ".join(p[i] for p in each) for each in options) for i in (0, 1)]

    start, x, y = body(1), body(2), body(3)
    return (
        f"start: {start[0]}\nx: {x[0]}\ny: {y[0]}",
        f"root ::= {start[1]}\nx ::= {x[1]}\ny ::= {y[1]}",
    )


def texts(alphabet, longest):
    return ["".join(t) for n in range(longest + 1) for t in itertools.product(alphabet, repeat=n)]


def parsed(source, lexer, candidates):
    parser = lark.Lark(source, lexer=lexer, ambiguity="forest")

    def parses(text):
        try:
            parser.parse(text)
        except lark.UnexpectedInput:
            return False
        return True

    return set(filter(parses, candidates))


def accepted(make, source, candidates):
    try:
        grammar = make(source)
    except ValueError as error:
        assert "no text matches" in str(error)
        return set()
    return set(filter(grammar.accepts, candidates))


@pytest.mark.parametrize("careful_rounds", [lexing._CAREFUL_ROUNDS, 0])
@pytest.mark.slow
def test_random_grammars(careful_rounds, monkeypatch, seeds=range(15)):
    monkeypatch.setattr(lexing, "_CAREFUL_ROUNDS", careful_rounds)
    candidates, total = texts("ab.", 4) + random.Random(0).sample(texts("ab.", 7), 60), 0
    for seed in seeds:
        source, gbnf = random_grammar(random.Random(f"{seed} {careful_rounds}"))
        every = parsed(source, "dynamic_complete", candidates)
        assert accepted(Grammar.gbnf, gbnf, candidates) == every, gbnf
        has_wide = any(each in source for each in WIDE)
        least = parsed(source, "dynamic", every) if has_wide else every
        assert least <= accepted(Grammar.lark, source, candidates) <= every, source
        total += len(every)
    assert total > 3 * len(seeds)


def test_random_grammars_that_ignore_spaces(seeds=range(12)):
    candidates, total = texts("ab. ", 4), 0
    for seed in seeds:
        rng = random.Random(seed)
        source = random_grammar(rng)[0].replace('"ba"', '" a"').replace('"aab"', '"a b"')
        every = parsed(source + '\n%ignore " "', "dynamic_complete", candidates)
        source += rng.choice(['\n%ignore " "', "\n%ignore / +/"])
        least = parsed(source, "dynamic", every)
        assert least <= accepted(Grammar.lark, source, candidates) <= every, source
        total += len(least)
    assert total > 3 * len(seeds)


SQL = r"""
start: "SELECT"i "DISTINCT"i? column ("," column)* "FROM"i NAME NAME? ("WHERE"i test)?
column: sum ("AS"i? NAME)?
test: "NOT"i? sum ("=" | "<" | "<=" | "IN"i) sum (("AND"i | "OR"i) test)?
?sum: atom | sum ("+" | "-" | "/") atom -> add
atom: NUMBER | NAME | TEXT | "COUNT"i "(" "*" ")" | "(" (sum | start) ")" | "-" atom
TEXT: /'.*?'/
%import common.CNAME -> NAME
%import common (NUMBER, WS, SQL_COMMENT, C_COMMENT)
%ignore WS
%ignore SQL_COMMENT
%ignore C_COMMENT
"""
LISTS = r"""
// Python's lark takes all of this.
start: "[" _separated{item, ","} "]" start?

    // an option may start a line
    | "a".."c" ~ 2..3
_separated{x, comma}: x (comma x)*
!item.2: STRING | "\x41\u00e9\d" | NUMBER "."
STRING.-1: /".*?"/s "i"?
%import common.NUMBER
%extend item: "<" "!" \
    "-"
%ignore /\s*<!--[^>]*>/
"""


@pytest.mark.parametrize(
    ("source", "candidates"),
    [
        (
            SQL,
            [
                " select a, 1e, 1e5 as b /* c */ FROM t -- d",
                "SELECTDISTINCTCOUNT(*)FROM t WHERENOTa=1ORb IN(SELECT'x'FROM u)",
                "SELECT distinctly, order_id FROM fromage WHERE1<=2/3",
                "SELECT aFROM t",
                "SELECT 'a'b' FROM t",
                "SELECT a -- FROM t",
                "SELECT a /* b */ c */ FROM t",
            ],
        ),
        (
            'start: (IF NAME | NAME "!" | Q)+\nIF: /if\\b/\nNAME: /(?!if\\b)[a-z]+/\n'
            'Q: "<" /.*?(?<!-)/ ">"\n%ignore " "',
            ["if a", "ifa", "ifa!", "if if", "if!", "<a->b>", "<a->", "<a>b>"],
        ),
        (LISTS, ['["a\n"i,Aé\\d,4.2.]ab', '["a"b"]', "abca", "[<!- <!-- a >]", "[4]"]),
        (
            'start: "(" start ")" | "It is " N "."\nN: /[0-9]+(\\.[0-9]+)?/',
            ["(It is 4.)", "It is ."],
        ),
        ('start: "in " ("York" | "York Town") " today" start?', ["in York today", "in York"]),
        (
            'start: (H | T | "\\n")+\nH: /^#+/m\nT: /a$/m | "b"\n%ignore /;.*$/m',
            ["#b\n#;#", "b#", "a\nb", "ab"],
        ),
        (
            'start: ("a" | "/")+\n%ignore /\\/\\*((?!\\*\\/).)*\\*\\//s\n%ignore /#(?!b)./',
            ["/* * */a//**/", "a/* */ */", "#aa", "a#b"],
        ),
    ],
)
def test_grammars_as_people_write_them(source, candidates):
    due = parsed(source, "dynamic", candidates)
    assert accepted(Grammar.lark, source, candidates) == due and 0 < len(due) < len(candidates)


def test_a_clash_leaves_names_in_long_lexemes():
    """A name that is read a character at a time makes a mask ten times as slow."""
    whole = lexing.in_lexemes(Grammar.lark(SQL)._language.root)
    lexemes = [each.parts[0] for each in walk(whole) if isinstance(each, Lexeme)]
    name = "customer_name"
    assert any(len(name) in Automata().ends(each, name) for each in lexemes)


def test_keywords_in_any_case_do_not_clash_with_a_name_by_their_look_alikes():
    source = 'start: (NAME | "assist"i "!" | "sit"i "?") start?\nNAME: /[a-zA-Z]+/\n%ignore " "'
    grammar = Grammar.lark(source)
    assert not any(
        getattr(e, "name", "") == "cut" for e in walk(lexing.in_lexemes(grammar._language.root))
    )
    assert grammar.accepts("a\u017fsist! \u017fit?")
    turkish = Grammar.lark('start: ("kap" "\u0131m" | "kap\u0131lar") start?')
    assert turkish.accepts("kap\u0131m")


def test_keywords_in_one_place_are_one_lexeme():
    names = [f"F{a}{b}X" for a in "ABCDEFGH" for b in "ABCDEFGH"]
    options = " | ".join(f'WS? "{name}"i WS?' for name in names)
    grammar = Grammar.lark(f'start: ({options}) "(" start? ")"\nWS: /[ \\n]+/')
    whole = lexing.in_lexemes(grammar._language.root)
    assert sum(isinstance(each, Lexeme) for each in walk(whole)) == 4
    assert grammar.accepts(" fahx (FHAX\n())") and not grammar.accepts("FAX()")


@pytest.mark.parametrize("rest", ["[a-c]", r"\.", "ba?"])
def test_a_long_list_of_words_that_begin_each_other(rest):
    candidates = texts("abc.", 5)
    words = random.Random(0).sample(texts("abc", 5)[1:], 150)
    listed = " | ".join(f'"{word}"' for word in words)
    grammar = Grammar.lark(f'start: W end\nend: /{rest}/ | "(" end\nW: {listed}')
    pattern = re.compile(f"({'|'.join(words)}){rest}")
    assert set(filter(grammar.accepts, candidates)) == set(filter(pattern.fullmatch, candidates))


def test_a_large_choice_before_json_is_not_read_by_characters():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(3, 12))) for _ in range(2000)]
    grammar = Grammar.choice(words) + Grammar.json({"type": "array"})
    lexemes = [e for e in walk(lexing.in_lexemes(grammar._language.root)) if isinstance(e, Lexeme)]
    assert any(len(each.parts[0].parts) == len(set(words)) for each in lexemes)


@pytest.mark.slow
def test_every_terminal_of_common_holds_what_larks_does():
    candidates = texts("1.e-", 3) + texts('"\\\n', 3) + texts(" \r\n", 2)
    candidates += [
        "1e-5",
        "_a1",
        "aB",
        "F",
        "\t",
        "\f",
        "#a",
        "#\n",
        "//a",
        "--a",
        "/**/",
        "/**/*/",
    ]
    for name in COMMON:
        source = f"start: {name}\n%import common.{name}"
        assert accepted(Grammar.lark, source, candidates) == parsed(source, "dynamic", candidates)


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        ('start: /.*/ "END" start?', "aENDbEND", "aENDb"),
        ('start: "<" /.*?/ ">" start?', "<ab><>", "<a>b>"),
        ("start: /a.+?/", "abb", "a"),
        ('start: t "!"\nt[capture="x", suffix="ab"]: /.*/', "aab!", "abab!"),
        ('start: t "!" # note\nt[lazy]: /a*b+/', "aab!", "abb!"),
        ("start: A{2,} B{,1}\nA: /[ab]/ & ~/b/\nB: ~/.?/", "aabb", "aba"),
        ('start: %regex {"substring_words": "a big dog"} "."', "big dog.", "a dog."),
        ('start: %lark { start: "a" b\nb: "c" } b\nb: "b"', "acb", "abb"),
        ('start: "\\ud83d\\ude42\\/" my-rule\nmy-rule: "x"i', "🙂/X", "🙂X"),
        (
            'start: p::0\np::_ : "" %if is_ones([0:2])\n| "a" p::set_bit(0) %if bit_clear(0)\n'
            '| "b" p::set_bit(1) %if and(bit_clear(1), true)',
            "ba",
            "bb",
        ),
        ('start: "a" | more\nmore: "b" more', "a", "bb"),
    ],
)
def test_what_llguidance_adds_to_lark(source, valid, invalid):
    assert accepted(Grammar.lark, source, [valid, invalid]) == {valid}


GBNF = r"""
# A rule may take several lines.
root   ::= value
value  ::= ("[" ws ( value ("," ws value)* )? "]" |
            a-string | "null" ) ws
a-string ::=
  "\"" ( [^"\\\x00-\x1F] | "\\" ["\\n] )* "\""  # no other escapes
ws ::= | " " | "\n" [ \t]{0,8}
"""


def test_gbnf():
    value = [None, ['é"#', []], "\\\n"]
    valid = {json.dumps(value, ensure_ascii=False, indent=each) for each in (None, 2)}
    assert accepted(Grammar.gbnf, GBNF, [*valid, "[null,]", '"\t"', "null  "]) == valid
    odd = r'root ::= [-a\]-] [\u00e9-\U0001F642]{2} . "\x41\[" [^]{1,}'
    assert accepted(Grammar.gbnf, odd, ["]é日\nA[x", "bé日\nA[x", "-é日\nA["]) == {"]é日\nA[x"}


@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_that_windows_saved(newline):
    assert Grammar.regex("\ufeffa").accepts("a")
    for make, source, text in (Grammar.lark, LISTS, "[<!-]"), (Grammar.gbnf, GBNF, "[\n null]"):
        assert make("\ufeff" + source.replace("\n", newline)).accepts(text)


@pytest.mark.slow
def test_a_long_chain_of_rules():
    links = [f'r{n} ::= "a" r{n + 1} | "b"' for n in range(2000)]
    grammar = Grammar.gbnf("\n".join(["root ::= r0", *links, 'r2000 ::= "c"']))
    assert grammar.accepts("a" * 2000 + "c") and not grammar.accepts("a" * 1999 + "c")
