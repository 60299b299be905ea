# GoogLeNet and a generator against it, trained together from scratch.
model:
  class_path: AdvExGAN
  init_args:
    network: {class_path: GoogLeNet}
    generator: {class_path: GatedGenerator}
    mode: joint
    eps: 8/255
    confidence: 3
    optimizer: {class_path: ConvMuon, init_args: {lr: 0.007, weight_decay: 0.03}}
    classifier_optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.002, weight_decay: 0.05}}
data: {class_path: CIFAR10, init_args: {shift: 4, flip: true}}
trainer: {max_epochs: 20}
