import openpyxl
import pytest

from ray_notify.campaigns.uploads import store_upload
from ray_notify.catalog.template import Template
from ray_notify.users.repository import put_user
from tests.system import build_template_source

TEMPLATE_SOURCE = """
[params]
code = "string"
points = "integer"
amount = "number"
[locales.en]
push.body = "{code} {points} {amount}"
"""


@pytest.fixture
async def get_rejects(backend):
    for user in "ab":
        await put_user(backend, user, {})

    async def upload_file(path):
        template = Template("t", build_template_source("marketing", TEMPLATE_SOURCE), "en")
        return (await store_upload(backend, template, path)).rejects

    return upload_file


async def test_a_row_with_an_ambiguous_cell_is_rejected(get_rejects, tmp_path):
    rows = ["id;code;points;amount", "a;007;12;5", "b;x;1.000;1", "b;x;1;1.234"]
    text = "\n".join([*rows, "b;1.23457E+11;1;1", "b;#REF!;1;1"])
    causes = ("line 3: param 'points' is ambiguous", "thousands", "lost digits", "#REF!")
    for separator in ";,":
        (path := tmp_path / "a.csv").write_text(text.replace(";", separator))
        for cause, reject in zip(causes, await get_rejects(path), strict=True):
            assert cause in reject


async def test_a_code_that_a_workbook_pads_with_zeros_keeps_them(idle_system, get_rejects, tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["id", "code", "points"], ["a", "00123", 5], ["b", 123, 5]):
        workbook.active.append(row)
    workbook.active["B3"].number_format = "00000"
    workbook.save(tmp_path / "a.xlsx")
    assert await get_rejects(tmp_path / "a.xlsx") == []
    stored = await idle_system.backend.general_pool.fetchval("SELECT array_agg(params) FROM upload_rows")
    assert stored == [{"code": "00123", "points": 5}] * 2


async def test_a_row_that_a_changed_template_rejects_is_deleted_from_the_upload(backend, tmp_path):
    for user_id in "ab":
        await put_user(backend, user_id, {})
    (path := tmp_path / "a.csv").write_text("id,code\na,7\nb,x\n")
    counts = []
    for text in (TEMPLATE_SOURCE, TEMPLATE_SOURCE.replace('code = "string"', 'code = "integer"')):
        upload = await store_upload(
            backend, Template("t", build_template_source("marketing", text), "en"), path
        )
        counts.append((upload.rows, upload.users, upload.rejected))
    assert counts == [(2, 2, 0), (2, 1, 1)]
