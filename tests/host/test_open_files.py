import subprocess
import sys

import pytest

# In a process of its own, because a lowered hard limit cannot be raised again.
REPORT_LIMITS_SCRIPT = """
import resource, sys
from pathlib import Path
from ray_notify.embedded.redis import Redis
from ray_notify.host.open_files import get_connection_capacity

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(sys.argv[1])))
with Redis(Path(sys.argv[2])):
    print(*resource.getrlimit(resource.RLIMIT_NOFILE), get_connection_capacity())
"""


@pytest.mark.parametrize(("hard_limit", "connection_count"), [(1024, 358), (4096, 1587)])
def test_starting_a_server_raises_the_soft_limit(tmp_path, hard_limit, connection_count):
    output = subprocess.check_output(
        [sys.executable, "-c", REPORT_LIMITS_SCRIPT, str(hard_limit), tmp_path], text=True
    )
    assert list(map(int, output.split())) == [hard_limit, hard_limit, connection_count]
