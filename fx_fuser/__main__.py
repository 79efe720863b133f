"""`python -m fx_fuser`."""

import sys

from fx_fuser.cli import main

sys.exit(main())
