# Adversarial training against L∞ 0.3, with a little to spare.
model:
  class_path: Victim
  init_args:
    network: {class_path: LeNet, init_args: {input_shape: [1, 28, 28], widths: [32, 64]}}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003, weight_decay: 0.01}}
    attack: {class_path: PGD, init_args: {eps: 0.33, steps: 8, step_size: 0.08}}
    robust_eps: 0.3
    attack_warmup: 0.25
data: {class_path: MNIST, init_args: {batch_size: 64, val_share: 0.02}}
trainer: {max_epochs: 4}
