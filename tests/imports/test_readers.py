import zipfile
from datetime import date

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from ray_notify.imports.readers import TableRow, read_table
from ray_notify.model.errors import InvalidError

EXPECTED_VALUES = [{"id": "007", "first_name": "Zoë, Jr"}, {"id": "8"}]


def read_rows(path, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row for batch in read_table(path, batch_rows=2).batches for row in batch]


def write_workbook(path, *sheets, number_format="General"):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
        sheet["A2"].number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", 'id,first_name\n007,"Zoë, Jr"\n8,\n', [2, 3]),
        (
            "a.csv",
            "\ufeffsep=;\r\nOur users\r\n\r\nUser ID;First Name;\r\n007; Zoë, Jr ;\r\n;;\r\n8;NULL;",
            [5, 7],
        ),
        ("a.tsv", "ID\tFirst-Name\r007\tZoë, Jr\rID\tFirst-Name\r8\t\r", [2, 4]),
        ("a.txt", ',id,"first\nname"\n0,007,"Zoë, Jr"\n1,8\n', [3, 4]),
        ("a.jsonl", '{"ID": "007", "First Name": "Zoë, Jr"}\n\n{"id": 8, "first_name": NaN}\n', [1, 3]),
    ],
)
def test_text_formats_and_dialects_give_the_same_rows(tmp_path, name, content, lines):
    assert read_rows(tmp_path / name, content) == [
        TableRow(line, values) for line, values in zip(lines, EXPECTED_VALUES, strict=True)
    ]


def test_a_workbooks_title_rows_and_other_sheets_are_skipped(tmp_path):
    rows = [[], [None, "Our users"], [None, "ID", "First name"], [None, "007", "Zoë, Jr"], [], [None, 8]]
    path = write_workbook(tmp_path / "a.xlsx", [["Notes"]], rows)
    assert read_rows(path) == [TableRow(4, EXPECTED_VALUES[0]), TableRow(6, EXPECTED_VALUES[1])]
    with pytest.raises(InvalidError, match="save one"):
        read_rows(write_workbook(path, rows, rows))


def test_a_number_that_a_spreadsheet_has_rounded_is_rejected(tmp_path):
    [row] = read_rows(write_workbook(tmp_path / "a.xlsx", [["id"], [12345678901234567]]))
    assert "lost digits" in row.error


@pytest.mark.parametrize(
    ("number_format", "expected_id"),
    [
        ("00000", "02134"),
        ("000", "2134"),
        (r"[<=99999]00000;00000\-0000", "02134"),
        (r"[<=999]000;00000\-0000", "00000-2134"),
        ('"No. "00000', "No. 02134"),
        ("#,##0.00000", "2134"),
        ('0 "of 100000"', "2134"),
        ("[$-10000]0;[Red]0;0;0", "2134"),
    ],
)
def test_a_padded_number_is_read_as_displayed(tmp_path, number_format, expected_id):
    [row] = read_rows(write_workbook(tmp_path / "a.xlsx", [["id"], [2134]], number_format=number_format))
    assert row.values == {"id": expected_id}


def test_a_formulas_error_is_neither_an_id_nor_a_header(tmp_path):
    [row] = read_rows(write_workbook(tmp_path / "a.xlsx", [["id"], ["#N/A"]]))
    assert row.error.startswith("id: #N/A")
    with pytest.raises(InvalidError, match="header's cell 2: #REF!"):
        read_rows(write_workbook(tmp_path / "a.xlsx", [["id", "#REF!"], ["a", "yes"]]))


def test_a_fraction_is_unreadable_in_a_workbook_whose_formats_are_unknown(tmp_path):
    text_cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'.format
    percentage_cell = '<table:table-cell office:value-type="percentage" office:value="0.15"/>'
    rows = [text_cell("id") + text_cell("discount"), text_cell("a") + percentage_cell]
    table = "".join(f"<table:table-row>{cells}</table:table-row>" for cells in rows)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Sheet1">{table}</table:table>')
    [row] = read_rows(tmp_path / "a.ods")
    assert "save it as xlsx" in row.values["discount"].cause


def test_parquet_types_become_json_values(tmp_path):
    columns = {
        "Id": [7.0, float("nan")],
        "born": [date(2000, 1, 2), None],
        "at": pyarrow.array([1, None], pyarrow.timestamp("ns", "UTC")),
        "tags": [["a"], ["b"]],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == [
        TableRow(
            1, {"id": "7", "born": "2000-01-02", "at": "1970-01-01T00:00:00+00:00", "tags": ["a"]}, None
        ),
        TableRow(2, {"tags": ["b"]}, "id: missing"),
    ]


def test_a_pandas_index_is_ignored_and_float32_keeps_its_decimal_value(tmp_path):
    columns = {"id": ["a"], "price": pyarrow.array([19.99], pyarrow.float32()), "__index_level_0__": [4]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert read_rows(tmp_path / "a.parquet") == [TableRow(1, {"id": "a", "price": 19.99})]


def test_an_invalid_row_does_not_affect_other_rows(tmp_path):
    text = 'id,name\n1,"Ann\n2,Bob\n3,"two\nlines"\n4,a,b\n1.2E+11,c\nfooter\n5,"open\n6,Eve\n'
    rows = read_rows(tmp_path / "a.csv", text)
    assert [(row.line, row.values["id"]) for row in rows if not row.error] == [
        (3, "2"),
        (4, "3"),
        (10, "6"),
    ]
    assert [row.line for row in rows if row.error] == [2, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", None, "No such file"),
        ("a.csv", "", "no column is named 'id'"),
        ("a.csv", "id,Email,email\n", "the headers 'Email' and 'email' name the same column"),
        ("a.csv", b"id\n" + b"1\n" * 20_000 + b"Zo\xeb\n", "not UTF-8"),
        ("a.csv", "id\n" + "x" * 2**21, "a line of over"),
        ("a.json", '[{"id": 1}]', "JSON Lines"),
        ("a.xlsx", "id\n1\n", "not a readable workbook"),
        ("a.parquet", "id\n1\n2\n3\n4\n", "Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_file_raises_before_any_row_is_read(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InvalidError, match=cause):
        read_table(tmp_path / name)
