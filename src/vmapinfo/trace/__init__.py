"""Runs a model's real forward on an isolated copy, and records shapes, MACs and data flow."""
