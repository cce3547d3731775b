"""A table of strings as Markdown, LaTeX or CSV. Cells are escaped, so they always stay text."""

import csv
import io
import re
from collections.abc import Sequence

MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\|<\[*`~$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_]))")
FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one
SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?(e[+-]?\d+)?%?")
LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # at the start of a row, [ and * would be arguments of the preceding line break
        "*": "{*}",
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_markdown(text: str) -> str:
    return MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", _collapse_whitespace(text))


def _escape_latex(text: str) -> str:
    escaped_text = _collapse_whitespace(text).translate(LATEX_ESCAPES)
    return re.sub(r"-(?=-)", "-{}", escaped_text)  # the two hyphens of a flag would become a dash


def _escape_csv(text: str) -> str:
    text = _collapse_whitespace(text)
    if text.startswith(FORMULA_PREFIXES) and not SIGNED_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table without a final newline."""
    lines = [_format_markdown_row(header), "|" + "---|" * len(header)]
    lines += [_format_markdown_row(row) for row in rows]
    return "\n".join(lines)


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def format_latex_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    column_alignments = "l" * len(header)
    lines = [
        r"\begin{table}",
        r"\caption{" + _escape_latex(caption) + "}",
        r"\begin{tabular}{" + column_alignments + "}",
        _format_latex_row(header),
        r"\hline",
    ]
    lines += [_format_latex_row(row) for row in rows]
    lines += [r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines) + "\n"


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def format_csv_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """CSV has no caption, so every row repeats `caption` in a last column, Protocol."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_escape_csv, [*header, "Protocol"]))
    for row in rows:
        writer.writerow(map(_escape_csv, [*row, caption]))
    return buffer.getvalue()


def format_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the captioned table in each format, by the format's name."""
    return {
        "markdown": f"{_escape_markdown(caption)}\n\n{format_markdown_table(header, rows)}\n",
        "latex": format_latex_table(caption, header, rows),
        "csv": format_csv_table(caption, header, rows),
    }
