"""A folder of runs, and the note that makes it one of the paper's ablations."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pairspace.errors import PairspaceError
from pairspace.feasibility import Feasibility, Mask
from pairspace.feasibility.mask import partial_label_mask
from pairspace.runs.record import MANIFEST, SWEEP_MANIFEST
from pairspace.runs.run import Run
from pairspace.storage.files import PathLike, read_manifest
from pairspace.storage.tensors import load_tensors

if TYPE_CHECKING:
    import pandas as pd

SWEEP_VERSION = 1
ABLATION = "ablation.json"  # describes one grid, so it goes when the folder is given another
ABLATION_SCORES = "feasibility.safetensors"  # a masking ablation's, which goes with it


class Stopped(NamedTuple):
    """A run that halving stopped, with its best validation figure up to that epoch."""

    run: Run
    epoch: int
    figure: str
    best: float


class Sweep:
    """The runs of the grid that was last asked of a folder, but for any that halving `stopped`."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        record = read_manifest(self.path / SWEEP_MANIFEST, "sweep", SWEEP_VERSION)
        runs = self.path / "runs"
        names = record.get("runs")
        if not isinstance(names, list) or not all((runs / str(name) / MANIFEST).exists() for name in names):
            raise _unfinished(path)
        self.runs = [Run(runs / name) for name in names]
        self.tried = len(names) + len(record.get("stopped", ()))  # runs, even those that have been deleted since
        self.stopped = [
            Stopped(Run(runs / entry["run"]), entry["epoch"], entry["figure"], entry["best"])
            for entry in record.get("stopped", ())
            if (runs / entry["run"] / MANIFEST).exists()  # they hold no weights, and may be deleted
        ]

    def table(self) -> "pd.DataFrame":
        """A row for each run, with its settings and its validation figures as fractions, best first.

        The test split is not touched: `evaluate_run` gives it for the runs that validation chose.
        """
        import pandas as pd

        table = pd.DataFrame([_row(run) for run in self.runs])
        figures = {run.selected_by for run in self.runs}
        criterion = f"val_{figures.pop() if len(figures) == 1 else self.runs[0].criterion}"
        if criterion in table:
            table = table.sort_values(criterion, ascending=False, kind="stable", ignore_index=True)
        return table


def open_sweep(path: PathLike) -> Sweep:
    """Open a sweep whose runs have all finished or failed."""
    opened = Sweep(path)
    if any(run.status == "training" for run in opened.runs):
        raise _unfinished(path)
    return opened


def read_ablation(folder: Path) -> dict[str, Any]:
    """The note of an ablation's folder, or nothing for a plain sweep."""
    return read_manifest(folder / ABLATION, "ablation", SWEEP_VERSION) if (folder / ABLATION).exists() else {}


def ablation_masks(ablation: Sweep) -> list[Mask]:
    """A masking ablation's sources, each at its untuned threshold."""
    note = read_ablation(ablation.path)
    scores, _ = load_tensors(
        ablation.path / ABLATION_SCORES, "Run the ablation again; its heads are kept.", note["sources_checksum"]
    )
    vocabulary = ablation.runs[0].vocabulary
    finished = next(run for run in ablation.runs if run.status == "finished")
    masks = []
    for number, name in enumerate(note["sources"]):
        source = Feasibility(name, vocabulary, scores[str(number)].numpy())
        mask = Mask(source, note["threshold"], note["mask_seen"])
        masks.append(partial_label_mask(mask, finished.seen) if finished.is_partial else mask)
    return masks


def _row(run: Run) -> dict[str, Any]:
    row = {"run": run.path.name, "status": run.status, **run.settings.as_dict(), "best_epoch": run.best_epoch}
    for name, value in run.validation.items():
        if name.split("/")[0] not in ("epoch", "loss", "train", "bias"):
            row[f"val_{name}"] = value
    return row


def _unfinished(path: PathLike) -> PairspaceError:
    return PairspaceError(f"The sweep {path} is unfinished. Repeat the command that began it, to resume.")
