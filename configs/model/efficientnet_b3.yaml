# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: a1

model:
  name: efficientnet_b3
