"""Tables as other programs save them: every record is read, and each column is typed by its role in the model."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import nestla
from nestla.data.files.cells import PLAIN, Reading
from nestla.data.files.tables import read_table
from nestla.data.files.text import decoded

SAMPLES = Path(__file__).with_name("samples")
TABLE = pd.DataFrame({"y": [1.5, -2.25, 3.0, 4.5], "x": [10.0, -999.0, 30.5, 7.0], "g": ["Orléans", "St Malo"] * 2})
WANTED = {"y": False, "x": False, "g": True}
CSV = TABLE.to_csv(index=False, lineterminator="\n")


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="t.csv", wanted=WANTED, **options):
    """The content is text, bytes, or a function that writes a file of the given name."""
    if callable(content):
        content(name)
    else:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_table(Path(name), wanted, Reading(**options))[0]


def zipped(**files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def book(**sheets):
    """A sheet that is named as one of Excel's states is put in that state."""
    made = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = made.create_sheet(name)
        sheet.sheet_state = name if name in ("hidden", "veryHidden") else "visible"
        for row in rows:
            sheet.append(list(row))
    made.save(file := io.BytesIO())
    return file.getvalue()


def parts(name):
    Path(name).mkdir()
    Path(name, "_SUCCESS").touch()
    for index in range(2):
        TABLE[2 * index : 2 * index + 2].convert_dtypes().to_parquet(f"{name}/part-{index}.parquet")


ROWS = [TABLE.columns, *TABLE.itertuples(index=False)]
FORMATS = {
    "t.dta": lambda name: TABLE.astype({"x": "float32", "g": "category"}).to_stata(name, write_index=False),
    "t.sav": lambda name: pyreadstat.write_sav(TABLE, name),
    "t.zsav": lambda name: pyreadstat.write_sav(TABLE, name, compress=True),
    "t.xpt": lambda name: pyreadstat.write_xport(TABLE, name),
    "t.dta.gz": lambda name: TABLE.to_stata(name),
    "t.feather": TABLE.to_feather,
    "t.PARQUET": TABLE.to_parquet,
    "t.parquet.gzip": TABLE.to_parquet,
    "parts": parts,
    "t.rds": (SAMPLES / "table.rds").read_bytes(),
    "t.xls": (SAMPLES / "table.xls").read_bytes(),
    "t.ods": (SAMPLES / "table.ods").read_bytes(),
    "hidden.xlsx": book(veryHidden=ROWS[:2], data=ROWS, hidden=ROWS[:3]),
    "text.xls": TABLE.to_csv(sep="\t"),
    "t.csv.xz": lzma.compress(CSV.encode()),
    "t.csv.bz2": bz2.compress(CSV.encode()),
    "t.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "mac.zip": zipped(**{"data/": "", "data/t.csv": CSV, "__MACOSX/data/._t.csv": "?"}),
    "book.zip": zipped(**{"t.xlsx": book(data=ROWS)}),
    "windows.csv": CSV.encode("cp1252"),
    "spaces.txt": TABLE.to_csv(sep=" ", index=False),
    "aligned.txt": TABLE.assign(g='"' + TABLE.g + '"').to_string(index=False),
    "write.table.txt": TABLE.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "row names.tsv": TABLE.to_csv(sep="\t", index_label=False),
    "write.csv.csv": TABLE.to_csv(quoting=csv.QUOTE_NONNUMERIC),
    "rows end in commas.csv": CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "header ends in a comma.csv": CSV.replace("\n", ",\n", 1),
    "title.csv": "How y depends on x and g\n" + CSV,
    "notes.csv": TABLE.assign(note=['5" nail', 'a, "b"\nand c, d, e, f', "\n", ""]).to_csv(index=False),
    "inches.csv": CSV.replace("\n", ',5" nail\n'),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_table_and_matches_a_missing_code_by_value(name):
    found = read(FORMATS[name], name, missing=["-999"])
    assert_allclose(found[["y", "x"]].astype(float), TABLE[["y", "x"]].replace(-999, np.nan))
    assert list(found.g) == list(TABLE.g)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("t.")])
def test_a_file_that_is_cut_short_is_an_error_of_ours(name):
    read(FORMATS[name], name)
    with pytest.raises(nestla.ConfigurationError, match="cannot be read"):
        read(Path(name).read_bytes()[:30], name)


@pytest.mark.parametrize("values", [[7, -9, 2**60 + 1], ["7", "-9.0", "a"], pd.Categorical([7, -9, 8]), [7, -9.0, 0.5]])
def test_a_missing_code_leaves_the_other_values_exact(values):
    table = pd.DataFrame({"g": values})
    found = read(table.to_parquet, "t.parquet", missing=["-9", "refused"]).g
    assert (list(found.isna()), list(found.dropna())) == ([False, True, False], list(table.g[::2]))


@pytest.mark.parametrize(
    "content",
    [
        *(
            CSV + end
            for end in (
                "(4 rows)",
                "Source: INSEE, 2021\n\n",
                "All rights reserved,,\n",
                "Total,47.5,\n",
                "Note: a, b, c",
            )
        ),
        TABLE.to_csv(sep=" ", index=False) + "Source: the census of 2021",
        book(data=[*ROWS, [], ["* Figures are provisional"]]),
    ],
    ids=range(7),
)
def test_a_footer_is_left_out_with_a_warning(content):
    with pytest.warns(nestla.NestlaWarning, match="footer"):
        assert list(read(content).y) == list(TABLE.y)


FIRMS = "g,x,y\n" + "".join(f"firm {i},{10 + i},{20 + i}.5\n" for i in range(8))


@pytest.mark.parametrize("end", ["Total,108,", "Gesamt,108,192", ",108,192", "Sum,108,192\nAverage,13.5,24"])
def test_a_row_that_sums_up_the_others_is_left_out(end):
    with pytest.warns(nestla.NestlaWarning, match="footer"):
        assert len(read(FIRMS + end)) == 8


def test_a_record_is_kept_whatever_its_name():
    with pytest.warns(nestla.NestlaWarning, match="read as a record"):
        assert len(read(FIRMS + "Total,13.5,21")) == 9
    assert len(read(FIRMS + "Giant,500,900")) == 9
    assert len(read("g,x,y\n1,1,2\n2,2,3\ncontrol: a,3,4")) == 3
    assert len(read("g,x\n" + "".join(f"dose {i},{2**i}\n" for i in range(12)))) == 12


def test_last_rows_that_are_to_be_predicted_are_no_footer():
    assert list(read("g,y\nBern,1\nNew York,\n").g) == ["Bern", "New York"]


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("notes", [{19: '"see'}, {19: '"see', 40: '5"'}, {19: '"', 20: '"'}, {19: '"a', 59: '"b'}])
def test_a_stray_quote_is_an_error_that_names_its_line(separator, column, notes):
    rows = [["y", "x", "note"], *([str(i), "2.5", notes.get(i, "fine")] for i in range(60))]
    with pytest.raises(nestla.ConfigurationError, match="quote that opens on line 22"):
        read("Trial\n" + "\n".join(separator.join(np.roll(row, column)) for row in rows))


@pytest.mark.parametrize("row", ["1,2", "Bern,2", "Bern,BE", "1,2,a,b", "see below\n1,2,a"])
def test_a_ragged_row_is_an_error_that_names_its_line(row):
    with pytest.raises(nestla.ConfigurationError, match="line 7 has"):
        read(f"{CSV}\n{row}\n")


@settings(max_examples=200)
@given(st.lists(st.text('"a ', max_size=4), min_size=1, max_size=6), st.booleans())
def test_no_quotes_in_an_unused_column_lose_a_row(notes, is_first):
    rows = [("y", "note"), *enumerate(notes)]
    try:
        found = read("\n".join(f"{note},{y}" if is_first else f"{y},{note}" for y, note in rows))
    except nestla.ConfigurationError as error:
        assert "line" in str(error)
    else:
        assert list(found.y) == list(range(len(notes)))


@given(st.text("a1,\né€±µ℃ß廉\0", max_size=12), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_unicode_is_never_taken_for_another_encoding(text, encoding):
    assert decoded(f"x{text}".encode(encoding), "cp1251") == f"x{text}"


def days(*hours):
    return [pd.Timedelta(hours=hour) for hour in hours]


MONTHS = [pd.Timestamp("2021-01-01"), pd.Timestamp("2021-04-01")]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["37%", "5.5 %"], [0.37, 0.055]),
        (["37,5%", "1,250%"], [0.375, 0.0125]),
        (["$3,366.30", "-$5", "($1,000.00)"], [3366.3, -5, -1000]),
        (["₹1,25,000", "₹950"], [125000, 950]),
        (["£1,200", "£950"], [1200, 950]),
        (["1.200,50\xa0€", "3 €"], [1200.5, 3]),
        (["1'200.5", "1 200 000"], [1200.5, 1.2e6]),
        (["007.50", "012.25"], [7.5, 12.25]),
        (["01jan2021", "01APR2021"], MONTHS),
        (["01JAN21:00:00:00", "01APR21:00:00:00"], MONTHS),
        (["2021-01", "2021-04"], MONTHS),
        (["01/2021", "04/2021"], MONTHS),
        (["January 2021", "April 2021"], MONTHS),
        (["2021Q1", "2021Q2"], MONTHS),
        (["2021-01-01T09:00+09:00"], [pd.Timestamp("2021-01-01", tz="UTC")]),
        (["08:30", "17:15"], days(8.5, 17.25)),
        (["8:30 AM", "5:15 PM"], days(8.5, 17.25)),
        (["0:45:00", "26:00:00"], days(0.75, 26)),
        (["$5", "€5"], ["$5", "€5"]),
        (["5%", "5"], ["5%", "5"]),
        (["01", "010"], ["01", "010"]),
    ],
)
def test_a_covariate_that_spells_a_quantity_is_one(cells, values):
    for table in (pd.DataFrame({"x": cells}), pd.DataFrame({"x": cells, "y": 1})):
        assert list(read(table.to_csv(index=False)).x) == values


def test_a_date_format_turns_only_the_numbers_that_it_fits_into_dates():
    found = read("y,x\n12,20210101\n20210101,20210401", date_format="%Y%m%d")
    assert found.to_dict("list") == {"y": [12, 20210101], "x": MONTHS}


@pytest.mark.parametrize("content", ["y\tx\n1,5\t1.200", book(data=[("y", "x"), ("1,5", "1.200")])], ids=range(2))
def test_beside_decimal_commas_a_point_may_mark_thousands(content):
    with pytest.raises(nestla.DataContractError, match=r"1\.200 could be for thousands or decimals"):
        read(content)
    assert read(content, decimal=",").to_dict("list") == {"y": [1.5], "x": [1200]}


def test_the_options_apply_to_the_text_of_a_format_with_types():
    table = pd.DataFrame({"y": ["1,5", "2"], "x": ["01/01/2021", "01/04/2021"], "f": ["1", "2"]})
    found = read(table.to_parquet, "t.parquet", dict.fromkeys(table, False), decimal=",", date_format="%d/%m/%Y")
    assert found.to_dict("list") == {"y": [1.5, 2], "x": MONTHS, "f": ["1", "2"]}


def test_a_month_with_two_digits_needs_its_format():
    with pytest.raises(nestla.DataContractError, match="a year or a day"):
        read("x\nJan-21\nApr-21")
    assert list(read("x\nJan-21\nApr-21", date_format="%b-%y").x) == MONTHS


def test_the_times_of_a_workbook_are_durations():
    rows = [("y", "x"), (datetime.time(8, 30), datetime.timedelta(hours=50)), (datetime.time(0), days(1.5)[0])]
    assert read(book(data=rows)).to_dict("list") == {"y": days(8.5, 0), "x": days(50, 1.5)}


@pytest.mark.parametrize(
    "cells", [["1.1", "1.10"], ["07", "8"], ["1" * 20, "2" * 20], ["5%", "6%"], ["2021-03"], ["1 200", "1,2"]]
)
def test_a_grouping_keeps_labels_that_numbers_would_change(cells):
    assert list(read("\n".join(["g", *cells])).g) == cells


def test_the_keys_of_a_partitioned_directory_are_typed_by_their_roles():
    found = read(
        lambda name: TABLE.assign(x=[1, 2] * 2, g=["01", "01", "1", "1"]).to_parquet(name, partition_cols=["g", "x"]),
        "parts",
    )
    assert (list(found.g), list(found.x), list(found.y)) == (["01", "01", "1", "1"], [1, 2, 1, 2], list(TABLE.y))


def test_value_labels_make_a_factor_only_of_a_covariate_that_has_them_all():
    table = pd.DataFrame({"y": [0, 1, 1], "x": [20, 99, 30], "g": [2, 1, -9]})
    labels = {"y": {0: "alive", 1: "dead"}, "x": {99: "or more"}, "g": {1: "low", 2: "high", -9: "refused"}}
    pyreadstat.write_sav(table, "t.sav", variable_value_labels=labels)
    found = read(lambda _: None, "t.sav", missing=["-9"], notations={"y": PLAIN})
    assert (list(found.y), list(found.x), list(found.g.dropna())) == ([0, 1, 1], [20, 99, 30], ["high", "low"])
    assert list(found.g.cat.remove_unused_categories().cat.categories) == ["low", "high"]


def test_the_dates_and_factors_of_r_keep_their_kinds():
    found = read((SAMPLES / "table.rds").read_bytes(), "t.rds")
    assert (found.day[0], found.time[0]) == (MONTHS[0], pd.Timestamp("2021-01-01 09:00", tz="Asia/Tokyo"))
    assert (list(found.g.cat.categories), found.day.isna().sum()) == (["St Malo", "Orléans"], 1)


def test_an_encoding_that_is_named_may_look_like_ascii():
    assert list(read("g\n東京".encode("iso2022_jp"), encoding="iso2022_jp").g) == ["東京"]


def test_an_archive_of_several_files_needs_a_choice():
    content = zipped(**{"t.csv": CSV, "README": "About y"})
    assert len(read(content, "t.zip", sheet="t.csv")) == 4
    with pytest.raises(nestla.ConfigurationError, match=r"'t.csv', 'README'. Choose one with --sheet"):
        read(content, "t.zip")


ZEROS, ZERO_TEXT = pd.DataFrame({"y": np.zeros(200_000)}), b"y\n" + b"0\n" * 500_000
REPEATED = '<table:table-row table:number-rows-repeated="99999"><table:table-cell office:value-type="float"/>'
BOMBS = {
    "t.xz": lambda name: Path(name).write_bytes(lzma.compress(ZERO_TEXT)),
    "t.rds": lambda name: Path(name).write_bytes(gzip.compress(gzip.compress(ZERO_TEXT))),
    "t.zip": lambda name: Path(name).write_bytes(zipped(a=ZERO_TEXT)),
    "t.ods": lambda name: Path(name).write_bytes(zipped(a=ZERO_TEXT)),
    "repeated.ods": lambda name: Path(name).write_bytes(zipped(**{"content.xml": REPEATED})),
    "book.zip": lambda name: Path(name).write_bytes(zipped(**{"t.xlsx": zipped(a=ZERO_TEXT)})),
    "t.feather": lambda name: ZEROS.to_feather(name, compression="zstd"),
    "t.zsav": lambda name: pyreadstat.write_sav(ZEROS, name, compress=True),
}


@pytest.mark.parametrize("name", BOMBS)
def test_every_packed_format_has_the_limit_on_its_size(name, monkeypatch):
    monkeypatch.setattr("nestla.data.files.text.ALWAYS_UNPACKED", 1000)
    with pytest.raises(nestla.ConfigurationError, match="unpacks to more"):
        read(BOMBS[name], name)


def test_stray_quotes_are_found_among_rows_that_are_spaced_below_a_header_that_is_not():
    rows = [f"a, b, {note}" for note in ("fine", '"open', 'shut"', "fine")]
    with pytest.raises(nestla.ConfigurationError, match="quote that opens on line 3"):
        read("\n".join(["y,g,note", *rows]))


@pytest.mark.parametrize(("text", "code"), [("y;x\n1;0,5\n2;-99,9\n", "-99,90"), ("y,x\n1,50%\n2,-999%\n", "-999")])
def test_a_missing_code_matches_in_the_notation_of_its_column(text, code):
    assert_allclose(read(text, missing=[code]).x, [0.5, np.nan])
