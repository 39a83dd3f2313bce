"""Bounds on every value in a model of tokens, proved from its weights for all inputs."""

from dfdx_py.precision.bounds.inputs import probes
from dfdx_py.precision.bounds.proof import Proof, prove

__all__ = ["Proof", "probes", "prove"]
