"""Narrow descriptions of names and flags to those that a release's docs show."""

import re
from fnmatch import fnmatchcase

from tests.release.interface import PROTOCOLS

# Inline code and code blocks.
_CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
# Private names that a pattern in the docs happens to match.
_PRIVATE = {"load_scale_state"}


class Docs:
    """The code in some pages of a checkout."""

    def __init__(self, pages):
        self.code = " ".join(code for page in pages for code in _CODE.findall(page.read_text()))
        self.words = set(re.findall(r"--[\w-]+|\w+_\*|\w+", self.code))

    def shows(self, name):
        """``save_*`` shows ``save_model``."""
        return name not in _PRIVATE and any(fnmatchcase(name, word) for word in self.words)

    def names(self, described):
        """Keep a name if the docs show it and its owner."""
        kept = {}
        for path, promise in described.items():
            owner, _, name = path.rpartition(".")
            public = name in PROTOCOLS or (not name.startswith("_") and self.shows(name))
            if public and (owner in kept or owner not in described):
                kept[path] = {key: value for key, value in promise.items() if key != "bases"}
                if bases := [b for b in promise.get("bases", ()) if self.shows(b.split(".")[-1])]:
                    kept[path]["bases"] = bases
        return kept

    def flags(self, described):
        """Keep every command and positional argument, and the flags that the docs show."""
        return {
            path: promise
            for path, promise in described.items()
            if not (last := path.split()[-1]).startswith("--") or self.shows(last)
        }


def users_docs(checkout):
    """The architecture page is for developers, and promises nothing."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    return Docs(page for page in pages if page.name != "architecture.md")
