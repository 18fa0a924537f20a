import sys

from drygpu.cli import main

sys.exit(main())
