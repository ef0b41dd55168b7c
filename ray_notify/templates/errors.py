"""The error that renderers raise."""

from ray_notify.model.errors import NotifyError


class RenderError(NotifyError):
    """`reason` is a short code that is safe to store.

    If `is_template_error`, the template is broken and the message is held. Otherwise the recipient's data is invalid.
    """

    def __init__(self, reason: str, is_template_error: bool, detail: str = "") -> None:
        super().__init__(reason, is_template_error, detail)
        self.reason = reason
        self.is_template_error = is_template_error
        self.detail = detail

    def __str__(self) -> str:
        return self.detail or self.reason
