"""A run as one file that predicts without pairspace or torch."""

from pairspace.export.export import export_model

__all__ = ["export_model"]
