import pytest
import torch

from pairspace.runtime.hardware import true_float32


@pytest.mark.parametrize("way", ["old", "new"])
def test_true_float32_overrules_the_callers_choice_and_gives_it_back(way):
    products, convolutions = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    with true_float32():  # which also puts back what this test changes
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
