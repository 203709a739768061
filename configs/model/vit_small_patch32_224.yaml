# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: vit_small_patch32_224
