"""PyTorch modules and programs, read through ``torch.export`` as ATen operators."""
