"""Expert exchanges on torch tensors."""
