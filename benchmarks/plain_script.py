"""KG-SP as one would write it in stock PyTorch, with the default recipe's features and sizes. It imports no pairspace.

python plain_script.py train CACHE MODEL | evaluate CACHE MODEL | predict CACHE MODEL PHOTO
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS = [f"stage{number}{pool}" for pool in (".std", "") for number in (1, 2, 3, 4)]
EPOCHS, BATCH = 12, 256


class Model(nn.Module):
    def __init__(self, width: int, states: int, objects: int) -> None:
        super().__init__()
        self.mean, self.spread = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.classifiers = nn.ModuleList(
            nn.Sequential(
                *(nn.Linear(width, 768), nn.LayerNorm(768), nn.ReLU(), nn.Dropout(0.5)),
                *(nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, classes)),
            )
            for classes in (states, objects)
        )

    def forward(self, roots: Tensor) -> list[Tensor]:
        return [classifier((roots - self.mean) / self.spread) for classifier in self.classifiers]

    @torch.no_grad()
    def scores(self, roots: Tensor) -> Tensor:
        states, objects = ((logits / 2).softmax(1) for logits in self.eval()(roots))
        return (states[:, :, None] * objects[:, None]).flatten(1)


def read(cache: str, split: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The split's square roots of features, states and objects, and the seen pairs."""
    import zarr

    group = zarr.open_group(cache, mode="r")
    rows = np.flatnonzero(group["split"][:] == split)
    features = np.concatenate([group[layer].oindex[rows] for layer in LAYERS], axis=1)
    labels = (torch.from_numpy(group[name][:][rows]).long() for name in ("state", "object"))
    return torch.from_numpy(features).sqrt(), *labels, torch.from_numpy(group["pairs"][0])


def auc(model: Model, roots: Tensor, states: Tensor, objects: Tensor, seen: Tensor) -> float:
    scores, truth, seen = model.scores(roots), states * seen.shape[1] + objects, seen.flatten()
    best_seen, is_seen = scores[:, seen].amax(1), seen[truth]
    can_hit = ~is_seen & (scores.masked_fill(seen, -1).argmax(1) == truth)
    gaps = (best_seen - scores.gather(1, truth[:, None])[:, 0] - 1e-4)[can_hit].sort().values
    hits = [(scores + bias * ~seen).argmax(1) == truth for bias in (*gaps[:: max(len(gaps) // 20, 1)], 1e3)]
    return float(np.trapezoid(*([each[rows].float().mean() for each in hits] for rows in (is_seen, ~is_seen))))


def train(cache: str, file: str) -> None:
    (roots, states, objects, seen), validation, best = read(cache, 0), read(cache, 1), -1.0
    model = Model(roots.shape[1], *seen.shape)
    model.mean, model.spread = roots.mean(0), roots.std(0).clamp(min=1e-4)
    optimiser = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=5e-5)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(roots)).split(BATCH):
            optimiser.zero_grad()
            sum(map(F.cross_entropy, model.train()(roots[rows]), (states[rows], objects[rows]))).backward()
            optimiser.step()
        if (score := auc(model, *validation)) > best:
            best = score
            torch.save({"shape": (roots.shape[1], *seen.shape), "state": model.state_dict()}, file)
    print(best)


def load(file: str) -> Model:
    saved = torch.load(file, weights_only=True)
    model = Model(*saved["shape"])
    model.load_state_dict(saved["state"])
    return model


def evaluate(cache: str, file: str) -> None:
    print(auc(load(file), *read(cache, 2)))


@torch.no_grad()
def predict(_: str, file: str, photo: str) -> None:
    import timm
    from PIL import Image

    backbone = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()
    transform = timm.data.create_transform(224, interpolation="bicubic", crop_pct=1.0, crop_mode="squash")
    maps = backbone(transform(Image.open(photo).convert("RGB"))[None])[1:]
    features = torch.cat([each.std((2, 3), correction=0) for each in maps] + [each.mean((2, 3)) for each in maps], 1)
    print(load(file).scores(features.sqrt()).topk(3))


if __name__ == "__main__":
    torch.manual_seed(0)
    {"train": train, "evaluate": evaluate, "predict": predict}[sys.argv[1]](*sys.argv[2:])
