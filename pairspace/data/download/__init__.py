"""Fetching and unpacking the public benchmarks."""

from pairspace.data.download.arranging import download

__all__ = ["download"]
