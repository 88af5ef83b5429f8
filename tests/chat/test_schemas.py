"""The grammar is the schema: it accepts only valid values, and it accepts those."""

import itertools
import json
import random
import re
from fractions import Fraction

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ovserve import RequestError
from ovserve.chat.grammars.automata import Automaton
from ovserve.chat.grammars.budget import WorkBudget
from ovserve.chat.grammars.patterns import read_pattern
from tests.support.grammars import FORMS, Enforced, matches
from tests.support.schemas import EXAMPLES, SCHEMAS, validator_of

# All else that the libraries emit is enforced, and so works with `strict`.
UNENFORCED = {
    "zod3/password": ["word/pattern", "twice/pattern"],
    "zod4/password": ["word/pattern", "twice/pattern"],
    "zod3/lists": ["names/uniqueItems"],
    "zod3-openapi/lists": ["names/uniqueItems"],
    "mcp-python/search": ["tags/uniqueItems"],
    "pydantic/Collections": ["tags/uniqueItems"],
}


def walks_are_valid(schema, form, count, seed=0):
    enforced, chance = Enforced(schema, form), random.Random(seed)
    validator, texts = validator_of(schema, enforced.unenforced), (enforced.walk(chance) for _ in range(20 * count))
    texts = list(itertools.islice(filter(None, texts), count))
    for text in texts:
        assert not (errors := list(validator.iter_errors(enforced.read(text)))), (text, errors[0].message)
    return enforced, texts


@pytest.mark.parametrize("count", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_grammar_of_a_real_schema_accepts_is_valid(form, count):
    unenforced = {}
    for name, schema in SCHEMAS.items():
        enforced, texts = walks_are_valid(schema, form, count, seed=count)
        assert len(texts) == count, name
        unenforced[name] = sorted(place.removeprefix("#/properties/") for place in enforced.unenforced)
    # Some releases of pydantic give a decimal a pattern that has a lookahead.
    unenforced.pop("pydantic/Invoice")
    assert {name: places for name, places in unenforced.items() if places} == {
        k: sorted(v) for k, v in UNENFORCED.items()
    }


UUID, POINT = "f47ac10b-58cc-4372-a567-0e02b2c3d479", {"x": -1.5e-07, "y": 0}
VALID = {
    "contact": {"mail": "a.o'b+c@mail-1.example.org", "site": "http://localhost:80/", "id": UUID, "nick": None},
    "affixes": {"both": "a/b c.txt", "has": 'a "<think>" b', "exact": "é\n😀", "face": "😀"},
    "password": {"secret": "abc-Def9", "word": "a cat!", "twice": "aa"},
    "records": {
        "any": {"é": 1},
        "keyed": {"a": True, "b": False},
        "coded": {"DE": ""},
        "short": {'"\n': None},
        "ids": {UUID: -3},
    },
    "shapes": {"shape": {"kind": "box", "size": [1, 2.5]}, "either": ["a"]},
    "root_union": {"by": "name", "value": "12"},
    "both": {"item": {"a": "", "b": 1e-09}},
    "odd_keys": {"a b": "", "a/b~c": POINT, 'é"\\': POINT, "$ref": 1, "properties": True, "type": "<tool_call>"},
    "reused": {"from": POINT, "to": POINT, "by": [POINT, POINT]},
    "tree": {"name": "a", "children": [{"name": "b", "children": [{"name": "c"}]}]},
    "nested_tree": {"root": {"name": "a", "children": [{"name": "b", "children": []}]}},
    "json": {"value": {"a": [1, "b", {"c": None}]}},
}
CASES = [(f"{zod}/{name}", value) for zod in ("zod3", "zod4") for name, value in VALID.items()]
CASES += [(f"pydantic/{model.__name__}", value) for model, value in EXAMPLES.items()]
CASES += [("zod4/root_union", {"by": "id", "value": 12})]


@pytest.mark.parametrize("form", FORMS)
def test_a_valid_value_is_accepted_and_comes_back_the_same(form):
    for name, value in CASES:
        validator_of(SCHEMAS[name]).validate(value)
        enforced = Enforced(SCHEMAS[name], form)
        assert enforced.accepts(value), name
        assert enforced.read(enforced.spell(value)) == value


SCALARS = [None, True, False, 0, 1, 2, 6, -3, 1.5, "", "a", "ab", "b1", "1", "null"]
VALUES = [*SCALARS, [], [1], [1, 1], ["a", 1], [1, 2, "a"], {}, {"a": 1}, {"a": "1"}, {"b": "a"}, {"a": 2, "b": None}]
_TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])
_KEYS, _COUNT, _BOUND = st.sampled_from("ab"), st.integers(0, 2), st.sampled_from([-3, 0, 1, 1.5, 2])
_PLAIN = {
    "type": _TYPES | st.lists(_TYPES, min_size=1, max_size=3, unique=True),
    "enum": st.lists(st.sampled_from(VALUES), min_size=1, max_size=4),
    "const": st.sampled_from(VALUES),
    "pattern": st.sampled_from(["^a", "b", r"^\d*$", "^(?!a).", "^(?=.*1)[a-z]"]),
    "multipleOf": st.sampled_from([2, 3, 0.5]),
    "required": st.lists(_KEYS, unique=True, min_size=1),
    "uniqueItems": st.booleans(),
    "dependentRequired": st.just({"a": ["b"]}),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _BOUND),
    **{f"{end}{what}": _COUNT for end in ("min", "max") for what in ("Length", "Items", "Properties")},
}


def _schemas(keywords):
    pairs = st.sampled_from(list(keywords)).flatmap(lambda name: st.tuples(st.just(name), keywords[name]))
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


def _nesting(inner):
    keywords = dict.fromkeys(("not", "if", "then", "else", "items", "additionalProperties", "propertyNames"), inner)
    keywords |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), st.lists(inner, min_size=1, max_size=3))
    keywords |= {"properties": st.dictionaries(_KEYS, inner), "patternProperties": st.dictionaries(_KEYS, inner)}
    return st.builds(lambda one, other: one | other, _schemas(keywords), st.just({}) | _schemas(_PLAIN))


RANDOM_SCHEMAS = _nesting(st.recursive(_schemas(_PLAIN) | st.booleans(), _nesting, max_leaves=4))


def _in_any_order(value):
    return map(dict, itertools.permutations(value.items())) if isinstance(value, dict) else [value]


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(RANDOM_SCHEMAS)
def test_any_mixture_of_keywords_is_enforced_exactly_or_else_named(schema):
    validator, text = validator_of(schema), json.dumps(schema)
    try:
        enforced = Enforced(schema, "answer", strict=True)
    except RequestError as error:
        if "unsatisfiable" in str(error):
            assert not any(map(validator.is_valid, VALUES)) or "oneOf" in text
        else:
            assert re.search(r"`(\w+)` at #\S*/\1 can't be enforced", str(error))
        return
    for value in VALUES:
        accepted = any(map(enforced.accepts, _in_any_order(value)))
        # To tell the options of a `oneOf` apart, each loses the keys that only the others name.
        assert accepted == validator.is_valid(value) or (not accepted and "oneOf" in text and isinstance(value, dict))
    walks_are_valid(schema, "answer", 3)
    for form in FORMS[1:]:
        walks_are_valid({"properties": {"v": schema}, "required": ["v"]}, form, 2)


NUMBERS = (
    st.decimals(-2000, 2000, places=3).map(float) | st.integers(-120, 120) | st.sampled_from([1e21, -1e-7, 2**53 - 1])
)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(NUMBERS, NUMBERS, st.booleans(), st.booleans(), st.sampled_from([None] * 6 + [3, 0.5, 20]), st.lists(NUMBERS))
@example(0, 1, True, False, None, [0.001, 0.999])
@example(-7.5, 120, False, False, 0.25, [0.5, 0.75, 0.8, 100])
def test_a_number_is_accepted_if_it_is_within_its_bounds(low, high, exclusive, whole, step, numbers):
    names = ("exclusiveMinimum", "exclusiveMaximum") if exclusive else ("minimum", "maximum")
    schema = {"type": "integer" if whole else "number", **dict(zip(names, sorted([low, high]), strict=True))}
    schema = {"anyOf": [schema | ({"multipleOf": step} if step else {}), {"type": "null"}]}
    enforced, _ = walks_are_valid(schema, "answer", 4)
    validator = validator_of(schema)
    for number in (number + change for number in (low, high, *numbers) for change in (0, 1, -1) if abs(number) < 1e15):
        text = f"{number:.7f}".rstrip("0").rstrip(".").replace("-0", "-0" if Fraction(f"{number:.7f}") else "0")
        assert matches(enforced.matcher, text) == validator.is_valid(json.loads(text)), text


ATOMS = st.sampled_from([*"ab.^$|", "[ab]", "[^a]", r"\d", "(a|b1)", "(^a|b$)", "(?=a)", "(?!b)", "(?!.*aa)", "a{2}"])
TEXTS = ["".join(letters) for length in range(4) for letters in itertools.product("ab1", repeat=length)]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(ATOMS, st.sampled_from(["", "", "*", "?", "+"])), max_size=5))
def test_a_pattern_means_what_it_means_to_python(parts):
    pattern = "".join(atom + sign * (atom not in "^$|" and atom != "a{2}") for atom, sign in parts)
    (expression, exact), automaton = read_pattern(pattern), Automaton(WorkBudget(10**8))
    for text in TEXTS:
        found, expected = automaton.matches(expression, text), bool(re.search(pattern, text))
        assert found == expected if exact else found >= expected, text


DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?![-+.]*$)[+-]?\d*\.?\d*$"}]}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("schema", "place", "valid", "invalid"),
    [
        (DECIMAL, "anyOf/1/pattern", "1.5", "one"),
        ({"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, "uniqueItems", [1, 2], ["a"]),
        ({"type": "array", "contains": {"const": 1}, "maxItems": 1}, "contains", [1], [1, 1]),
        ({"type": "string", "format": "regex", "maxLength": 2}, "format", "a+", "abc"),
        ({"$ref": "https://example.org/other.json", "type": "integer"}, "$ref", 1, 1.5),
        ({"type": "array", "not": {"items": {"const": 1}}}, "not", [2], 2),
    ],
)
def test_what_cant_be_enforced_passes_alone_or_is_named_if_strict(form, schema, place, valid, invalid):
    schema = {"type": "object", "properties": {"a/b": schema}}
    enforced = Enforced(schema, form)
    assert (enforced.accepts({"a/b": valid}), enforced.accepts({"a/b": invalid})) == (True, False)
    with pytest.raises(RequestError, match=re.escape(f"`{place.split('/')[-1]}` at #/properties/a~1b/{place} can't")):
        Enforced(schema, form, strict=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "thing"}, "`type` at #/properties/a/type must be one or more of JSON's types, not 'thing'"),
        ({"minLength": -1}, "`minLength` at #/properties/a/minLength must be a count"),
        ({"maximum": 10**400}, "must be a number"),
        ({"properties": []}, "must be an object of schemas"),
        ({"$ref": "#/absent"}, "points to #/absent"),
        ({"pattern": "(a"}, "`pattern` at #/properties/a/pattern is not a valid regex"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "unsatisfiable"),
        ({"type": "string", "pattern": "^a$", "minLength": 2}, "unsatisfiable"),
        ({"$ref": "#"}, "unsatisfiable"),
        ({"type": "array", "minItems": 10**9}, "too large"),
    ],
)
def test_an_invalid_schema_is_refused(form, schema, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        Enforced({"type": "object", "properties": {"a": schema}, "required": ["a"]}, form)


def required(**types):
    return {"type": "object", "properties": {k: {"type": kind} for k, kind in types.items()}, "required": list(types)}


CITY, ZIP = required(city="string"), required(zip="integer")
KINDS = {"properties": {"kind": {"enum": ["city", "zip"]}}, "required": ["kind"], "$defs": {"zip": ZIP}}
KINDS["oneOf"] = [
    {"properties": {"kind": {"const": "city"}}, "allOf": [CITY]},
    {"properties": {"kind": {"const": "zip"}}, "$ref": "#/$defs/zip"},
]
LATE_TAG = {"anyOf": [required(v="string", name="boolean"), required(v="integer", id="boolean")]}
MANY = {"oneOf": [required(n="integer") | {"allOf": [{"properties": {"n": {"const": n}}}]} for n in range(100)]}
EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [CITY, ZIP]}, [{"city": "a"}, {"zip": 1}], [{}, {"city": "a", "zip": 1}, {"zip": "a"}]),
        ({"anyOf": [CITY, {"type": "null"}]}, [{"city": "a"}], [{}]),
        ({"allOf": [CITY, ZIP]}, [{"city": "a", "zip": 1}], [{"city": "a"}, {"zip": 1}]),
        (KINDS, [{"kind": "city", "city": "a"}, {"kind": "zip", "zip": 1}], [{"kind": "zip", "city": "a"}]),
        (
            {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"b": 1}],
            [{}, {"a": 1, "b": 1}],
        ),
        ({"required": ["a"], "allOf": [{"$ref": "#"}]}, [{"a": 1}], [{}]),
        (LATE_TAG, [{"v": "1", "name": True}, {"v": 1, "id": True}], [{"v": "a", "id": True}]),
        ({"properties": {"a": {"enum": ((1, 2), 3)}}, "required": ("a",)}, [{"a": [1, 2]}], [{}]),
        (MANY, [{"n": 99}], [{"n": 100}]),
        ({"properties": {"a": {"type": "string", "pattern": EMAIL}}}, [{"a": "a.b@c.de"}], [{"a": "a..b@c.de"}]),
        ({"properties": {"a": {"type": "string", "maxLength": 2}}}, [{"a": "é\n"}, {"a": ""}], [{"a": "abc"}]),
        ({"properties": {"a": {"type": "array", "maxItems": 10**6}}}, [{"a": [1, 2]}], [{"a": {}}]),
        (required(a="string"), [{"a": "x </parameter>\n</function>\n</tool_call>\n<parameter=a>\n"}], [{}]),
        ({"properties": {"a>\nb": {"type": "integer"}, "a": {"const": "b>"}}}, [{"a>\nb": 1}], [{"a>\nb": None}]),
    ],
)
def test_logic_and_limits_hold_in_every_form(form, schema, valid, invalid):
    enforced = Enforced(schema, form, strict=True)
    assert list(map(enforced.accepts, valid + invalid)) == [True] * len(valid) + [False] * len(invalid)
    assert [enforced.read(enforced.spell(value)) for value in valid] == valid


@pytest.mark.parametrize(("text", "valid"), [(r'"\u4f60"', True), (r'"\ud83d\ude00"', True), (r'"\ud83d"', False)])
def test_a_string_may_escape_any_character(text, valid):
    assert matches(Enforced({"type": "string", "maxLength": 1}, "answer").matcher, text) == valid


def test_an_escape_cant_smuggle_a_named_key_in_as_another():
    matcher = Enforced(required(a="integer"), "answer").matcher
    assert [matches(matcher, f'{{"a": 1, "{key}": "x"}}') for key in ("b", "a", r"\u0061")] == [True, False, False]


def test_a_schema_with_a_million_branches_passes_or_is_refused_if_strict():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(20)]}
    assert Enforced(schema, "xml").unenforced == ("#/allOf",)
    with pytest.raises(RequestError, match="`allOf` at #/allOf"):
        Enforced(schema, "xml", strict=True)
