"""Sampling and training in other processes: inference servers, and sharding with FSDP."""
