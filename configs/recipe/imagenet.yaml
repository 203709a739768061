# @package _global_
# The classic ResNet recipe: 64 images on each of 4 GPUs.
epochs: 120
batch_size: 256
precision: ${auto_on_gpus:${gpus}}
optimizer: sgd
lr: 0.1
lr_batch_size: 256
scale_lr: true
momentum: 0.9
weight_decay: 0.0001
schedule: step
lr_steps: [30, 60, 90]
