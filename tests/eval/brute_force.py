"""The slow, obvious evaluator, and seeded cases to try against it."""

import numpy as np

FIGURES = ("best_seen", "best_unseen", "best_hm", "auc")
HUGE = 64.0  # more than any difference of scores, and small enough to add to them exactly


class BruteForce:
    """The protocol read literally: every pair's score, sorted anew at every bias."""

    def __init__(self, scores, states, objects, seen, candidates, k):
        self.scores = scores.astype(float).reshape(len(states), -1)
        self.truth, self.seen, self.k = states * seen.shape[1] + objects, seen.ravel(), k
        self.candidates = np.ones(seen.size, bool) if candidates is None else candidates.ravel()
        self.is_seen = self.seen[self.truth]

    @classmethod
    def of_products(cls, state_probs, object_probs, *rest):
        return cls(np.einsum("ns,no->nso", state_probs.astype(float), object_probs.astype(float)), *rest)

    def top(self, bias):
        biased = self.scores + bias * ~self.seen
        return [[p for p in np.argsort(-row, kind="stable") if self.candidates[p]][: self.k] for row in biased]

    def hits(self, bias):
        return np.array([true in best for true, best in zip(self.truth, self.top(bias), strict=True)])

    def figures(self, biases):
        hits = np.array([self.hits(bias) for bias in biases])
        seen, unseen = hits[:, self.is_seen].mean(axis=1), hits[:, ~self.is_seen].mean(axis=1)
        hm = max(2 * s * u / (s + u) if s + u else 0 for s, u in zip(seen, unseen, strict=True))
        return seen.max(), unseen.max(), hm, np.trapezoid(seen, unseen)

    def published(self):
        gaps = []
        for row in np.flatnonzero(self.hits(HUGE) & ~self.is_seen):
            rivals = [*sorted(self.scores[row, self.seen & self.candidates], reverse=True), *[-HUGE] * self.k]
            gaps.append(rivals[self.k - 1] - self.scores[row, self.truth[row]] - 1e-4)
        return self.figures([*sorted(gaps)[:: max(len(gaps) // 20, 1)], HUGE])

    def exact(self):
        """For scores that are multiples of 1/16, at every multiple of 1/32."""
        return self.figures(np.arange(-34, 35) / 32)


def random_case(seed, ties):
    rng = np.random.default_rng(seed)
    shape, images = (rng.integers(1, 6), rng.integers(2, 7)), rng.choice([5, 30, 120])
    seen = rng.random(shape) < rng.choice([0.2, 0.5, 0.8])
    seen.flat[:2] = True, False
    pairs = np.concatenate([[0, 1], rng.integers(seen.size, size=images - 2)])
    labels = np.divmod(pairs, shape[1])
    if ties:
        probs = [rng.integers(rng.choice([2, 5]), size=(images, n)) / 4 for n in shape]
    else:
        probs = [
            rng.dirichlet(np.ones(n), images) + np.eye(n)[true] * 0.3 for n, true in zip(shape, labels, strict=True)
        ]
        probs = [p / p.sum(axis=1, keepdims=True) for p in probs]
    dtype, candidates = rng.choice([np.float32, np.float64]), rng.random(shape) < rng.choice([0.3, 0.8])
    return *(p.astype(dtype) for p in probs), *labels, seen, candidates if seed % 3 else None, int(rng.integers(1, 5))


def figures(result):
    return [getattr(result, key) for key in FIGURES]


def products(state_probs, object_probs):
    return state_probs.astype(float)[:, :, None] * object_probs[:, None, :]
