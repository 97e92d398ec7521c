"""Reading a table as a spreadsheet saves it."""

import csv
import io
import re
from itertools import dropwhile
from pathlib import Path
from typing import Annotated

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationError

from .errors import InputError, letters, suggestion
from .files import read_text
from .logs import warn_of_input
from .options import Model

#: How a paper's table marks a figure that it lacks.
_NOTHING = ("-", "–", "—", "n/a")
_UNUSED = "unused column"
DELIMITERS = ",;\t"
Lines = list[tuple[int, list[str]]]


def _number(cell: str) -> str:
    return cell.replace(",", ".").replace("−", "-").removesuffix("%").strip()


def whole_number(cell: str) -> str:
    """Write 2,000 or 2000.0 as 2000, and leave any other text as it is."""
    if re.fullmatch(r"[1-9]\d{0,2}([,. ]\d{3})+", cell):
        return re.sub(r"\D", "", cell)
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


#: A figure below 1,000, so that a comma in it can only be a decimal one.
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
#: A whole number, so that a comma, point or space in it can only group its thousands.
Count = Annotated[int, Field(ge=0), BeforeValidator(whole_number)]


def read_lines(path: Path, delimiter: str) -> Lines:
    """Return each line that has a cell, with its number. Every table is read by this."""
    file = io.StringIO(read_text(path), newline="")
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        lines = [(reader.line_num, [cell.strip() for cell in line]) for line in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}.") from None
    return [(number, cells) for number, cells in lines if any(cells)]


def read_rows(path: Path, model: type[Model]) -> list[Model]:
    """Return each line as a `model`, whose fields the first line names. Empty cells are unset.

    Where the model has a field NAME_std, the cell NAME may hold both, as in 59.3 ± 0.4. A column
    that resembles no field is left out with a warning.
    """
    # A title may stand above the table. The line of names is the first with several cells.
    heading = re.search(r"(?im)^(?!sep=).*[^\s,;].*[,;\t].*[^\s,;].*", read_text(path))
    lines = read_lines(path, max(DELIMITERS, key=(heading[0] if heading else "").count))
    lines = [(number, [" ".join(cell.split()) for cell in cells]) for number, cells in lines]
    lines = [*dropwhile(lambda line: sum(map(bool, line[1])) < 2, lines)]
    if len(lines) < 2:
        raise InputError(f"{path} needs a line that names its columns, and a line of figures.")
    columns = _columns(path, lines[0][1], model)
    return [_row(f"{path}, line {number}", columns, cells, model) for number, cells in lines[1:]]


def _columns(path: Path, titles: list[str], model: type[BaseModel]) -> list[str]:
    known = {
        letters(str(spelling)): name
        for name, field in model.model_fields.items()
        for alias in [field.validation_alias]
        for spelling in (alias.choices if isinstance(alias, AliasChoices) else [name])
    }
    columns = []
    for title in titles:
        spelling = letters(re.sub(r"\(%\)|[%↑↓]", "", title))
        if title and spelling not in known:
            if hint := suggestion(title, known.values()):
                raise InputError(
                    f"{path}: its first line names the unknown column {title!r}. {hint}"
                )
            warn_of_input(f"{path}: the column {title!r} is not used.")
            columns.append(_UNUSED)
            continue
        if title and known[spelling] in columns:
            raise InputError(f"{path}: the column {known[spelling]} appears twice.")
        columns.append(known.get(spelling, ""))
    return columns


def _row(place: str, columns: list[str], cells: list[str], model: type[Model]) -> Model:
    named = dict(enumerate(columns))
    values = {named.get(number, ""): cell for number, cell in enumerate(cells) if cell}
    if "" in values:
        raise InputError(f"{place}: {values['']!r} is in no named column.")
    values = {
        column: cell
        for column, cell in values.items()
        if cell.lower() not in _NOTHING and column != _UNUSED
    }
    for column in [column for column in values if f"{column}_std" in model.model_fields]:
        values[column], *deviation = re.split(r"\s*(?:±|\+/?-)\s*", values[column], maxsplit=1)
        if deviation and values.setdefault(f"{column}_std", *deviation) != deviation[0]:
            raise InputError(f"{place}: {column} has two different deviations.")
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
