import csv
import gzip
import re

import numpy as np
import pandas as pd
import pytest

from analysis.io.errors import InputError


def saved(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})


def respelled(frame, spell, **options):
    return saved(frame.assign(income=frame["income"].map(spell)), **options)


def with_line(text, place, line):
    lines = text.splitlines()
    return "\n".join([*lines[:place], line, *lines[place:]]) + "\n"


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


ORDINARY = {
    "semicolons": lambda f: saved(f, sep=";"),
    "tabs": lambda f: saved(f, sep="\t"),
    "pipes": lambda f: saved(f, sep="|"),
    "spaces": lambda f: saved(f, sep=" ", na_rep="NA"),
    "spaces after separators": lambda f: saved(f).replace(",", ", "),
    "spaces around separators": lambda f: saved(f).replace(",", " , "),
    "all quoted": lambda f: saved(f, quoting=csv.QUOTE_ALL),
    "rows quoted whole": lambda f: re.sub("(.+)", r'"\1"', saved(f)),
    "header as a remark": lambda f: "# " + saved(f, sep=" ", na_rep="NA"),
    "trailing separators": lambda f: saved(f).replace("\n", ",\n"),
    "excel's hint": lambda f: "sep=;\n" + saved(f, sep=";"),
    "crlf": lambda f: saved(f, lineterminator="\r\n"),
    "cr": lambda f: saved(f, lineterminator="\r").encode(),
    "no last line end": lambda f: saved(f).rstrip(),
    "bom": lambda f: saved(f).encode("utf-8-sig"),
    "cp1252": lambda f: saved(f).encode("cp1252"),
    "utf-16": lambda f: saved(f, sep="\t").encode("utf-16"),
    "utf-16 without bom": lambda f: saved(f).encode("utf-16-le"),
    "empty rows": lambda f: "\n" + with_line(saved(f), 9, "\n,,,,") + "\n,,,,\n",
    "title": lambda f: "Customers, May 2024\n\n" + saved(f),
    "padded title": lambda f: "Customers;;;;\nExported;today;;;\n;;;;\n" + saved(f, sep=";"),
    "title that names the target": lambda f: "bought\n" + saved(f),
    "units": lambda f: with_line(saved(f), 1, "years,$,,1/day,"),
    "dashes for units": lambda f: with_line(saved(f), 1, "-,-,,-,"),
    "full-width forms": lambda f: saved(f).replace("1", "\uff11").replace("Os", "\uff2fs", 3),
    "invisible differences": lambda f: saved(f).replace("o P", "o\u00a0 \u200bP", 3),
    "remarks": lambda f: "# exported\n" + with_line(saved(f), 9, "# checked"),
    "repeated header": lambda f: with_line(saved(f), 30, ",".join(f.columns)),
    "total": lambda f: saved(f) + "Total,123456,,,\n",
    "total in words of another language": lambda f: (
        saved(f) + f"{f.age.sum()},{f.income.sum()},合計,,\n"
    ),
    "utf-32": lambda f: saved(f).encode("utf-32"),
    "group names above": lambda f: "Person,,Place,Outcome,\n" + saved(f),
    "code fence": lambda f: f"```csv\n{saved(f)}```\n",
    "some trailing separators": lambda f: saved(f).replace("yes\n", "yes,\n"),
    "footer": lambda f: saved(f) + "\nSource: our survey\n",
    "pandas index": lambda f: saved(f, index=True),
    "r row names": lambda f: saved(f.set_axis(f.index + 1), index=True, index_label=False),
    "NA": lambda f: saved(f, na_rep="NA"),
    "?": lambda f: saved(f, na_rep="?"),
    "#N/A": lambda f: saved(f, na_rep="#N/A"),
    "decimal commas": lambda f: saved(f, sep=";", decimal=","),
    "quoted decimal commas": lambda f: saved(f, decimal=","),
    "thousands": lambda f: respelled(f, "{:,.2f}".format),
    "german thousands": lambda f: respelled(f, german, sep=";", decimal=","),
    "spaced thousands": lambda f: respelled(f, lambda v: f"{v:,.2f}".replace(",", "\u202f")),
    "currency": lambda f: respelled(f, "${:,.2f}".format),
    "exponents": lambda f: respelled(f, "{:.8E}".format),
    "plus signs": lambda f: respelled(f, "{:+}".format),
    "typographic minus": lambda f: saved(f).replace("-", "\u2212"),
    "accountants' minus": lambda f: re.sub(r"-([\d.]+)", r"(\1)", saved(f)),
}


@pytest.mark.parametrize("variant", ORDINARY)
@pytest.mark.slow
def test_ordinary_variant_gives_the_clean_result(load, people, variant):
    clean = load(people, target="bought")
    found = load(ORDINARY[variant](people), target="bought")
    assert found.fingerprint == clean.fingerprint
    for column, expected in zip(
        *(d.preprocessor.to_json()["columns"] for d in (found, clean)), strict=True
    ):
        spelling = dict.fromkeys(("unit", "decimal", "grouped"))
        assert column | spelling == expected | spelling


def test_cells_keep_their_values(load, batch):
    text = 'a;b;c;y\n1.234,5;12%;"x;""y""";1,5\n-2;0,5%;z;2\n'
    data = load(text, target="y", scaling="none", validation=0, test=0)
    expected = [[1234.5, 0.12, 1, 0], [-2, 0.005, 0, 1]]
    np.testing.assert_allclose(batch(data.splits["train"]), expected, rtol=1e-6)
    assert data.splits["train"].targets.tolist() == [[1.5], [2]]
    assert data.preprocessor.encoder.columns[2].categories == ['x;"y"', "z"]


@pytest.mark.parametrize("target", [-1, 4, "4"])
@pytest.mark.parametrize("title", ["", "Customers\n"])
def test_without_a_header_the_target_is_a_position(load, people, target, title):
    found = load(title + saved(people, header=False), target=target)
    assert found.fingerprint == load(people, target="bought").fingerprint


def test_header_is_found_when_the_target_is_a_position(load, people):
    assert load(saved(people), target=-1).fingerprint == load(people, target=-1).fingerprint


def test_header_of_years_can_be_declared(load):
    text = "2020,2021,2022\n" + "".join(f"{n * 3 % 7},{n * n},{n / 4}\n" for n in range(20))
    assert sum(map(len, load(text, target=-1, header=True).splits.values())) == 20


def test_compressed_file_and_parquet(load, people, tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(saved(people).encode()))
    people.astype({"city": "category"}).to_parquet(tmp_path / "t.parquet")
    clean = load(people, target="bought").fingerprint
    assert load(tmp_path / "t.csv.gz", target="bought").fingerprint == clean
    assert load(tmp_path / "t.parquet", target="bought").fingerprint == clean


def test_declared_layout_overrides_the_inferred(load, people):
    people["city"] = people["city"].replace({"Köln": "Łódź", "São Paulo": "Brno"})
    raw = ("a:b:c:d:bought\n" + saved(people, sep=":", na_rep="-999")).encode("cp1250")
    found = load(raw, target="bought", separator=":", skip_lines=1, encoding="cp1250", missing=-999)
    assert found.fingerprint == load(people, target="bought").fingerprint
    assert "Łódź" in found.preprocessor.encoder.columns[2].categories


@pytest.mark.parametrize("first", [",,Oslo,,yes", "-,-,Oslo,-,yes", "NA,NA,Lima,NA,yes"])
def test_first_row_of_missing_values_is_data_and_no_units(load, people, first):
    data = load(with_line(saved(people), 1, first), target="bought")
    assert sum(map(len, data.splits.values())) == 61


@pytest.mark.parametrize(
    ("encoding", "target", "city"),
    [("cp1250", "płaci", "Łódź"), ("cp1251", "купил", "Москва"), ("cp932", "購入", "ソウル")],
)
def test_code_page_is_told_by_the_target_or_else_asked_for(load, people, encoding, target, city):
    people = people.assign(city=np.resize([city, "Oslo"], 60)).rename(columns={"bought": target})
    raw = saved(people).encode(encoding)
    assert load(raw, target=target).preprocessor.encoder.columns[2].categories == ["Oslo", city]
    if encoding != "cp1250":
        try:
            (said,) = load(raw, target=-1).warnings
        except InputError as error:
            said = str(error)
        assert "set data.encoding" in said
        assert (
            city
            in load(raw, target=-1, encoding=encoding).preprocessor.encoder.columns[2].categories
        )


@pytest.mark.parametrize("other", ["OSLO", "Oslo."])
def test_categories_that_differ_in_case_or_a_full_stop_are_reported(load, people, other):
    data = load(saved(people).replace("Oslo", other, 5), target="bought")
    assert "count as two categories" in data.warnings[0] and other in data.warnings[0]


def test_number_that_reads_two_ways_needs_the_decimal_mark(load, batch):
    text = "a;y\n1,234;u\n5,678;v\n"
    with pytest.raises(InputError, match=r"line 2.*'1,234'.*1234 or 1\.234.*data\.decimal"):
        load(text, target="y", validation=0, test=0)
    for mark, first in ((".", 1234), (",", 1.234)):
        data = load(text, target="y", decimal=mark, scaling="none", validation=0, test=0)
        assert batch(data.splits["train"])[0, 0] == pytest.approx(first)


BROKEN = {
    "is empty": lambda f: "\n\n",
    "header and no rows": lambda f: saved(f[:0]),
    "line 10: 4 cells where the table has 5": lambda f: with_line(saved(f), 9, "1,2,Oslo,yes"),
    "line 10: 6 cells": lambda f: with_line(saved(f), 9, "1,2,5,Oslo,3,yes"),
    "line 10: a quotation mark": lambda f: with_line(saved(f), 9, '1,2,"Oslo,3,yes'),
    "line 10: column 'income' holds '12o'": lambda f: with_line(saved(f), 9, "1,12o,Oslo,3,yes"),
    "line 10: column 'income' holds 'inf'": lambda f: with_line(saved(f), 9, "1,inf,Oslo,3,yes"),
    "several columns called 'age'": lambda f: saved(f.rename(columns={"city": "age"})),
    "Did you mean 'bougt'": lambda f: saved(f.rename(columns={"bought": "bougt"})),
    "no header": lambda f: saved(f, header=False),
    "line 60 holds a NUL byte": lambda f: with_line(saved(f), 59, "1,2,Oslo\0,3,yes"),
    "which is not a finite number": lambda f: saved(f, sep=";").replace(".", ",", 50),
    "workbook": lambda f: b"PK\x03\x04 a spreadsheet",
    "not JSON with one object per row": lambda f: f.to_json(orient="records", lines=True)[:-9],
    "XML or HTML": lambda f: "<!DOCTYPE html>\n<p>Not found</p>",
    "not readable Parquet": lambda f: b"PAR1 cut short",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_broken_file_names_the_cause(load, people, cause):
    with pytest.raises(InputError, match=re.escape(cause)) as caught:
        load(BROKEN[cause](people), target="bought")
    assert "\n" not in str(caught.value)


def test_line_breaks_inside_a_cell(load, people):
    people["city"] = people["city"].replace({"Oslo": "Oslo,\nNorway"})
    assert load(saved(people), target="bought").fingerprint == load(people, target=-1).fingerprint


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%d %b %Y"])
def test_dates_become_days(load, batch, form):
    days = pd.date_range("2024-01-05", periods=20, freq="5D")
    text = saved(pd.DataFrame({"day": days.strftime(form), "y": np.arange(20) / 3}))
    data = load(text, target="y", scaling="none", validation=0, test=0)
    assert batch(data.splits["train"])[:, 0].tolist() == list(range(19727, 19827, 5))


def test_dates_that_do_not_tell_day_from_month(load):
    with pytest.raises(InputError, match="no date tells day from month"):
        load("day,y\n" + "".join(f"0{n}/02/2024,{n}.5\n" for n in range(1, 9)), target="y")


def test_mixed_encodings_are_pointed_out(load, people):
    raw = saved(people).encode() + b"1,2,K\xf6ln,3,yes"
    assert "as cp1252 it holds 'Ã" in load(raw, target="bought").warnings[0]


@pytest.mark.parametrize(
    ("last", "rows"),
    [
        ("sum,7,0.8", 21),
        ("Total,190,47.5", 20),
        ("All,190,47.5", 20),
        ("rent,,0.8", 21),
        ("#3,,1", 21),
    ],
)
def test_a_total_is_a_row_whose_numbers_are_totals(load, last, rows):
    text = "kind,a,y\n" + "".join(f"{('rent', 'car')[n % 2]},{n},{n / 4}\n" for n in range(20))
    assert sum(map(len, load(text + last, target="y").splits.values())) == rows


@pytest.mark.parametrize("target", [-1, "y"])
def test_a_header_with_empty_cells_is_a_header(load, target):
    text = ",,,y\n" + "".join(f"{1970 + n},{n % 3},{n % 4},{n / 4}\n" for n in range(20))
    data = load(text, target=target)
    assert (data.info.names, data.info.input_shape) == (["y"], [3])


def test_aligned_numbers_before_a_tab_and_a_quoted_name(load, batch):
    text = "".join(f' {n}.5   {n % 3}      {n}00.  1\t"model {n % 2}"\n' for n in range(1, 21))
    data = load(text, target=0, scaling="none", validation=0, test=0)
    assert batch(data.splits["train"])[0].tolist() == [1, 100, 1, 0, 1]


def test_rows_that_spill_into_unnamed_columns_are_pointed_out(load):
    text = "a,b,y,\n" + "".join(f"{n},{n},5,0.5\n{n},3,0.25,\n" for n in range(20))
    assert (
        "spill past 'y' into 'Unnamed: 3'" in load(text, target="y", task="regression").warnings[0]
    )


def test_lines_are_counted_through_line_breaks_and_ragged_rows(load, people):
    text = with_line(saved(people), 5, '1,2,"Os\nlo",3,yes,\n# note\n\n1,12o,Oslo,3,yes')
    with pytest.raises(InputError, match="line 12: column 'income' holds '12o'"):
        load("Title\n\n" + text, target="bought")


def test_a_value_that_spells_the_target_is_not_the_header(load):
    text = ",a\\E,y\n" + "".join(f"{n},{n / 7},{'yn'[n % 2]}\n" for n in range(20))
    assert len(load(text, target="y", validation=0, test=0).splits["train"]) == 20


@pytest.mark.parametrize(("header", "separator"), [("# x y", " "), ("x y", " "), ("x§y", "§")])
def test_two_columns_apart_by_a_space_or_a_declared_sign(load, header, separator):
    text = "".join(f"\n{n % 7}{separator}{n % 2}" for n in range(20))
    data = load(header + text, target=-1, separator=separator.strip() or None)
    assert data.preprocessor.encoder.layout == ["x", "y"]
