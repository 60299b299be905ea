# A generator against a frozen CIFAR-10 classifier; give --model.classifier a checkpoint.
model:
  class_path: AdvExGAN
  init_args:
    generator: {class_path: ConditionalGenerator, init_args: {input_shape: [3, 32, 32], hidden: 256}}
    eps: 8/255
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.005}}
data: {class_path: CIFAR10, init_args: {batch_size: 64, flip: true, val_share: 0.02}}
trainer: {max_epochs: 6}
