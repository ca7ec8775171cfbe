"""Budgets, threads, tasks and checksums: what every other layer runs on."""
