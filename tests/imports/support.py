import openpyxl


def save_workbook(path, rows, **number_formats):
    """Write `rows` to a workbook with one sheet. `number_formats` are keyed by cell, such as B2."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell, number_format in number_formats.items():
        workbook.active[cell].number_format = number_format
    workbook.save(path)
    return path
