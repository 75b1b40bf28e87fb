"""What each release promises, in a folder that ``python -m tests.release.pin`` wrote.

A folder never changes once written. The code here uses Overbrim's public names only, so that it
runs on the source of any release.
"""

import json
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = sorted(folder.name for folder in HERE.glob("v[0-9]*"))


def read(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


def in_every_release(name):
    """``(release, key)`` for each key of that file."""
    return [(release, key) for release in RELEASES for key in read(release, name)]
