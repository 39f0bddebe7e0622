"""Time one API call with torch already imported, as in a notebook. Usage: job.py FUNCTION JSON_ARGUMENTS."""

import json
import sys
import time

import torch  # noqa: F401

import recbole_stgcan

function_name = sys.argv[1]
arguments = json.loads(sys.argv[2])
start_s = time.perf_counter()
getattr(recbole_stgcan, function_name)(**arguments)
print(json.dumps({"seconds": time.perf_counter() - start_s}))
