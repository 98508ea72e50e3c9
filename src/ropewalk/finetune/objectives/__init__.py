"""Training objectives. Each turns a batch of samples into packs with a loss."""
