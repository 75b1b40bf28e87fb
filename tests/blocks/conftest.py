import pytest

import overbrim
from tests.support.late import late_transfers


@pytest.fixture(autouse=True)
def fresh_streams_and_late_copies():
    with late_transfers():
        yield
    overbrim.rng.reset()
