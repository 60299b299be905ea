# The published generator, loss, budget and optimizers, with LeNet. The penalty's weight belongs to this budget:
# at 8/255 it outweighs the classifier's gradient, and the generator collapses unless alpha shrinks in proportion.
model:
  class_path: AdvExGAN
  init_args:
    network: {class_path: LeNet}
    generator: {class_path: FlatGenerator}
    mode: joint
    eps: 51/255
    loss: likelihood
    alpha: 0.01
    p: 4
    floor: 0.001
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.0001}}
    classifier_optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.0001}}
    scheduler: null
data: {class_path: CIFAR10, init_args: {batch_size: 128}}
trainer: {max_epochs: 50}
