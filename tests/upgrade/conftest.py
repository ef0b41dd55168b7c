import pytest

from tests.upgrade.releases import RELEASED_COMMITS, install_release


@pytest.fixture(scope="session", params=RELEASED_COMMITS)
def release(request, tmp_path_factory):
    return install_release(request.param, tmp_path_factory.mktemp("release"))
