# ResNet-18 on CIFAR-100, sized for a GPU.
model:
  class_path: Victim
  init_args:
    network: {class_path: ResNet18, init_args: {input_shape: [3, 32, 32], classes: 100}}
    optimizer:
      class_path: torch.optim.SGD
      init_args: {lr: 0.4, momentum: 0.9, nesterov: true, weight_decay: 0.0005, fused: true}
    scheduler: {class_path: OneCycle, init_args: {warmup: 0.2}}
    label_smoothing: 0.1
data: {class_path: CIFAR100, init_args: {batch_size: 512, shift: 4, flip: true, val_share: 0.02}}
trainer: {max_epochs: 36, benchmark: true, check_val_every_n_epoch: 6}
