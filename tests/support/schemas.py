"""Schemas as libraries emit them, and a validator that knows nothing of our grammars."""

import copy
import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import regex
from pydantic import BaseModel, Field

from tests.support.models import ROOT


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Point(NamedTuple):
    x: int
    y: float = 0


class Cat(BaseModel):
    kind: Literal["cat"]
    age: Annotated[int, Field(ge=0, lt=30)]


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog", "wolf"]
    age: str


class Account(BaseModel):
    id: uuid.UUID
    token: pydantic.UUID4
    site: pydantic.HttpUrl
    secret: pydantic.SecretStr
    home: pathlib.Path
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$", max_length=6, alias="post code")]


class Invoice(BaseModel):
    day: datetime.date
    at: datetime.datetime | None
    term: datetime.timedelta
    price: Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)]
    share: Annotated[float, Field(gt=0, le=1, multiple_of=0.05)]
    minutes: Annotated[int, Field(multiple_of=15)] = 30


class Collections(BaseModel):
    colours: set[Colour]
    tags: frozenset[str]
    pair: tuple[int, str]
    point: Point
    scores: dict[Colour, int]
    coded: Annotated[dict[Annotated[str, Field(pattern="^x")], bool], Field(min_length=1, max_length=2)]
    anything: Any = None


class Owner(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    friends: list["Owner"] = Field(default_factory=list)
    level: Literal[1, "two", None] = None


EXAMPLES = {
    Account: {
        "id": "00000000-0000-0000-0000-000000000000",
        "token": "f47ac10b-58cc-4372-a567-0e02b2c3d479",
        "site": "https://example.org:8080/a%20b?c=d#e",
        "secret": 'a "b"\n\\ é',
        "home": "/tmp",
        "address": "2001:db8::1",
        "post code": "AB-123",
    },
    Invoice: {"day": "2024-02-29", "at": "2025-12-31T23:59:59.5+01:00", "term": "P1DT2H", "price": 1.5, "share": 0.35},
    Collections: {
        "colours": ["green", "red"],
        "tags": ["a"],
        "pair": [1, "b"],
        "point": [1],
        "scores": {"green": -1},
        "coded": {"x1": True},
        "anything": [{"a": None}],
    },
    Owner: {"pet": {"kind": "wolf", "age": "7"}, "friends": [{"pet": {"kind": "cat", "age": 7}}], "level": "two"},
}
SCHEMAS = json.loads((ROOT / "tests/data/schemas/emitted.json").read_text(encoding="utf-8"))
SCHEMAS |= {f"pydantic/{model.__name__}": model.model_json_schema() for model in EXAMPLES}


def _pattern(validator, pattern, instance, schema):
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} doesn't match {pattern!r}")


def _multiple_of(validator, step, instance, schema):
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{instance} is no multiple of {step}")


def _type(validator, names, instance, schema):
    if not (instance is None and schema.get("nullable")):
        yield from jsonschema.Draft202012Validator.VALIDATORS["type"](validator, names, instance, schema)


def validator_of(schema, unenforced=()):
    """Without the keywords at the `unenforced` places. Python's `re` has no `\\p`, and floats misjudge multiples."""
    text = json.dumps(schema).replace('"#/properties/a/b~c"', '"#/properties/a~1b~0c"')
    schema, draft = copy.deepcopy(json.loads(text)), jsonschema.Draft202012Validator
    for place in unenforced:
        *steps, keyword = (step.replace("~1", "/").replace("~0", "~") for step in place.split("/")[1:])
        node = schema
        for step in steps:
            node = node[int(step) if isinstance(node, list) else step]
        if keyword == "oneOf":
            node.setdefault("allOf", []).append({"anyOf": node["oneOf"]})
        node.pop(keyword)
    if isinstance(schema, dict):
        old = '"exclusiveMinimum": true' in text or '"exclusiveMaximum": true' in text
        draft = jsonschema.Draft4Validator if old else jsonschema.Draft7Validator if '"items": [' in text else draft
        schema.pop("$schema", None)
    keywords = {"pattern": _pattern, "multipleOf": _multiple_of, "type": _type}
    return jsonschema.validators.extend(draft, keywords)(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )
