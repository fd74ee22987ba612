"""The table of estimates."""

import dataclasses
import html

import numpy as np

_FORMATS = {"mean": ".5g", "sd": ".4g", "mcse": ".2g", "ess": ",.0f", "rhat": ".3f"}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """Prints as a table. `pandas.DataFrame(summary.columns, summary.names)` converts it."""

    names: list[str]
    columns: dict[str, np.ndarray]

    def _format_cells(self, max_rows: int | None) -> list[list[str]]:
        rows = [
            [name, *(format(float(self.columns[c][i]), f) for c, f in _FORMATS.items())]
            for i, name in enumerate(self.names[:max_rows])
        ]
        if hidden_count := len(self.names) - len(rows):
            rows.append([f"({hidden_count:,} more)", *[""] * len(_FORMATS)])
        return [["", *_FORMATS], *rows]

    def format_text(self, max_rows: int | None = None) -> str:
        cells = self._format_cells(max_rows)
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = (
            "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in cells
        )
        return "\n".join(line.rstrip() for line in lines)

    def format_html(self, max_rows: int | None = None) -> str:
        rows = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._format_cells(max_rows))
            for tag in ["td" if index else "th"]
        )
        return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"

    def __repr__(self) -> str:
        return self.format_text()

    def _repr_html_(self) -> str:
        return self.format_html()
