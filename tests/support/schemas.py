"""Varied JSON Schemas, for checking constrained replies with an outside validator."""


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def text(**rules):
    return {"type": "string", **rules}


def integer(**rules):
    return {"type": "integer", **rules}


def number(**rules):
    return {"type": "number", **rules}


def array(items, **rules):
    return {"type": "array", "items": items, **rules}


WORD, BOOLEAN, NULL = text(maxLength=8), {"type": "boolean"}, {"type": "null"}
DIGIT = integer(minimum=0, maximum=9)
NODE = {"$ref": "#/$defs/node"}

SCHEMAS = {
    "five digits": record(zip=text(pattern=r"^\d{5}$")),
    "phone": text(pattern=r"^\(\d{3}\) \d{3}-\d{4}$"),
    "unanchored": text(pattern="ab", maxLength=6),
    "alternation": text(pattern="^(cat|dog)s?$"),
    "colour": text(pattern="^#[0-9a-f]{6}$"),
    "greek": text(pattern="^[α-ω]{2,4}$"),
    "pattern of quotes": text(pattern=r'^"[a-z]\\/"$'),
    "pattern and length": text(pattern="^[A-Z]+$", minLength=3, maxLength=4),
    "exact length": text(minLength=5, maxLength=5),
    "free text": record(title=text(description="Anything")),
    "date": text(format="date"),
    "date-time": text(format="date-time"),
    "uuid": text(format="uuid"),
    "ipv4": text(format="ipv4"),
    "integer": integer(),
    "age": record(age=integer(minimum=18, maximum=65)),
    "negative": integer(minimum=-120, maximum=-97),
    "exclusive": integer(exclusiveMinimum=9, exclusiveMaximum=12),
    "one value": integer(minimum=1000, maximum=1000),
    "multiple": integer(multipleOf=7, minimum=1, maximum=200),
    "fraction": number(minimum=0, maximum=1),
    "narrow": number(exclusiveMinimum=-0.5, maximum=0.25),
    "number": record(price=number()),
    "boolean": BOOLEAN,
    "null": NULL,
    "enum": {"enum": ["red", "reddish", "green"]},
    "mixed enum": {"enum": [1, "1", None, True, [1], {"a": 1}]},
    "awkward enum": {"enum": ['say "hi"', "a\nb", "🙂", "<|im_end|>"]},
    "const": record(version={"const": 2}, name=WORD),
    "list of types": {"type": ["integer", "null"], "minimum": 3, "maximum": 5},
    "any of": {"anyOf": [DIGIT, WORD, NULL]},
    "one of": {"oneOf": [record(kind={"const": "a"}, n=DIGIT), record(kind={"const": "b"})]},
    "all of": {"allOf": [integer(minimum=5), integer(maximum=8)]},
    "merged objects": {"allOf": [record(a=DIGIT), record(b=BOOLEAN)], "maxProperties": 2},
    "reference with siblings": {"$defs": {"node": DIGIT}, **NODE, "minimum": 7},
    "array": array(DIGIT),
    "sized array": array(WORD, minItems=2, maxItems=3),
    "empty array": array(DIGIT, maxItems=0),
    "tuple": {"type": "array", "prefixItems": [DIGIT, BOOLEAN], "items": False, "minItems": 2},
    "matrix": array(array(DIGIT, minItems=2, maxItems=2), minItems=2, maxItems=2),
    "records": array(record(id=DIGIT, ok=BOOLEAN), minItems=1, maxItems=3),
    "nested": record(a=record(b=record(c=record(d=DIGIT)))),
    "optional": record(["nickname"], name=WORD, nickname=WORD),
    "all optional": record("abc", a=DIGIT, b=BOOLEAN, c=NULL),
    "awkward keys": record(**{"first name": WORD, "größe": DIGIT, "a/b": NULL}),
    "keys like keywords": record(type=WORD, properties=DIGIT, **{"not": BOOLEAN}),
    "required but unlisted": record(a=DIGIT) | {"required": ["a", "b"], "maxProperties": 2},
    "map": {
        "type": "object",
        "additionalProperties": DIGIT,
        "minProperties": 1,
        "maxProperties": 2,
    },
    "patterned keys": {
        "type": "object",
        "patternProperties": {"^x[0-9]$": BOOLEAN},
        "additionalProperties": False,
    },
    "shared definition": {"$defs": {"node": record(x=DIGIT)}, **record(start=NODE, end=NODE)},
    "linked list": {"$defs": {"node": record(n=DIGIT, next={"anyOf": [NULL, NODE]})}, **NODE},
    "tree": record(["children"], n=DIGIT, children=array({"$ref": "#"}, maxItems=2)),
    "expression": {"$defs": {"node": {"anyOf": [DIGIT, array(NODE, maxItems=2)]}}, **NODE},
    "password": text(pattern=r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!])[\w@$!]{8,12}$"),
    "set of choices": array({"enum": ["a", "ab", 3]}, uniqueItems=True, minItems=2),
    "int32": integer(format="int32"),
    "int64": integer(minimum=-(2**63), maximum=2**63 - 1),
    "huge choice": {"enum": [2**53 + 1, "a\x1b"]},
    "largest float": number(minimum=0, maximum=1.7976931348623157e308, multipleOf=1),
    "unknown words": text(format="postcode", maxLength=4, widget="box", contentEncoding="7bit"),
    "if": record(["zip", "code"], land={"enum": ["US", "CA"]}, zip=DIGIT, code=BOOLEAN)
    | {
        "if": {"properties": {"land": {"const": "US"}}},
        "then": {"required": ["zip"]},
        "else": {"required": ["code"]},
    },
    "not": {"enum": ["a", "b", None], "not": {"const": "a"}},
    "one of two keys": record("ab", a=DIGIT, b=DIGIT)
    | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "dependent keys": record("abc", a=DIGIT, b=DIGIT, c=DIGIT)
    | {"dependentRequired": {"a": ["b"]}},
    "two of three keys": record("abc", a=DIGIT, b=DIGIT, c=DIGIT)
    | {"minProperties": 2, "maxProperties": 2},
    "keys from a list": {
        "type": "object",
        "propertyNames": {"enum": ["a", "b"]},
        "additionalProperties": DIGIT,
    },
    "impossible option": record("a", a=integer(minimum=2, maximum=1), b=DIGIT),
    "text or more": {"anyOf": [text(maxLength=2), array(DIGIT, minItems=2), DIGIT]},
    "draft 7": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"flag": BOOLEAN},
        **record(flag={"$ref": "#/definitions/flag"}),
    },
}
