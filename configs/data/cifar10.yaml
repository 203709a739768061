# Downloaded once, or read from `root`: the archive or its folder, in the binary version or that for Python.
name: cifar10
num_classes: 10
pad: 4
mirror: true
