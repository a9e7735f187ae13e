"""What torchrun or srun tells a process about its place among the ranks."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    slurm_step: str | None = None


def current_launch() -> Launch:
    """Read this process's rank from the environment.

    A batch script has Slurm's variables too, but only a step that srun started has several ranks.
    """
    env = os.environ
    if {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= env.keys():
        return Launch(rank=int(env["RANK"]), ranks=int(env["WORLD_SIZE"]), local_rank=int(env.get("LOCAL_RANK", 0)))
    if {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"} <= env.keys():
        return Launch(
            rank=int(env["SLURM_PROCID"]),
            ranks=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env["SLURM_LOCALID"]),
            slurm_step="-".join(env.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "STEP_ID", "RESTART_COUNT")),
        )
    return Launch()
