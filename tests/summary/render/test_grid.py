import pytest
from rich.cells import cell_len

from vmapinfo._summary.render.grid import Cells, Grid, clip, pad, width_of


def test_columns_align_over_cells_of_several_lines():
    shapes = Cells("output", ["Out", "[4]\n[4, 2]"], align_right=False)
    grid = Grid(2, [shapes, Cells("params", ["Params", "12"])])
    assert grid.rows() == ["  Out     Params", "  [4]         12\n  [4, 2]        "]
    assert grid.width == 16
    grid.drop("output")
    assert grid.rows() == ["  Params", "      12"]
    grid.drop("params")
    assert (grid.rows(), grid.width) == (["", ""], 0)


@pytest.mark.parametrize("text", ["├─ 3 × a → b…", "注意力機構", "e\u0301" * 6, "🙂x" * 4, "नमस्ते"])
def test_widths_are_those_of_a_terminal(text):
    assert width_of(text) == cell_len(text)
    assert cell_len(pad(text, 20)) == 20
    assert all(cell_len(clip(text, room)) <= room for room in range(14))
