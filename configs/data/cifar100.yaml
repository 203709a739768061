# Downloaded once, or read from `root`: the archive or its folder, in the binary version or that for Python.
name: cifar100
num_classes: 100
pad: 4
mirror: true
