"""Grammars, which llguidance matches: checking them, and following a text through one.

A grammar is parsed into `expressions`, cut into lexemes (`lexing`), written as Lark (`writing`) and
compiled in a child process (`trial`). If it names tokens, the last three are repeated for each
model. The engine follows each text with a `Matcher`, and the caller then gives the `verdict`.
"""
