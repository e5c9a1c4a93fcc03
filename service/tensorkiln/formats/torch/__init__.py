"""PyTorch: TorchScript archives, TorchScript IR text and `torch.export` programs."""
