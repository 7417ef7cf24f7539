"""Models, local training and adaptation, on PyTorch."""
