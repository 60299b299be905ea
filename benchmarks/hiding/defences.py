"""Each defence is a function of a classifier and a batch of images. So is its smooth stand-in."""

import io
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

Forward = Callable[[nn.Module, Tensor], Tensor]


def bare(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)


class Defence(NamedTuple):
    forward: Forward
    stand_in: Forward = bare
    is_random: bool = False


def passing(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The change's values, with the gradient of no change."""
    return lambda x: x + (change(x.detach()) - x).detach()


def purifying(change: Callable[[Tensor], Tensor], rest: Forward = bare, is_random: bool = False) -> Defence:
    return Defence(lambda m, x: rest(m, change(x)), lambda m, x: rest(m, passing(change)(x)), is_random)


def in_pillow(edit: Callable[[Image.Image], Image.Image]) -> Callable[[Tensor], Tensor]:
    def edited(x: Tensor) -> Tensor:
        images = (255 * x.detach().cpu()).round().byte()
        return torch.stack([pil_to_tensor(edit(to_pil_image(image))) for image in images]).to(x) / 255

    return edited


@in_pillow
def jpeg(image: Image.Image) -> Image.Image:
    image.save(buffer := io.BytesIO(), "JPEG", quality=75)
    return Image.open(buffer)


def three_views(model: nn.Module, x: Tensor) -> Tensor:
    return torch.stack([model(view) for view in (x, x.flip(3), x.roll(1, 2))])


def mean_of_views(model: nn.Module, x: Tensor) -> Tensor:
    return three_views(model, x).mean(0)


def cross_max(model: nn.Module, x: Tensor) -> Tensor:
    """Fort and Lakshminarayanan 2024."""
    logits = three_views(model, x)
    logits = logits - logits.amax(2, keepdim=True)
    return (logits - logits.amax(0)).sort(0).values[1]


def vote(model: nn.Module, x: Tensor) -> Tensor:
    logits = three_views(model, x)
    return F.one_hot(logits.argmax(2), logits.shape[2]).float().mean(0)


def saw_tooth(model: nn.Module, x: Tensor) -> Tensor:
    """Chen et al. 2022: within each half logit, the shown lead rises as the true one falls."""
    logits = model(x)
    (first, second), classes = logits.topk(2).values.split(1, 1), logits.argmax(1, keepdim=True)
    tooth = (2 * (first - second).detach()).floor() / 2
    return logits.scatter(1, classes, second + 2 * tooth + 0.55 - (first - second))


def shifted(model: nn.Module, x: Tensor) -> Tensor:
    return model(x.roll(random.choice((-1, 0, 0, 1)), 3))


def noisy(model: nn.Module, x: Tensor) -> Tensor:
    return model(x + torch.from_numpy(np.random.normal(0, 0.05, x.shape)).to(x))


DEVELOPMENT = {
    "none": Defence(bare),
    "jpeg": purifying(jpeg),
    "bit depth": purifying(lambda x: torch.div(255 * x, 16, rounding_mode="floor") * (16 / 255)),
    "frozen trunk": Defence(lambda m, x: m(x.detach()) + x.flatten(1)[:, :10] / 100),
    "percentages": Defence(lambda m, x: 100 * torch.softmax(1000 * m(x), 1)),
    "coarse logits": Defence(lambda m, x: (2 * m(x)).long() / 2),
    "saw tooth": Defence(saw_tooth),
    "cross max": Defence(cross_max, mean_of_views),
    "vote": Defence(vote, mean_of_views),
    "random shift": Defence(shifted, shifted, is_random=True),
    "random noise": Defence(noisy, noisy, is_random=True),
}
"""The remedies were designed with these in view."""


def thermometer(x: Tensor) -> Tensor:
    """Buckman et al. 2018, with a decoder in place of retraining."""
    code = (x.unsqueeze(2) > (torch.arange(16).to(x).view(-1, 1, 1) + 0.5) / 16).float()
    return code.sum(2) / 16


def low_rank(x: Tensor) -> Tensor:
    """Yang et al. 2019's matrix estimation, in NumPy."""
    left, values, right = np.linalg.svd(x.detach().cpu().numpy())
    return torch.from_numpy((left[..., :14] * values[..., None, :14]) @ right[..., :14, :]).to(x).clamp(0, 1)


def total_variation(x: Tensor) -> Tensor:
    """Guo et al. 2018: a search of the defence's own, with its own backward passes."""
    with torch.enable_grad():
        smooth = x.detach().clone().requires_grad_()
        optimizer = torch.optim.SGD([smooth], 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            variation = smooth.diff(dim=2).abs().sum() + smooth.diff(dim=3).abs().sum()
            (0.03 * variation + (smooth - x.detach()).square().sum()).backward()
            optimizer.step()
    return smooth.detach()


def resize_and_pad(model: nn.Module, x: Tensor) -> Tensor:
    """Xie et al. 2018."""
    spare = int(torch.randint(3, ()))
    left, top = torch.randint(spare + 1, (2,)).tolist()
    smaller = F.interpolate(x, x.shape[-1] - spare, mode="bilinear")
    return model(F.pad(smaller, (left, spare - left, top, spare - top), "replicate"))


@in_pillow
def doubled_and_filtered(image: Image.Image) -> Image.Image:
    """Xu et al. 2018's median filter, at twice the size."""
    return image.resize((2 * image.width, 2 * image.height), Image.Resampling.BILINEAR).filter(
        ImageFilter.MedianFilter(3)
    )


def doubled(x: Tensor) -> Tensor:
    smooth = F.interpolate(x, scale_factor=2, mode="bilinear")
    return smooth + (doubled_and_filtered(x) - smooth).detach()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient.flip(-1)


def with_hidden(change: Callable[[Tensor], Tensor]) -> Forward:
    """Changes what goes into the last layer."""

    def forward(model: nn.Module, x: Tensor) -> Tensor:
        last = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
        with last.register_forward_pre_hook(lambda _, given: change(given[0])):
            return model(x)

    return forward


@torch.inference_mode()
def served(model: nn.Module, x: Tensor) -> np.ndarray:
    """As behind an API: percentages of the best three classes, in NumPy."""
    shares = model(x).softmax(1).cpu().numpy()
    return np.where(shares >= np.sort(shares)[:, -3:-2], shares, 0).round(2)


def ranks(logits: Tensor) -> Tensor:
    return logits.argsort(1).argsort(1).float()


def batched_vote(model: nn.Module, x: Tensor) -> Tensor:
    """Cohen et al. 2019's smoothing, with four draws in one batch."""
    logits = noisy_copies(model, x)
    return F.one_hot(logits.argmax(2), logits.shape[2]).float().mean(1)


def noisy_copies(model: nn.Module, x: Tensor) -> Tensor:
    copies = x.repeat_interleave(4, 0)
    return model(copies + 0.02 * torch.randn_like(copies)).unflatten(0, (len(x), 4))


def looked_up(x: Tensor) -> Tensor:
    return (torch.arange(256).to(x) / 255).pow(0.9)[(255 * x).round().long()]


LITERATURE = {
    "thermometer": purifying(thermometer),
    "low rank": purifying(low_rank),
    "total variation": purifying(total_variation),
    "jpeg, resize and pad": purifying(jpeg, resize_and_pad, is_random=True),
    "median at twice the size": Defence(
        lambda m, x: m(F.avg_pool2d(doubled_and_filtered(x), 2)), lambda m, x: m(F.avg_pool2d(doubled(x), 2))
    ),
    "lying hidden layer": Defence(with_hidden(Reversed.apply)),
    "rippled hidden layer": Defence(with_hidden(lambda h: h + 0.003 * torch.sin(3000 * h))),
    "served top three": Defence(lambda m, x: torch.from_numpy(served(m, x)).to(x)),
    "smoothed vote": Defence(batched_vote, lambda m, x: noisy_copies(m, x).mean(1), is_random=True),
    "look-up and ranks": Defence(lambda m, x: ranks(m(looked_up(x))), purifying(looked_up).stand_in),
}
"""After Athalye et al. 2018 and Tramèr et al. 2020; first tried once the design was fixed."""
