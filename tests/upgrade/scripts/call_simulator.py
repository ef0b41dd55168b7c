"""Calls one Simulator method and prints the result as JSON. Arguments: DIRECTORY '[method, args, kwargs]'."""

import json
import sys
from pathlib import Path

from ray_notify.simulator import Simulator

method, arguments, options = json.loads(sys.argv[2])
result = getattr(Simulator(Path(sys.argv[1])), method)(*arguments, **options)
print(json.dumps([item._asdict() for item in result] if isinstance(result, list) else result))
