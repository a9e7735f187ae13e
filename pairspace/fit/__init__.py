"""From labelled photos to the best model that they can give, with an honest account of how good it is."""

from pairspace.fit.fitting import fit

__all__ = ["fit"]
