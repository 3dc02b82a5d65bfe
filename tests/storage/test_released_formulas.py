import pytest

from nestla.storage.format_1_formulas import released_products
from nestla.terms.parametric.coding import term_name


@pytest.mark.parametrize(
    ("text", "terms"),
    [
        ("(0 + x) + z - w", ["Intercept", "x", "z"]),
        ("0 + (1 + x):z", ["z", "x:z"]),
        ("(x + z - 1)^2", ["Intercept", "x", "z", "x:z"]),
        ("a/b + I(x * `k%%` %% 3) - 1", ["a", "I(x * `k%%` % 3)", "a:b"]),
    ],
)
def test_a_formula_in_a_released_file_has_the_terms_that_the_release_gave_it(text, terms):
    assert list(map(term_name, released_products(text))) == terms
