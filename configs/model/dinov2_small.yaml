# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: dinov2_small
