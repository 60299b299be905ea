# The published E3 recipe (Zhu et al. 2025). Give --model.pool a folder, with a subfolder for each class if it has them.
model:
  class_path: Extraction
  init_args:
    network: {class_path: HubModel, init_args: {name: timm/resnet18.a1_in1k, classes: 100, small_stem: true}}
    selection: class_names
    temperature: 100
    views: {low_resolution: 24, low_resolution_share: 0.8}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.005, momentum: 0.9}}
    scheduler: {class_path: TwoStageCosine, init_args: {first_share: 0.8, second_start: 0.2, end: 0.1}}
    align: true
data: {class_path: CIFAR100, init_args: {batch_size: 128}}
trainer: {max_epochs: 25}
