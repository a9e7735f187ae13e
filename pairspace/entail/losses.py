"""The losses that teach elements from whole-claim labels. An element's three logits have a sigmoid each."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.entail.batches import ABSENT, Graphs
from pairspace.entail.claims import CONTRADICTED, ENTAILED, NEUTRAL


def is_and_not(logits: Tensor) -> tuple[Tensor, Tensor]:
    """For each class c: is(c) = (−log σ(c) + the sum of not(d) over the others) / 3, and not(c) = −log(1 − σ(c))."""
    not_ = F.softplus(logits)
    return (F.softplus(-logits) + not_.sum(-1, keepdim=True) - not_) / 3, not_


def instance_loss(logits: Tensor, graphs: Graphs, labels: Tensor) -> Tensor:
    """Entailed: all elements are. Neutral: none is contradicted and one is neutral. Contradicted: one is."""
    (is_, not_), present = is_and_not(logits), graphs.present[..., None]
    likeliest = is_.gather(1, logits.masked_fill(~present, -math.inf).argmax(1, keepdim=True))[:, 0]
    all_are, none_is = ((each * present).sum(1) / present.sum(1) for each in (is_, not_))
    by_label = all_are[:, ENTAILED], none_is[:, CONTRADICTED] + likeliest[:, NEUTRAL], likeliest[:, CONTRADICTED]
    return torch.stack(by_label, dim=1).gather(1, labels[:, None]).mean()


def structural_loss(logits: Tensor, graphs: Graphs) -> Tensor:
    """A tuple cannot be truer than either of its nodes. Each term is weighed by the confidence of its premise."""
    claim, place, end = torch.nonzero(graphs.nodes != ABSENT, as_tuple=True)
    tuples, nodes = logits[claim, place], logits[claim, graphs.nodes[claim, place, end]]  # [links, 3]
    (tuple_is, tuple_not), (node_is, node_not) = is_and_not(tuples), is_and_not(nodes)
    rules = (
        (tuples, ENTAILED, node_is[:, ENTAILED]),
        (tuples, NEUTRAL, node_not[:, CONTRADICTED]),
        (nodes, NEUTRAL, tuple_not[:, ENTAILED]),
        (nodes, CONTRADICTED, tuple_is[:, CONTRADICTED]),
    )
    terms = torch.cat([(given[:, label].sigmoid() * then)[given.argmax(1) == label] for given, label, then in rules])
    return terms.sum() / max(1, len(terms))
