"""Refuses the parts of a Lark grammar that llguidance would accept and then not follow."""

import json
import re

from .old_schemas import prepare_schema

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_ITEM = re.compile(
    rf"""(?P<schema>%json\s*(?=\{{)) | \b(?P<option>temperature|stop)\s*=
    | {_STRING} | (?://|\#).* | /(?:[^/\\]|\\.)+/""",  # the last three are only skipped
    re.VERBOSE,
)
_REFUSALS = {
    "temperature": "a rule's temperature would be ignored; give it to the call instead",
    "stop": "a rule's stop would have to take tokens back; use suffix or lazy instead",
}


def prepare_lark(text: str) -> str:
    """The grammar as llguidance should get it, with `prepare_schema` applied to each `%json`."""
    parts: list[str] = []
    copied = position = 0
    while match := _ITEM.search(text, position):
        position = match.end()
        if match["option"]:
            raise ValueError(_REFUSALS[match["option"]])
        if match["schema"]:
            schema, end = json.JSONDecoder().raw_decode(text, position)
            parts += text[copied:position], json.dumps(prepare_schema(schema))
            copied = position = end
    return "".join(parts) + text[copied:]
