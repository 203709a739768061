# @package _global_
# Adam, because the size of the features differs so much between publishers that no SGD rate suits all.
epochs: 10
batch_size: 32
precision: ${auto_on_gpus:${gpus}}
optimizer: adam
lr: 0.0003
lr_batch_size: 32
head_lr: ${times:${lr},30}
weight_decay: 0
schedule: cosine
warmup_epochs: 1
