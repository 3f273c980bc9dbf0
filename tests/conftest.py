import gc
import os
import tempfile
from contextlib import closing

# Before `datasets` is imported: tests, and the processes they start, never touch the user's cache or the network.
_cache = tempfile.TemporaryDirectory(prefix="lit_align_tests_")
os.environ["HF_DATASETS_CACHE"] = _cache.name
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"

gc.set_threshold(200_000)

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests import tiny  # noqa: E402
from tests.ranks import Jobs, Ranks  # noqa: E402
from tests.thorough import is_thorough  # noqa: E402

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if not torch.cuda.is_available():  # distributed/test_simulated_cuda.py runs these in processes that have devices
    collect_ignore = ["test_gpu.py", "simulated"]
elif not os.environ.get("SIMULATED_GPUS"):
    collect_ignore = ["simulated"]


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that tests/thorough.py lists")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=[item for item in items if is_thorough(item.name)])
        items[:] = [item for item in items if not is_thorough(item.name)]


@pytest.fixture(autouse=True)
def quick_collections():
    """A run forces several collections, and each would walk all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny Llama and its tokenizer."""
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def two_ranks():
    """One launch for a whole file, made only if a selected test runs a job."""
    with closing(Ranks(2)) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def jobs(two_ranks):
    return Jobs(two_ranks)
