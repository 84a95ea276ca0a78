"""Lays out tables for a terminal without cutting any cell short, so that each can be copied."""

from collections.abc import Iterator, Sequence

from rich.text import Text

WIDE_GAP = 2
NARROW_GAP = 1

Cell = str | int | Text


def plain(text: object, style: str = "") -> Text:
    """Blanks control characters, so that text from a worker or a client can't move the cursor."""
    return Text("".join(each if each.isprintable() else " " for each in str(text)), style)


def table(titles: Sequence[str], rows: Sequence[Sequence[Cell]], width: int) -> list[Text]:
    """Returns the lines. Columns that don't fit go to a further table, which repeats the first."""
    lines = [[Text(title, "bold") for title in titles]]
    lines += [[cell if isinstance(cell, Text) else plain(cell) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) for column in zip(*lines, strict=True)]
    gap = WIDE_GAP if _width_of(widths, WIDE_GAP) <= width else NARROW_GAP
    if _width_of(widths, gap) > width:
        gap = WIDE_GAP
    laid_out: list[Text] = []
    for group in _column_groups(widths, gap, width):
        if laid_out:
            laid_out.append(Text())
        laid_out += [_join([(line[at], widths[at]) for at in group], gap) for line in lines]
    return laid_out


def _width_of(widths: Sequence[int], gap: int) -> int:
    return sum(widths) + gap * (len(widths) - 1)


def _column_groups(widths: Sequence[int], gap: int, width: int) -> Iterator[list[int]]:
    group = [0]
    for index in range(1, len(widths)):
        if len(group) > 1 and _width_of([widths[at] for at in (*group, index)], gap) > width:
            yield group
            group = [0]
        group.append(index)
    yield group


def _join(cells: Sequence[tuple[Text, int]], gap: int) -> Text:
    line = Text()
    for cell, width in cells:
        line.append_text(cell).append(" " * (width + gap - cell.cell_len))
    line.rstrip()
    return line
