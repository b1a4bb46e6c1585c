"""`python -m trace_remote`, which is also how torchrun and accelerate launch it."""

import sys

from trace_remote.cli import main

sys.exit(main())
