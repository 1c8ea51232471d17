"""Episode sources: the parts that supply each update's batch."""
