"""A report's files."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...utils.own_files import OwnFiles
from ...utils.plotting import figure_files
from .cells import Table
from .figures.drawing import Drawing
from .formats.latex import fragment
from .formats.parts import Picture

FORMATS = ("png", "pdf", "svg")
_OWN_FILE = r"-\d+\.png|-(figures|tables)/[a-z0-9-]+\.(png|pdf|svg|tex|txt)"


class Output(OwnFiles):
    """Collects the files, and at the end also removes those that only an earlier report wrote."""

    def __init__(self, folder: Path, name: str = "report", overwrite: bool = False) -> None:
        super().__init__(folder, name, overwrite)
        self._name = name
        #: Matplotlib's figures, by the names of their files.
        self.figures: dict[str, Any] = {}

    def _stem(self, folder: str, title: str) -> str:
        """Name a file after its title, so that a paper's link to it outlasts further runs."""
        words = "-".join(re.findall("[a-z0-9]+", _in_ascii(re.sub(r" \[.*?\]", "", title))))
        words = words if len(words) <= 120 else f"{words[:60]}-{words[-60:]}"
        stem = f"{self._name}-{folder}/{words}"
        taken = {name.rpartition(".")[0] for name in self.contents}
        stems = [stem, *(f"{stem}-{number}" for number in range(2, len(taken) + 2))]
        return next(free for free in stems if free not in taken)

    def add_tables(self, tables: Sequence[Table]) -> None:
        for table in tables:
            self.add(f"{self._stem('tables', table.title)}.tex", fragment(table))

    def add_figures(
        self, drawings: Sequence[Drawing], formats: Sequence[str]
    ) -> dict[str, Picture]:
        """Write each figure in these formats, and return the pictures for the pages."""
        pictures, kinds = {}, [*dict.fromkeys(["png", *formats])]
        for number, drawing in enumerate(drawings, 1):
            figure, stem = drawing.draw(), self._stem("figures", drawing.caption)
            files = figure_files(figure, kinds, 300, drawing.settings)
            png = files["png"]
            self.figures[stem.partition("/")[2]] = figure
            for kind in formats:
                self.add(f"{stem}.{kind}", files[kind])
            file = self.add(f"{self._name}-{number}.png", png)
            pictures[file.name] = Picture(drawing.caption, drawing.note, png)
            self.add(f"{stem}.txt", f"{drawing.caption}. {drawing.note}".strip() + "\n")
        return pictures

    def finish(self) -> None:
        """A figure or table that is left from other runs would look as current as the rest."""
        self.write(f"{self._name}({_OWN_FILE})")


def _in_ascii(title: str) -> str:
    """Spell a title in the small letters that LaTeX takes in a file's name. ρ is "rho"."""

    def spelled(character: str) -> str:
        if character.isascii():
            return character
        if (name := unicodedata.name(character, "")).startswith("GREEK"):
            return f" {name.split()[-1].lower().replace('lamda', 'lambda')} "
        if character.isalpha():
            return f"u{ord(character):x}"
        return "" if unicodedata.combining(character) else " "

    return "".join(map(spelled, unicodedata.normalize("NFKD", title).lower()))
