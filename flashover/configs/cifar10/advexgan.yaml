# A generator against a frozen CIFAR-10 classifier; give --model.classifier a checkpoint.
model:
  class_path: AdvExGAN
  init_args:
    generator: {class_path: GatedGenerator, init_args: {input_shape: [3, 32, 32]}}
    eps: 8/255
    confidence: 3
    optimizer: {class_path: ConvMuon, init_args: {lr: 0.007, weight_decay: 0.03}}
data: {class_path: CIFAR10, init_args: {batch_size: 128, flip: true, val_share: 0.02}}
trainer: {max_epochs: 18}
