"""Pydantic models, against their own validation."""

import datetime as dt
import enum
import json
import pathlib
import random
import re
import uuid
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AliasPath, BaseModel, Field

from genlm.backend import Grammar

from ..support.grammar_texts import random_texts


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, ge=1, le=9, description="left", deprecated=True)


class Box(BaseModel):
    kind: Literal["box"] = "box"
    inside: Annotated["Cat | Box", Field(discriminator="kind")]


class Size(enum.IntEnum):
    SMALL = 1


NOON = dt.datetime(2024, 2, 29, 12, 0, 0, 500)
FIELDS = [
    (Decimal, Decimal("-1.50")),
    (Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)], Decimal("999.99")),
    (Annotated[Decimal, Field(max_digits=3)], Decimal("1.25")),
    (Annotated[float, Field(gt=0, lt=1)], 2.5e-7),
    (Fraction, Fraction(1, 3)),
    (complex, 1 - 2j),
    (pydantic.HttpUrl, "https://me@example.com:8080/a?b#c"),
    (pydantic.AnyUrl, "mailto:a@b.c"),
    (pydantic.PostgresDsn, "postgres://a:b@h1:1,h2:2/db"),
    (pydantic.EmailStr, "a.b@example.org"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.UUID4, uuid.UUID(int=7, version=4)),
    (pathlib.Path, "/a b"),
    (bytes, b"a\n"),
    (pydantic.Base64Bytes, b"YQ=="),
    (dt.datetime, NOON),
    (pydantic.NaiveDatetime, NOON),
    (pydantic.AwareDatetime, NOON.replace(tzinfo=dt.UTC)),
    (Annotated[dt.datetime, pydantic.Strict()], NOON),
    (dt.time, NOON.time()),
    (dt.timedelta, dt.timedelta(days=-400, seconds=1.5)),
    (dict[int, bool], {-1: True}),
    (dict[Size, None], {Size.SMALL: None}),
    (dict[Annotated[str, Field(pattern="^a+$")], bool], {"aa": True}),
    pytest.param(set[Literal["a", "b"]], {"a", "b"}, id="set"),  # whose order differs by process
    (tuple[int, bool], (1, True)),
    (Annotated[str, Field(pattern=re.compile("^ab$", re.I))], "aB"),
    (Box, Box(inside=Box(inside=Cat()))),
]


@pytest.mark.parametrize(("kind", "value"), FIELDS, ids=lambda value: f"{value!s:.30}")
def test_a_field_loses_no_value_and_its_mask_is_tight(kind, value):
    model = pydantic.create_model("Model", field=(kind, ...), __config__={"extra": "forbid"})
    grammar = Grammar.json(model, separators=(",", ":"))
    assert grammar.accepts(model(field=value).model_dump_json())
    texts = random_texts(grammar, random.Random(0), 15, max_bytes=300)
    rejected = [text for text in texts if grammar._objection(text)]
    assert len(texts) >= 5 and len(rejected) <= len(texts) // 3, rejected


def test_a_tag_is_needed_though_it_has_a_default():
    grammar = Grammar.json(Box)
    assert grammar.accepts('{"inside": {"kind": "cat"}}')
    assert not grammar.accepts('{"inside": {"lives": 1}}')


@pytest.mark.parametrize("kind", [int | float, Annotated[int, pydantic.AfterValidator(abs)]])
def test_a_step_that_pydantic_checks_after_the_type_counts(kind):
    grammar = Grammar.json(pydantic.create_model("Model", n=(kind, Field(multiple_of=2))))
    assert grammar.accepts('{"n": -4}') and not grammar.accepts('{"n": 3}')


def test_aliases_and_validators_count():
    class Order(BaseModel):
        size: int = Field(alias="Size")
        tags: set[str] = set()

        @pydantic.field_validator("size")
        @classmethod
        def is_odd(cls, size):
            assert size % 2, "it is even"
            return size

    grammar = Grammar.json(Order)
    assert grammar.accepts('{"Size": 3}') and not grammar.accepts('{"size": 3}')
    assert not grammar.accepts('{"Size": 3, "tags": ["a", "a"]}')
    assert re.match("pydantic rejects Order.Size: .*it is even", grammar._objection('{"Size": 2}'))


@pytest.mark.parametrize(
    "field", [(Callable[[], int], ...), (int, Field(validation_alias=AliasPath("a", 0)))]
)
def test_a_field_that_no_schema_describes_is_refused_by_name(field):
    with pytest.raises(ValueError, match="'odd_one'"):
        Grammar.json(pydantic.create_model("Model", odd_one=field))


@pytest.mark.parametrize("backend", ["mock"])
def test_generating_under_a_model(lm):
    with pytest.raises(TypeError, match="model class"):
        Grammar.json(Cat())
    grammar = Grammar.json(Box, separators=(", ", ": "))
    bias = {lm.str_vocab.index("}"): 20}  # it allows further keys
    batch = lm.batch_generate_sync([[1]] * 20, 400, grammar=grammar, logit_bias=bias, seed=0)
    assert {type(Box.model_validate_json(made.text).inside) for made in batch} == {Cat, Box}
    assert all(made.text == json.dumps(json.loads(made.text)) for made in batch)
