"""Where an update's episodes come from."""
