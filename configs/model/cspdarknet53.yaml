# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: imagenet

model:
  name: cspdarknet53
