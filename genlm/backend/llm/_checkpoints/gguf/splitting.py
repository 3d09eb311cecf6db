"""How llama.cpp cuts text into words before merging, for each value of `tokenizer.ggml.pre`.

A file has only that name. Where llama.cpp approximates a model's own rule, as for capitals outside
ASCII, these follow llama.cpp. The tests compare each with it.
"""

from typing import NamedTuple


class Splitting(NamedTuple):
    """A kind of pre-tokenizer."""

    patterns: tuple[str, ...]  # each cuts the words of the one before, at both ends of its matches
    whole_words: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # if the file does not say
    byte_level: bool = True  # or else spelled as SentencePiece spells


_ENDING = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_MARKED_WORD = _LEAD + r"[\p{L}\p{M}]+"
_NOT_SMALL, _NOT_CAPITAL = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_CASED_WORD = f"{_LEAD}{_NOT_SMALL}*{_NOT_CAPITAL}+|{_LEAD}{_NOT_SMALL}+{_NOT_CAPITAL}*"
_DIGIT, _THREE_DIGITS, _NUMBER = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_THOUSANDS = r"(?=(?:\p{N}{3})*(?!\p{N}))"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SIGNS_NEWLINES, _SIGNS_SLASHES = _SIGNS + r"[\r\n]*", _SIGNS + r"[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+"
_SYMBOLS_NEWLINES = _SYMBOLS + r"[\r\n]*"
_SPACES = r"\s+(?!\S)|\s+"
_LINES = r"[^\n]+|\n+"
_CHINESE_JAPANESE = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_HAN = r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\x{20000}-\x{2a6df}\x{2a700}-\x{2ebef}"
_HAN += r"\x{2f800}-\x{2fa1f}"


def _any_of(*patterns: str) -> str:
    """The first of these that matches, or else white space."""
    return "|".join((*patterns, r"\s*[\r\n]+", _SPACES))


def _with_ending(word: str) -> str:
    return f"(?:{word})(?:{_ENDING})?"


_GPT2 = rf"'(?:[stmd]|[rv]e|ll)| ?\p{{L}}+| ?{_NUMBER}|{_SIGNS}|{_SPACES}"
_LLAMA3 = _any_of(_ENDING, _WORD, _THREE_DIGITS, _SIGNS_NEWLINES)
_QWEN2 = _any_of(_ENDING, _WORD, _DIGIT, _SIGNS_NEWLINES)
_GPT4O = _any_of(_with_ending(_CASED_WORD), _THREE_DIGITS, _SIGNS_SLASHES)
_DEEPSEEK_WORD = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
_DEEPSEEK3 = _any_of(_DEEPSEEK_WORD, _SYMBOLS_NEWLINES)
_DEEPSEEK_SCRIPTS = r"[\u0800-\u9fa5\uac00-\ud7ff&&\S]+"
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68"
    r"\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
_BLOOM = r" ?[^\s()|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c]+"
_AFMOE_SCRIPTS = (
    r"[\u0e40-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u2f00-\u2fdf\u3040-\u30ff\u3400-\u4dbf"
    r"\u4e00-\ufaff\uff65-\uff9f]+"
)
_AFTER_THOUSANDS = rf"(?<={_DIGIT}){_THOUSANDS}"
_YOUTU_SCRIPTS = (
    r"[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c"
    rf"\u3001-\u303f\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_CHINESE_JAPANESE}"
)
_JAIS_SPACES = "|".join(rf"\s{{{1 << power}}}(?!\S)" for power in range(9, -1, -1)) + r"|\s"

_BY_NAMES = {
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, _NUMBER, "[0-9]{3}")),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling": Splitting(
        (_GPT2,)
    ),
    "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2": Splitting(
        (_DIGIT, _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": Splitting(
        (_LLAMA3,), whole_words=True, adds_bos=True
    ),
    "glm4 glm5": Splitting((_LLAMA3,), whole_words=True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_LLAMA3,)),
    "minicpm5": Splitting((_THREE_DIGITS, _LLAMA3), whole_words=True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open grok-2 kormo megrez domyn-edge": Splitting(
        (_QWEN2,)
    ),
    "bailingmoe bailingmoe2 f2llmv2": Splitting((_QWEN2,)),
    "laguna": Splitting((_LINES, _QWEN2)),
    "qwen35": Splitting(
        (_any_of(_ENDING, _MARKED_WORD, _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    "seed-coder": Splitting((_any_of(_ENDING, _WORD, _DIGIT, _SIGNS),)),
    "ufakzeka": Splitting((_any_of(_WORD, _DIGIT, _SIGNS_NEWLINES),)),
    "k2-horizon": Splitting(
        (_any_of(_ENDING, _LEAD + r"[\p{L}\p{M}\u200c\u200d]+", _THREE_DIGITS, _SIGNS_NEWLINES),)
    ),
    "exaone-moe": Splitting(
        (_any_of(_ENDING, _LEAD + r"\p{L}(?:\p{M}| ?\p{L})*", _DIGIT, _SIGNS + r"[\r\n/]?"),)
    ),
    "tekken pixtral": Splitting(
        (_any_of(_CASED_WORD, _DIGIT, _SIGNS_SLASHES),), whole_words=True, adds_bos=True
    ),
    "tekken-num3": Splitting(
        (_any_of(_CASED_WORD, _THREE_DIGITS + _THOUSANDS, _SIGNS_SLASHES),),
        whole_words=True,
        adds_bos=True,
    ),
    "gpt-4o llama4 minimax-m2 kanana2 talkie": Splitting((_GPT4O,)),
    "inkling2": Splitting((_GPT4O,), whole_words=True),
    "tiny_aya cohere2moe": Splitting(
        (_AFTER_THOUSANDS, _any_of(_with_ending(_MARKED_WORD), _THREE_DIGITS, _SIGNS_SLASHES))
    ),
    "kimi-k2": Splitting(
        (
            _any_of(
                f"[{_HAN}]+",
                _with_ending(rf"{_LEAD}[\p{{L}}&&[^{_HAN}]]+"),
                _THREE_DIGITS,
                _SIGNS_NEWLINES,
            ),
        )
    ),
    "deepseek-llm": Splitting(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+\z", _DEEPSEEK_SCRIPTS, _NUMBER)
    ),
    "deepseek-coder": Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3 hunyuan-dense hy_v4 joyai-llm": Splitting(
        (_THREE_DIGITS, _CHINESE_JAPANESE, _DEEPSEEK3)
    ),
    "spark2_5": Splitting(
        (_THREE_DIGITS, _CHINESE_JAPANESE, rf"{_DEEPSEEK_WORD}|{_SYMBOLS}|[\r\n]|{_SPACES}", _DIGIT)
    ),
    "afmoe": Splitting((_AFTER_THOUSANDS, _AFMOE_SCRIPTS, _DEEPSEEK3)),
    "flint": Splitting(
        (_THREE_DIGITS, _CHINESE_JAPANESE, _any_of(_with_ending(_MARKED_WORD), _SYMBOLS_NEWLINES))
    ),
    "youtu": Splitting(
        (_YOUTU_SCRIPTS, _any_of(_with_ending(_MARKED_WORD), _DIGIT, _SIGNS_SLASHES)),
        whole_words=True,
    ),
    "jais-2": Splitting(
        ("|".join((_ENDING, _WORD, _THREE_DIGITS, _SIGNS_NEWLINES, r"\s*[\r\n]+", _JAIS_SPACES)),)
    ),
    "chameleon": Splitting(
        (
            *("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT),
            *(r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        ),
        adds_bos=True,
    ),
    "bloom poro-chat gpt3-finnish": Splitting((_BLOOM,)),
    "viking": Splitting((_BLOOM, _DIGIT)),
    "superbpe": Splitting((_NUMBER, r"(?=(?:[0-9]{3})+(?![0-9]))")),
    "gemma4": Splitting((_LINES,), adds_bos=True, byte_level=False),
    "sarvam-moe domyn-small": Splitting((_LINES,), byte_level=False),
}
SPLITTINGS = {name: kind for names, kind in _BY_NAMES.items() for name in names.split()}
