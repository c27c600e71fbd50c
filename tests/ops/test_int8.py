"""Int8 products stay near the exact ones, on inputs as real layers give them."""

import pytest
import torch
import torch.nn.functional as F

from w2v.ops.cpu.int8 import Int8Product

ROWS = {
    "normal": lambda x: x,
    "mostly off, after a GELU": lambda x: F.gelu(torch.where(x > 1.5, 3 * x - 5, -8.0)),
    "positive": lambda x: x.abs() + 1,
    "negative": lambda x: -x.abs() - 1,
    "constant": lambda x: torch.full_like(x, 1e9),
    "padding": torch.zeros_like,
}


@pytest.mark.parametrize("kind", ROWS)
def test_rounding_errors_do_not_add_up_over_weights_that_share_a_sign(kind):
    torch.manual_seed(0)
    rows, weight = ROWS[kind](torch.randn(40, 2048)), torch.randn(32, 2048) + 1
    exact = rows @ weight.T
    errors = (Int8Product(weight, None)(rows) - exact).norm(dim=1)
    assert (errors <= 0.04 * exact.norm(dim=1).mean() + 1e-20).all()
