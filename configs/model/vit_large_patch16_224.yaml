# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: vit_large_patch16_224
