"""Old options that have no counterpart."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from overbrim.errors import Unsupported


def refuse_unless_neutral(owner: str, given: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Accept such an option only with the value that asks for nothing."""
    for name, value in given.items():
        if name not in neutral:
            raise Unsupported(f"{owner} has no option {name!r} on Overbrim. Leave it out.")
        if value != neutral[name]:
            raise Unsupported(
                f"{owner} cannot honour {name}={value!r} on Overbrim. Leave it at "
                f"{neutral[name]!r}."
            )
