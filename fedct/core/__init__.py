"""The mathematics: tensors in and out, with no files and no printing."""
