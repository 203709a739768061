"""A graph as the plain list of layers from which Caffe's and Darknet's files are written."""
