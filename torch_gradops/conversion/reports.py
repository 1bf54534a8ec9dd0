"""What `report` returns."""

from typing import NamedTuple

from torch_gradops.conversion.adapter import Status


class Row(NamedTuple):
    name: str  # as in `named_modules`
    kind: str  # the name of the module's class
    status: Status
    reason: str  # empty if it is fused


class Report(tuple[Row, ...]):
    """A sequence of rows that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "convert has no module to look at"
        lines = [Row._fields, *(row._replace(name=row.name or "(the model)") for row in self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
