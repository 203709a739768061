# @package _global_
defaults:
  - override /data: folder
  - override /recipe: finetune

# It tries pretrained models on the data, and trains the best that fits into `minutes` and `max_latency_ms`.
model:
  name: auto
