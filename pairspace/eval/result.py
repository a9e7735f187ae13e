"""What every way of evaluating ends in."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

from pairspace.eval.curves import Curve, Outcomes, Point
from pairspace.eval.inputs import require_both_kinds
from pairspace.eval.sampling import sampling_warnings

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Result:
    """The four figures of the published protocol, as fractions, and all that lies behind them.

    State and object accuracy are at top-k. For state and object probabilities they are those of each classifier
    alone. For pair scores they count the images whose true state, or object, is in a top pair at zero bias.
    """

    best_seen: float
    best_unseen: float
    best_hm: float
    auc: float
    published: Curve
    exact: Curve
    state_accuracy: float
    object_accuracy: float
    outcomes: Outcomes

    @property
    def best_hm_bias(self) -> float:
        """The bias, added to unseen pairs' scores, at which `best_hm` is reached."""
        return float(self.published.biases[self.published.hm.argmax()])

    def at(self, bias: float) -> Point:
        """Seen and unseen accuracy, and their harmonic mean, at one bias."""
        return self.outcomes.at(bias)

    def warnings(self) -> list[str]:
        """Says so, with the cause, if the four figures are far from the exact curve's."""
        return sampling_warnings(self.outcomes, self.published, self.exact)


class Ranking(NamedTuple):
    """The part of a result that needs no curve, and so exists for images of one kind too."""

    outcomes: Outcomes
    state_accuracy: float
    object_accuracy: float

    def result(self, warn: bool = True) -> Result:
        require_both_kinds(self.outcomes.is_seen)
        published = self.outcomes.published()
        curves = (published, self.outcomes.exact())
        headline = (published.best_seen, published.best_unseen, published.best_hm, published.auc)
        result = Result(*headline, *curves, self.state_accuracy, self.object_accuracy, self.outcomes)
        for warning in result.warnings() if warn else ():
            log.warning(warning)
        return result
