"""The CUDA tests and the CUDA benchmarks within ten minutes, with no network and no data: python -m benchmarks.gpu"""

import os
import subprocess
import sys
import time

import click
import torch

from benchmarks.__main__ import ON_ANY_DEVICE

_SECONDS = 570


@click.command()
@click.option("--device", default="cuda", show_default=True, help="cpu only shows that the command works.")
def main(device: str) -> None:
    """Prints each benchmark's table, and last a table of what passed. A part that fails stops no other."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise click.ClickException("torch finds no CUDA device.")
    parts = {"the CUDA tests": ["pytest", "-q", "-m", "cuda", "--tb=short"]}
    parts |= {name: ["benchmarks", name, "--device", device, "--repeats", "1", "--synthetic"] for name in ON_ANY_DEVICE}
    end, rows = time.monotonic() + _SECONDS, []
    for name, arguments in parts.items():
        start = time.monotonic()
        try:
            command, offline = [sys.executable, "-m", *arguments], os.environ | {"HF_HUB_OFFLINE": "1"}
            failed = subprocess.run(command, env=offline, timeout=max(end - start, 0), check=False).returncode
            outcome = "FAILED" if failed else "passed"
        except subprocess.TimeoutExpired:
            outcome = "OUT OF TIME"
        rows.append(f"| {name} | {outcome} | {time.monotonic() - start:.0f} |")
    print("\n| Part | Outcome | Seconds |\n|---|---|--:|", *rows, sep="\n")
    sys.exit(any("passed" not in row for row in rows))


if __name__ == "__main__":
    main()
