"""A compressor as one piece of text, for command lines and for the fields of a trainer's config."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any


def read(spec: str) -> Any:
    """The config that a codec with its options stands for, or a JSON file, or JSON itself."""
    if (spec := spec.strip()).startswith("{"):
        return json.loads(spec)
    if spec.lower().endswith(".json") or re.match("[^,=]*[./]", spec):
        try:
            return json.loads(Path(spec).expanduser().read_bytes())
        except ValueError as error:
            raise ValueError(f"the file is not JSON ({error})") from error
    name, *options = spec.split(",")
    if not name.strip():
        raise ValueError("name a codec first, such as onebit, or none for dense training")
    config = {"compressor": name}
    for option in filter(str.strip, options):
        key, equals, value = option.partition("=")
        if not equals:
            raise ValueError(f"write each option as key=value, not {option!r}")
        if key in config:
            raise ValueError(f"the option {key!r} is given twice")
        config[key] = value
    return config
