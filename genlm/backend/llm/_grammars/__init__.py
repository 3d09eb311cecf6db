"""Grammars, which llguidance matches: checking them, and following a text through one."""
