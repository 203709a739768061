# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: imagenet

model:
  library: torchvision
  name: resnet50
  weights: null
