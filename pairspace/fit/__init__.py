"""From labelled photos to the best model that they can give, with an honest account of how good it is."""

from pairspace.fit.fit import fit
from pairspace.fit.suggest import Suggestion, suggest
from pairspace.fit.suspects import check_labels

__all__ = ["Suggestion", "check_labels", "fit", "suggest"]
