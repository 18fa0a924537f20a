"""python -m conformance.record SUITE REGEX OUT.json: run a suite's calls on whatever provides CUDA in this process."""

import json
import re
import sys
import warnings
from pathlib import Path

from conformance.suites import module_of

if __name__ == "__main__":
    suite, only, out = sys.argv[1:]
    warnings.simplefilter("ignore")
    Path(out).write_text(json.dumps(module_of(suite).record(re.compile(only).search)))
