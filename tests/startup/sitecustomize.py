"""Python runs this first in each process that a test starts. Imports are faster with fewer collections."""

import gc
import os

gc.set_threshold(200_000)

if os.environ.get("SIMULATED_GPUS"):
    from tests import simulated

    simulated.install()
