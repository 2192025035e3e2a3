"""Reading tables, converting their cells, and building a cohort from them."""

import csv
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurosvm.dataset.cohort_builder import build_cohort, select_eligible
from neurosvm.dataset.samples import SampleTable
from neurosvm.dataset.table_reader import read_table
from neurosvm.errors import InputError
from neurosvm.settings import Analysis

ROWS = [
    ["participant_id", "group", "age", "city"],
    ["007", "None", "31.5", "São Paulo"],
    ["010", "Depressão", "n/a", "Brasília, DF"],
    ["011", "None", "40", "Goiânia"],
    ["012", "Depressão", "28.25", ""],
]


def assert_matches_rows(table):
    assert table["participant_id"].to_list() == ["007", "010", "011", "012"]
    assert table["group"].to_labels() == ["None", "Depressão"] * 2
    np.testing.assert_array_equal(table["age"].to_numbers(), [31.5, np.nan, 40, 28.25])
    assert table["city"].to_list() == ["São Paulo", "Brasília, DF", "Goiânia", None]


@given(
    st.sampled_from("\t,;"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sets(st.sampled_from(["title", "blank lines", "padding", "upper", "commas"])),
)
def test_every_text_format_gives_the_same_table(tmp_path_factory, delimiter, encoding, line_terminator, variations):
    rows = [[cell.upper() for cell in ROWS[0]] if "upper" in variations else ROWS[0], *ROWS[1:]]
    if "commas" in variations:
        rows = [[cell.replace(".", ",") for cell in row] for row in rows]
    if "padding" in variations:
        rows = [[f" {cell} " for cell in row] for row in rows]
    if "blank lines" in variations:
        rows = [*rows[:2], [], [""] * 4, *rows[2:], []]
    if "title" in variations:
        rows = [["Our study"], [], *rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_terminator).writerows(rows)
    path = tmp_path_factory.mktemp("tables") / "table.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert_matches_rows(read_table(path))


def test_a_workbook_gives_the_same_table(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Our study"], [], *ROWS):
        workbook.active.append([float(cell) if "." in cell else cell for cell in row])
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "table.xlsx")
    assert_matches_rows(read_table(tmp_path / "table.xlsx"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\tx\na\t1\nb\t2\nc\tten\n", "line 4: 'ten' in column 'x' is not a number"),
        ("id\tx\na\t1,250\nb\t1,400\n", "line 2: '1,250' .* thousands separator"),
        ("id;x;y\na;1.250;0,5\nb;1.400;0,7\n", "line 2: '1.250' .* thousands separator"),
        ("id,x\na,4\u202f110.5\nb,4\u202f020.5\n", "line 2: .* is not a number"),
        ("id,x\na,1\nb,2,5\n", "line 3: 3 cells"),
        ("id,x,y\na,1,2\nb,2\nc,3\n", "line 3: 2 cells"),
        ("id,x,x\na,1,2\n", "more than one column is called 'x'"),
        ("id,x\n", "no rows of data"),
    ],
)
def test_an_invalid_table_error_names_the_line_and_cell(tmp_path, text, message):
    (tmp_path / "table.csv").write_text(text)
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        read_table(tmp_path / "table.csv")["x"].to_numbers()


@pytest.mark.parametrize(
    ("labels", "case"),
    [
        (("control", "adhd"), "adhd"),
        (("HC", "AD"), "AD"),
        (("1", "0.0"), "1"),
        (("10", "2"), "10"),
        (("F", "m"), "m"),
        (("Never-Depressed Control", "MDD"), "MDD"),
    ],
)
def test_the_case_level_is_inferred_from_the_labels(tmp_path, labels, case):
    (tmp_path / "t.csv").write_text("id,group\n" + "".join(f"p{row},{labels[row % 2]}\n" for row in range(8)))
    analysis = Analysis(target="group")
    cohort = build_cohort(select_eligible(SampleTable.from_table(read_table(tmp_path / "t.csv")), analysis), analysis)
    assert cohort.design.target.levels[1] == case


def test_real_participants_tables_read_as_pandas_reads_them(real_data):
    paths = sorted((real_data / "participants").iterdir())
    assert len(paths) == 7
    for path in paths:
        table = read_table(path)
        expected = pd.read_csv(path, sep="\t", dtype=str)
        assert table.names == list(expected.columns.str.strip())
        for position, (_, values) in enumerate(expected.items()):
            column = table.get_column(position)
            assert column.to_list() == [None if pd.isna(value) else value.strip() for value in values], (
                path,
                column.name,
            )
