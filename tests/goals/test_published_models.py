import os
import re
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from flashover.attacks import PGD
from flashover.goals import Embedding
from flashover.networks import Normalised
from tests.support import REPOSITORY

pytestmark = pytest.mark.slow
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photos(count, side):
    if not os.environ.get("FLASHOVER_PHOTOS"):
        pytest.skip("set FLASHOVER_PHOTOS")
    paths = sorted(Path(os.environ["FLASHOVER_PHOTOS"]).glob("*/*.jp*g"))[:count]
    return torch.stack([to_tensor(Image.open(path).convert("RGB").resize((side, side))) for path in paths])


@pytest.mark.longest
def test_the_manuals_own_goal_hides_every_object_from_a_detector():
    from transformers import AutoModelForObjectDetection

    examples = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/goals.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(next(code for code in examples if "class HideObjects" in code), names := {"__name__": __name__})
    detector = Normalised(AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval(), *IMAGENET)

    def most_confident(images):
        return detector(images).logits.softmax(2)[..., :-1].max()

    photo = photos(1, 160)
    result = PGD(8 / 255, steps=20, goal=names["HideObjects"]())(detector, photo)
    assert most_confident(photo) > 0.6
    assert most_confident(result.adversarial) < 0.5
    assert (result.adversarial - photo).abs().max() <= 8.001 / 255


def test_dinov2_is_moved_away_from_a_photo_and_toward_another():
    from transformers import AutoModel

    embed, inputs = Normalised(AutoModel.from_pretrained("facebook/dinov2-small").eval(), *IMAGENET), photos(2, 98)
    clean = embed(inputs).pooler_output.detach()
    away = PGD(4 / 255, steps=10, goal=Embedding(0.5))(embed, inputs).adversarial
    assert (torch.cosine_similarity(embed(away).pooler_output, clean) < 0.5).all()
    toward = PGD(8 / 255, steps=30, goal=Embedding(0.7))(embed, inputs, targets=clean.flip(0)).adversarial
    assert torch.cosine_similarity(clean, clean.flip(0)).max() < 0.5
    assert (torch.cosine_similarity(embed(toward).pooler_output, clean.flip(0)) > 0.7).all()
