"""A table as people save it trains like a clean one, and what can't be read is named."""

import re

import numpy as np
import pandas as pd
import pytest

from orchestrator import InputError
from orchestrator.workloads.training_table import read_table
from tests.workloads.sample_data import table_rows, write_table

ROWS = list(table_rows())
COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
SAVED = {
    "semicolons and decimal commas": {"rows": COMMAS, "separator": ";"},
    "byte-order mark": {"encoding": "utf-8-sig"},
    "title": {"top": "Wines of 2024,,,\n\n"},
    "empty rows": {"rows": [*ROWS[:5], [""] * 4, [], *ROWS[5:], [""] * 4]},
    "Unicode text": {"separator": "\t", "encoding": "utf-16", "newline": "\r\n"},
    "labels typed by hand": {"rows": [[*row[:3], f" {row[3].title()}"] for row in ROWS[:9]] + ROWS[9:]},
    "money": {"rows": [[row[0], f'"{float(row[1]):,}"', f"${row[2]}", row[3]] for row in ROWS]},
    "negatives in brackets": {"rows": [[re.sub("-(.*)", r"(\1)", cell) for cell in row] for row in ROWS]},
    "trailing minus": {"rows": [[re.sub("-(.*)", r"\1-", cell) for cell in row] for row in ROWS]},
    "all at once": {"rows": [[], *COMMAS], "separator": ";", "top": "Wines\n", "encoding": "cp1252", "newline": "\r\n"},
}


def read(tmp_path, text, label=None):
    (tmp_path / "typed.csv").write_text(text)
    return read_table(tmp_path / "typed.csv", label)


def assert_same(table, clean):
    np.testing.assert_array_equal(table.inputs, clean.inputs)
    np.testing.assert_array_equal(table.targets, clean.targets)
    assert table.outputs == clean.outputs


def test_numbers_are_standardised_and_text_is_one_hot(tmp_path):
    table = read(tmp_path, "size,fixed,colour,pet\n1,7,red,dog\n1,7,blue,cat\n5,7,red,cat\n5,7,red,dog\n")
    assert table.inputs.tolist() == [[-1, 0, 0, 1], [-1, 0, 1, 0], [1, 0, 0, 1], [1, 0, 0, 1]]
    assert (table.targets.tolist(), table.outputs) == ([1, 0, 0, 1], 2)


@pytest.mark.parametrize(
    ("labels", "outputs"), [("3 7 3 7 9 9", 3), ("0.5 1.5 0.5 1.5 0.5 1.5", 1), ("10 25 31 47 58 66", 1)]
)
def test_a_few_whole_numbers_are_classes_and_others_are_predicted(tmp_path, labels, outputs):
    rows = "".join(f"{label},{x}\n" for x, label in enumerate(labels.split()))
    assert read(tmp_path, "Target,x\n" + rows, "target").outputs == outputs


@pytest.mark.parametrize("label", [None, "price"])
@pytest.mark.parametrize("how", SAVED)
def test_csv_as_people_save_it(tmp_path, how, label):
    saved = read_table(write_table(tmp_path / "saved.csv", **SAVED[how]), label)
    assert_same(saved, read_table(write_table(tmp_path / "clean.csv"), label))


@pytest.mark.parametrize("name", ["indexed.csv", "table.parquet", "table.xlsx"])
def test_what_pandas_writes(tmp_path, name):
    clean = write_table(tmp_path / "clean.csv")
    frame, path = pd.read_csv(clean).astype({"kind": "category"}), tmp_path / name
    frame.index = frame.index.to_numpy() ** 2
    {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](path)
    assert_same(read_table(path, None), read_table(clean, None))


@pytest.mark.parametrize("cell", ["1O.5", "n/a", "#DIV/0!", "inf"])
def test_an_unreadable_cell_is_named_by_its_row_in_the_file(tmp_path, cell):
    rows = [*ROWS[:3], [], ["1.0", cell, "2.0", "red"], *ROWS[3:]]
    with pytest.raises(InputError, match=f"row 7, column 'weight': '{cell}' is not a number"):
        read_table(write_table(tmp_path / "bad.csv", rows, top="Wines\n"), None)


def test_gaps_are_filled_and_identifiers_left_out_with_a_warning(tmp_path, caplog):
    tickets = ["11", "12", "13", "14", "A/5", "PC 1", "PC 2", "C 7"]
    rows = zip(tickets, ["1", "", "5", "NA", "1", "5", "1", "5"], "abababab", strict=True)
    table = read(tmp_path, "ticket,age,y\n" + "\n".join(map(",".join, rows)))
    assert table.inputs.ravel().tolist() == [-1, 0, 1, 0, -1, 1, -1, 1]
    assert "Left out the column 'ticket'" in caplog.text
    assert "cells of 'age' (2)" in caplog.text


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("x,y\n1,a\n2,\n3,b\n", None, "row 3, column 'y': the label is missing"),
        ("x,y\n1,a\n2,a\n", None, "every row has the same 'y'"),
        ("x,y\n1,a\n2,b\n", "z", "column 'z'. Use one of 'x', 'y'"),
        ("y,y\n1,a\n2,b\n", "y", "2 columns are called 'y'"),
        ("name,y\nAda,1\nBo,2\nCy,1\n", None, "nothing to predict 'y' from"),
        ("x;y\n1,480;a\n2;b\n", None, "row 2, column 'x': '1,480' could be"),
    ],
)
def test_a_table_that_cannot_train_says_why(tmp_path, text, label, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, label)


def test_bad_parquet(tmp_path):
    pd.DataFrame({"x": [1.0, np.inf], "y": ["a", "b"]}).to_parquet(tmp_path / "infinite.parquet")
    with pytest.raises(InputError, match="row 2, column 'x'"):
        read_table(tmp_path / "infinite.parquet", None)
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read_table(write_table(tmp_path / "text.parquet"), None)
