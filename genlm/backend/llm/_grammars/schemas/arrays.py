"""The texts of the arrays of one shape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import expressions as ex
from ..expressions import Expr
from .schema import Schema, counts, stated
from .unevaluated import item_schemas

if TYPE_CHECKING:
    from .masks import Masks

KEYWORDS = {"items", "prefixItems", "minItems", "maxItems", "contains", "uniqueItems"}
KEYWORDS |= {"unevaluatedItems"}
_MAX_COUNTED = 1000  # a higher `maxItems` is left to the verdict
_MAX_DISTINCT = 8  # values whose every subset gets a rule, under `uniqueItems`


def arrays(masks: Masks, schemas: Sequence[Schema], place: str) -> Expr:
    if any(stated(schemas, name) for name in ("contains", "uniqueItems", "unevaluatedItems")):
        masks.is_exact = False
    schemas = [*schemas, *item_schemas(schemas)]
    least, most = counts(schemas, "Items")
    wanted = [each for each in schemas if "contains" in each and each.get("minContains", 1)]
    least = max([least, *(each.get("minContains", 1) for each in wanted)])
    if most is not None and most < least:
        return ex.NOTHING
    if most is not None and most > max(_MAX_COUNTED, least):
        masks.is_exact, most = False, None

    layout, rest = masks.layout, stated(schemas, "items")
    length = max(map(len, stated(schemas, "prefixItems")), default=0)
    values = masks.listed_values(rest) if stated(schemas, "uniqueItems") and not length else None
    if values is not None:
        most = len(values) if most is None else min(most, len(values))
    if values is not None and len(values) <= _MAX_DISTINCT:
        content = _distinct(masks, values, least, most or 0, place)
    elif wanted and not length and least == 1 and most is None:
        item, found = masks.value(rest), masks.value([*rest, wanted[0]["contains"]])
        before, after = ex.seq(item, layout.comma), ex.seq(layout.comma, item)
        content = ex.seq(ex.repeat(before), found, ex.repeat(after))
    else:
        length = length if most is None else min(length, most)
        content = layout.listed(masks.value(rest), least - length, most and most - length)
        for index in reversed(range(length)):
            end = ex.EMPTY if index + 1 >= least else ex.NOTHING
            item = masks.value(_of_item(schemas, index))
            content = ex.link(place, ex.seq(item, ex.alt(end, ex.seq(layout.comma, content))))
    return layout.bracketed("[]", content, may_be_empty=not least)


def _of_item(schemas: Sequence[Schema], index: int) -> list[Schema]:
    return [
        each["prefixItems"][index] if index < len(each.get("prefixItems", ())) else each["items"]
        for each in schemas
        if "items" in each or index < len(each.get("prefixItems", ()))
    ]


def _distinct(masks: Masks, values: Sequence[Expr], least: int, most: int, place: str) -> Expr:
    """Lists of the values in any order, with none twice."""
    after: dict[int, Expr] = {}  # by the set of values that are used, as bits
    content = ex.NOTHING
    for used in reversed(range(1 << len(values))):
        if (count := used.bit_count()) <= most:
            unused = [n for n in range(len(values)) if not used >> n & 1 and count < most]
            content = ex.alt(*(ex.seq(values[n], after[used | 1 << n]) for n in unused))
            end = ex.EMPTY if count >= least else ex.NOTHING
            after[used] = ex.link(place, ex.alt(end, ex.seq(masks.layout.comma, content)))
    return content
