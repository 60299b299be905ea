import pytest
import torch
from PIL import Image

from flashover.errors import InputError
from flashover.networks import HubModel
from tests.support import cli, only, rows


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "torchvision/resnet18"])
def test_a_new_head_and_a_small_stem(name):
    network = HubModel(name, classes=7, pretrained=False, small_stem=True).eval()
    assert network(torch.rand(2, 3, 16, 16)).shape == (2, 7)
    assert network.normalise.mean == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("name", ["timm/resnet81", "torchvision/resnet81"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(InputError, match="resnet81"):
        HubModel(name)


@pytest.mark.slow
def test_a_hugging_face_model_sees_what_its_own_processor_gives():
    from transformers import AutoImageProcessor

    name, image = "google/vit-base-patch16-224", torch.randint(256, (3, 224, 224), dtype=torch.uint8)
    network = HubModel(name).eval()
    theirs = network.network(**AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")).logits
    assert torch.allclose(network(image[None] / 255), theirs, atol=1e-3)


@pytest.mark.slow
def test_one_command_audits_a_timm_model_on_a_folder(tmp_path):
    (tmp_path / "photos" / "tench").mkdir(parents=True)
    Image.effect_noise((300, 240), 50).save(tmp_path / "photos" / "tench" / "a.jpg")
    model = ["--model.network=HubModel", "--model.network.name=timm/resnet18.a1_in1k"]
    root = cli("test", *model, "--data=ImageFolder", "--data.root=photos", "--attacks+=Audit", "--attacks.eps=4/255")
    assert [row["label"] for row in rows(only(root, "samples.csv"))] == ["0"]
