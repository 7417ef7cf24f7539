"""Federated learning under label shift."""
