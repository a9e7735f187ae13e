"""Making the global random generators obey a seed for a while."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch on the CPU and on `device`, NumPy and `random`. The caller's states come back afterwards."""
    accelerators = [device] if device and device.type not in ("cpu", "meta") else []
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        for place in accelerators:
            torch.get_device_module(place).set_rng_state(torch.Generator(place).manual_seed(seed).get_state(), place)
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def random_states() -> tuple[object, ...]:
    """Something that changes whenever one of those generators is drawn from on the CPU."""
    _, numpy, place, *_ = np.random.get_state()
    return random.getstate(), np.asarray(numpy).tobytes(), place, torch.get_rng_state().numpy().tobytes()
