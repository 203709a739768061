# @package _global_
# GluonCV's recipe for resnet50_v2: 128 images on each of 8 GPUs.
epochs: 120
batch_size: 1024
precision: ${auto_on_gpus:${gpus}}
optimizer: nesterov
lr: 0.4
lr_batch_size: 1024
scale_lr: true
momentum: 0.9
weight_decay: 0.0001
schedule: cosine
warmup_epochs: 5
data:
  color_jitter: 0.4
  pca_noise: 0.1
