# Copies an MNIST victim, asking about the training images of which the student is least sure.
model:
  class_path: Extraction
  init_args:
    network: {class_path: TwoScaleNet, init_args: {input_shape: [1, 28, 28], width: 16}}
    selection: uncertain
    rounds: 8
    first_share: 0.15
    held_out: 0.01
    views: {shift: 1.5, rotate: 10, zoom: 0.1, share: 0.6, temperature: 3}
    optimizer: {class_path: torch.optim.AdamW, init_args: {lr: 0.003, weight_decay: 0.05}}
    transfer_eps: 0.2
data: {class_path: MNIST, init_args: {batch_size: 64}}
trainer: {max_epochs: 50, check_val_every_n_epoch: 10}
