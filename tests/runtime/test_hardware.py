import pytest
import torch

from pairspace.runtime.hardware import _switched_to_float32, true_float32


@pytest.mark.parametrize("way", ["old", "new"])
def test_true_float32_overrules_the_callers_choice_and_gives_it_back(way):
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with _switched_to_float32():  # which puts back what this test changes
        if way == "old":
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = True
        else:
            products.fp32_precision = convolutions.fp32_precision = "tf32"
        with true_float32():
            assert (products.fp32_precision, convolutions.fp32_precision) == ("ieee", "ieee")
            assert not products.allow_tf32
            with torch.backends.cudnn.flags(enabled=False):
                pass
        assert (products.fp32_precision, convolutions.fp32_precision) == ("tf32", "tf32")
        assert way == "new" or torch.get_float32_matmul_precision() == "high"
    assert torch.get_float32_matmul_precision() == "highest" and torch.backends.cudnn.allow_tf32


def test_users_of_float32_may_leave_in_any_order_as_threads_do():
    first, second = true_float32(), true_float32()
    before = torch.backends.cudnn.conv.fp32_precision
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert torch.backends.cudnn.conv.fp32_precision == "ieee" != before
    second.__exit__(None, None, None)
    assert torch.backends.cudnn.conv.fp32_precision == before
