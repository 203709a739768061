# @package _global_
# The same as fashion_mnist, to 93 % in less time.
defaults:
  - fashion_mnist

epochs: 4
sizes: [16, 16, 22, 28]
precision: auto
