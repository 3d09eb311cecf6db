"""JSON schemas and pydantic models."""

import json
from typing import Any

from .. import expressions as ex
from ..old_schemas import prepare_schema


def schema_rule(schema: Any, separators: Any = None) -> ex.Rule:
    schema = schema.model_json_schema() if isinstance(schema, type) else schema
    schema = prepare_schema(json.loads(schema) if isinstance(schema, str) else schema)
    if separators:
        options = dict(zip(("item_separator", "key_separator"), separators, strict=True))
        schema["x-guidance"] = {"whitespace_flexible": False, **options}
    return ex.Rule("schema", ex.annotated(ex.EMPTY, f" %json {json.dumps(schema)}"))
