"""Dividing a cache's chunks among ranks or among a cluster's jobs. Each chunk has one writer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pairspace.cluster import Cluster
from pairspace.errors import PairspaceError
from pairspace.extract.gaps import Gaps
from pairspace.extract.new_photos import recorded_extractor
from pairspace.features import Cache
from pairspace.runtime.ranks import Ranks

# They fill what they can, given the photos' folder and where any weights file now is.
Helpers = Callable[[Gaps, Path, Path | None], None]


class Share(NamedTuple):
    cache: str
    identity: str
    lenders: list[str]
    root: str
    weights: str | None
    chunks: list[int]


def fill_share(share: Share, device: str) -> None:
    """Unreadable photos are left as gaps, for the lead to find."""
    cache = Cache(share.cache, "r+")
    if cache.identity != share.identity:
        raise PairspaceError(f"The cache {cache.path} was replaced while this job waited. Run the command again.")
    gaps = Gaps(cache, [Cache(lender) for lender in share.lenders], share.chunks)
    if gaps.count:
        record = cache.extraction
        gaps.fill(
            Path(share.root), recorded_extractor(record, share.weights, device, record["precision"], record["views"])
        )


def cluster_helpers(cluster: Cluster, device: str, logs: Path) -> Helpers:
    def submit(gaps: Gaps, root: Path, weights: Path | None) -> None:
        cluster.run(
            fill_share, [(share, device) for share in _deal(gaps, root, weights, cluster.jobs) if share.chunks], logs
        )

    return submit


@contextmanager
def leading(ranks: Ranks) -> Iterator[Helpers | None]:
    """For rank 0, while each of the others is in `follow`."""

    def divide(gaps: Gaps, root: Path, weights: Path | None) -> None:
        _do_own(ranks, ranks.from_lead(_deal(gaps, root, weights, ranks.count)))

    yield divide if ranks.count > 1 else None
    ranks.from_lead(None)


def follow(ranks: Ranks) -> None:
    while shares := ranks.from_lead():
        _do_own(ranks, shares)


def _do_own(ranks: Ranks, shares: list[Share]) -> None:
    fill_share(Share(*shares[ranks.rank]), str(ranks.device))
    ranks.tell_all()


def _deal(gaps: Gaps, root: Path, weights: Path | None, hands: int) -> list[Share]:
    cache, lenders, chunks = gaps.cache, [str(lender.path) for lender in gaps.lenders], gaps.costly_chunks()
    whole = Share(
        str(cache.path), cache.identity, lenders, str(root.resolve()), str(weights) if weights else None, chunks
    )
    return [whole._replace(chunks=chunks[hand::hands]) for hand in range(hands)]
