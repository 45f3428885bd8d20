"""Runs cases in child processes and judges what comes back. It never imports Triton or torch."""
