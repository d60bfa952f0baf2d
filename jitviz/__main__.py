"""`python -m jitviz`."""

import sys

from jitviz.cli import main

sys.exit(main())
