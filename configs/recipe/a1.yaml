# @package _global_
# Procedure A1 of "ResNet strikes back" (Wightman, Touvron and Jégou, 2021).
epochs: 600
batch_size: 2048
precision: ${auto_on_gpus:${gpus}}
optimizer: lamb
lr: 0.005
lr_batch_size: 2048
scale_lr: true
weight_decay: 0.01
no_bias_decay: true
schedule: cosine
warmup_epochs: 5
clip_norm: 1 # timm's LAMB does this by itself.
binary_loss: true
binary_threshold: 0.2
label_smoothing: 0.1
drop_path: 0.05
repeats: 3
zero_gamma: true
data:
  crop_fraction: 0.95
  train_interpolation: random
  rand_variant: timm
  rand_augment: 2
  rand_magnitude: 21 # Of 30. It is timm's rand-m7-mstd0.5-inc1, whose scale ends at 10.
  mixup: 0.2
  cutmix: 1
