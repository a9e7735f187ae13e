"""A run as one file that predicts without pairspace or torch."""

from pairspace.export.onnx_file import export_model

__all__ = ["export_model"]
