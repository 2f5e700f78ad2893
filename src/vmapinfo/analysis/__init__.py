"""Reads a settled tree and its trace: statistics, health, the optimizer, and frozen layers."""
