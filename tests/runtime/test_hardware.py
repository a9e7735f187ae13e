from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pairspace.runtime.hardware import _switched_to_float32, torch_threads, true_float32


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


@pytest.mark.parametrize("on_one_thread", [True, False])
def test_users_of_torch_threads_may_leave_in_any_order(on_one_thread):
    def of_a_new_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.get_num_threads).result()

    usual = torch.get_num_threads()
    first, second = torch_threads(usual + 1), torch_threads(usual + 2)
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        other = one if on_one_thread else two
        one.submit(first.__enter__).result()
        other.submit(second.__enter__).result()
        one.submit(first.__exit__, None, None, None).result()
        assert other.submit(torch.get_num_threads).result() == of_a_new_thread() == usual + 2
        other.submit(second.__exit__, None, None, None).result()
        assert [pool.submit(torch.get_num_threads).result() for pool in (one, other)] == [usual, usual]
    assert of_a_new_thread() == usual
