"""Refuses the parts of a Lark grammar that llguidance would accept and then ignore."""

import json
import re

from .schemas import prepare_schema

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_ITEM = re.compile(
    rf"""(?P<schema>%json\s*(?=\{{)) | \b(?P<option>temperature)\s*=
    | {_STRING} | (?://|\#).* | /(?:[^/\\]|\\.)+/""",  # the last three are only skipped
    re.VERBOSE,
)


def prepare_lark(text: str) -> str:
    """The grammar as llguidance should get it, with `prepare_schema` applied to each `%json`."""
    parts: list[str] = []
    copied = position = 0
    while match := _ITEM.search(text, position):
        position = match.end()
        if match["option"]:
            raise ValueError("a rule's temperature would be ignored; give it to the call instead")
        if match["schema"]:
            schema, end = json.JSONDecoder().raw_decode(text, position)
            parts += text[copied:position], json.dumps(prepare_schema(schema))
            copied = position = end
    return "".join(parts) + text[copied:]
