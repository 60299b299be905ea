# Copies a CIFAR-10 victim into a student with no pretraining. Give --model.pool a folder of any photos.
model:
  class_path: Extraction
  init_args:
    network: {class_path: ResNet8, init_args: {width: 32}}
    selection: confident
    rounds: 4
    first_share: 0.4
    logit_adjustment: 0.5
    views: {flip: true, shift: 4, zoom: 0.2, mixup: 0.5}
    optimizer: {class_path: ConvMuon, init_args: {lr: 0.01, weight_decay: 0.1}}
data: {class_path: CIFAR10, init_args: {batch_size: 64}}
trainer: {max_epochs: 60, check_val_every_n_epoch: 10}
