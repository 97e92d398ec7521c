"""Reading a table as a spreadsheet saves it."""

import csv
import io
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ValidationError

from .errors import InputError, suggestion
from .files import read_text
from .options import Model


def _number(cell: Any) -> Any:
    return cell.replace(",", ".").removesuffix("%").strip() if isinstance(cell, str) else cell


#: A figure below 1,000, so that a comma in it can only be a decimal one.
Number = Annotated[float, BeforeValidator(_number)]


def read_rows(path: Path, model: type[Model]) -> list[Model]:
    """Return each line as a `model`, whose fields the first line names. Empty cells are unset."""
    text = read_text(path).lstrip("\r\n")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        lines = [(reader.line_num, [" ".join(cell.split()) for cell in line]) for line in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None
    lines = [(number, cells) for number, cells in lines if any(cells)]
    if len(lines) < 2:
        raise InputError(f"{path} needs a line that names its columns, and a line of figures.")
    columns = _columns(path, lines[0][1], model)
    return [_row(f"{path}, line {number}", columns, cells, model) for number, cells in lines[1:]]


def _columns(path: Path, titles: list[str], model: type[BaseModel]) -> list[str]:
    known = {
        str(spelling): name
        for name, field in model.model_fields.items()
        for alias in [field.validation_alias]
        for spelling in (alias.choices if isinstance(alias, AliasChoices) else [name])
    }
    columns = []
    for title in titles:
        spelling = re.sub(r"[\s-]+", "_", title.lower())
        if title and spelling not in known:
            hint = suggestion(title, known) or f"Choose from: {', '.join(model.model_fields)}."
            raise InputError(f"{path}: its first line names the unknown column {title!r}. {hint}")
        if title and known[spelling] in columns:
            raise InputError(f"{path}: the column {known[spelling]} appears twice.")
        columns.append(known.get(spelling, ""))
    return columns


def _row(place: str, columns: list[str], cells: list[str], model: type[Model]) -> Model:
    named = dict(enumerate(columns))
    values = {named.get(number, ""): cell for number, cell in enumerate(cells) if cell}
    if "" in values:
        raise InputError(f"{place}: {values['']!r} is in no named column.")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "missing":
            problem = f"it needs a {detail['loc'][0]}"
        elif detail["loc"]:
            problem = f"{detail['loc'][0]} is {detail['input']!r}. {problem}"
        raise InputError(f"{place}: {problem.rstrip('.')}.") from None
