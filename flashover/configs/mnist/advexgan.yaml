# A generator against a frozen MNIST classifier; give --model.classifier a checkpoint.
model:
  class_path: AdvExGAN
  init_args:
    generator: {class_path: ConditionalGenerator, init_args: {input_shape: [1, 28, 28], width: 16}}
    eps: 0.3
    optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.01}}
data: {class_path: MNIST, init_args: {batch_size: 64}}
trainer: {max_epochs: 2}
