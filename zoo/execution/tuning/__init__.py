"""Rewrites that make a graph faster on the CPU. They are for execution only: saved models never hold them."""
