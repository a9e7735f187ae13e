"""Finding the learning rate that suits each arm of an ablation."""

import math
from collections.abc import Callable, Sequence

from pairspace.runs.run import Run

_FACTOR, _MOST_STEPS = 3, 2
_NOISE = 0.01  # times the root of a score is about the spread of seeds: 0.5 points at an AUC of 25, and 0.1 at 1

Trials = Sequence[tuple[int, float]]  # each an arm's place, and a rate


def choose_rates(usual: float, arms: int, train: Callable[[Trials], Sequence[Run]]) -> list[float]:
    """From the usual rate, each arm goes down threefold, or else up, for as long as validation clearly gains."""

    def rate(step: int) -> float:
        return float(f"{usual * _FACTOR**step:.2g}") if step else usual

    def best(arm: int) -> int:
        return max(scores[arm], key=scores[arm].__getitem__)

    def is_clear(arm: int) -> bool:
        first, second = sorted(scores[arm].values(), reverse=True)[:2]
        return first == -math.inf or first - second > _NOISE * math.sqrt(abs(first))

    scores: list[dict[int, float]] = [{} for _ in range(arms)]
    wanted = [(arm, step) for arm in range(arms) for step in (0, -1)]
    while wanted:
        for (arm, step), run in zip(wanted, train([(arm, rate(step)) for arm, step in wanted]), strict=True):
            scores[arm][step] = run.validation.get(run.selected_by, -math.inf)
        neighbours = ((arm, best(arm) + way) for arm in filter(is_clear, range(arms)) for way in (-1, 1))
        wanted = [(arm, step) for arm, step in neighbours if step not in scores[arm] and abs(step) <= _MOST_STEPS]
    return [rate(best(arm)) for arm in range(arms)]
