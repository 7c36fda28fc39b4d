"""`python -m autodiff.cli`, which is `gradient-check`."""

import sys

from autodiff.cli import main

sys.exit(main())
