"""JSON schemas and pydantic models, as a mask and a verdict.

`keywords` reads a schema of any draft into one form. From that, `masks` builds an expression that
holds at least the valid texts, and `verdict` judges a finished text.
"""

import functools
import sys
from typing import Any

from .. import expressions as ex
from ..lengths import without_endless_rules
from ..time_limit import time_limit, untimed
from . import values, verdict
from .keywords import OPTIONS, read_schema
from .layout import Layout
from .masks import Masks
from .references import References

__all__ = ["schema_rule"]


def schema_rule(schema: object, separators: object = None) -> ex.Rule:
    """The rule for a schema's texts. It has no judge if its body holds only valid ones.

    Args:
        schema: A mapping, JSON text, a boolean or a pydantic model class.
        separators: As for `json.dumps`, or None for any whitespace within bounds.
    """
    judges: list[ex.Judge] = []
    pydantic = sys.modules.get("pydantic")
    if isinstance(schema, type) and pydantic and issubclass(schema, pydantic.BaseModel):
        with untimed():
            from . import pydantic_models

        judges.append(functools.partial(pydantic_models.judge, schema))
        schema = pydantic_models.json_schema(schema)
    elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()

    with time_limit():
        document = _document(schema)
        references = References(document)
        root, draft = read_schema(references), references.root.resource.draft
        options = document.get(OPTIONS, {}) if isinstance(document, dict) else {}
        masks = Masks(Layout(options, separators), draft)
        body = masks.build(root)
        if body is ex.NOTHING or masks.dead_ends:
            _refuse_if_empty(body, masks.dead_ends)
    if not masks.is_exact:
        judges.append(verdict.judge_of(root, draft))
    return ex.Rule("#", body, functools.partial(_first_fault, judges) if judges else None)


def _document(schema: object) -> Any:
    if not isinstance(schema, str):
        return values.copied(schema)
    try:
        return values.parse(schema.removeprefix("\ufeff"))
    except ValueError as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from error


def _refuse_if_empty(body: ex.Expr, dead_ends: list[str]) -> None:
    try:
        without_endless_rules(body)
    except ValueError as error:
        if "no text matches" not in str(error):
            raise
        place = dead_ends[-1] if dead_ends else "the whole value, at #"
        raise ValueError(f"no text matches the schema: nothing is valid for {place}") from None


def _first_fault(judges: list[ex.Judge], text: str) -> str | None:
    return next(filter(None, (judge(text) for judge in judges)), None)
