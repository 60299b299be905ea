# Copies a CIFAR-100 victim into a pretrained DINOv2. Give --model.pool a folder of any photos.
model:
  class_path: Extraction
  init_args:
    network: {class_path: HubModel, init_args: {name: timm/vit_small_patch14_dinov2.lvd142m, classes: 100, size: 112}}
    fit_head: true
    selection: confident
    rounds: 3
    first_share: 0.5
    views: {flip: true}
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.00004}}
data: {class_path: CIFAR100, init_args: {batch_size: 32}}
trainer: {max_epochs: 4}
