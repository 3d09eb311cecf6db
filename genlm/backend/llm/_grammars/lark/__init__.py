"""Grammars in the syntax of Python's lark, with what llguidance adds to it."""

from .meaning import parse_lark

__all__ = ["parse_lark"]
