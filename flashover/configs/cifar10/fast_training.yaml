# Single-step adversarial training of ResNet-18 (Wong et al. 2020), sized for a GPU.
model:
  class_path: Victim
  init_args:
    network: {class_path: ResNet18}
    optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.2, momentum: 0.9, weight_decay: 0.0005, fused: true}}
    scheduler: {class_path: OneCycle, init_args: {warmup: 0.4}}
    attack: {class_path: PGD, init_args: {eps: 8/255, steps: 1, step_size: 10/255}}
data: {class_path: CIFAR10, init_args: {batch_size: 256, shift: 4, flip: true, val_share: 0.02}}
trainer: {max_epochs: 24, benchmark: true}
