import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.errors import InputError
from workbench.memory.sizes import format_size, parse_size

TYPED = {
    "1.5GiB": 1_610_612_736,
    "512 MB": 512_000_000,
    "8gb": 8_000_000_000,
    "8G": 8_589_934_592,
    "2Gi": 2_147_483_648,
    " 1\N{NO-BREAK SPACE}kib ": 1024,
    ".5 TiB": 549_755_813_888,
    "4.1 MB": 4_100_000,  # Floats give one less.
    "1e9": 1_000_000_000,
    "1_000 bytes": 1000,
    "0": 0,
    4096: 4096,
    2.5e9: 2_500_000_000,
    np.int64(7): 7,
}
BAD_TEXT = ["", "GiB", "-1GiB", "1.5", "1,5 GB", "1 GiB 2", "1PB", "1iB", "1e99", "nan", "9" * 5000]


@pytest.mark.parametrize(("typed", "size"), TYPED.items())
def test_a_size_is_read_as_people_type_it(typed, size):
    assert parse_size(typed) == size
    assert type(parse_size(typed)) is int


@pytest.mark.parametrize(
    "bad", [*BAD_TEXT, -1, 2**63, float("nan"), float("inf"), True, None, b"1", [1]], ids=lambda bad: repr(bad)[:12]
)
def test_anything_else_is_refused_briefly_and_by_name(bad):
    with pytest.raises(InputError, match=r"^limit is .{1,60}; give a number of bytes"):
        parse_size(bad, "limit")


@pytest.mark.parametrize(
    ("size", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.50 KiB"), (2**29, "512 MiB"), (16e9, "14.9 GiB"), (-(2**20), "-1.00 MiB")],
)
def test_a_size_prints_to_three_figures(size, text):
    assert format_size(size) == text


@given(st.integers(0, 2**50))
def test_a_size_printed_as_the_least_that_would_do_does_when_typed_back(size):
    assert size <= parse_size(format_size(size, at_least=True)) <= size * 1.011
