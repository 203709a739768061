# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: vit_tiny_patch16_224
