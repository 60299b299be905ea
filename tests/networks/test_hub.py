import copy
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import models

from flashover.attacks import PreparedModel
from flashover.datamodules import ImageFolder
from flashover.errors import InputError
from flashover.lightning_modules import Victim
from flashover.networks import HubModel, load_network
from flashover.networks.descriptions import describe
from tests.support import cli, only, rows


@pytest.fixture
def photo():
    """A wide picture with detail in every channel, which is also the one image of the folder `photos`."""
    noise = np.random.default_rng(0).integers(40, 216, size=(30, 45, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize((333, 250), Image.Resampling.BILINEAR)
    Path("photos/0").mkdir(parents=True)
    image.save("photos/0/a.png")
    return image


def seen_by(network, inputs=None):
    """What reaches the library's own module, from the folder `photos` unless `inputs` are given."""
    if inputs is None:
        data = ImageFolder("photos")
        data.serve(network)
        inputs, _ = next(iter(data.test_dataloader()))
    seen = []
    with network.network.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        network.eval()(inputs)
    return seen[0]


def assert_sees(network, photo, theirs):
    assert torch.allclose(seen_by(network), theirs, atol=1e-4)
    # An array of another size is framed inside the network, with no rounding to 8 bits, and can be attacked.
    whole = (torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] / 255).requires_grad_()
    inside = seen_by(copy.deepcopy(network), whole)
    assert (inside - theirs).abs().max() < 1.5 / 255 / min(network.normalise.std)
    assert torch.autograd.grad(inside.sum(), whole)[0].any()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "mobilevit_xxs"])
def test_a_timm_model_sees_what_its_own_pipeline_gives(name, photo):
    network = HubModel(f"timm/{name}", pretrained=False)
    pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(network.network))
    assert_sees(network, photo, pipeline(photo)[None])


def test_a_torchvision_model_sees_what_its_own_pipeline_gives(photo):
    pipeline = models.get_model_weights("squeezenet1_1").DEFAULT.transforms()
    assert_sees(HubModel("torchvision/squeezenet1_1", pretrained=False), photo, pipeline(photo)[None])


def tiny_hugging_face_model(processor, head=True):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    kind = transformers.ResNetForImageClassification if head else transformers.ResNetModel
    kind(config).half().save_pretrained("tiny")
    name, settings = processor
    (processor := getattr(transformers, f"{name}ImageProcessor")(**settings)).save_pretrained("tiny")
    return processor


@pytest.mark.slow
@pytest.mark.parametrize(
    "processor",
    [
        ("ConvNext", {"size": {"shortest_edge": 64}, "crop_pct": 0.8}),
        ("ViT", {"size": {"height": 48, "width": 64}, "image_mean": [0.1, 0.2, 0.3]}),
        ("MobileViT", {}),  # BGR
        ("EfficientNet", {"include_top": True, "resample": 2}),  # normalises twice
        ("Bit", {"do_rescale": False, "do_normalize": False}),  # takes 0 to 255
    ],
    ids=lambda processor: processor[0],
)
def test_a_hugging_face_model_sees_what_its_own_processor_gives_in_float32(processor, photo):
    theirs = tiny_hugging_face_model(processor)(photo, return_tensors="pt")["pixel_values"].float()
    network = HubModel("tiny")
    assert {parameter.dtype for parameter in network.parameters()} == {torch.float32}
    assert torch.allclose(seen_by(network), theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_a_backbone_is_refused_unless_it_is_to_get_a_head():
    tiny_hugging_face_model(("ConvNext", {}), head=False)
    with pytest.raises(InputError, match=r"no trained weights for classifier.*give `classes`"):
        HubModel("tiny")
    assert HubModel("tiny", classes=7).eval()(torch.rand(2, 3, 32, 32)).shape == (2, 7)


def test_a_timm_backbone_is_refused_and_a_new_head_counts_as_untrained():
    with pytest.raises(InputError, match="has no last layer"):
        HubModel("timm/vit_small_patch14_dinov2.lvd142m")
    assert Victim(HubModel("timm/test_resnet", classes=3, pretrained=False)).untrained


@pytest.mark.parametrize("name", ["timm/resnet10t", "torchvision/resnet18"])
def test_a_new_head_and_a_small_stem(name):
    network = HubModel(name, classes=7, pretrained=False, small_stem=name.endswith("18")).eval()
    assert seen_by(network, torch.rand(2, 3, 16, 16)).shape == (2, 3, 16, 16)
    assert network(torch.rand(2, 3, 16, 16)).shape == (2, 7)
    assert network.normalise.mean == pytest.approx([0.485, 0.456, 0.406])


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/test_vit"])
def test_a_stock_model_is_not_suspected_of_hiding_its_gradient(name):
    prepared = PreparedModel(HubModel(name, pretrained=False).eval())
    prepared.clean_logits(torch.rand(2, 3, 160, 160))
    assert not prepared.subject.diagnosis.bends


@pytest.mark.parametrize("name", ["timm/resnet81", "torchvision/resnet81"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(InputError, match="resnet81"):
        HubModel(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k", "torchvision/regnet_y_400mf"])
def test_a_checkpoint_of_a_hub_model_opens_with_no_request(name, monkeypatch):
    network, images = HubModel(name, pretrained="regnet" not in name).eval(), torch.rand(1, 3, 224, 224)
    stored = {"format": 2, "model": {}, "networks": {"network": describe(network)}, "data": None, "run": {}}
    torch.save({"flashover": stored, "state_dict": network.state_dict(prefix="network.")}, "hub.ckpt")
    monkeypatch.setattr("socket.socket.sendall", lambda *_: pytest.fail("a request was made"))
    monkeypatch.setattr("socket.socket.send", lambda *_: pytest.fail("a request was made"))
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("a request was made"))
    monkeypatch.setattr("ssl.SSLSocket.send", lambda *_: pytest.fail("a request was made"))
    rebuilt = load_network("hub.ckpt")
    assert torch.allclose(rebuilt(images), network(images), atol=1e-3)
    assert describe(rebuilt) == describe(network)


@pytest.mark.slow
def test_one_command_audits_a_timm_model_on_a_folder(photo):
    Path("photos/0").rename("photos/tench")
    model = ["--model.network=HubModel", "--model.network.name=timm/resnet18.a1_in1k"]
    root = cli("test", *model, "--data=ImageFolder", "--data.root=photos", "--attacks+=Audit", "--attacks.eps=4/255")
    assert [row["label"] for row in rows(only(root, "samples.csv"))] == ["0"]


@pytest.mark.slow
@pytest.mark.skipif(not os.environ.get("FLASHOVER_PHOTOS"), reason="set FLASHOVER_PHOTOS")
def test_real_photos_are_those_of_timms_own_pipeline_with_its_labels():
    network, data = HubModel("timm/resnet18.a1_in1k").eval(), ImageFolder(os.environ["FLASHOVER_PHOTOS"])
    pipeline = timm.data.create_transform(**timm.data.resolve_model_data_config(network.network))
    data.serve(network)
    images, labels = map(torch.cat, zip(*(loader := data.test_dataloader()), strict=True))
    theirs = torch.stack([pipeline(Image.open(path).convert("RGB")) for path in loader.dataset.paths])
    assert torch.allclose(network.normalise(images), theirs, atol=1e-5)
    with torch.no_grad():
        assert (network(images[:64]).argmax(1) == labels[:64]).float().mean() > 0.85
