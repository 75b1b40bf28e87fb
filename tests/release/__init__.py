"""What each release promises, in a folder that ``python -m tests.release.pin`` wrote.

A folder holds the names and flags that the release's docs show, its examples, and files that it
stored. The code here uses Overbrim's public names only, so that it runs on any release's source.
"""

import json
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = sorted(folder.name for folder in HERE.glob("v[0-9]*"))


def read(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())
