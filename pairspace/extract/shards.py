"""Dividing a cache's chunks among ranks or among a cluster's jobs. Each chunk has one writer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pairspace.cluster import Cluster
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.missing_rows import Lender, MissingRows
from pairspace.features import Cache
from pairspace.runtime.ranks import Ranks

# Helpers fill what they can of the missing rows, given the photos' folder and the lead's extractor.
Helpers = Callable[[MissingRows, Path, Extractor], None]


class Shard(NamedTuple):
    """The chunks that one rank or job fills, and what it needs to do so. It travels as JSON."""

    cache: str
    identity: str
    lenders: list[tuple[str, int]]  # each a cache, and its part
    root: str
    weights: str | None
    widens: bool
    chunks: list[int]


def fill_shard(shard: Shard, device: str) -> None:
    """Compute and write a shard's rows. Those of unreadable photos stay missing, for the lead to find."""
    cache = Cache(shard.cache, "r+")
    if cache.identity != shard.identity:
        raise PairspaceError(f"The cache {cache.path} was replaced while this job waited. Run the command again.")
    missing = MissingRows(cache, [Lender(Cache(path), part) for path, part in shard.lenders], shard.chunks)
    if missing.count:
        assert cache.spec.precision
        extractor = Extractor(cache.spec, device, cache.spec.precision, weights=shard.weights, widens=shard.widens)
        missing.fill(Path(shard.root), extractor)


def cluster_helpers(cluster: Cluster, device: str, logs: Path) -> Helpers:
    """Return helpers that are the jobs of an array."""

    def submit(missing: MissingRows, root: Path, extractor: Extractor) -> None:
        shards = _make_shards(missing, root, extractor, cluster.jobs)
        cluster.run(fill_shard, [(shard, device) for shard in shards if shard.chunks], logs)

    return submit


@contextmanager
def leading(ranks: Ranks) -> Iterator[Helpers | None]:
    """Give rank 0 the other ranks as helpers, while each of them is in `follow`. A lone rank has none."""

    def divide(missing: MissingRows, root: Path, extractor: Extractor) -> None:
        shards = _make_shards(missing, root, extractor, ranks.count)
        _fill_together(ranks, ranks.from_lead(shards))

    yield divide if ranks.count > 1 else None
    ranks.from_lead(None)  # lets the others go


def follow(ranks: Ranks) -> None:
    """Fill the shards that rank 0 hands out, until it leaves `leading`."""
    while shards := ranks.from_lead():
        _fill_together(ranks, shards)


def _fill_together(ranks: Ranks, shards: list[Shard]) -> None:
    """Fill this rank's shard, and wait for the other ranks."""
    fill_shard(Shard(*shards[ranks.rank]), str(ranks.device))
    ranks.tell_all()


def _make_shards(missing: MissingRows, root: Path, extractor: Extractor, count: int) -> list[Shard]:
    weights = extractor.backbone.weights_file
    whole = Shard(
        cache=str(missing.cache.path),
        identity=missing.cache.identity,
        lenders=[(str(lender.cache.path), lender.part) for lender in missing.lenders],
        root=str(root.resolve()),
        weights=str(weights) if weights else None,
        widens=extractor.widens,
        chunks=missing.chunks_to_compute(),
    )
    return [whole._replace(chunks=whole.chunks[number::count]) for number in range(count)]
