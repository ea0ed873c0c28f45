"""Varied JSON schemas, most of whose answers are short."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, Field


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    born: date


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    name: str | None = Field(None, max_length=4)


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def array(items, most, least=0):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FLAG = {"type": "boolean"}
SHORT = {"type": "string", "maxLength": 6}

SCHEMAS = {
    "chinese enum": record(情感={"enum": ["正面", "负面", "中性"]}),
    "mixed enum": {"enum": [None, 1.5, "🙂", [1], {"a": "b"}, 'say "hi"\\']},
    "const": record(version={"const": 2}, tag={"const": "<|im_end|>"}),
    "integer bounds": record(n={"type": "integer", "exclusiveMinimum": -17, "maximum": 230}),
    "number bounds": record(p={"type": "number", "minimum": -0.5, "exclusiveMaximum": 1.25}),
    "int64": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    "multiple": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 999},
    "lengths": {"type": "string", "minLength": 3, "maxLength": 5},
    "pattern": record(id={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    "chinese pattern": {"type": "string", "pattern": "^[一-龥]{2,3}(市|省)$"},
    "negated classes": {"type": "string", "pattern": r"^\W\D[\W\d]$"},
    "unanchored pattern": {"type": "string", "pattern": "ab", "maxLength": 4},
    "date": record(day={"type": "string", "format": "date"}),
    "address": {"type": "string", "format": "ipv4"},
    "array": array({"enum": ["红", "绿"]}, 3, 1) | {"uniqueItems": False},
    "tuple": {"type": "array", "prefixItems": [DIGIT, FLAG], "items": False, "minItems": 2},
    "ref": record(a={"$ref": "#/$defs/点"}, b={"$ref": "#/$defs/点"}) | {"$defs": {"点": record(x=DIGIT)}},
    "definitions": array({"$ref": "#/definitions/n"}, 2) | {"definitions": {"n": DIGIT}},
    "recursive": record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "any of": {"anyOf": [record(ok=FLAG), SHORT, {"type": "null"}]},
    "one of": {"oneOf": [DIGIT, FLAG]},
    "all of": {"allOf": [record(a=DIGIT), record(b=FLAG), {"maxProperties": 2}]},
    "optional": {"type": "object", "properties": {"a": FLAG, "b": DIGIT, "not": FLAG}, "required": ["b"]},
    "map": {"type": "object", "patternProperties": {"^[xy]$": DIGIT}, "additionalProperties": False},
    "nullable": record(note={"type": ["string", "null"], "maxLength": 3}),
    "pydantic": Owner.model_json_schema(),
}
