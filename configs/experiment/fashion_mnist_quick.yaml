# @package _global_
# The net of fashion_mnist, with the early epochs on smaller images.
defaults:
  - fashion_mnist

epochs: 4
sizes: [16, 16, 22, 28]
precision: auto
