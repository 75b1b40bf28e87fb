import pytest

import overbrim
from overbrim.activations import parcels
from tests.support.late import late_transfers


@pytest.fixture(autouse=True)
def fresh_streams_and_late_copies():
    parcels.release()
    with late_transfers():
        yield
    overbrim.rng.reset()
    parcels.release()
