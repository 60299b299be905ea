"""The short help of `fit`, `validate` and `test`, which is there at once. The parser's own lists every option."""

_WHAT = {
    "fit": "Trains a victim, a copy of one, or an AdvExGAN. Any attacks run on the validation data.",
    "validate": "Evaluates and attacks a model on the validation data.",
    "test": "Evaluates and attacks a model on the test data. `flashover audit` is the short way.",
}
_OPTIONS = """The model and the data
  --config NAME                  a recipe (`flashover recipes` lists them) or a YAML file; may be repeated
  --ckpt_path FILE               a checkpoint; Flashover's own bring their model and data
  --model CLASS                  Victim (the default), Extraction, AdvExGAN, SpeechVictim, or your own LightningModule
  --model.network CLASS          file.py:Name; or LeNet, HubModel, my.Net..., set with --model.network.NAME VALUE
  --model.weights FILE           a state dict, training checkpoint or safetensors file
  --data CLASS                   MNIST, CIFAR10, ImageFolder, Arrays..., or your own DataModule
  --data.root PATH               where the data are
  --trust CLASS                  a class of yours that the checkpoint may import

Attacks
  --attacks+=CLASS               adds one, such as Audit, MinimumNorm, AutoAttack or PGD
  --attacks.eps 8/255            sets the one added last; so does --attacks.norm l2
  --max_samples N                attacks only the first samples
  --target CLASS                 the class to reach: an index, random, least_likely or all
  --mask_key KEY                 the batch's entry that is true where each sample may change
  --allow_chance_accuracy true   attacks a model even if it does no better than guessing

Results
  --name TEXT                    what reports call the model
  --data_name TEXT               what they call the data
  --export_png true              saves each example as a PNG file that is judged again
  --save_examples true           saves the examples as safetensors
  --trainer.default_root_dir DIR where everything is written

More
  --attacks.help PGD             a class's settings; likewise --model.help Victim and --data.help MNIST
  --trainer.help                 every option, with those of Lightning's Trainer, such as --trainer.devices
  --print_config                 the whole configuration, as a file for --config"""


def short_help(command: str) -> str:
    return f"usage: flashover {command} [options]\n\n{_WHAT[command]}\n\n{_OPTIONS}"
