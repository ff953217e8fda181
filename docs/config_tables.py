"""Rewrite the tables of config.md from the descriptions in fmjax/config.py."""

import json
import re
from pathlib import Path

import msgspec

from fmjax.config import TABLES, SweepConfig, descriptions

PAGE = Path(__file__).with_name("config.md")


def table(kind: type) -> str:
    defaults, lines = msgspec.to_builtins(kind()), ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, text in descriptions(kind).items():
        default = (
            "" if defaults[key] in (None, "", (), [], {}) else f"`{json.dumps(defaults[key])}`"
        )
        lines.append(f"| `{key}` | {default} | {text[0].upper()}{text[1:]} |")
    return "\n".join(lines) + "\n"


def updated_page() -> str:
    tables = map(table, [*TABLES.values(), SweepConfig])
    return re.sub(r"(?m)^(\|.*\n)+", lambda _: next(tables), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
