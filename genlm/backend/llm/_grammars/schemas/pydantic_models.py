"""Pydantic models: a JSON schema that says more than their own does, and their own validation.

Import this only once a model has been given, since pydantic is no dependency.
"""

import inspect
import re
from decimal import Decimal
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from .formats import DATE, HEX, IPV4, IPV6, MINUTE, SECOND, ZONE
from .keywords import NUMBER_TEXT

_Json = dict[str, Any]

_DECIMAL = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]{1,3})?"
_AMOUNT = r"[0-9]{1,9}(?:\.[0-9]+)?"
_DURATION = "[+-]?P(?=.)(?:#Y)?(?:#M)?(?:#W)?(?:#D)?(?:T(?=.)(?:#H)?(?:#M)?(?:#S)?)?"
_LETTER = r"a-zA-Z\xc0-\xd6\xd8-\xf6\xf8-\u024f\u0370-\u052f"  # near enough
_LETTER += r"\u0590-\u1fff\u3040-\ud7a3\U00020000-\U0002ffff"
_LABEL = f"[{_LETTER}0-9_-]+"
# A host whose last label is a number would be read as an address.
_HOST = rf"(?:(?:{_LABEL}\.)*[0-9]*[{_LETTER}_-][{_LETTER}0-9_-]*\.?|{IPV4}|\[{IPV6}\])"
_PORT = "(?::(?:[0-5]?[0-9]{1,4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]))?"
_USER = "(?:[a-zA-Z0-9._~%!$&'()*+;=:-]+@)?"
_WORD = f"[{_LETTER}0-9!#$%&'*+/=?^_`{{|}}~-]+"
_DOMAIN = f"[{_LETTER}0-9](?:[{_LETTER}0-9-]{{0,61}}[{_LETTER}0-9])?"
_EMAIL = (
    rf"{_WORD}(?:\.{_WORD})*@(?:{_DOMAIN}\.)+(?:[{_LETTER}0-9][{_LETTER}0-9-]{{0,61}})?[{_LETTER}]"
)
_V4_NET = f"{IPV4}(?:/(?:3[0-2]|[12]?[0-9]|{IPV4}))?"
_V6_NET = f"{IPV6}(?:/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9]))?"
_BASE64 = "(?:#{4})*(?:#{2}==|#{3}=)?"
# By the names that pydantic gives as `format`.
_FORMATS = {
    "email": _EMAIL,
    "name-email": f"{_EMAIL}|[^<>]*<{_EMAIL}>",
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    **dict.fromkeys(("ipv4interface", "ipv4network"), _V4_NET),
    **dict.fromkeys(("ipv6interface", "ipv6network"), _V6_NET),
    **dict.fromkeys(("ipvanyinterface", "ipvanynetwork"), f"{_V4_NET}|{_V6_NET}"),
    "base64": _BASE64.replace("#", "[A-Za-z0-9+/]"),
    "base64url": "(?:#{4})*(?:#{2}(?:==)?|#{3}=?)?".replace("#", "[A-Za-z0-9+/_-]"),
    "fraction": f"{_DECIMAL}|[+-]?[0-9]+/0*[1-9][0-9]*",
}
_LIMITS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_LIMITS |= {"multiple_of": "multipleOf"}
_WITH_HOSTS = {"http", "https", "ftp", "ws", "wss"}
_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x", re.ASCII: "a"}


def json_schema(model: Any) -> Any:
    try:
        taken = inspect.signature(model.model_json_schema).parameters.values()
        if any(each.name == "schema_generator" or each.kind is each.VAR_KEYWORD for each in taken):
            return model.model_json_schema(schema_generator=_Generator)
        return model.model_json_schema()
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
        raise ValueError(f"{model.__name__} has no JSON schema: {error.message}") from error


def judge(model: Any, text: str) -> str | None:
    try:
        model.model_validate_json(text)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, (model.__name__, *first["loc"])))
        return f"pydantic rejects {place:.200}: {first['msg']:.200}"
    return None


def _text(pattern: str) -> _Json:
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def _zone(schema: Any) -> str:
    return {None: f"{ZONE}?", "naive": ""}.get(schema.get("tz_constraint"), ZONE)


def _with_digits(digits: int | None, places: int | None) -> _Json:
    """The numbers with at most so many digits in all, and so many after the point."""
    if places is None:
        return {}
    top = None if digits is None else 10 ** max(digits - places, 0)
    bounds = {"exclusiveMinimum": -top, "exclusiveMaximum": top} if top else {}
    return {"multipleOf": Decimal(1).scaleb(-places), **bounds}


def _is_only_nested(field: Any) -> bool:
    alias = field.get("validation_alias")
    if not isinstance(alias, list):
        return False
    return all(len(path) > 1 for path in (alias if isinstance(alias[0], list) else [alias]))


class _Generator(GenerateJsonSchema):
    """Says what a field's validator takes, where pydantic's own schema says more or less."""

    def generate_inner(self, schema: Any) -> _Json:
        result = super().generate_inner(schema)
        if schema.get("type") == "function-after":
            result.pop("multiple_of", None)  # pydantic's own note, which would seem misspelt
        for each in result, *result.get("anyOf", ()):
            if isinstance(each, dict) and (pattern := _FORMATS.get(str(each.get("format")))):
                del each["format"]
                each["allOf"] = [*each.get("allOf", ()), {"pattern": f"^(?:{pattern})$"}]
        return result

    def model_fields_schema(self, schema: Any) -> _Json:
        takes_names = any(
            map(self._config.config_dict.get, ("populate_by_name", "validate_by_name"))
        )
        for name, field in schema["fields"].items():
            if _is_only_nested(field) and field["schema"]["type"] != "default" and not takes_names:
                raise ValueError(
                    f"the field {name!r} of {schema.get('model_name')} is read from an AliasPath, "
                    "which its JSON schema does not show; set populate_by_name"
                )
        try:
            return super().model_fields_schema(schema)
        except pydantic.PydanticInvalidForJsonSchema:
            for name, field in schema["fields"].items():
                try:
                    self.generate_inner(field)
                except pydantic.PydanticInvalidForJsonSchema as error:
                    raise ValueError(
                        f"the field {name!r} of {schema.get('model_name')} has no JSON schema; "
                        f"give it one with pydantic.WithJsonSchema: {error.message}"
                    ) from error
            raise

    def str_schema(self, schema: Any) -> _Json:
        result = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):
            flags = "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
            result["pattern"] = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        return result

    def bytes_schema(self, schema: Any) -> _Json:
        encoding = getattr(self._config, "val_json_bytes", "utf8")
        if encoding != "utf8":
            return _text(f"(?:{HEX}{{2}})*" if encoding == "hex" else _FORMATS["base64url"])
        result = super().bytes_schema(schema)
        result["format"] = "binary"
        if "minLength" in result:  # it counts bytes, and a character has up to four
            result["minLength"] = -(-result["minLength"] // 4)
        return result

    def decimal_schema(self, schema: Any) -> _Json:
        limits = {
            key: Decimal(str(schema[name])) for name, key in _LIMITS.items() if name in schema
        }
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if not limits and digits is None and places is None:
            return {"anyOf": [{"type": "number"}, _text(_DECIMAL)]}
        options = range(digits + 1) if places is None and digits is not None else [places]
        number = {"type": "number", **limits, "anyOf": [_with_digits(digits, n) for n in options]}
        return {"anyOf": [number, {"type": "string", NUMBER_TEXT: number}]}

    def datetime_schema(self, schema: Any) -> _Json:
        return _text(f"{DATE}[tT ]{MINUTE}(?:{SECOND})?{_zone(schema)}")

    def time_schema(self, schema: Any) -> _Json:
        return _text(f"{MINUTE}(?:{SECOND})?{_zone(schema)}")

    def timedelta_schema(self, schema: Any) -> _Json:
        result = super().timedelta_schema(schema)
        return _text(_DURATION.replace("#", _AMOUNT)) if result["type"] == "string" else result

    def complex_schema(self, schema: Any) -> _Json:
        return _text(f"{_DECIMAL}j?|{_DECIMAL}(?=[+-]){_DECIMAL}j")

    def uuid_schema(self, schema: Any) -> _Json:
        if (version := schema.get("version")) is None:
            return {"type": "string", "format": "uuid"}
        return _text(f"#{{8}}-#{{4}}-{version}#{{3}}-[89abAB]#{{3}}-#{{12}}".replace("#", HEX))

    def url_schema(self, schema: Any) -> _Json:
        schemes = schema.get("allowed_schemes")
        scheme = "|".join(map(re.escape, schemes)) if schemes else "[a-zA-Z][a-zA-Z0-9+.-]*"
        hosts = _USER + _HOST + _PORT
        if schema["type"] == "multi-host-url":
            hosts = f"{hosts}(?:,{hosts})*"
        rest = r"[^\x00-\x1f]*"
        after = f"//{hosts}(?:[/?#]{rest})?"
        if not (schema.get("host_required") or (schemes and _WITH_HOSTS.issuperset(schemes))):
            after += f"|//(?:/{rest})?" + ("" if schemes else rf"|/?[^/\x00-\x20]{rest}")
        return _text(f"(?:{scheme}):(?:{after})")

    multi_host_url_schema = url_schema

    def dict_schema(self, schema: Any) -> _Json:
        result: _Json = {"type": "object"}
        if "values_schema" in schema:
            result["additionalProperties"] = self.generate_inner(schema["values_schema"])
        if "keys_schema" in schema:
            result["propertyNames"] = self._as_key(self.generate_inner(schema["keys_schema"]))
        self.update_with_validations(result, schema, self.ValidationsMapping.object)
        return result

    def _as_key(self, schema: _Json) -> _Json:
        """A schema for the strings that pydantic reads as the values of another."""
        if "$ref" in schema:
            return self._as_key(self.get_schema_from_definitions(schema["$ref"]) or {})
        if "anyOf" in schema:
            return {"anyOf": [self._as_key(each) for each in schema["anyOf"]]}
        if "enum" in schema or "const" in schema:
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            return {"enum": [v if isinstance(v, str) else str(v).lower() for v in values]}
        if schema.get("type") in ("integer", "number"):
            return {NUMBER_TEXT: schema}
        return {"enum": ["true", "false"]} if schema.get("type") == "boolean" else schema

    def tagged_union_schema(self, schema: Any) -> _Json:
        result = super().tagged_union_schema(schema)
        result["anyOf"] = result.pop("oneOf")  # the tag chooses, even if others fit too
        if name := result.pop("discriminator", {}).get("propertyName"):
            result["required"] = [name]  # though it may have a default
        return result
