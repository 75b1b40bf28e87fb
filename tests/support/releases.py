"""What the oldest releases that pyproject.toml admits cannot do, for .ci/floors."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def is_before(package, release):
    return Version(version(package)) < Version(release)


loads_adapters = pytest.mark.skipif(
    is_before("peft", "0.19"), reason="Transformers' own load_adapter fails with this peft"
)
