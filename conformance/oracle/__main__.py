"""python -m conformance.oracle ARGUMENTS...: run `python ARGUMENTS...` on the oracle."""

import os
import sys

from conformance.oracle import build

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | build.environment())
