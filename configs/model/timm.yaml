# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: a1

model:
  library: timm
  name: resnet50
  weights: null
