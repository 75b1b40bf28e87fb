"""Each release's examples run on the present source."""

import os
import runpy
import sys
from unittest import mock

import pytest
from safetensors.torch import load_file

from tests.release import HERE, RELEASES, ROOT

# By content, so that the same bytes run once. tests/integrations runs the present examples.
PRESENT = {script.read_bytes() for script in ROOT.glob("examples/*.py")}
EXAMPLES = {
    script.read_bytes(): script
    for release in RELEASES
    for script in sorted((HERE / release).glob("examples/*.py"))
    if script.read_bytes() not in PRESENT
}


@pytest.mark.parametrize("script", EXAMPLES.values(), ids=lambda s: f"{s.parts[-3]}-{s.stem}")
def test_example(script, tmp_path, request):
    from accelerate.state import AcceleratorState

    # Other tests share this process.
    AcceleratorState._reset_state(reset_partial_state=True)
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    with mock.patch.object(sys, "argv", [str(script), str(tmp_path)]), mock.patch.dict(os.environ):
        runpy.run_path(str(script), run_name="__main__")
    (exported,) = tmp_path.glob("*model.safetensors")
    weights = load_file(exported)
    assert weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
