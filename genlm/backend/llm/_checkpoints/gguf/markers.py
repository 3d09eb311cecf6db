"""The special tokens that llama.cpp knows by their text, since many files do not mark them."""

from .vocabulary import TokenKind, Vocabulary

_BAR, _SPACE = "\uff5c", "\u2581"
_ENDS = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> "
    "<|endoftext|> </s> <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> "
    f"<eos> <turn|> <|tool_response> <{_BAR}end{_SPACE}of{_SPACE}sentence{_BAR}> "
    "[e~[ <|ifm|im_end|>"
)
_FILL_IN = {
    f"fim_{part[:3]}": (
        f"<|fim_{part}|> <fim-{part}> <fim_{part}> <{_BAR}fim{_SPACE}{place}{_BAR}> <{short}> "
        f"{_SPACE}<{short}> <|code_{part}|> <|{part}|> <|plamo:fim_{part}|>"
    )
    for part, place, short in (
        ("prefix", "begin", "PRE"),
        ("suffix", "hole", "SUF"),
        ("middle", "end", "MID"),
    )
} | {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def apply_markers(vocabulary: Vocabulary) -> set[int]:
    """Give those tokens the kinds and roles that llama.cpp would, and return the end tokens."""
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    kinds, roles = vocabulary.kinds, vocabulary.roles

    def find(texts: str) -> set[int]:
        return {ids[text] for text in texts.encode().split() if text in ids}

    def mark(texts: str, kind: TokenKind) -> set[int]:
        for token in (found := find(texts)):
            kinds[token] = kind
        return found

    for role, texts in _FILL_IN.items():
        if role not in roles and (found := find(texts)):
            roles[role] = min(found)
            kinds[min(found)] = TokenKind.CONTROL
    own = " <|user|> <|observation|>" if vocabulary.pre == "flint" else ""
    ends = mark(_ENDS + own, TokenKind.CONTROL)
    ends |= {roles[role] for role in _ENDING_ROLES if role in roles}
    mark("<|channel|> <|message|> <|start|> <|constrain|>", TokenKind.USER_DEFINED)
    if find("<|call|> <|calls|>") and find("<|return|> <|flush|>"):
        ends -= mark("<|end|>", TokenKind.USER_DEFINED)  # it ends only one message of a turn
    if find("<|tool_response> <|plamo:eos|>") & ends:
        ends -= mark("</s>", TokenKind.NORMAL)
    return vocabulary.without_guessed_end(ends)
