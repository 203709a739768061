# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: vit_base_patch32_224
