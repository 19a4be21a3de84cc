"""Attention kernels as a kind of subject: their cases, calls, reference and properties."""
