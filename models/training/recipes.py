"""Training recipes: optimiser settings, learning-rate schedule and augmentation."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class TrainingRecipe:
    epochs: int
    batch_size: int
    learning_rate: float
    schedule: Literal["triangle", "steps"]
    rotation_degrees: float
    cutout: float
    """Side of the square that is blanked in each image, as a share of the image's side."""
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def learning_rate_at(self, epoch: float) -> float:
        progress = epoch / self.epochs
        if self.schedule == "triangle":
            return self.learning_rate * min(progress / 0.15, (1 - progress) / 0.85)
        return self.learning_rate * min(epoch, 1) * 0.2 ** sum(progress >= step for step in (0.4, 0.8))

    def augment(self, images: Tensor) -> Tensor:
        """Shift by up to an eighth, flip, rotate and blank each of a batch of standardised images at random."""
        count, _, side, _ = images.shape
        device = images.device
        angle = (2 * torch.rand(count, device=device) - 1) * math.radians(self.rotation_degrees)
        flip = 2 * torch.randint(2, (count,), device=device) - 1
        x, y = torch.randint(-(side // 8), side // 8 + 1, (2, count), device=device) * 2 / side
        motion = torch.stack([flip * angle.cos(), -angle.sin(), x, flip * angle.sin(), angle.cos(), y], dim=1)
        grid = F.affine_grid(motion.view(count, 2, 3), list(images.shape), align_corners=False)
        images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        centre = side * torch.rand(2, count, 1, device=device)
        rows, columns = (torch.arange(side, device=device) - centre).abs() < side * self.cutout / 2
        blanked = images.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0)
        return blanked.contiguous(memory_format=torch.channels_last)


RECIPES = {
    "default": TrainingRecipe(
        epochs=30, batch_size=256, learning_rate=0.2, schedule="triangle", rotation_degrees=0, cutout=0.3
    ),
    "paper": TrainingRecipe(
        epochs=150, batch_size=128, learning_rate=0.1, schedule="steps", rotation_degrees=15, cutout=0
    ),
}
