"""Vocabularies, labelled images and splits, and where they come from."""

from pairspace.data.dataset import SPLITS, UNKNOWN, Dataset, Vocabulary
from pairspace.data.download import download
from pairspace.data.readers import read_dataset
from pairspace.data.split_table import write_photo_table, write_split
from pairspace.data.splits import split_dataset
from pairspace.data.stratified import stratified_split

__all__ = [
    "SPLITS",
    "UNKNOWN",
    "Dataset",
    "Vocabulary",
    "download",
    "read_dataset",
    "split_dataset",
    "stratified_split",
    "write_photo_table",
    "write_split",
]
