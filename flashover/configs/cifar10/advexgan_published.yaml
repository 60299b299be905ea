# The published generator, loss and optimizers, with LeNet.
model:
  class_path: AdvExGAN
  init_args:
    network: {class_path: LeNet}
    generator: {class_path: FlatGenerator}
    mode: joint
    eps: 8/255
    loss: likelihood
    alpha: 0.01
    p: 4
    floor: 0.001
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.0001}}
    classifier_optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.0001}}
    scheduler: null
data: {class_path: CIFAR10, init_args: {batch_size: 128}}
trainer: {max_epochs: 50}
