"""The part of a notebook that its widget needs."""

import re
import symtable

from IPython.core.inputtransformer2 import TransformerManager


def widget_cells(cells):
    """The code cell after the Explore heading, preceded by the imports and the cells that define what it uses."""
    heading = next(
        place
        for place, cell in enumerate(cells)
        if cell.cell_type == "markdown" and re.match(r"#+ Explore\b", cell.source)
    )
    widget = next(cell for cell in cells[heading:] if cell.cell_type == "code")
    kept, wanted = [widget], _names(widget.source)[1]
    for cell in reversed([cell for cell in cells[:heading] if cell.cell_type == "code"]):
        defined, used = _names(cell.source)
        if defined & wanted or re.search(r"^(import |%load_ext )", cell.source, re.MULTILINE):
            kept.insert(0, cell)
            wanted = (wanted - defined) | used
    return kept


def _names(source):
    """The globals that a cell sets, and those that it reads."""
    if source.startswith("%%kernel"):
        return set(re.findall(r"(\w+)\s*\(", source)), set(re.findall(r"\w+", source.partition("\n")[0]))
    top = symtable.symtable(TransformerManager().transform_cell(source), "cell", "exec")
    return {name.get_name() for name in top.get_symbols() if name.is_assigned() or name.is_imported()}, _read(top)


def _read(scope):
    here = {name.get_name() for name in scope.get_symbols() if name.is_referenced() and name.is_global()}
    return here.union(*map(_read, scope.get_children()))
