"""Write the table in options.md from Recipe. A test fails when it is out of date."""

import re
from pathlib import Path

from topwork import Recipe

PAGE = Path(__file__).with_name("options.md")
TABLE = re.compile(r"\| Option \| Default \| Meaning \|\n(\|.*\n)*")


def page() -> str:
    lines = ["| Option | Default | Meaning |", "| --- | --- | --- |"]
    schemas = Recipe.model_json_schema()["properties"]
    for name, field in Recipe.model_fields.items():
        meaning, _, default = " ".join(field.description.split()).partition(" Default: ")
        if not default and field.default not in (None, ()):
            value = ",".join(map(str, field.default)) if name == "mlp_widths" else field.default
            default = "" if value is False else f"`{value}`"
        forms = schemas[name].get("anyOf", [schemas[name]])
        choices = [each for form in forms for each in form.get("enum", [])]
        meaning = re.sub(r"--[a-z-]*[a-z]", r"`\g<0>`", meaning)
        meaning += f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""
        lines.append(f"| `--{name.replace('_', '-')}` | {default.removesuffix('.')} | {meaning} |")
    return TABLE.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
