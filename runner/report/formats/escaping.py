"""Keeping a user's text as text in Markdown, spreadsheets and LaTeX."""

import re
import unicodedata

_GREEK = """alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi - pi rho
    varsigma sigma tau upsilon varphi chi psi omega"""
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_SIGNS = "pm times le ge to dagger"
_LATEX = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {chr(ord("α") + n): f"$\\{name}$" for n, name in enumerate(_GREEK.split()) if name != "-"}
    | {c: f"$\\{name}$" for c, name in zip("ΓΔΘΛΞΠΣΦΨΩ", _CAPITALS.split(), strict=True)}
    | {c: f"$\\{name}$" for c, name in zip("±×≤≥→†", _SIGNS.split(), strict=True)}
    | {chr(ord("₀") + digit): f"$_{digit}$" for digit in range(10)}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\`{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        '"': "''",
        "✓": r"\checkmark{}",
        "−": "$-$",
        "–": "{--}",
        "—": "{---}",
        "’": "'",
    }
)


def markdown_text(text: str) -> str:
    # An underscore inside a word is not emphasis, and a lone [ opens no link.
    return re.sub(r"[\\`*|<>&$~]|\](?=[(\[])|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def inert(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def latex_text(text: str) -> str:
    def escape(character: str) -> str:
        # pdflatex stops at a character that its fonts lack.
        safe = " " <= character <= "~" or ("À" <= character <= "ÿ" and character not in "ÐðÞþ")
        safe = safe or character in "ĆćČčĚěĞğİıŁłŃńŇňŐőŒœŘřŚśŞşŠšŮůŰűŹźŻżŽž"
        return _LATEX.get(character, character if safe else f"(U+{ord(character):04X})")

    plain = unicodedata.normalize("NFC", " ".join(text.split()))
    signed = re.sub(r"(?<![^\s\[=])-(?=\d)", "−", plain)
    # Two hyphens in a row would be set as a dash.
    return "{}".join("".join(map(escape, part)) for part in re.split(r"(?<=-)(?=-)", signed))
