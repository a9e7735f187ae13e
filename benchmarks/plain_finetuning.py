"""Fine-tuning as one would write it in stock PyTorch. It imports no pairspace.

python plain_finetuning.py TABLE WIDTH HEIGHT SEED DEVICE SCORES.npz

It trains torchvision's ResNet18 and two linear heads on the table's training photos, and scores its test photos.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

EPOCHS, BATCH, RATE, DECAY = 8, 32, 1e-3, 0.05


class Photos(Dataset):
    def __init__(self, rows: pd.DataFrame, root: Path, *steps: object) -> None:
        self.rows = list(rows[["image", "state", "object"]].itertuples(index=False))
        self.root = root
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        image, state, object_ = self.rows[index]
        return self.transform(Image.open(self.root / image).convert("RGB")), state, object_


def main(table: Path, width: int, height: int, seed: int, device: str, out: str) -> None:
    torch.manual_seed(seed)
    rows = pd.read_csv(table, dtype=str)
    rows["state"], states = pd.factorize(rows.state, sort=True)
    rows["object"], objects = pd.factorize(rows.object, sort=True)
    model = models.resnet18()
    model.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
    model.fc = nn.Linear(512, len(states) + len(objects))
    model.to(device)

    def logits(pixels: Tensor) -> list[Tensor]:
        return model(pixels.to(device)).split([len(states), len(objects)], dim=1)

    aspect = width / height
    crop = transforms.RandomResizedCrop((height, width), (0.6, 1), (aspect * 3 / 4, aspect * 4 / 3))
    training = DataLoader(Photos(rows[rows.split == "train"], table.parent, crop), BATCH, shuffle=True, drop_last=True)
    optimiser = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, EPOCHS * len(training))
    for _ in range(EPOCHS):
        for pixels, *labels in training:
            optimiser.zero_grad()
            sum(map(F.cross_entropy, logits(pixels), (label.to(device) for label in labels))).backward()
            optimiser.step()
            schedule.step()

    model.eval()
    test = Photos(rows[rows.split == "test"], table.parent, transforms.Resize((height, width)))
    with torch.no_grad():
        batches = [logits(pixels) for pixels, _, _ in DataLoader(test, BATCH)]
    of_states, of_objects = (torch.cat(parts).softmax(1).cpu().numpy() for parts in zip(*batches, strict=True))
    np.savez(out, states=of_states, objects=of_objects)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:5]), *sys.argv[5:])
