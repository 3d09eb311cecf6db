"""Finds what a `$ref` refers to, in the schema itself or in a metaschema. Nothing is fetched."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urljoin

from ..time_limit import check_time
from .values import below

LATEST = 2020  # older drafts go by their numbers; 2019-09 is read like this one
# Validators take any other spelling, such as https for an old draft, as the latest.
_DRAFT = re.compile(r"http://json-schema\.org/draft-0([3-7])/schema#?")
_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_MAPS |= {"dependencies"}
_APPLICATORS = {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "extends", "contains"}
_APPLICATORS |= {"items", "prefixItems", "additionalItems", "unevaluatedItems", "propertyNames"}
_APPLICATORS |= {"additionalProperties", "unevaluatedProperties", "contentSchema"}
_DATA = {"enum", "const", "default", "examples", "example"}
RECURSIVE = ""  # the name under which `$recursiveAnchor` counts as a dynamic anchor


@dataclass(eq=False)
class Resource:
    """A whole document, or a part with an `$id` of its own."""

    content: Any
    place: str
    uri: str
    draft: int
    anchors: dict[str, Located] = field(default_factory=dict)
    dynamic_anchors: dict[str, Located] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Located:
    """A schema as it was written, and where."""

    content: Any
    place: str
    resource: Resource


class References:
    """The resources and anchors of one document."""

    def __init__(self, document: Any) -> None:
        self._resources: dict[str, Resource] = {}
        self._located: dict[int, Located] = {}  # by the id of the content
        self._nicknames: dict[str, Located] = {}  # ids that the draft does not heed
        self.root = self._add(document, "#", "")

    def child(self, parent: Located, *steps: str | int) -> Located:
        content, place = parent.content, parent.place
        for step in steps:
            content, place = content[step], below(place, step)
        return self._located.get(id(content)) or Located(content, place, parent.resource)

    def find(self, reference: str, origin: Located) -> Located:
        """What a reference means by the standard, or else what its author must have meant."""
        address, _, fragment = reference.partition("#")
        uri = _joined(origin.resource.uri, address)
        resource = self._resource(uri) if address else origin.resource
        starts = [self._start(resource)] if resource else []
        starts += filter(None, map(self._nicknames.get, (uri, address))) if address else [self.root]
        for start in starts:
            if found := self._inside(start, unquote(fragment)):
                return found
        if found := self._nicknames.get(reference):
            return found
        for start in starts:  # as in "#definitions/name", which old validators took
            if fragment and (found := self._inside(start, f"/{unquote(fragment)}")):
                return found
        remedy = "" if starts else "; nothing is fetched, so copy what it refers to into '$defs'"
        raise ValueError(
            f"the '$ref' at {origin.place} refers to {reference!r:.200}, "
            f"which is not present in the schema{remedy}"
        )

    def _start(self, resource: Resource) -> Located:
        located = self._located.get(id(resource.content))
        return located or Located(resource.content, resource.place, resource)

    def _inside(self, start: Located, fragment: str) -> Located | None:
        if fragment and not fragment.startswith("/"):
            return start.resource.anchors.get(fragment)
        for escaped in fragment.split("/")[1:]:
            step, content = escaped.replace("~1", "/").replace("~0", "~"), start.content
            if isinstance(content, dict) and step in content:
                start = self.child(start, step)
            elif isinstance(content, list) and step in map(str, range(len(content))):
                start = self.child(start, int(step))
            elif fragment != "/":
                return None
        return start

    def _resource(self, uri: str) -> Resource | None:
        if uri not in self._resources and "//json-schema.org/" in uri:
            from jsonschema_specifications import REGISTRY

            for known in REGISTRY:
                if known.partition(":")[2] == uri.partition(":")[2]:
                    self._add(REGISTRY.contents(known), f"{uri}#", uri)
        return self._resources.get(uri)

    def _add(self, document: Any, place: str, uri: str) -> Located:
        """Note where each object of a document is, and what it is called."""
        outer = self._resources[uri] = Resource(document, place, uri, _draft(document, LATEST))
        stack = [(document, place, outer, True)]
        while stack:
            check_time()
            content, place, resource, is_schema = stack.pop()
            if isinstance(content, list):
                items = reversed(list(enumerate(content)))
                stack += [(each, below(place, n), resource, is_schema) for n, each in items]
            elif isinstance(content, dict):
                resource = self._note(content, place, resource, is_schema).resource
                for name, value in reversed(content.items()):
                    if name in _MAPS and isinstance(value, dict):
                        for key, each in reversed(value.items()):
                            stack.append((each, below(f"{place}/{name}", key), resource, is_schema))
                    elif name not in _DATA and isinstance(value, dict | list):
                        is_known = is_schema and name in _APPLICATORS
                        stack.append((value, below(place, name), resource, is_known))
        return self._start(outer)

    def _note(
        self, content: dict[str, Any], place: str, resource: Resource, is_schema: bool
    ) -> Located:
        draft, base = _draft(content, resource.draft), resource.uri
        is_root = content is resource.content
        own = content.get("id" if draft <= 4 else "$id")
        is_heeded = is_schema and (is_root or draft > 7 or "$ref" not in content)
        address, _, anchor = own.partition("#") if is_heeded and isinstance(own, str) else [""] * 3
        if (uri := _joined(base, address)) != base:
            resource = resource if is_root else Resource(content, place, uri, draft)
            resource.uri = uri
            self._resources.setdefault(uri, resource)
        located = self._located[id(content)] = Located(content, place, resource)

        dynamic = content.get("$dynamicAnchor")
        if is_schema:
            for name in anchor, content.get("$anchor"), dynamic:
                if name and isinstance(name, str):
                    resource.anchors.setdefault(name, located)
            if dynamic and isinstance(dynamic, str):
                resource.dynamic_anchors.setdefault(dynamic, located)
            if content.get("$recursiveAnchor") is True and content is resource.content:
                resource.dynamic_anchors[RECURSIVE] = located
        for name in content.get("$id"), content.get("id"):
            if isinstance(name, str) and (name := name.removesuffix("#")):
                self._nicknames.setdefault(name, located)
                self._nicknames.setdefault(_joined(base, name), located)
        if isinstance(name := content.get("$anchor"), str):
            self._nicknames.setdefault(f"#{name}", located)
        return located


def _draft(content: Any, default: int) -> int:
    uri = content.get("$schema") if isinstance(content, dict) else None
    if not isinstance(uri, str):
        return default
    return int(match[1]) if (match := _DRAFT.fullmatch(uri)) else LATEST


def _joined(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:  # it is no URI, and can still serve as a name
        return address
