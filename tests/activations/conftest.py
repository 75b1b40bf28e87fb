import pytest

import overbrim
from overbrim.activations import offloaded_tensors
from tests.support.late import late_transfers


@pytest.fixture(autouse=True)
def fresh_streams_and_late_copies():
    offloaded_tensors.release()
    with late_transfers():
        yield
    overbrim.rng.reset()
    offloaded_tensors.release()
