import pytest

from jaxplace._sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("16GB", 16 * 10**9),
        ("16 GiB", 16 * 2**30),
        ("1.5g", 3 * 2**29),
        (" 64mib ", 2**26),
        ("2Gi", 2**31),
        ("1_000 bytes", 1000),
        ("0", 0),
        (512, 512),
        ("16e9", 16 * 10**9),
        (16e9, 16 * 10**9),
        (0.75 * 2**34, 3 * 2**32),
        (0.9 * 2**20, 943718),
    ],
)
def test_sizes_read_as_people_type_them(text, nbytes):
    assert parse_size(text) == nbytes


@pytest.mark.parametrize(
    "text", ["", "lots", "-1GB", "1,5GB", "16 GiBs", -1, True, None, 1.5, "0.75", float("nan"), "1e999"]
)
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ValueError, match=r"is not a size.*16GiB"):
        parse_size(text)


def test_formatting():
    assert [format_size(n) for n in (0, 1023, 1536, 2**34)] == ["0 B", "1023 B", "1.5 KiB", "16.0 GiB"]
