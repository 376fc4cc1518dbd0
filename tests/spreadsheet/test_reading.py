import contextlib
import datetime
import io

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.spreadsheet import UnclearNumber, read_sheet

CLEAN = "café,width,score\nab,1,1480.5\ncd,2,0.25\n"
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "cp1252 crlf": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "decimal commas": "café;width;score\nab;1;1.480,5\ncd;2;0,25\n".encode(),
    "tabs and decimal commas": "café\twidth\tscore\nab\t1\t1\u00a0480,5\ncd\t2\t0,25\n".encode(),
    "thousands": 'café, width, score\nab, 1, "1,480.5"\ncd, 2, 0.25'.encode(),
    "sep line": ("sep=^\n" + CLEAN.replace(",", "^")).encode(),
    "title": ("Results, by me\n\n" + CLEAN).encode(),
    "padded title": ("Results,,\nExported,2024,\n,,\n" + CLEAN + ",,\n").encode(),
    "empty columns": ",café,width,,score,\n,ab,1,,1480.5,\n\n,cd,2,,0.25,\n".encode(),
    "markdown": "So:\n\n|café|width|score|\n|:--|--:|---|\n| ab | 1 | **1,480.5** |\n|cd|2|0.25|\nOK?".encode(),
    "bare markdown": "café | width | score\n--|--|--\nab | 1 | 1480.5\ncd | 2 | 0.25\n".encode(),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "coloured": CLEAN.replace("ab", "\x1b[1;32mab\x1b[0m").encode(),
    "comment": CLEAN.replace("cd", "# after lunch\ncd").encode(),
    "box": ("\u2502" + CLEAN.replace(",", "\u2502").replace("\n", "\u2502\n\u2502"))[:-1].encode(),
    "aligned": "café   width   score\nab     1       1480.5\ncd     2       0.25\n".encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_table(form):
    sheet = read_sheet(SAVED[form])
    assert sheet.header == ["café", "width", "score"]
    assert [(a, sheet.number(b), sheet.number(c)) for a, b, c in sheet.rows] == [("ab", 1, 1480.5), ("cd", 2, 0.25)]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "gpus,time\n1,250 µs\n2,300 µs"),
        ("cp1252", "setup,img/s\n1\u00d7 V100,100 ± 3\n2\u00d7 V100,190 ± 4"),
        ("cp1252", "modèle,durée (µs)\nréseau,250\nréseau,300"),
        ("cp1251", "модель,gpus,img/s\nбольшая,1,100\nбольшая,2,150"),  # noqa: RUF001
        ("shift_jis", "model,gpus,img/s\n画像分類,1,100\n画像分類,2,150"),
        ("gbk", "model,gpus,img/s\n图像分类,1,100\n图像分类,2,150"),
    ],
)
def test_each_language_keeps_its_letters(encoding, text):
    for saved_as in (encoding, "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        sheet = read_sheet(text.encode(saved_as))
        assert [sheet.header, *sheet.rows] == [line.split(",") for line in text.split("\n")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_far_down_a_long_file(encoding):
    assert read_sheet(("a,b\n" + f"{'x' * 999},2\n" * 300 + "café,1\n").encode(encoding)).rows[-1] == ["café", "1"]


def test_rows_know_their_lines():
    assert read_sheet(b'Title\n\na,b\n"two\nlines",1\n\nc,2\n').lines == [4, 7]


def test_excel_finds_the_table_among_worksheets():
    book = openpyxl.Workbook()
    book.active.append(["About this workbook"])
    data = book.create_sheet("Data")
    for row in (["Report"], [], [None, "a", "b"], [None, 1.0, 1.234], [None, 2, datetime.timedelta(minutes=2)]):
        data.append(row)
    data.append([None, 3, datetime.time(1, 2, 3)])
    book.create_sheet("Old").sheet_state = "hidden"
    for _ in range(9):
        book["Old"].append(["x", 1])
    book.save(saved := io.BytesIO())
    sheet = read_sheet(saved.getvalue())
    assert (sheet.header, sheet.lines) == (["a", "b"], [4, 5, 6])
    assert sheet.rows == [["1", "1.234"], ["2", "120.000000 s"], ["3", "3723.000000 s"]]
    assert sheet.worksheet == "Data"
    assert sheet.other_worksheets == ("Sheet",)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a;b\n1,480;2,5", 1.48), ("a;b\n1,480;2.5", 1480), ("a;b\n1.480;2,5", 1480), ("a,b\n1.480,2", 1.48)],
)
def test_other_numbers_settle_the_decimal_mark(text, value):
    sheet = read_sheet(text.encode())
    assert sheet.number(sheet.rows[0][0]) == value


def test_a_number_that_nothing_settles_is_refused():
    with pytest.raises(UnclearNumber, match=r"1\.48 or 1480"):
        read_sheet(b"a;b\n1,480;950").number("1,480")
    with pytest.raises(UnclearNumber):
        read_sheet(b"a\tb\n1,5\t2.5").number("1,480")


def test_a_typeset_minus():
    assert read_sheet(CLEAN.encode()).number("\u22121.5") == -1.5


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "1,2,4", "1.2.3", "12 34", "cat"])
def test_what_is_no_number(text):
    with pytest.raises(ValueError, match="number"):
        read_sheet(CLEAN.encode()).number(text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"a,b\n", "no rows"),
        (b"a,b\n1,2\n3,4\n5,6,7\n", "line 4: 3 cells"),
        (b'a,b\n1,2\n3,"4\n5,6\n', "line 3: a quotation mark"),
        (b"PK\x03\x04 cut short", "Excel"),
        (bytes(range(256)) * 9, "not a text table"),
    ],
)
def test_messages_name_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        read_sheet(data, name="t.csv")


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.binary(max_size=60) | st.text('ab12.,;|-"\t\n\r #=sep`', max_size=60).map(str.encode))
def test_any_bytes_give_a_rectangle_or_a_message(data):
    with contextlib.suppress(InputError):
        sheet = read_sheet(data)
        assert {len(row) for row in sheet.rows} == {len(sheet.header)}
        assert len(sheet.lines) == len(sheet.rows)
