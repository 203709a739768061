# @package _global_
# Procedure A3 of "ResNet strikes back". It trains at 160 pixels; evaluate the result at 224.
epochs: 100
batch_size: 2048
precision: ${auto_on_gpus:${gpus}}
optimizer: lamb
lr: 0.008
lr_batch_size: 2048
scale_lr: true
weight_decay: 0.02
no_bias_decay: true
schedule: cosine
warmup_epochs: 5
clip_norm: 1 # timm's LAMB does this by itself.
binary_loss: true
binary_threshold: 0.2
zero_gamma: true
data:
  size: 160
  crop_fraction: 0.95
  train_interpolation: random
  rand_variant: timm
  rand_augment: 2
  rand_magnitude: 18 # Of 30. It is timm's rand-m6-mstd0.5-inc1, whose scale ends at 10.
  mixup: 0.1
  cutmix: 1
