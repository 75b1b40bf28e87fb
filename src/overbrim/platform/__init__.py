"""Devices, streams, machine limits and every private torch import."""
