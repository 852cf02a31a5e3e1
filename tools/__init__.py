"""Measurements, sweeps and tables: whatever neither trains nor evaluates an agent."""
