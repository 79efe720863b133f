"""A fusion compiler for PyTorch: `torch.compile(model, backend="fx_fuser")`."""
