# CNNet on MNIST.
model:
  class_path: Victim
  init_args:
    network: {class_path: CNNet, init_args: {input_shape: [1, 28, 28]}}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003, weight_decay: 0.05}}
data: {class_path: MNIST, init_args: {shift: 1}}
trainer: {max_epochs: 6}
