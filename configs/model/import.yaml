# @package _global_
defaults:
  - override /data: records
  - override /recipe: finetune

# `path` is the definition; the other keys are the arguments of zoo.import_model.
model:
  name: import
  path: null
  weights: null
  input_shape: null
  output: null
  mean: null
  scale: null
  std: null
  channel_order: null
  classes: null
  backbone_only: false
  batchnorm: standard
  class_order: null
