import os

import numpy as np
import pytest
from harness import Cli, wait_for

os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def cli(tmp_path):
    # Each token follows from the one before it, so there is something to learn.
    np.save(tmp_path / "tokens.npy", np.cumsum(np.random.default_rng(0).integers(1, 3, 2000)) % 101)
    client = Cli(tmp_path)
    yield client
    client.stop()
    wait_for(lambda: not client.processes(), 30)
