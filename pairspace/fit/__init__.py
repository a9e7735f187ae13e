"""From labelled photos to the best model that they can give, with an honest account of how good it is."""

from pairspace.fit.fitting import fit
from pairspace.fit.labels import check_labels

__all__ = ["check_labels", "fit"]
