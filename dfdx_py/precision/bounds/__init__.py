"""Bounds on every value in a model of tokens, proved from its weights for all inputs."""
