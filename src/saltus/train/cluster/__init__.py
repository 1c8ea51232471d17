"""Where things run: Ray, several trainers, inference servers, and sampling ahead of the update."""
