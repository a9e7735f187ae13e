"""Making the global random generators obey a seed for a while."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

# Held around `seeded` by code that may run on several threads. Without it, one would restore another's seeded states.
GENERATORS = threading.RLock()


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed torch on the CPU and on `device`, NumPy and `random`. The caller's states come back afterwards."""
    accelerators = [device] if device and device.type not in ("cpu", "meta") else []
    device_type = accelerators[0].type if accelerators else "cuda"
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng(accelerators, device_type=device_type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            generator = torch.Generator(accelerator).manual_seed(seed)
            torch.get_device_module(accelerator).set_rng_state(generator.get_state(), accelerator)
        random.seed(seed)
        np.random.seed(divmod(seed, 1 << 32))  # NumPy takes 32 bits at a time
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def random_states() -> tuple[object, ...]:
    """The states of the global generators on the CPU, which change whenever one is drawn from."""
    _, numpy_keys, numpy_position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(numpy_keys).tobytes(), numpy_position, torch.get_rng_state().numpy().tobytes()
