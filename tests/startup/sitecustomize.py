"""Python runs this first in each process that a test starts. Imports are faster with fewer collections."""

import gc

gc.set_threshold(200_000)
