"""Headers are immutable, and keep case, order and repeats."""

from types import MappingProxyType

import pytest

from moonlink import Headers

PAIRS = [("b", "1"), ("A", ""), ("B", "2"), ("b", "3")]


def test_a_lookup_is_by_exact_case_and_gives_the_first_value():
    headers = Headers(PAIRS)
    assert (headers["b"], headers["B"], headers["A"]) == ("1", "2", "")
    assert (headers.get("b"), headers.get("a"), headers.get("a", 7)) == ("1", None, 7)
    assert (headers.get_all("b"), headers.get_all("a")) == (["1", "3"], [])
    assert "A" in headers
    assert "a" not in headers
    with pytest.raises(KeyError, match="a"):
        headers["a"]


def test_iteration_keeps_order_and_repeats():
    headers = Headers(PAIRS)
    assert headers.items() == PAIRS
    assert list(headers) == headers.keys() == ["b", "A", "B", "b"]
    assert len(headers) == 4
    assert dict(headers) == {"b": "1", "A": "", "B": "2"}
    assert not Headers()


@pytest.mark.parametrize(
    "fields",
    [
        {"a": "1"},
        MappingProxyType({"a": "1"}),
        [["a", "1"]],
        {"a": "1"}.items(),
        Headers({"a": "1"}),
    ],
    ids=lambda fields: type(fields).__name__,
)
def test_headers_are_made_from_a_mapping_or_pairs(fields):
    assert Headers(fields).items() == [("a", "1")]


def test_nothing_changes_headers_once_they_are_made():
    source = [["a", "1"]]
    headers = Headers(pair for pair in source)
    source[0][1] = "changed"
    headers.items().clear()
    with pytest.raises(TypeError):
        headers["a"] = "changed"
    with pytest.raises(AttributeError):
        headers.malformed = True
    assert headers.items() == [("a", "1")]


@pytest.mark.parametrize("fields", ["ab", ["ab"], [("a",)], {"a": 1}, {b"a": "1"}, {"a": ["1"]}])
def test_anything_but_pairs_of_text_is_a_type_error(fields):
    with pytest.raises(TypeError, match="header"):
        Headers(fields)


def test_equality_counts_order_and_repeats():
    assert len({Headers(PAIRS), Headers(PAIRS), Headers(PAIRS[::-1])}) == 2
    assert Headers([("a", "1"), ("b", "2")]) == {"b": "2", "a": "1"}
    assert Headers([("a", "1"), ("a", "1")]) != {"a": "1"}
    assert Headers() != 0


def test_the_repr_shows_a_malformed_block():
    assert repr(Headers({"a": "1"})) == "Headers([('a', '1')])"
    assert repr(Headers(malformed=True)) == "Headers([], malformed=True)"
