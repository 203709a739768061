# @package _global_
defaults:
  - override /data: imagenet
  - override /recipe: deit

model:
  name: convnext_base
