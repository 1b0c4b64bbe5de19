"""Stages: each makes a few tables from a lab and the tables before it."""
