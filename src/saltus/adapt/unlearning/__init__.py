"""Machine unlearning: train a task vector, and apply as much of it as a limit on utility allows."""
