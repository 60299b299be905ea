# A small network on the MNIST sample that ships with Flashover.
model:
  class_path: Victim
  init_args:
    network: {class_path: LeNet, init_args: {input_shape: [1, 28, 28], widths: [16, 32]}}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.004, weight_decay: 0.01}}
data: {class_path: MNISTSample, init_args: {batch_size: 64, shift: 2}}
trainer: {max_epochs: 10}
