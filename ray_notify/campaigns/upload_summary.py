"""Formats the summary and warnings that the CLI and the console show for an uploaded audience file."""

from ray_notify.model.campaigns import Upload


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_upload_summary(upload: Upload) -> str:
    summary = (
        f"Read {format_count(upload.rows, 'row')}: {format_count(upload.users, 'user')}, "
        f"{format_count(upload.repeats, 'repeat')} and {upload.rejected:,} left out. "
        f"Params from the file: {', '.join(upload.params) or 'none'}."
    )
    return summary + f" Ignored columns: {', '.join(upload.ignored_columns)}." * bool(upload.ignored_columns)


def list_upload_warnings(upload: Upload) -> list[str]:
    return [
        *(
            f"the param {name!r} has no column, and the column {column!r} is ignored: rename it if it is that param"
            for name, column in upload.misnamed_columns.items()
        ),
        *(
            f"the column {name!r} is blank for {format_count(user_count, 'user')}"
            for name, user_count in upload.blank_cells.items()
        ),
    ]
