"""Format tables as Markdown and LaTeX, and save them beside a CSV file of their values."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from unet_kit.utils.files import write_csv, write_text

type Table = Sequence[Mapping[str, object]]  # each row maps a column heading to a cell

LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
}


class Bold(str):
    """A cell to set in bold."""


def get_cells(table: Table) -> list[list[object]]:
    """Return the headings, followed by the cells of each row."""
    headings = list(dict.fromkeys(heading for row in table for heading in row))
    body = [[row.get(heading, "") for heading in headings] for row in table]
    return [[*headings], *body]


def escape_markdown(cell: object) -> str:
    text = " ".join(str(cell).split())
    text = re.sub(r"[|`\[]|<(?=[a-zA-Z/])|\*(?=\S)", r"\\\g<0>", text)
    return f"**{text}**" if isinstance(cell, Bold) else text


def format_markdown(table: Table) -> str:
    rows = [list(map(escape_markdown, row)) for row in get_cells(table)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [" | ".join(map(str.ljust, row, widths, strict=True)) for row in rows]
    return "\n".join(f"| {line} |" for line in lines)


def escape_latex(cell: object) -> str:
    text = str(cell).translate(str.maketrans(LATEX_ESCAPES)).replace("--", "-{}-")
    return rf"\textbf{{{text}}}" if isinstance(cell, Bold) else text


def format_latex(title: str, table: Table, notes: list[str]) -> str:
    rows = get_cells(table)
    # The {} keeps a first cell that starts with [ or * from being parsed as part of the \\ above.
    header, *body = ["{}" + " & ".join(map(escape_latex, row)) + r" \\" for row in rows]
    lines = [
        r"\begin{table}",
        rf"\caption{{{escape_latex(title)}}}",
        r"\footnotesize",
        rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}",
        header,
        r"\hline",
        *body,
        r"\end{tabular}",
        *(rf"\par\smallskip {escape_latex(note)}" for note in notes),
        "\\end{table}\n",
    ]
    return "\n".join(lines)


def save_tables(stem: Path, tables: dict[str, Table], notes: list[str], values: Table) -> str:
    """Save `tables`, keyed by title, as .md and .tex, and `values` as .csv. Return the Markdown."""
    text = "".join(f"## {title}\n\n{format_markdown(table)}\n\n" for title, table in tables.items())
    text += "".join(f"- {note}\n" for note in notes)
    write_text(Path(f"{stem}.md"), text)

    # Each LaTeX table gets the notes, since each may be pasted alone.
    latex_tables = [format_latex(title, table, notes) for title, table in tables.items()]
    write_text(Path(f"{stem}.tex"), "\n".join(latex_tables))
    write_csv(Path(f"{stem}.csv"), values)
    return f"{text}\nSaved as {stem}.md, .csv and .tex\n"
