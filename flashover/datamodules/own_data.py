"""What the user's own data sets share: asking the model what it takes, and keeping a test off what it trained on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn

from flashover.datamodules.class_folders import match_classes
from flashover.errors import require
from flashover.models.isolation import isolated
from flashover.networks.outputs import LogitReader
from flashover.networks.training_sets import KEY, TrainingSet, note_training_sets, training_sets

_WITNESSES = 8


class OwnData(LightningDataModule):
    """The base of data that may come as one unsplit set.

    Training on such a set leaves out the samples whose keys, which are hashes, sort first. The model remembers where
    they end, and a few of its training samples as witnesses. So it knows the set again though that is moved, shuffled
    or added to, and a model that does not know it is tested on all of it.
    """

    root: str
    classes: list[str] | None
    class_names: Sequence[str]
    test_share: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._fitting = False
        self._training_sets: list[TrainingSet] = []
        self._served: list[nn.Module] = []

    def setup(self, stage: str) -> None:
        self._fitting = self._fitting or stage == "fit"

    def serve(self, *models: nn.Module) -> None:
        """Says which models the data are for, where there is no Trainer to ask."""
        self._served = list(models)

    def state_dict(self) -> dict[str, Any]:
        return {KEY: self._known_sets()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._note_training(state_dict.get(KEY, []))

    def _models(self) -> list[nn.Module]:
        connected = self.trainer.lightning_module if self.trainer else None
        return self._served or ([] if connected is None else [connected])

    def _from_model(self, attribute: str) -> Any:
        modules = (module for model in self._models() for module in model.modules())
        return next((value for module in modules if (value := getattr(module, attribute, None))), None)

    def _logits(self, inputs: Tensor) -> Tensor | None:
        """The model's outputs, if there is a model and it takes such inputs."""
        for model in self._models()[:1]:
            inputs = inputs.to(next(model.parameters(), inputs).device)
            with isolated(model, inputs.device, 0), torch.no_grad(), suppress(Exception):  # it fails in its own way
                return LogitReader(strict=False)(model, inputs.clone())
        return None

    def _labels(self, names: Sequence[str], example: Tensor) -> list[int]:
        """The output that each class name stands for. The matching is kept, for the other splits and a checkpoint."""
        logits, known = self._logits(example), self.class_names or self._from_model("class_names") or None
        outputs = None if logits is None else logits.shape[1]
        labels, self.classes = match_classes(sorted(set(names)), known, outputs, self._fitting)
        self.class_names = self.classes
        return [labels[name] for name in names]

    def _known_sets(self) -> list[TrainingSet]:
        return self._training_sets + [known for model in self._models() for known in training_sets(model)]

    def _unseen(self, keys: Callable[[], list[str]], content: Callable[[int], str], size: int) -> Tensor | None:
        """Which of an unsplit set's samples the model was not trained on; None if it does not know this set."""
        known, masks = self._known_sets(), []
        hashes = keys() if known else []
        places = {key: n for n, key in enumerate(hashes)}
        for each in known:
            witnesses = each.get("witnesses", {})
            found = sum(key in places and content(places[key]) == seen for key, seen in witnesses.items())
            if found and 2 * found >= len(witnesses):
                masks.append(torch.tensor([key < min(witnesses) for key in hashes]))
            elif each.get("root") == self.root:  # from format 1
                order = torch.randperm(size, generator=torch.Generator().manual_seed(each["seed"]))
                masks.append(order.argsort() < round(each["val_share"] * size))
        return torch.stack(masks).all(0) if masks else None

    def _for_test(self, keys: Callable[[], list[str]], content: Callable[[int], str], size: int) -> list[int]:
        """The samples of an unsplit set on which the model may be tested."""
        unseen = self._unseen(keys, content, size)
        if unseen is None:
            return list(range(size))
        require(unseen.any(), f"The model was trained on all of {self.root}. Test it on other data.")
        if getattr(rank_zero_only, "rank", 0) == 0:
            print(f"The model was trained on {self.root}, so only the {int(unseen.sum())} samples held out are tested.")
        return unseen.nonzero()[:, 0].tolist()

    def _for_training(self, keys: list[str], content: Callable[[int], str]) -> tuple[list[int], list[TrainingSet]]:
        """The samples of an unsplit set that are not kept for testing, and what a model should remember of them."""
        if any(each.get("root") == self.root for each in self._known_sets()):
            return list(range(len(keys))), []  # a run of format 1 goes on with the split that it had
        unseen = self._unseen(lambda: keys, content, len(keys))
        ranked = sorted(keys)
        first = ranked[min(round(self.test_share * len(keys)) if unseen is None else int(unseen.sum()), len(keys) - 1)]
        used = {key: n for n, key in enumerate(keys) if key >= first}
        witnesses = {key: content(used[key]) for key in sorted(used)[:_WITNESSES]}
        return [n for n, key in enumerate(keys) if key >= first], [{"witnesses": witnesses}]

    def _note_training(self, sets: list[TrainingSet]) -> None:
        if not self._models():  # any model may then be the one that learns
            self._training_sets += [each for each in sets if each not in self._training_sets]
        for model in self._models():
            note_training_sets(model, sets)
