"""Tables on a terminal."""

from collections.abc import Sequence


def printable(text: object) -> str:
    """Keep a name from moving the cursor or breaking a table."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. Numbers get two decimals, and None a dash."""

    def text(value: object) -> str:
        return f"{value:.2f}" if isinstance(value, float) else printable(value)

    cells = [["-" if value is None else text(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
