from tests.feedback.conftest import public_api  # noqa: F401
