"""Training: configuration, batches, augmentation, losses, the optimization loop and stored weights."""
