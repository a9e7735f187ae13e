"""Dividing a cache's chunks among ranks or among a cluster's jobs. Each chunk has one writer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pairspace.cluster import Cluster
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.gaps import Gaps
from pairspace.extract.new_photos import recorded_extractor
from pairspace.features import Cache
from pairspace.runtime.ranks import Ranks

# They fill what they can, given the photos' folder and the lead's extractor.
Helpers = Callable[[Gaps, Path, Extractor], None]


class Share(NamedTuple):
    cache: str
    identity: str
    lenders: list[str]
    root: str
    weights: str | None
    widens: bool
    chunks: list[int]


def fill_share(share: Share, device: str) -> None:
    """Unreadable photos are left as gaps, for the lead to find."""
    cache = Cache(share.cache, "r+")
    if cache.identity != share.identity:
        raise PairspaceError(f"The cache {cache.path} was replaced while this job waited. Run the command again.")
    gaps = Gaps(cache, [Cache(lender) for lender in share.lenders], share.chunks)
    if gaps.count:
        record = cache.extraction
        extractor = recorded_extractor(
            record, share.weights, device, record["precision"], record["views"], share.widens
        )
        gaps.fill(Path(share.root), extractor)


def cluster_helpers(cluster: Cluster, device: str, logs: Path) -> Helpers:
    def submit(gaps: Gaps, root: Path, extractor: Extractor) -> None:
        cluster.run(
            fill_share, [(share, device) for share in _deal(gaps, root, extractor, cluster.jobs) if share.chunks], logs
        )

    return submit


@contextmanager
def leading(ranks: Ranks) -> Iterator[Helpers | None]:
    """For rank 0, while each of the others is in `follow`."""

    def divide(gaps: Gaps, root: Path, extractor: Extractor) -> None:
        _do_own(ranks, ranks.from_lead(_deal(gaps, root, extractor, ranks.count)))

    yield divide if ranks.count > 1 else None
    ranks.from_lead(None)


def follow(ranks: Ranks) -> None:
    while shares := ranks.from_lead():
        _do_own(ranks, shares)


def _do_own(ranks: Ranks, shares: list[Share]) -> None:
    fill_share(Share(*shares[ranks.rank]), str(ranks.device))
    ranks.tell_all()


def _deal(gaps: Gaps, root: Path, extractor: Extractor, hands: int) -> list[Share]:
    cache, lenders, chunks = gaps.cache, [str(lender.path) for lender in gaps.lenders], gaps.costly_chunks()
    weights = str(extractor.backbone.weights_file) if extractor.backbone.weights_file else None
    whole = Share(str(cache.path), cache.identity, lenders, str(root.resolve()), weights, extractor.widens, chunks)
    return [whole._replace(chunks=chunks[hand::hands]) for hand in range(hands)]
