import pytest

from tests.fusion.small_sizes import fusing_small_losses


@pytest.fixture(autouse=True)
def small_losses_fuse():
    with fusing_small_losses():
        yield
